// The memory in use at each step, on the chosen tile or on its whole IPU.

/** An IPU's tiles have their gaps in different places, so it has only live bytes. */
function ipuHistory(ipu) {
  const [held, own] = [heldOn(ipu), memory.moments_by_ipu[ipu]];
  return { held, live: liveBytes(held, own), layers: layersOver(held, own) };
}

function drawTileHistory(chart, ipu, { layers }, tallest) {
  drawLayers(chart, layers, { tallest, limit: LIMIT, across: programAxis(ipu), up: "highest address" });
}

/** The step at a position among its IPU's, and what is in use there. */
function describeStep({ ipu, tile, peakPosition, moments: own }, { live, highest }, position) {
  const peak = position === peakPosition ? `, the peak of tile ${tile}` : "";
  const step = `Step ${commas(position)}${peak}: ${moments[own[position]]}`;
  if (!highest) return `${step}\n${commas(live[position])} bytes are live on IPU ${ipu * SHARDS}.`;
  const [address, gaps] = [highest[position], highest[position] - live[position]];
  const over = address > LIMIT ? `, ${commas(address - LIMIT)} over the limit` : "";
  const parts = `${commas(live[position])} are live and ${commas(gaps)} are gaps`;
  return `${step}\nThe highest address in use is ${commas(address)} bytes${over}: ${parts}.`;
}

views.push(() => {
  const scope = choiceSetting("liveness.scope", ["tile", "ipu"]);
  const usage = derived(() =>
    scope.get() === "tile" ? tileHistory(chosenContents()) : ipuHistory(chosenIpu.get()),
  );
  const describe = (position) => describeStep(chosenContents(), usage(), position);
  buttons("liveness-scope", scope, () => [
    { value: "tile", label: `Tile ${chosenTile.get()}` },
    { value: "ipu", label: `All of IPU ${chosenIpu.get() * SHARDS}` },
  ]);
  $("liveness-peak").onclick = chosenMoment.reset;
  const chart = new Chart("liveness-chart", {
    label: "The memory in use at each step, by category",
    draw() {
      const [{ ipu, peakBytes }, { layers, live, highest }] = [chosenContents(), usage()];
      const whole = { tallest: largest(live), limit: LIMIT * TILES, across: programAxis(ipu), up: "live" };
      if (highest) drawTileHistory(chart, ipu, usage(), peakBytes);
      else drawLayers(chart, layers, whole);
      chart.marker(chosenMoment.get() + 0.5);
    },
    describe: (x) => describe(chart.tallest(x)),
    pick: (x) => chosenMoment.set(chart.tallest(x)),
    cursor: { setting: chosenMoment, describe },
  });
  follow(() => categoryLegend("liveness-legend", [...usage().layers.keys()]));
  follow(() => ($("liveness-title").textContent = describe(chosenMoment.get())));
  follow(() => ($("live-table").dataset.scope = scope.get()));
  liveTable("live", "What is live at the chosen step", () => {
    const [{ held, highest }, position] = [usage(), chosenMoment.get()];
    const moment = chosenContents().moments[position];
    const live = held.filter((x) => isLive(x, moment));
    return highest ? withGaps(live, highest[position]) : live;
  });
});
