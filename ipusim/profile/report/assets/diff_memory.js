// The two profiles' memory: every tile of an IPU of each, and the categories on the fullest.

// A decoder's programs have the same memory, so the main one's serves.
const ipusShown = mainSides.map((side, n) =>
  indexSetting(`${SIDES[n]}.ipu`, side.peak_bytes.length, side.worst_ipu),
);
const peaksShown = (n) => mainSides[n].peak_bytes[ipusShown[n].get()];
const MOST_TILES = largest(mainSides.map((side) => side.peak_bytes[0].length));
const tileShown = indexSetting("tile", MOST_TILES, mainSides[0].worst_tile);

function describeTiles(tile) {
  const [before, after] = SIDES.map((_, n) => peaksShown(n)[tile] ?? null);
  const side = (bytes, n) =>
    bytes === null
      ? `no such tile ${SIDES[n]}`
      : `${commas(bytes)} bytes ${SIDES[n]}, on IPU ${ipusShown[n].get()}`;
  const change = before && after ? `. The change is ${signed(after - before, commas)}` : "";
  return `Tile ${tile}: ${[before, after].map(side).join("; ")}${change}.`;
}

function showTilesOf(side, n) {
  const top = 1.1 * largest(mainSides.flatMap((each) => [each.tile_bytes, ...each.peak_bytes.map(largest)]));
  const option = (peaks, ipu) => ({
    value: ipu,
    label: `IPU ${ipu} · ${size(largest(peaks))}`,
    className: largest(peaks) > side.tile_bytes ? "over" : "",
  });
  buttons(`${SIDES[n]}-ipus`, ipusShown[n], () => side.peak_bytes.map(option));
  new Chart(`${SIDES[n]}-tiles`, {
    label: `The peak of each tile ${SIDES[n]}`,
    draw(chart) {
      const peaks = peaksShown(n);
      const within = peaks.map((bytes) => Math.min(bytes, side.tile_bytes));
      chart.domain(0, peaks.length, 0, top);
      chart.yAxis(SIDES[n], byteUnit(top));
      chart.columns([within, peaks.map((bytes, tile) => bytes - within[tile])], ["var(--compute)", BAD]);
      chart.xAxis("tile");
      chart.limit(side.tile_bytes, `limit, ${size(side.tile_bytes)}`);
      if (tileShown.get() < peaks.length) chart.marker(tileShown.get() + 0.5);
    },
    describe: (x) => describeTiles(Math.floor(x)),
    pick: (x) => tileShown.set(Math.floor(x)),
    cursor: { setting: tileShown, describe: describeTiles },
  });
}

views.push(() => {
  mainSides.forEach(showTilesOf);
  follow(() => ($("tile-change").textContent = describeTiles(tileShown.get())));
  changeTable("categories", {
    label: "Bytes by category",
    labels: [nameColumn("category")],
    rows: () => shown().categories,
    scale: () => ({ field: "bytes", name: "bytes", factor: () => 1, text: commas }),
    withBars: true,
  });
});
