// Tables of variables: what is live at one step, and all of them, searched and totalled.

const VARIABLE_MODULES = [...new Set(variables.map((x) => x.module))].filter(Boolean);

const variableFilter = {
  placeholder: `Search by ${VARIABLE_MODULES.length ? "module, " : ""}name or category`,
  text: (x) => [x.name, x.module, x.category],
  module: (x) => x.module ?? "",
  modules: VARIABLE_MODULES,
};
const variableGroupings = {
  category: (x) => x.category,
  ...(VARIABLE_MODULES.length && BY_MODULE),
  cause: (x) => x.cause,
  [UNGROUPED]: null,
};

const categorySwatch = (held) =>
  held.every((x) => x.category === held[0].category) ? swatch(CATEGORY_COLOURS.get(held[0].category)) : null;
/** It is hidden unless the table is of one tile. */
const tileColumn = (column) => ({ ...column, className: "number of-tile" });
const addressColumn = tileColumn({ heading: "address", value: (x) => x.address, show: hex });

function aboutVariable(x) {
  const about = [x.type, x.module && `in ${x.module}`, x.cause !== x.name && x.cause];
  return [...about, x.interleaved && "interleaved"].filter(Boolean).join(", ");
}

const variableName = nameColumn("variable", (x) => [aboutVariable(x)]);
const variableColumn = {
  ...variableName,
  show: (name, x) => [categorySwatch([x]), ...variableName.show(name, x)],
};

/** `rows()` are all live together, so their bytes add up. */
function liveTable(name, label, rows) {
  const whole = derived(() => bytesOf(rows()));
  new Table(name, {
    label,
    columns: [
      variableColumn,
      numberColumn("bytes", "", (x) => x.bytes),
      shareColumn("share", "", (x) => x.bytes / whole()),
      addressColumn,
    ],
    rows,
    sort: "-bytes",
    groupings: variableGroupings,
    total: (held) => ({ bytes: bytesOf(held), swatch: categorySwatch(held) }),
    plainSingles: true,
    csv: true,
  });
}

function showPeakTable() {
  const rows = () => withGaps(chosenContents().atPeak, chosenContents().peakBytes);
  liveTable("peak", "What the tile holds at its peak", rows);
}

function showVariables() {
  const scope = choiceSetting("variables.scope", ["model", "ipu", "tile"]);
  const rowsIn = {
    model: () => range(IPUS).flatMap((ipu) => heldOn(ipu).map((x) => ({ ...x, bytes: x.bytes * SHARDS }))),
    ipu: () => heldOn(chosenIpu.get()),
    tile() {
      const { held, peakMoment } = chosenContents();
      return held.map((x) => ({ ...x, atPeak: isLive(x, peakMoment) ? x.bytes : 0 }));
    },
  };
  const ipuNumberOf = ({ ipu }) => (ipu === undefined ? null : ipu * SHARDS);
  const alwaysLive = (held) => bytesOf(held.filter((x) => x.always_live));
  buttons("variables-scope", scope, () => [
    { value: "model", label: profile.replicas > 1 ? "One replica" : "Whole model" },
    ...(IPUS * SHARDS > 1 ? [{ value: "ipu", label: `IPU ${chosenIpu.get() * SHARDS}` }] : []),
    { value: "tile", label: `Tile ${chosenTile.get()}` },
  ]);
  $("variables-modules").hidden = VARIABLE_MODULES.length > 0;
  follow(() => ($("variables-table").dataset.scope = scope.get()));
  new Table("variables", {
    label: "Variables",
    columns: [
      variableColumn,
      ...(IPUS > 1 ? [wordColumn("IPU", ipuNumberOf)] : []),
      numberColumn("bytes", "For a group, the most that is live at one time", (x) => x.bytes),
      numberColumn("always live", "The part that is always live", (x) => x.alwaysLive ?? alwaysLive([x])),
      tileColumn(numberColumn("at the peak", "The part that is live at the tile's peak", (x) => x.atPeak)),
      addressColumn,
    ],
    rows: () => rowsIn[scope.get()]().filter((x) => x.category !== CODE),
    sort: "-bytes",
    filter: variableFilter,
    groupings: variableGroupings,
    total: (held) => ({
      bytes: mostLive(held),
      alwaysLive: alwaysLive(held),
      atPeak: scope.get() === "tile" ? sum(held, (x) => x.atPeak) : null,
      swatch: categorySwatch(held),
    }),
    summary(held) {
      const most = mostLive(held);
      const count = counted(new Set(held.map((x) => x.number)).size, "variable");
      return `${count}: at most ${commas(most)} bytes (${size(most)}) at one time`;
    },
    csv: true,
  });
}

views.push(showPeakTable, showVariables);
