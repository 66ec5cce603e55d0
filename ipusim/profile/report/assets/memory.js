// Every tile's memory, and one tile's variables at their addresses.

const CODE = "code and stack";
const CATEGORY_COLOURS = new Map([
  [CODE, "#7b8698"],
  ["weights", "#3b74d9"],
  ["model state", "#2b4f94"],
  ["optimiser state", "#8fb4f0"],
  ["stashes", "#9a5bd0"],
  ["I/O buffers", "#d9739b"],
  ["other always-live", "#c9a8e8"],
  ["temporaries", "#21a593"],
  ["weights loaded from streaming memory", "#a9c8f0"],
  ["state loaded from streaming memory", "#8fd9c9"],
  ["exchange buffers", "#f0a030"],
  ["gaps", "#b9c1cf"],
]);

const chosenTile = selection({ ipu: profile.worst_tile.ipu / SHARDS, tile: profile.worst_tile.tile });

const isLive = (variable, moment) => variable.first <= moment && moment <= variable.last;
const programAxis = () =>
  `position in the program (steps${IPUS > 1 ? ` of ${ipuName(chosenTile.get().ipu)}` : ""})`;
const variablesOn = (ipu) => variables.filter((x) => memoryRows[x.bytes_row].on(ipu).length);

/** The bytes of these variables that are live at each moment. */
function liveBytes(some, bytesOf) {
  const live = new Float64Array(moments.length + 1);
  for (const variable of some) {
    const bytes = bytesOf(variable);
    live[variable.first] += bytes;
    live[variable.last + 1] -= bytes;
  }
  for (let moment = 1; moment < live.length; moment++) live[moment] += live[moment - 1];
  return live.subarray(0, moments.length);
}

/** For each category, its bytes on each tile at that tile's peak. */
function categoriesOn(ipu) {
  const layers = new Map([...CATEGORY_COLOURS.keys()].map((name) => [name, new Float64Array(TILES)]));
  const here = variablesOn(ipu);
  const temporaries = here.filter((x) => !x.always_live);
  const liveAt = new Map();
  for (let tile = 0; tile < TILES; tile++) {
    const sizes = memoryRows.map((row) => row.at(ipu * TILES + tile));
    const peak = argmax(liveBytes(temporaries, (x) => sizes[x.bytes_row]));
    if (!liveAt.has(peak))
      liveAt.set(
        peak,
        here.filter((x) => isLive(x, peak)),
      );
    layers.get(CODE)[tile] = sum(Object.values(memory.reserved_rows), (row) => sizes[row]);
    for (const x of liveAt.get(peak)) layers.get(x.category)[tile] += sizes[x.bytes_row];
    layers.get("gaps")[tile] =
      PEAKS[ipu][tile] - sum([...layers.values()], (x) => x[tile]);
  }
  return new Map([...layers].filter(([, layer]) => layer.some(Boolean)));
}

/** The code and the variables, in the order of the profile, each with the bytes that `measure` finds in its row. */
function holdings(measure) {
  const code = { cause: CODE, category: CODE, always_live: true, first: 0, last: moments.length - 1 };
  const reserved = Object.entries(memory.reserved_rows).map(([name, bytes_row]) => ({
    ...code,
    name,
    bytes_row,
  }));
  return [...reserved, ...variables].map((x) => ({ ...x, bytes: measure(memoryRows[x.bytes_row]) }));
}

function contentsOf(ipu, tile) {
  const number = ipu * TILES + tile;
  const held = holdings((row) => row.at(number));
  const stacked = held.length - placement.offset_rows.length;
  let top = 0;
  for (const x of held.slice(0, stacked)) x.address = (top += x.bytes) - x.bytes;
  placement.offset_rows.forEach((row, n) => (held[stacked + n].address = top + offsetRows[row].at(number)));
  return held.filter((x) => x.bytes);
}

