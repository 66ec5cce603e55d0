// The chosen tile or IPU, A, beside another, B.

const compared = choiceSetting("compare", IPUS > 1 ? ["tiles", "ipus"] : ["tiles"]);
const nextIpu = () => (chosenIpu.get() + 1) % IPUS;
/** At first, the next IPU's fullest tile, or the emptiest of the same IPU. */
const otherTile = indexSetting("compare.tile", TILES, () => {
  const ipu = otherIpu.get();
  return ipu === chosenIpu.get() ? PEAKS[ipu].indexOf(Math.min(...PEAKS[ipu])) : fullestTile(ipu);
});
const otherMoment = indexSetting(
  "compare.step",
  () => otherContents().moments.length,
  () => otherContents().peakPosition,
);
const otherIpu = ipuSetting("compare.ipu", nextIpu);
const otherContents = derived(() => contentsOf(otherIpu.get(), otherTile.get()));

const SIDES = [
  { id: "compare-a", ipu: chosenIpu, tile: chosenTile, moment: chosenMoment, contents: chosenContents },
  {
    id: "compare-b",
    ipu: resetting(otherIpu, otherTile, otherMoment),
    tile: resetting(otherTile, otherMoment),
    moment: otherMoment,
    contents: otherContents,
  },
];
const comparesTiles = () => compared.get() === "tiles";

/** What one run asks of some of an IPU's tiles. */
function workFigures(ipu, tiles) {
  const total = (counts) => sum(tiles, (tile) => counts[ipu * SHARDS][tile]);
  return [
    ["compute cycles", total(profile.tiles.compute_cycles)],
    ["bytes received", total(profile.tiles.received_bytes)],
    ["bytes sent", total(profile.tiles.sent_bytes)],
  ];
}

function tileFigures({ ipu, tile, peakBytes }) {
  const categories = [...layersByIpu[ipu]()].map(([name, layer]) => [name, layer[tile]]);
  return new Map([["bytes needed", peakBytes], ...categories, ...workFigures(ipu, [tile])]);
}

function ipuFigures({ ipu }) {
  const peaks = PEAKS[ipu];
  return new Map([
    ["bytes needed", sum(peaks)],
    ...[...layersByIpu[ipu]()].map(([name, layer]) => [name, sum(layer)]),
    ["bytes on the fullest tile", largest(peaks)],
    ["tiles over the limit", peaks.filter((bytes) => bytes > LIMIT).length],
    ["busy cycles", profile.cycles.total - IDLE[ipu]],
    ["idle cycles", IDLE[ipu]],
    ...workFigures(ipu, range(TILES)).map(([name, count]) => [`${name}, over all tiles`, count]),
  ]);
}

/** The categories come under the bytes that they add up to. */
function comparedFigures() {
  const [a, b] = SIDES.map((side) => (comparesTiles() ? tileFigures : ipuFigures)(side.contents()));
  const [whole, ...rest] = [...a.keys()].filter((name) => !CATEGORY_COLOURS.has(name));
  const categories = [...CATEGORY_COLOURS.keys()].filter((name) => a.get(name) || b.get(name));
  return [whole, ...categories, ...rest].map((name) => ({ name, a: a.get(name) ?? 0, b: b.get(name) ?? 0 }));
}

/** Those that each tile holds at its peak, or all that each IPU holds. */
function comparedVariables() {
  const rows = new Map();
  SIDES.forEach((side, n) => {
    for (const x of comparesTiles() ? side.contents().atPeak : heldOn(side.ipu.get())) {
      if (!rows.has(x.number)) rows.set(x.number, { ...HOLDINGS[x.number], a: 0, b: 0 });
      rows.get(x.number)["ab"[n]] = x.bytes;
    }
  });
  return [...rows.values()];
}

function sideColumns() {
  const withSign = (text) => (amount) => signed(amount, text);
  return [
    numberColumn("A", "", (x) => x.a),
    numberColumn("B", "", (x) => x.b),
    numberColumn("difference", "B less A", (x) => x.b - x.a, withSign(commas)),
    numberColumn("change", "", (x) => (x.a ? x.b / x.a - 1 : null), withSign(percent)),
  ];
}

function showSide({ id, ipu, tile, moment, contents }) {
  const menu = $(`${id}-ipu`);
  menu.append(...range(IPUS).map((each) => new Option(ipuName(each), each)));
  bind(menu, { get: ipu.get, set: (text) => ipu.set(Number(text)) });
  bind($(`${id}-tile`), tile);
  follow(() => {
    const peaks = PEAKS[ipu.get()];
    const fullest = `Its fullest tile, ${argmax(peaks)}, needs ${commas(largest(peaks))} bytes.`;
    $(`${id}-peak`).textContent = comparesTiles() ? peakReason(contents()) : fullest;
  });

  // A chart of tiles has a column for each step, and a chart of IPUs one for each tile.
  const usage = derived(() => tileHistory(contents()));
  const column = () => (comparesTiles() ? moment : tile);
  const describe = (n) =>
    comparesTiles() ? describeStep(contents(), usage(), n) : describeTile(ipu.get(), n);
  const need = (side) => (comparesTiles() ? side.contents().peakBytes : largest(PEAKS[side.ipu.get()]));
  const chart = new Chart(`${id}-chart`, {
    label: "Memory by category, on the same scale as the other side",
    draw() {
      const tallest = largest(SIDES.map(need));
      if (comparesTiles()) drawTileHistory(chart, ipu.get(), usage(), tallest);
      else drawTiles(chart, ipu.get(), tallest);
      chart.marker(column().get() + 0.5);
    },
    describe: (x) => describe(chart.tallest(x)),
    pick: (x) => column().set(chart.tallest(x)),
    cursor: {
      setting: { get: () => column().get(), count: () => column().count() },
      move: (n) => column().adjust(n),
      describe,
    },
  });
}

views.push(() => {
  const options = [
    { value: "tiles", label: "Two tiles" },
    { value: "ipus", label: "Two IPUs" },
  ];
  buttons("compare-what", compared, () => (IPUS > 1 ? options : []));
  follow(() => ($("compare").dataset.compared = compared.get()));
  SIDES.forEach(showSide);
  follow(() => {
    const drawn = ({ ipu, contents }) =>
      comparesTiles()
        ? [...contents().held.map((x) => x.category), GAPS]
        : [...layersByIpu[ipu.get()]().keys()];
    categoryLegend("compare-legend", SIDES.flatMap(drawn));
  });
  const withSwatch = (name) => [CATEGORY_COLOURS.has(name) ? swatch(CATEGORY_COLOURS.get(name)) : null, name];
  new Table("figures", {
    label: "The figures of both sides",
    columns: [{ heading: "figure", value: (x) => x.name, show: withSwatch }, ...sideColumns()],
    rows: comparedFigures,
    csv: true,
  });
  const most = (rows, side) => mostLive(rows.map((x) => ({ ...x, bytes: x[side] })));
  new Table("differences", {
    label: "The variables of both sides",
    columns: [variableColumn, ...sideColumns()],
    rows: comparedVariables,
    sort: "-A",
    filter: variableFilter,
    groupings: variableGroupings,
    total: (rows) => ({ a: most(rows, "a"), b: most(rows, "b"), swatch: categorySwatch(rows) }),
    csv: true,
  });
});
