// Plain tables and buttons, for the views that keep no state in the address.

/** A row of buttons, of which one is pressed. */
function choices(id, labels, chosen, choose) {
  const button = (label, index) =>
    element("button", { ariaPressed: String(index === chosen), onclick: () => choose(index) }, label);
  $(id).replaceChildren(...labels.map(button));
}

/** A heading that starts with > aligns its column to the right. */
function table(headings) {
  const classes = headings.map((heading) => (heading.startsWith(">") ? "number" : ""));
  const heads = headings.map((text, n) => element("th", { className: classes[n] }, text.replace(/^>/, "")));
  const body = element("tbody");
  const cell = (content, n) => element("td", { className: classes[n] }, ...[content].flat());
  return {
    root: element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body),
    heads,
    body,
    row: (cells, properties) => element("tr", properties, ...cells.map(cell)),
  };
}

const OLD_ROWS = 200;

/** The first rows, and one that shows more: thousands at once would make the page slow. */
function paged(items, makeRow) {
  const rows = items.slice(0, OLD_ROWS).flatMap(makeRow);
  const rest = items.slice(OLD_ROWS);
  if (!rest.length) return rows;
  const more = element("tr", { className: "clickable member" });
  more.append(element("td", { colSpan: 99, className: "note" }, `Show more (${commas(rest.length)} left)`));
  more.onclick = () => more.replaceWith(...paged(rest, makeRow));
  return [...rows, more];
}

/** A row that opens to show those of its members. */
function expandable(head, members, makeRow, open = false) {
  const memberRows = () => paged(members, makeRow);
  head.className = "clickable";
  head.ariaExpanded = String(open);
  const end = element("tr", { hidden: true });
  head.onclick = () => {
    open = !open;
    head.ariaExpanded = String(open);
    if (open) head.after(...memberRows());
    else while (head.nextSibling !== end) head.nextSibling.remove();
  };
  return [head, ...(open ? memberRows() : []), end];
}

/** A value that several views follow. */
function selection(value) {
  const watchers = [];
  return {
    get: () => value,
    set(next) {
      value = next;
      watchers.forEach((watcher) => watcher());
    },
    watch(watcher) {
      watchers.push(watcher);
      watcher();
    },
  };
}
