// The columns and the groupings that several tables have.

const numberColumn = (heading, hint, value, show) => ({ heading, hint, value, show, className: "number" });
const shareColumn = (heading, hint, value) => numberColumn(heading, hint, value, (share) => percent(share));
const wordColumn = (heading, value = (row) => row[heading], show) => ({
  heading,
  value,
  show,
  className: "word",
});

/** `notes(row)` are lines under the name, which are cut short rather than wrapped. */
function nameColumn(heading, notes = () => []) {
  const below = (text) => (text ? element("small", { className: "below", title: text }, text) : null);
  const show = (name, row) => [...breakable(name), ...notes(row).map(below)];
  return { heading, className: "name", value: (row) => row.name, show };
}

const NO_MODULE = "(no module)";
const BY_MODULE = { layer: (row) => row.layer || NO_MODULE, module: (row) => row.module || NO_MODULE };
