// Elements, tables and numbers. These files are joined into one module, in the order that html.py lists.
// Names come from users' files, so they only ever enter the page as text nodes.

const $ = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (items, value = (x) => x) => items.reduce((total, x) => total + value(x), 0);
const largest = (numbers) => numbers.reduce((most, x) => Math.max(most, x), 0);
const argmax = (numbers) => Math.max(numbers.indexOf(largest(numbers)), 0);
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);

/** How many of the items pass a test that the first ones pass and the rest fail. */
function countBefore(items, passes) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (passes(items[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

const numberFormat = new Intl.NumberFormat("en-US", { maximumFractionDigits: 3 });
const commas = (x) => numberFormat.format(x);
const percent = (part, whole = 1) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const counted = (count, noun) => `${commas(count)} ${noun}${count === 1 ? "" : "s"}`;

function unitFor(amount, base, names) {
  const power = clamp(Math.floor(Math.log(amount || 1) / Math.log(base)), 0, names.length - 1);
  return { scale: base ** power, name: names[power] };
}

const byteUnit = (bytes) => unitFor(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const inUnit = (amount, { scale, name }) =>
  `${scale > 1 ? (amount / scale).toFixed(1) : amount} ${name}`.trim();
const size = (bytes) => inUnit(bytes, byteUnit(bytes));
const metric = (count) => inUnit(count, unitFor(count, 1000, ["", "k", "M", "G", "T", "P"]));

function swatch(colour) {
  return element("i", { className: "swatch", style: `background: ${colour}` });
}

function legend(id, colours) {
  $(id).replaceChildren(...colours.map(([name, colour]) => element("span", {}, swatch(colour), name)));
}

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

const PAGE_ROWS = 200;

/** The first rows, and one that shows more: thousands at once would make the page slow. */
function paged(items, makeRow) {
  const rows = items.slice(0, PAGE_ROWS).flatMap(makeRow);
  const rest = items.slice(PAGE_ROWS);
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
