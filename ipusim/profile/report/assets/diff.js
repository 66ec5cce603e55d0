// Two profiles side by side, from the rows that ipusim/profile/side_by_side.py has paired up.

const paired = await embedded("paired");
const SIDES = ["before", "after"];
const program = choiceSetting("program", Object.keys(paired));
const shown = () => paired[program.get()];

const mainSides = Object.values(paired)[0].sides;
const differ = (field) => mainSides[0][field] !== mainSides[1][field];
const hasSamples = mainSides.every((side) => side.samples);

const hundredths = new Intl.NumberFormat("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 })
  .format;

/** The units of time, each with the factor that turns a side's cycles into it. */
const UNITS = {
  cycles: { name: "cycles a run", factor: () => 1, text: commas },
  time: { name: "µs a run", factor: (side) => 1e6 / side.clock_hz, text: hundredths },
  ...(hasSamples && {
    sample: { name: "µs a sample", factor: (side) => 1e6 / side.clock_hz / side.samples, text: hundredths },
  }),
};
const fairUnit = hasSamples && differ("samples") ? "sample" : differ("clock_hz") ? "time" : "cycles";
const unit = choiceSetting("unit", Object.keys(UNITS), fairUnit);

const judged = (row, text) =>
  element("span", { className: ["better", "", "worse"][Math.sign(changeIn(row)) + 1] }, text);

/** How to show a field in the chosen unit. Bytes are one replica's, whereas samples are those of all. */
function scaleOf(field) {
  if (field !== "bytes") return { field, ...UNITS[unit.get()] };
  const text = (bytes) => size(Math.round(bytes));
  return unit.get() === "sample"
    ? { field, name: "bytes a sample", factor: (side) => side.replicas / side.samples, text }
    : { field, name: "bytes a run", factor: () => 1, text };
}

/** Rows with the figure `before` and `after`. It is null on a side that lacks the row. */
function measured(rows, { field, factor }) {
  const figure = (figures, n) => (field in figures ? figures[field] * factor(shown().sides[n]) : null);
  return rows.map(({ sides, ...labels }) => {
    const [before, after] = sides.map(figure);
    return { ...labels, before, after };
  });
}

function totalOfChanges(rows) {
  const total = (side) => (rows.some((row) => row[side] !== null) ? sum(rows, (row) => row[side]) : null);
  return { before: total("before"), after: total("after") };
}

/** Less than the rounding of a change of units is no change. */
function changeIn({ before, after }) {
  return Math.abs(after - before) > 1e-9 * Math.max(before, after) ? after - before : 0;
}

function relativeChange(row) {
  if (!changeIn(row)) return "";
  if (!row.before || !row.after) return row.after ? "new" : "gone";
  return signed(changeIn(row) / row.before, percent);
}

/** A table of paired `rows()`, which shows the field that `scale()` names. `labels` are its first columns. */
function changeTable(name, { labels, scale, withBars, ...options }) {
  const rows = derived(() => measured(options.rows(), scale()));
  const text = (amount) => scale().text(amount);
  const bars = (_, row) => {
    const most = largest(rows().flatMap((each) => [each.before, each.after]));
    const bar = (side) => element("i", { style: `width: ${(100 * row[side]) / most}%` });
    return element("div", { className: "pair" }, ...SIDES.map(bar));
  };
  new Table(name, {
    ...options,
    columns: [
      ...labels,
      ...SIDES.map((side) => numberColumn(side, "", (row) => row[side], text)),
      numberColumn(
        "change",
        "It sorts by its size, whether up or down",
        (row) => Math.abs(changeIn(row)),
        (_, row) => judged(row, signed(changeIn(row), text)),
      ),
      numberColumn(
        "relative",
        "The change as a share of the figure before",
        (row) => changeIn(row) && Math.min(changeIn(row) / row.before, Number.MAX_VALUE),
        (_, row) => judged(row, relativeChange(row)),
      ),
      ...(withBars ? [{ heading: "before, after", show: bars }] : []),
    ],
    rows,
    sort: "-change",
    total: totalOfChanges,
    summary(matching) {
      const total = totalOfChanges(matching);
      const [before, after] = SIDES.map((side) => text(total[side] ?? 0));
      return `In ${scale().name}: ${before} before and ${after} after (${relativeChange(total) || "no change"})`;
    },
    csv: (row) => ({ ...row, change: changeIn(row), unit: scale().name }),
  });
}

/** The buttons that choose a table's figure, and their setting. The critical path hides a pipeline's ops. */
function measureOf(name, rows, more = {}) {
  const hasSlack = rows.some((row) => row.sides.some((side) => side.busy !== side.cycles));
  const times = hasSlack ? { busy: "All its time", cycles: "Time on the critical path" } : { cycles: "Time" };
  const labels = { ...times, ...more };
  const measure = choiceSetting(`${name}.measure`, Object.keys(labels));
  const options = Object.entries(labels).map(([value, label]) => ({ value, label }));
  if (options.length > 1) buttons(`${name}-measure`, measure, () => options);
  return measure;
}
