// What is live at each moment, on the chosen tile or on its whole IPU.

function showLiveness() {
  let wholeIpu = true;
  let held, layers, totals, shown, position;
  const label = (category, members) =>
    members.every((x) => x.always_live) && !category.includes("always")
      ? `${category} (always live)`
      : category;

  const chart = new Chart("liveness-chart", {
    draw() {
      const limit = LIMIT * (wholeIpu ? TILES : 1);
      chart.domain(0, shown.length, 0, 1.08 * largest(totals) || 1);
      chart.yAxis("live memory", byteUnit(chart.yHigh / 4));
      chart.columns(
        [...layers.values()],
        [...layers.keys()].map((name) => CATEGORY_COLOURS.get(name)),
      );
      chart.xAxis(programAxis());
      if (limit < chart.yHigh) chart.limit(limit, `limit ${size(limit)}`);
      chart.marker(position + 0.5);
    },
    describe: (x) =>
      `Step ${commas(chart.tallest(x))}: ${moments[shown[chart.tallest(x)]]}\n${size(totals[chart.tallest(x)])} live`,
    pick: (x) => goTo(chart.tallest(x)),
  });

  function goTo(chosen) {
    position = chosen;
    const moment = shown[position];
    const where = `${totals[position] === largest(totals) ? "the peak, " : ""}step ${commas(position)} (${moments[moment]})`;
    $("liveness-title").textContent = `${commas(totals[position])} bytes are live at ${where}`;
    $("liveness-variables").replaceChildren(
      variableTable(
        held.filter((x) => isLive(x, moment)),
        totals[position],
        false,
      ),
    );
    chart.draw();
  }

  function update() {
    const { ipu, tile } = chosenTile.get();
    choices("liveness-scope", [`Tile ${tile}`, `All of IPU ${ipu * SHARDS}`], Number(wholeIpu), (index) => {
      wholeIpu = Boolean(index);
      update();
    });
    held = holdings((row) => (wholeIpu ? row.total(ipu) : row.at(ipu * TILES + tile))).filter((x) => x.bytes);
    shown = memory.moments_by_ipu[ipu];
    const series = (some) => {
      const live = liveBytes(some, (x) => x.bytes);
      return shown.map((moment) => live[moment]);
    };
    const byCategory = groupBy(held, (x) => x.category);
    const present = [...CATEGORY_COLOURS.keys()].filter((name) => byCategory.has(name));
    layers = new Map(present.map((name) => [name, series(byCategory.get(name))]));
    totals = series(held);
    legend(
      "liveness-legend",
      present.map((name) => [label(name, byCategory.get(name)), CATEGORY_COLOURS.get(name)]),
    );
    goTo(argmax(totals));
  }

  chosenTile.watch(update);
}

views.push(showLiveness);