/** Small ones with one cause are one line, which opens. */
function variableTable(held, whole, withAddresses) {
  const view = table(["variable", ">bytes", ">share", ...(withAddresses ? [">address"] : [])]);
  const figures = (bytes, address) => [
    commas(bytes),
    percent(bytes, whole),
    ...(withAddresses ? [address] : []),
  ];
  const line = (x, className) => {
    const about = [
      x.type,
      x.origin?.name && (x.name.includes(x.origin.name) ? x.origin.type : named(x.origin)),
      x.interleaved && "interleaved, above the free memory",
    ]
      .filter(Boolean)
      .join(", ");
    const name = [
      className ? null : swatch(CATEGORY_COLOURS.get(x.category)),
      x.name,
      " ",
      element("small", {}, about),
    ];
    const address = withAddresses ? `0x${x.address.toString(16).padStart(5, "0")}` : "";
    return view.row([name, ...figures(x.bytes, address)], { className, title: x.cause });
  };
  const bySize = held.toSorted((a, b) => b.bytes - a.bytes);
  const groups = [...groupBy(bySize, (x) => (x.bytes >= whole / 10 ? x : x.cause)).values()];
  const bytesOf = (members) => sum(members, (x) => x.bytes);
  for (const members of groups.sort((a, b) => bytesOf(b) - bytesOf(a))) {
    const [{ cause, category }] = members;
    const name = [
      swatch(CATEGORY_COLOURS.get(category)),
      cause,
      " ",
      element("small", {}, `×\u00a0${commas(members.length)}`),
    ];
    const head = view.row([name, ...figures(bytesOf(members), "")]);
    view.body.append(
      ...(members.length > 1 ? expandable(head, members, (x) => line(x, "member")) : [line(members[0], "")]),
    );
  }
  return view.root;
}

function showMemory() {
  const cached = [];
  const layers = () => (cached[chosenTile.get().ipu] ??= categoriesOn(chosenTile.get().ipu));
  const peaks = () => PEAKS[chosenTile.get().ipu];
  const choose = (tile) => tile < TILES && chosenTile.set({ ipu: chosenTile.get().ipu, tile });
  const describe = (tile) =>
    tile < TILES &&
    [
      `Tile ${tile}: ${commas(peaks()[tile])} bytes, ${percent(peaks()[tile], LIMIT)} of the limit`,
      ...[...layers()].reverse().map(([name, layer]) => `${name}: ${size(layer[tile])}`),
    ].join("\n");

  const bars = new Chart("memory-chart", {
    draw(chart) {
      chart.domain(0, TILES, 0, 1.1 * Math.max(LIMIT, profile.worst_tile.peak_bytes));
      chart.yAxis("memory", byteUnit(chart.yHigh / 4));
      chart.columns(
        [...layers().values()],
        [...layers().keys()].map((name) => CATEGORY_COLOURS.get(name)),
      );
      chart.xAxis(`tile number on ${ipuName(chosenTile.get().ipu)}`);
      chart.limit(LIMIT, `limit ${size(LIMIT)}`);
      chart.marker(chosenTile.get().tile + 0.5);
    },
    describe: (x) => describe(bars.tallest(x)),
    pick: (x) => choose(bars.tallest(x)),
  });

  const across = Math.ceil(Math.sqrt(TILES * 1.43));
  const down = Math.ceil(TILES / across);
  const tileAt = (x, y) => Math.floor(y) * across + Math.floor(x);
  const shade = (share) => `hsl(218 68% ${92 - 64 * share}%)`;
  const map = new Chart("memory-map", {
    margins: { left: 2, right: 2, bottom: 22 },
    draw(chart) {
      chart.domain(0, across, down, 0);
      const least = Math.min(...peaks(), LIMIT);
      const most = Math.min(largest(peaks()), LIMIT);
      const [width, height] = [chart.width / across, chart.height / down];
      const cell = (tile) => [
        chart.x(tile % across),
        chart.y(Math.floor(tile / across)),
        width - 1,
        height - 1,
      ];
      peaks().forEach((bytes, tile) =>
        chart.box(...cell(tile), bytes > LIMIT ? BAD : shade((bytes - least) / (most - least || 1))),
      );
      chart.outline(...cell(chosenTile.get().tile));
      chart.text(
        `tiles in order, ${across} to a row`,
        chart.left + chart.width / 2,
        chart.top + chart.height + 14,
        "center",
      );
      const ramp = element("i", {
        className: "ramp",
        style: `background: linear-gradient(90deg, ${shade(0)}, ${shade(1)})`,
      });
      const over = peaks().filter((bytes) => bytes > LIMIT).length;
      $("memory-scale").replaceChildren(
        over < TILES ? element("span", {}, size(least), ramp, size(most)) : "",
        over ? element("span", {}, swatch(BAD), `${commas(over)} over the limit`) : "",
      );
    },
    describe: (x, y) => describe(tileAt(x, y)),
    pick: (x, y) => choose(tileAt(x, y)),
  });

  $("tile-number").max = TILES - 1;
  $("tile-number").onchange = (event) =>
    choose(clamp(Math.floor(event.target.valueAsNumber) || 0, 0, TILES - 1));
  chosenTile.watch(() => {
    const all = PEAKS;
    const labels = all.map((each, ipu) => `${ipuName(ipu)} · ${percent(largest(each), LIMIT)}`);
    choices("memory-ipus", IPUS > 1 ? labels : [], chosenTile.get().ipu, (ipu) =>
      chosenTile.set({ ipu, tile: argmax(all[ipu]) }),
    );
    [...$("memory-ipus").children].forEach((button, ipu) =>
      button.classList.toggle("over", largest(all[ipu]) > LIMIT),
    );
    legend(
      "memory-legend",
      [...layers().keys()].map((name) => [name, CATEGORY_COLOURS.get(name)]),
    );
    bars.draw();
    map.draw();
  });
}

