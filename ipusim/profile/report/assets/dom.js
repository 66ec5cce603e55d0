// Elements and numbers. These files are joined into one module, in the order that html.py lists.
// Names come from users' files, so they only ever enter the page as text nodes.

const $ = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

/** Give an element a key by which its successor is known after a redraw. */
function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

const withKey = (parent, key) => parent?.querySelector(`[data-key="${CSS.escape(key)}"]`);

/** Replace an element's children. The focus passes to the new one that has the same key. */
function redraw(parent, ...children) {
  const key = parent.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  parent.replaceChildren(...children);
  if (key !== undefined) withKey(parent, key)?.focus({ preventScroll: true });
}

function once(compute) {
  let value;
  return () => (value ??= compute());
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
const signed = (amount, text) => `${amount > 0 ? "+" : amount < 0 ? "-" : ""}${text(Math.abs(amount))}`;
const counted = (count, noun) => `${commas(count)} ${noun}${count === 1 ? "" : "s"}`;

function unitFor(amount, base, names) {
  const power = clamp(Math.floor(Math.log(amount || 1) / Math.log(base)), 0, names.length - 1);
  return { scale: base ** power, name: names[power] };
}

const byteUnit = (bytes) => unitFor(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const inUnit = (amount, { scale, name }) =>
  `${scale > 1 ? (amount / scale).toFixed(1) : amount} ${name}`.trim();
const size = (bytes) => inUnit(bytes, byteUnit(bytes));
const metricUnit = (count) => unitFor(count, 1000, ["", "k", "M", "G", "T", "P"]);
const metric = (count) => inUnit(count, metricUnit(count));

function swatch(colour) {
  return element("i", { className: "swatch", style: `background: ${colour}` });
}

function legend(id, colours) {
  $(id).replaceChildren(...colours.map(([name, colour]) => element("span", {}, swatch(colour), name)));
}

/** A name that may wrap after a slash or a dot, or before a capital, rather than in the middle of a word. */
const breakable = (path) =>
  path.split(/(?<=[/.])|(?<=[a-z])(?=[A-Z])/).flatMap((part) => [part, element("wbr")]);

async function inflated(base64, format) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream(format)));
}

/** What a template embedded under this name. */
const embedded = async (name) => (await inflated($(`embedded-${name}`).textContent, "gzip")).json();

/** Each view's script adds the functions that draw it, which main.js calls. */
const views = [];
