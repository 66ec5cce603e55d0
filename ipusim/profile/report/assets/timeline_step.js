// The chosen step: where it comes from, why it moves data, and what it asks of each tile.

const MOST_TENSORS = 6;
const chosenStep = () => stepOf(chosenRoute());

function stepFacts(route) {
  const step = stepOf(route);
  const { module, line } = opOf.get(step.key);
  const executions = executionsOf(step);
  const touched = step.variables.map((n) => `${variables[n].name} ${variables[n].type}`);
  const unlisted = touched.length > MOST_TENSORS ? ` and ${touched.length - MOST_TENSORS} more` : "";
  const help = element("a", { href: "#ops?ops-plans=true" }, "How to read a plan");
  const facts = {
    op: [named(step.origin), provenance(step.origin)].filter(Boolean).join(", "),
    module: [module, line].filter(Boolean).join(", at "),
    where: [ipuName(...step.ipus), routeName(route)].filter(Boolean).join(", "),
    figures: SHARDS > 1 && `for each of ${SHARDS} shards`,
    starts: `at cycle ${commas(route.at(-1).start)}`,
    cycles: `${commas(step.duration)} (${byPhase(step.cycles)})`,
    execution:
      `${commas(executions.numberOf(route) + 1)} of ${commas(executions.count)}, ` +
      `with ${commas(step.critical_executions)} on the critical path`,
    vertices: step.vertices,
    plan: step.plan && (step.flops ? [step.plan, " · ", help] : step.plan),
    FLOPs: step.flops && `${commas(step.flops)}, ${percent(step.cycles_at_peak, step.duration)} of peak`,
    tensors: touched.slice(0, MOST_TENSORS).join("; ") + unlisted,
    [isRemote(step) ? STREAMING : "host"]: step.host_bytes && size(step.host_bytes),
    "all-reduce": step.reduced_bytes && size(step.reduced_bytes),
  };
  return Object.entries(facts)
    .filter(([, text]) => text)
    .flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, ...[text].flat())]);
}

function showStepTiles() {
  const counts = derived(() => {
    const step = chosenStep();
    const tiles = step.ipus.flatMap((ipu) => range(TILES).map((tile) => ipu * TILES + tile));
    const rows = [step.compute_row, step.received_row, step.sent_row, step.external_row];
    const [compute, received, sent, streamed] = rows.map((row) => tiles.map(stepRows[row].at));
    return { tiles, compute, received, sent, streamed };
  });
  const colours = {
    compute: "var(--compute)",
    received: "var(--exchange)",
    sent: "var(--sent)",
    streamed: "var(--host)",
  };
  const tile = indexSetting(
    "step.tile",
    () => counts().tiles.length,
    () => argmax(counts().compute),
  );

  function describe(n) {
    const { tiles, compute, received, sent, streamed } = counts();
    return [
      `Tile ${tiles[n] % TILES} of ${ipuName(Math.floor(tiles[n] / TILES))}`,
      `${commas(compute[n])} compute cycles`,
      `${commas(received[n])} bytes received`,
      `${commas(sent[n])} bytes sent`,
      ...(streamed[n] ? [`${commas(streamed[n])} bytes streamed`] : []),
    ].join("\n");
  }

  function tileChart(id, title, names, unitOf) {
    const chart = new Chart(id, {
      label: `The step's ${title} on each tile`,
      draw() {
        const [{ tiles }, { ipus }] = [counts(), chosenStep()];
        const layers = names.map((name) => counts()[name]);
        const most = largest(tiles.map((_, n) => sum(layers, (layer) => layer[n])));
        chart.domain(0, tiles.length, 0, 1.05 * most || 1);
        chart.yAxis(title, unitOf(most / 4));
        chart.columns(
          layers,
          names.map((name) => colours[name]),
        );
        chart.xAxis(`tile number ${ipus.length > 1 ? "counted on through" : "on"} ${ipuName(...ipus)}`);
        chart.marker(tile.get() + 0.5);
      },
      describe: (x) => describe(chart.tallest(x)),
      pick: (x) => tile.set(chart.tallest(x)),
      cursor: { setting: tile, describe },
    });
  }

  tileChart("step-cycles", "compute", ["compute"], () => ({ scale: 1, name: "cycles" }));
  tileChart("step-bytes", "exchange", ["received", "sent", "streamed"], byteUnit);
  legend("step-legend", Object.entries(colours));
}

views.push(() => {
  if (!steps.length) return;
  follow(() => {
    const step = chosenStep();
    $("step-title").textContent = `Step ${step.name} (${step.kind})`;
    $("step-facts").replaceChildren(...stepFacts(chosenRoute()));
    $("round-previous").hidden = $("round-next").hidden = step.executions < 2;
    $("step-moves-table").hidden = !step.moves.length;
  });
  new Table("step-moves", {
    label: "The data that the step moves",
    columns: [
      { heading: "why data moves", value: (move) => move.reason },
      numberColumn("bytes", "", (move) => move.bytes || null),
      numberColumn("cycles", "", (move) => move.cycles),
    ],
    rows: () => chosenStep().moves,
    sort: "-bytes",
  });
  showStepTiles();
});
