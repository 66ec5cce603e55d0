// Every tile's memory, and one tile's variables at their addresses.

const FAR_BELOW = 4; // a chart leaves out a limit that is so many times its tallest column

const hex = (address) => `0x${address.toString(16).padStart(5, "0")}`;
const categoryLegend = (id, names) =>
  legend(
    id,
    [...CATEGORY_COLOURS].filter(([name]) => names.includes(name)),
  );
const programAxis = (ipu) => `position in the program (steps${IPUS > 1 ? ` of ${ipuName(ipu)}` : ""})`;

/** Columns by category, against a limit. The scale has room for `tallest`. */
function drawLayers(chart, layers, { tallest, limit, across, up }) {
  const hasLimit = limit < FAR_BELOW * tallest;
  const [series, names] = [[...layers.values()], [...layers.keys()]];
  chart.domain(0, series[0].length, 0, 1.1 * Math.max(tallest, hasLimit ? limit : 1));
  chart.yAxis(up, byteUnit(chart.yHigh / 4));
  chart.columns(
    series,
    names.map((name) => CATEGORY_COLOURS.get(name)),
  );
  chart.xAxis(across);
  if (hasLimit) chart.limit(limit, `limit ${size(limit)}`);
  else chart.text(`limit ${size(limit)} ↑`, chart.left + chart.width - 4, chart.top + 4, "right", BAD);
}

function drawTiles(chart, ipu, tallest) {
  const across = `tile number on ${ipuName(ipu)}`;
  drawLayers(chart, layersByIpu[ipu](), { tallest, limit: LIMIT, across, up: "memory" });
}

function describeTile(ipu, tile) {
  const bytes = PEAKS[ipu][tile];
  return [
    `Tile ${tile}: ${commas(bytes)} bytes, ${percent(bytes, LIMIT)} of the limit`,
    ...[...layersByIpu[ipu]()].reverse().map(([name, layer]) => `${name}: ${size(layer[tile])}`),
  ].join("\n");
}

const tileCursor = { setting: chosenTile, describe: (tile) => describeTile(chosenIpu.get(), tile) };

function showTileBars() {
  const bars = new Chart("memory-chart", {
    label: "The memory of each tile at its peak, by category",
    draw(chart) {
      drawTiles(chart, chosenIpu.get(), profile.worst_tile.peak_bytes);
      chart.marker(chosenTile.get() + 0.5);
    },
    describe: (x) => tileCursor.describe(bars.tallest(x)),
    pick: (x) => chosenTile.set(bars.tallest(x)),
    cursor: tileCursor,
  });
  follow(() => categoryLegend("memory-legend", [...layersByIpu[chosenIpu.get()]().keys()]));
}

function showTileMap() {
  const across = Math.ceil(Math.sqrt(TILES * 1.43)); // which makes the cells about square
  const down = Math.ceil(TILES / across);
  const onTile = (act) => (x, y) => {
    const tile = Math.floor(y) * across + Math.floor(x);
    return tile < TILES && act(tile);
  };
  const shade = (share) => tint("var(--accent)", 0.12 + 0.88 * share);
  const peaks = () => PEAKS[chosenIpu.get()];
  const bounds = () => [Math.min(...peaks(), LIMIT), Math.min(largest(peaks()), LIMIT)];
  new Chart("memory-map", {
    label: "A map of how full each tile is",
    margins: { left: 2, right: 2, bottom: 22 },
    draw(chart) {
      chart.domain(0, across, down, 0);
      const [least, most] = bounds();
      const extent = [chart.width / across - 1, chart.height / down - 1];
      const cell = (tile) => [chart.x(tile % across), chart.y(Math.floor(tile / across)), ...extent];
      peaks().forEach((bytes, tile) =>
        chart.box(...cell(tile), bytes > LIMIT ? BAD : shade((bytes - least) / (most - least || 1))),
      );
      chart.outline(...cell(chosenTile.get()));
      const [middle, bottom] = [chart.left + chart.width / 2, chart.top + chart.height];
      chart.text(`tiles in order, ${across} to a row`, middle, bottom + 14, "center");
    },
    describe: onTile(tileCursor.describe),
    pick: onTile(chosenTile.set),
    cursor: { ...tileCursor, across },
  });
  follow(() => {
    const [least, most] = bounds().map(size);
    const style = `background: linear-gradient(90deg, ${shade(0)}, ${shade(1)})`;
    const over = peaks().filter((bytes) => bytes > LIMIT).length;
    $("memory-scale").replaceChildren(
      over < TILES ? element("span", {}, least, element("i", { className: "ramp", style }), most) : "",
      over ? element("span", {}, swatch(BAD), `${commas(over)} over the limit`) : "",
    );
  });
}

