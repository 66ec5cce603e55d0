// A table that sorts, filters, groups and saves what it shows. Its state is in the address, under its name.

const PAGE_ROWS = 100; // thousands at once would make the page slow
const MOST_OPEN = 40; // rows, up to which the groups start open
const UNGROUPED = "nothing";
const collator = new Intl.Collator("en", { numeric: true });

/** Text that a spreadsheet would take for a formula gets a ' in front, as in ipusim/files.py. */
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = /^(\s*[=+\-@]|[\t\r])/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function saveCsv(download, lines) {
  const text = lines.map((cells) => `${cells.map(csvCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(text, { type: "text/csv" }));
  element("a", { href, download }).click();
}

class Table {
  /**
   * Fills the element `NAME-table`. Only `label`, `columns` and `rows` are needed.
   *
   * columns    Each has a `heading`, a `value(row)` to sort by and to save, and may have a `show(value, row)`,
   *            a `hint` and a `className`. One of the class "number" shows commas and sorts downwards first.
   * rows()     May read settings.
   * sort       The first order: a heading, with "-" in front for downwards. Without it, rows keep their order.
   * filter     Its `placeholder`, `text(row)`, which lists the texts to search, and the rest of `search`'s options.
   * groupings  For each way to group, by its name, a function that names a row's group. null is for no groups.
   * total      Makes a group's row from its members, perhaps with a `swatch`. Cells with no value stay empty.
   * plainSingles  Shows a group of one as its member.
   * children   For a tree: a function that gives a row's own rows, or undefined for a leaf.
   * startsOpen Whether a tree's row is open at first.
   * pick(row)  Answers a click or Enter. `isChosen(row)` marks a row.
   * summary(rows)  The text beside the controls.
   * csv        true to offer the columns as a file, or a function that gives a row's fields by name.
   */
  constructor(name, options) {
    Object.assign(this, { name, options, columns: options.columns });
    const headings = this.columns.filter((column) => column.value).map((column) => column.heading);
    const orders = headings.flatMap((heading) => [heading, `-${heading}`]);
    this.sort = choiceSetting(`${name}.sort`, options.sort ? orders : [], options.sort);
    this.query = textSetting(`${name}.filter`);
    this.grouping = choiceSetting(`${name}.group`, Object.keys(options.groupings ?? { [UNGROUPED]: null }));
    this.opened = listSetting(`${name}.open`);
    this.closed = listSetting(`${name}.closed`);
    this.extended = listSetting(`${name}.more`); // a list's key, once for each time that it was lengthened
    this.rows = derived(options.rows);
    this.matching = derived(() => {
      const query = options.filter && this.query.get().trim();
      return query ? search(this.rows(), query, options.filter) : this.rows();
    });
    this.nodes = derived(() => this.#nodes());

    this.head = element("tr");
    this.body = element("tbody");
    this.#listen();
    this.isTree = Boolean(options.groupings || options.children);
    const role = this.isTree ? "treegrid" : "grid";
    const parts = [element("thead", {}, this.head), this.body];
    const table = element("table", { role, ariaLabel: options.label }, ...parts);
    $(`${name}-table`).replaceChildren(this.#controls(), element("div", { className: "scroll" }, table));
    follow(() => redraw(this.head, ...this.columns.map((column) => this.#heading(column))));
    follow(() => this.#drawRows());
  }

  #controls() {
    const { name, options } = this;
    const bar = element("div", { className: "choices" });
    if (options.filter) {
      const { placeholder } = options.filter;
      const field = element("input", { id: `${name}-filter`, type: "search", placeholder });
      bar.append(bind(Object.assign(field, { ariaLabel: placeholder }), this.query));
    }
    const ways = Object.keys(options.groupings ?? {});
    if (ways.length > 1) {
      const menu = element("select", { id: `${name}-grouping` }, ...ways.map((way) => new Option(way)));
      bar.append(element("label", {}, "Group by ", bind(menu, this.grouping)));
    }
    if (options.csv)
      bar.append(element("button", { id: `${name}-csv`, onclick: () => this.#save() }, "Save as CSV"));
    if (options.summary) {
      const note = element("span", { id: `${name}-total`, className: "note total", role: "status" });
      follow(() => (note.textContent = options.summary(this.matching())));
      bar.append(note);
    }
    return bar;
  }

  #heading({ heading, value, hint = "", className = "" }) {
    const cell = element("th", { className, title: hint, scope: "col" }, heading);
    if (!value || !this.options.sort) return cell;
    const [up, down] = [heading, `-${heading}`];
    const [first, second] = className.includes("number") ? [down, up] : [up, down];
    const onclick = () => this.sort.set(this.sort.get() === first ? second : first);
    cell.ariaSort = { [up]: "ascending", [down]: "descending" }[this.sort.get()] ?? null;
    const onfocus = ({ target }) => requestAnimationFrame(() => showTipUnder(target, hint));
    cell.replaceChildren(keyed(heading, element("button", { onclick, onfocus, onblur: hideTip }, heading)));
    return cell;
  }

  /** Rows that lack the value come last, whichever the direction. */
  #sorted(nodes) {
    const order = this.sort.get();
    if (!order) return nodes;
    const column = this.columns.find(({ heading }) => order === heading || order === `-${heading}`);
    const sign = order === column.heading ? 1 : -1;
    const valueOf = ({ row, group }) => (column === this.columns[0] && group) || column.value(row);
    const compare = (a, b) => {
      if (a == null || b == null) return (a == null) - (b == null);
      return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
    };
    return nodes.toSorted((a, b) => compare(valueOf(a), valueOf(b)));
  }

  /** The top of the tree. A node has a key and a row; one that opens has `members()` and `startsOpen`. */
  #nodes() {
    const { groupings, total, plainSingles, children, startsOpen } = this.options;
    const nodeOf = (row, key) => {
      const own = children?.(row);
      const members = own && once(() => own().map((each, n) => nodeOf(each, `${key}.${n}`)));
      return { key, row, members, startsOpen: startsOpen?.(row) };
    };
    const numbers = new Map(this.rows().map((row, n) => [row, n]));
    const nodes = this.#sorted(this.matching().map((row) => nodeOf(row, String(numbers.get(row)))));
    const groupOf = groupings?.[this.grouping.get()];
    if (!groupOf) return nodes;
    const groups = groupBy(nodes, ({ row }) => groupOf(row));
    const groupNode = ([group, members]) => ({
      key: `:${group}`.replaceAll("\n", " "),
      group,
      row: total(members.map(({ row }) => row)),
      members: () => members,
      startsOpen: nodes.length <= MOST_OPEN || groups.size === 1,
    });
    return this.#sorted([...groups].map((x) => (plainSingles && x[1].length === 1 ? x[1][0] : groupNode(x))));
  }

  #isOpen({ key, startsOpen }) {
    return this.opened.get().includes(key) || (Boolean(startsOpen) && !this.closed.get().includes(key));
  }

  #toggle(node) {
    const wasOpen = this.#isOpen(node);
    const record = (list, belongs) =>
      list.set([...list.get().filter((key) => key !== node.key), ...(belongs ? [node.key] : [])]);
    record(this.opened, !wasOpen);
    record(this.closed, wasOpen && node.startsOpen);
  }

  #drawRows() {
    const rows = this.#rows(this.nodes(), "all", 1);
    const none = element("td", { colSpan: this.columns.length, className: "note" }, "Nothing to show");
    redraw(this.body, ...(rows.length ? rows : [element("tr", {}, none)]));
    const entrance = withKey(this.body, this.visited) ?? rows[0];
    if (entrance) entrance.tabIndex = 0;
  }

  #rows(nodes, listKey, level) {
    const shown = PAGE_ROWS * 3 ** this.extended.get().filter((key) => key === listKey).length;
    const rows = nodes.slice(0, shown).flatMap((node) => {
      const row = this.#row(node, level);
      return row.ariaExpanded === "true" ? [row, ...this.#rows(node.members(), node.key, level + 1)] : row;
    });
    if (nodes.length <= shown) return rows;
    const text = `Show more (${commas(nodes.length - shown)} left)`;
    const more = element("tr", {}, element("td", { colSpan: this.columns.length, className: "note" }, text));
    const extend = () => this.extended.set([...this.extended.get(), listKey]);
    // It has the key of the first row that it stands for, which so inherits the focus.
    return [...rows, this.#operable(more, nodes[shown].key, level, extend)];
  }

  #row(node, level) {
    const { row, group, members } = node;
    const { pick, isChosen } = this.options;
    const cell = ({ value, show, className = "" }, n) => {
      if (group !== undefined && n === 0) {
        const count = element("small", {}, ` ×\u00a0${commas(members().length)}`);
        return element("td", { className }, row.swatch, group, count);
      }
      const figure = value?.(row);
      const format = show ?? (className.includes("number") ? commas : String);
      return element("td", { className }, ...[value && figure == null ? null : format(figure, row)].flat());
    };
    const made = element("tr", { className: group === undefined ? "" : "group" }, ...this.columns.map(cell));
    if (members) made.ariaExpanded = String(this.#isOpen(node));
    else if (isChosen) made.ariaSelected = String(isChosen(row));
    const act = members ? () => this.#toggle(node) : pick && (() => pick(row));
    return this.#operable(made, node.key, level, act);
  }

  #operable(row, key, level, act) {
    const endsSelection = (event) => event.detail === 1 && !getSelection().isCollapsed; // of text to copy
    Object.assign(row, { tabIndex: -1, ariaLevel: this.isTree ? level : null });
    row.onclick = (event) => void (endsSelection(event) || act?.());
    row.style.setProperty("--level", level - 1);
    row.classList.toggle("clickable", Boolean(act));
    return keyed(key, row);
  }

  /** The rows are one stop for Tab, and the arrows move among them. */
  #listen() {
    const { body } = this;
    const move =
      (by) =>
      ({ target }) =>
        body.rows[clamp(target.sectionRowIndex + by, 0, body.rows.length - 1)].focus();
    const parentOf = (row) =>
      [...body.rows].slice(0, row.sectionRowIndex).findLast((x) => Number(x.ariaLevel) < row.ariaLevel);
    onKeys(body, {
      ArrowUp: move(-1),
      ArrowDown: move(1),
      PageUp: move(-10),
      PageDown: move(10),
      Home: move(-Infinity),
      End: move(Infinity),
      ArrowRight: ({ target }) => target.ariaExpanded === "false" && target.click(),
      ArrowLeft: ({ target }) =>
        target.ariaExpanded === "true" ? target.click() : parentOf(target)?.focus(),
      Enter: ({ target }) => target.click(),
      " ": ({ target }) => target.click(),
    });
    body.addEventListener("focusin", ({ target }) => {
      body.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
      target.tabIndex = 0;
      this.visited = target.dataset.key;
    });
  }

  /** Every row that matches, in the order shown, whether or not its group is open. */
  #save() {
    const { csv, groupings } = this.options;
    const saved = this.columns.filter((column) => column.value);
    const fieldsOf =
      csv === true ? (row) => Object.fromEntries(saved.map((x) => [x.heading, x.value(row)])) : csv;
    const groupOf = groupings?.[this.grouping.get()];
    const recordOf = (row) => ({ ...fieldsOf(row), ...(csv === true && groupOf && { group: groupOf(row) }) });
    const nodes = this.nodes().flatMap((node) => node.members?.() ?? node);
    const headings = this.rows().slice(0, 1).map(recordOf).map(Object.keys);
    saveCsv(`${this.name}.csv`, [...headings, ...nodes.map(({ row }) => Object.values(recordOf(row)))]);
  }
}