function showTile() {
  let held, peakMoment, peakBytes, shown;
  const position = (moment) => countBefore(shown, (each) => each < moment);
  const addresses = new Chart("tile-addresses", {
    draw(chart) {
      chart.domain(0, shown.length, 0, 1.06 * peakBytes);
      chart.yAxis("address", byteUnit(peakBytes / 4));
      for (const x of held) {
        const [left, top] = [chart.x(position(x.first)), chart.y(x.address + x.bytes)];
        const [width, height] = [chart.x(position(x.last + 1)) - left, chart.y(x.address) - top];
        chart.box(
          left,
          top,
          Math.max(width - (width > 4), 0.7),
          height - (height > 4) / 2,
          CATEGORY_COLOURS.get(x.category),
        );
      }
      chart.xAxis(programAxis());
      if (peakBytes > LIMIT) chart.limit(LIMIT, `limit ${size(LIMIT)}`);
      chart.marker(position(peakMoment) + 0.5);
    },
    describe(place, address) {
      const x = held.find(
        (x) => isLive(x, shown[Math.floor(place)]) && x.address <= address && address < x.address + x.bytes,
      );
      return x && `${x.name}\n${x.cause}\n${commas(x.bytes)} bytes at 0x${x.address.toString(16)}`;
    },
  });
  const list = () => {
    const listed = $("tile-all").checked ? held : held.filter((x) => isLive(x, peakMoment));
    $("tile-variables").replaceChildren(variableTable(listed, peakBytes, true));
  };
  $("tile-all").onchange = list;
  chosenTile.watch(() => {
    const { ipu, tile } = chosenTile.get();
    held = contentsOf(ipu, tile);
    shown = memory.moments_by_ipu[ipu];
    const live = liveBytes(held, (x) => x.bytes);
    peakMoment = argmax(live);
    peakBytes = PEAKS[ipu][tile];
    $("tile-number").value = tile;
    $("tile-title").replaceChildren(
      `of ${ipuName(ipu)} needs ${commas(peakBytes)} bytes, ${percent(peakBytes, LIMIT)} of the limit. `,
      element(
        "span",
        { className: "note" },
        `Gaps between variables take ${size(peakBytes - live[peakMoment])} at its peak.`,
      ),
    );
    addresses.draw();
    list();
  });
}

views.push(showMemory, showTile);
