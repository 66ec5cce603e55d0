// Changes of the address become entries of the browser's history, with the reader's place on the page.

const GESTURE_MS = 1500; // adjustments that are closer together share one entry of the history
const WRITES_A_SECOND = 8; // browsers refuse a page that rewrites its address much more often

/** Scroll to a view and move the focus there, along with any settings that have just been changed. */
const goTo = (view) => changed({ destination: view });

let pending; // what the running event handler has asked for, which becomes one entry and one redraw
let last = {};
let isKeyHeld = false;
// A key that is let go in another window sends no keyup, so a click ends the holding too.
for (const type of ["keydown", "keyup", "pointerdown"])
  addEventListener(type, (event) => (isKeyHeld = Boolean(event.repeat)), true);

function changed({ gesture, destination }) {
  if (!pending) queueMicrotask(commit);
  pending = { gesture: pending?.gesture ?? gesture, destination: pending?.destination ?? destination };
}

function commit() {
  const { gesture, destination } = pending;
  pending = null;
  address.view = destination ?? document.activeElement.closest("main > [id]")?.id ?? address.view;
  const continues = gesture && gesture === last.gesture && Date.now() - last.time < GESTURE_MS;
  if (continues || isKeyHeld) rewriteEntry();
  else if (formatAddress(address) !== entry) addEntry();
  last = { gesture, time: Date.now() };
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
    $(address.view).focus({ preventScroll: true, focusVisible: false });
  }
  markView();
}

function markView() {
  for (const link of document.querySelectorAll("nav a")) {
    const { view } = parseAddress(link.hash);
    link.setAttribute("href", formatAddress({ ...address, view }));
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
  // A needless write could cancel a Back that is under way.
  if (formatAddress(address) !== entry || scrollY !== history.state?.scrollY) rewriteEntry();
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

function followHistory() {
  clearTimeout(postponed);
  address = parseAddress(location.hash);
  [entry, last] = [formatAddress(address), {}];
  followers.forEach((follower) => follower());
  returnToPlace();
}

history.scrollRestoration = "manual";
addEventListener("click", followLink);
addEventListener("popstate", followHistory);

/** For when all the views are drawn, since only then do they have their places on the page. */
function trackPlace() {
  let settling;
  returnToPlace();
  addEventListener("scroll", () => {
    clearTimeout(settling);
    settling = setTimeout(followScrolling, 250);
  });
}
