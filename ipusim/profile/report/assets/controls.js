// Buttons and fields that show a setting and change it, keys, and the tooltip.

/** A row of buttons, of which one is pressed. `options()` gives each one's value, label and className. */
function buttons(id, chosen, options, choose = chosen.set) {
  const button = ({ value, label, className = "" }) =>
    keyed(
      value,
      element(
        "button",
        { className, ariaPressed: String(value === chosen.get()), onclick: () => choose(value) },
        label,
      ),
    );
  $(id).role = "group";
  follow(() => redraw($(id), ...options().map(button)));
}

/** Tie a checkbox, a menu, or a field for text or for an index to a setting. */
function bind(field, chosen) {
  if (field.type === "checkbox") {
    field.onchange = () => chosen.set(field.checked);
    follow(() => (field.checked = chosen.get()));
  } else if (field.type === "number") {
    field.onchange = () => {
      field.value = clamp(Math.floor(field.valueAsNumber) || 0, 0, chosen.count() - 1);
      chosen.set(field.valueAsNumber);
    };
    follow(() => Object.assign(field, { min: 0, max: chosen.count() - 1, value: chosen.get() ?? "" }));
  } else {
    field.oninput = () => (field.options ? chosen.set : chosen.adjust)(field.value);
    follow(() => (field.value = chosen.get()));
  }
  return field;
}

/** Keep in the address whether each disclosure that has an id is open. */
function bindDisclosures() {
  for (const details of document.querySelectorAll("details[id]")) {
    const open = flagSetting(details.id);
    details.ontoggle = () => details.open !== open.get() && open.set(details.open);
    follow(() => (details.open = open.get()));
  }
}

/** Act on the keys that have a handler, and leave the rest, and the browser's shortcuts, alone. */
function onKeys(target, handlers) {
  target.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(handlers, event.key)) return;
    event.preventDefault();
    handlers[event.key](event);
  });
}

function showTip(text, x, y) {
  const tip = $("tooltip");
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${clamp(x, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clamp(y, 0, innerHeight - tip.offsetHeight - 4)}px`;
}

const hideTip = () => showTip(null);
addEventListener("wheel", hideTip);

/** For the keyboard: the tooltip of the element that has the focus. */
function showTipUnder(target, text) {
  if (!target.matches(":focus-visible")) return;
  const { left, bottom } = target.getBoundingClientRect();
  showTip(text, left, bottom + 6);
}
