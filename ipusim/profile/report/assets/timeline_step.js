// The chosen step: where it comes from, why it moves data, and what it asks of each tile.

function stepFacts(step) {
  const phases = PHASES.flatMap((name, n) => (step.cycles[n] ? `${name} ${commas(step.cycles[n])}` : []));
  const touched = step.variables.map((n) => `${variables[n].name} ${variables[n].type}`);
  const facts = {
    op: [named(step.origin), provenance(step.origin)].filter(Boolean).join(", "),
    where: ipuName(...step.ipus) + (step.stage === null ? "" : `, stage ${step.stage}`),
    figures: SHARDS > 1 && `for each of ${SHARDS} shards`,
    cycles: `${commas(step.duration)} (${phases.join(", ")})`,
    runs: `${counted(step.executions, "time")}, ${commas(step.critical_executions)} on the critical path`,
    vertices: step.vertices,
    FLOPs: step.flops && `${commas(step.flops)}, ${percent(step.cycles_at_peak, step.duration)} of peak`,
    tensors: touched.slice(0, 8).join("; ") + (touched.length > 8 ? ` and ${touched.length - 8} more` : ""),
    host: step.host_bytes && size(step.host_bytes),
    "all-reduce": step.reduced_bytes && size(step.reduced_bytes),
  };
  const known = Object.entries(facts).filter(([, text]) => text);
  const moves = table(["why data moves", ">bytes", ">cycles"]);
  moves.body.append(
    ...paged(
      step.moves.toSorted((a, b) => b.bytes - a.bytes),
      (move) => moves.row([move.reason, move.bytes ? commas(move.bytes) : "", commas(move.cycles)]),
    ),
  );
  const list = element(
    "dl",
    {},
    ...known.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]),
  );
  return step.moves.length ? [list, moves.root] : [list];
}

function showStep() {
  if (!steps.length) return;
  const SENT = "#8a4b00";
  let tiles, compute, received, sent, external;
  const describe = (n) =>
    `Tile ${tiles[n] % TILES} of IPU ${Math.floor(tiles[n] / TILES)}\n${commas(compute[n])} compute cycles\n` +
    `${commas(received[n])} bytes received\n${commas(sent[n])} bytes sent` +
    (external[n] ? `\n${commas(external[n])} bytes streamed` : "");
  const axis = () =>
    `tile number ${tiles.length > TILES ? "counted on through" : "on"} ${ipuName(...chosenStep.get().step.ipus)}`;

  const cycles = new Chart("step-cycles", {
    draw(chart) {
      chart.domain(0, tiles.length, 0, 1.05 * largest(compute) || 1);
      chart.yAxis("compute", { scale: 1, name: "cycles" });
      chart.columns([compute], [PHASE_COLOURS[0]]);
      chart.xAxis(axis());
    },
    describe: (x) => describe(cycles.tallest(x)),
  });
  const bytes = new Chart("step-bytes", {
    draw(chart) {
      chart.domain(
        0,
        tiles.length,
        0,
        1.05 * largest(received.map((count, n) => count + sent[n] + external[n])) || 1,
      );
      chart.yAxis("exchange", byteUnit(chart.yHigh / 4));
      chart.columns([received, sent, external], [PHASE_COLOURS[1], SENT, PHASE_COLOURS[4]]);
      chart.xAxis(axis());
    },
    describe: (x) => describe(bytes.tallest(x)),
  });
  legend("step-legend", [
    ["compute", PHASE_COLOURS[0]],
    ["received", PHASE_COLOURS[1]],
    ["sent", SENT],
    ["streamed", PHASE_COLOURS[4]],
  ]);

  const move = (by) =>
    chosenStep.set({
      step: steps[clamp(chosenStep.get().step.number + by, 0, steps.length - 1)],
      reveal: true,
    });
  $("step-previous").onclick = () => move(-1);
  $("step-next").onclick = () => move(1);
  chosenStep.watch(() => {
    const { step } = chosenStep.get();
    tiles = step.ipus.flatMap((ipu) => range(TILES).map((tile) => ipu * TILES + tile));
    const rows = [step.compute_row, step.received_row, step.sent_row, step.external_row];
    [compute, received, sent, external] = rows.map((row) => tiles.map(stepRows[row].at));
    $("step-title").textContent = `Step ${step.name} (${step.kind})`;
    $("step-facts").replaceChildren(...stepFacts(step));
    cycles.draw();
    bytes.draw();
  });
}

views.push(showStep);
