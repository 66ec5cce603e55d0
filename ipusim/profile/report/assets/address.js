// The whole view lives in the address, as in #memory?ipu=1&tile=700. Controls change settings, and whatever
// has read a setting is drawn again. So a click, Back and a shared link all take the same path.

const GESTURE_MS = 1500; // adjustments that are closer together share one entry of the history
const WRITES_A_SECOND = 8; // browsers refuse a page that rewrites its address much more often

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

/** Scroll to a view and move the focus there, along with any settings that have just been changed. */
const goTo = (view) => changed({ destination: view });

let pending; // what the running event handler has asked for, which becomes one entry and one redraw
let last = {};
let isKeyHeld = false;
for (const type of ["keydown", "keyup"]) addEventListener(type, (event) => (isKeyHeld = event.repeat), true);

function changed({ gesture, destination }) {
  if (!pending) queueMicrotask(commit);
  pending = { gesture: pending?.gesture ?? gesture, destination: pending?.destination ?? destination };
}

function commit() {
  const { gesture, destination } = pending;
  pending = null;
  address.view = destination ?? document.activeElement.closest("main > [id]")?.id ?? address.view;
  const continues = gesture && gesture === last.gesture && performance.now() - last.time < GESTURE_MS;
  if (continues || isKeyHeld) rewriteEntry();
  else if (formatAddress(address) !== entry) addEntry();
  last = { gesture, time: performance.now() };
  followers.forEach((follower) => follower());
  if (destination) {
    $(destination).scrollIntoView();
    $(destination).focus({ preventScroll: true });
    rewriteEntry();
  }
  markView();
}

let entry = formatAddress(address); // what the history's current entry holds, or is about to
let writes = [];
let postponed;

/** Where the reader is on the page. Back and a reload return there; a shared link goes to the view's top. */
function place() {
  const focused = document.activeElement;
  return { scrollY, focus: { id: focused.closest("[id]")?.id, key: focused.dataset.key } };
}

function addEntry() {
  clearTimeout(postponed);
  history.replaceState(place(), "", entry);
  history.pushState(place(), "", (entry = formatAddress(address)));
}

function rewriteEntry() {
  clearTimeout(postponed);
  entry = formatAddress(address);
  writes = writes.filter((time) => time > performance.now() - 1000);
  if (writes.length >= WRITES_A_SECOND) return void (postponed = setTimeout(rewriteEntry, 50));
  writes.push(performance.now());
  history.replaceState(place(), "", entry);
}

function returnToPlace() {
  if (history.state) {
    const { id, key } = history.state.focus;
    (key === undefined ? $(id) : withKey($(id), key))?.focus({ preventScroll: true });
    scrollTo(0, history.state.scrollY);
  } else if (address.view) {
    $(address.view).scrollIntoView();
    $(address.view).focus({ preventScroll: true });
  }
  markView();
}

function markView() {
  for (const link of document.querySelectorAll("nav a")) {
    const { view } = parseAddress(link.hash);
    link.hash = formatAddress({ ...address, view });
    link.ariaCurrent = view === address.view ? "location" : null;
  }
}

/** The view in the address stays there until it has left the screen. */
function followScrolling() {
  const top = document.querySelector("nav").offsetHeight;
  const visible = [...document.querySelectorAll("main > [id]")].filter((view) => {
    const box = view.getBoundingClientRect();
    return box.bottom > top + 40 && box.top < innerHeight - 40;
  });
  if (visible.length && !visible.includes($(address.view))) address.view = visible[0].id;
  rewriteEntry();
  markView();
}

/** A link within the page, such as #memory?tile=3, keeps the settings that it does not name. */
function followLink(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const { view, settings } = parseAddress(link.hash);
  settings.forEach((text, name) => address.settings.set(name, text));
  goTo(view || address.view);
}

function startHistory() {
  let settling;
  history.scrollRestoration = "manual";
  addEventListener("click", followLink);
  addEventListener("scroll", () => {
    clearTimeout(settling);
    settling = setTimeout(followScrolling, 250);
  });
  addEventListener("popstate", () => {
    clearTimeout(postponed);
    address = parseAddress(location.hash);
    [entry, last] = [formatAddress(address), {}];
    followers.forEach((follower) => follower());
    returnToPlace();
  });
  returnToPlace();
}
