// The whole view lives in the address, as in #memory?ipu=1&tile=700. Controls change settings, and whatever
// has read a setting is drawn again. So a click, Back and a shared link all take the same path.

function parseAddress(hash) {
  const [, view, query] = hash.match(/^#?([^?]*)\??(.*)$/s);
  return { view: $(view)?.matches("main > *") ? view : "", settings: new URLSearchParams(query) };
}

function formatAddress({ view, settings }) {
  const query = String(settings).replace(/%2F|%2C|%3A/g, decodeURIComponent);
  return `#${view}${query && "?"}${query}`;
}

let address = parseAddress(location.hash);
let reading; // the settings that the running `derived` has read, each with its text
const followers = [];

/** A function that calls `compute` again only when a setting that it read has changed. */
function derived(compute) {
  let value, inputs;
  return () => {
    const outer = reading;
    if (!inputs || [...inputs].some(([name, text]) => address.settings.get(name) !== text)) {
      reading = inputs = new Map();
      try {
        value = compute();
      } finally {
        reading = outer;
      }
    }
    inputs.forEach((text, name) => outer?.set(name, text));
    return value;
  };
}

/** Draw now, and again whenever a setting that `draw` read changes. */
function follow(draw) {
  followers.push(derived(draw));
  followers.at(-1)();
}

/** `parse` gives undefined for text that it does not accept. `fallback` is a value, or a function for one. */
function setting(name, { parse, format = String, fallback }) {
  const isFixed = typeof fallback !== "function";
  function store(value, gesture) {
    const isDefault = value === undefined || (isFixed && format(value) === format(fallback));
    if (isDefault) address.settings.delete(name);
    else address.settings.set(name, format(value));
    changed({ gesture });
  }
  return {
    get() {
      const text = address.settings.get(name);
      reading?.set(name, text);
      return (text === null ? undefined : parse(text)) ?? (isFixed ? fallback : fallback());
    },
    set: (value) => store(value),
    /** As `set`, for one of many small changes, such as a letter typed or a pixel dragged. */
    adjust: (value) => store(value, name),
    reset: () => store(undefined),
  };
}

const textSetting = (name) => setting(name, { parse: (text) => text, fallback: "" });
const flagSetting = (name) => setting(name, { parse: (text) => text === "true", fallback: false });
const listSetting = (name) =>
  setting(name, { parse: (text) => text.split("\n"), format: (list) => list.join("\n"), fallback: [] });
const choiceSetting = (name, options, fallback = options[0]) =>
  setting(name, { parse: (text) => options.find((option) => String(option) === text), fallback });

/** A whole number below `count`, which is a number or a function for one. */
function indexSetting(name, count, fallback = 0) {
  const counter = typeof count === "function" ? count : () => count;
  const parse = (text) => (/^\d+$/.test(text) && Number(text) < counter() ? Number(text) : undefined);
  return { ...setting(name, { parse, fallback }), count: counter };
}