/**
 * Where each of a tile's variables is drawn. An interleaved one has a box for each step, since it is lowered by
 * what is free at that step. So the outline of all the boxes is the highest address in use.
 */
function addressBoxes(contents) {
  const highest = highestAddresses(contents);
  return contents.held.flatMap((x, index) => {
    const [start, stop] = lifeIn(contents.moments, x);
    const box = (start, stop, low) => ({ index, start, stop, low, high: low + x.bytes });
    const lowered = (n) => box(n, n + 1, x.address - contents.peakBytes + highest[n]);
    return x.interleaved ? range(stop - start).map((n) => lowered(start + n)) : box(start, stop, x.address);
  });
}

function showAddresses() {
  const boxes = derived(() => addressBoxes(chosenContents()));
  const describe = (index) => {
    const x = chosenContents().held[index];
    return `${x.name}\n${x.cause}\n${commas(x.bytes)} bytes at ${hex(x.address)}`;
  };
  const onVariable = (act) => (x, y) => {
    const found = boxes().find((box) => box.start <= x && x < box.stop && box.low <= y && y < box.high);
    return found && act(found.index);
  };
  new Chart("tile-addresses", {
    label: "The tile's variables, by address and lifetime",
    draw(chart) {
      const { ipu, held, moments: own, peakBytes, peakPosition } = chosenContents();
      chart.domain(0, own.length, 0, 1.06 * peakBytes);
      chart.yAxis("address", byteUnit(peakBytes / 4));
      const pixels = ({ start, stop, low, high }) => {
        const [width, height] = [chart.x(stop) - chart.x(start), chart.y(low) - chart.y(high)];
        return [chart.x(start), chart.y(high), Math.max(width - (width > 4), 0.7), height - (height > 4) / 2];
      };
      const fill = (box) => chart.box(...pixels(box), CATEGORY_COLOURS.get(held[box.index].category));
      boxes().forEach(fill);
      chart.xAxis(programAxis(ipu));
      if (peakBytes > LIMIT) chart.limit(LIMIT, `limit ${size(LIMIT)}`);
      chart.marker(peakPosition + 0.5);
      const index = chosenVariable.get();
      const chosen = boxes().filter((box) => box.index === index);
      chosen.forEach((box) => chart.outline(...pixels(box)));
      chosen.forEach(fill);
    },
    describe: onVariable(describe),
    pick: onVariable(chosenVariable.set),
    cursor: { setting: chosenVariable, describe },
  });
}

views.push(showTileBars, showTileMap, showAddresses, () => {
  const option = (peaks, ipu) => ({
    value: ipu,
    label: `${ipuName(ipu)} · ${percent(largest(peaks), LIMIT)}`,
    className: largest(peaks) > LIMIT ? "over" : "",
  });
  buttons("memory-ipus", chosenIpu, () => (IPUS > 1 ? PEAKS.map(option) : []));
  bind($("tile-number"), chosenTile);
  follow(() => {
    const { ipu, peakBytes } = chosenContents();
    const needs = `needs ${commas(peakBytes)} bytes, ${percent(peakBytes, LIMIT)} of the limit.`;
    $("tile-title").textContent = `of ${ipuName(ipu)} ${needs}`;
    $("tile-peak").textContent = peakReason(chosenContents());
  });
});
