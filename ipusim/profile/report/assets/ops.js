// The table of operations.

const heldByOrigin = once(() => groupBy(range(IPUS).flatMap(heldOn), (x) => x.origin && originKey(x.origin)));

/** A group's figures. Shares are weighted as they are within an op. */
function totalOfOps(ops) {
  const added = ["cycles", "busy_cycles", "flops", "received_bytes", "always_live_bytes"];
  const computing = ops.filter((op) => op.tile_balance !== null);
  const mean = (some, field) =>
    sum(some, (op) => op[field] * op.busy_cycles) / (sum(some, (op) => op.busy_cycles) || 1);
  return {
    ...Object.fromEntries(added.map((field) => [field, sum(ops, (op) => op[field])])),
    steps: ops.flatMap((op) => op.steps),
    memory_bytes: SHARDS * mostLive(ops.flatMap((op) => heldByOrigin().get(op.key) ?? [])),
    peak_share: mean(ops, "peak_share"),
    tile_balance: computing.length ? mean(computing, "tile_balance") : null,
  };
}

function phaseBar({ steps }) {
  const cycles = PHASES.map((_, phase) => sum(steps, (step) => step.executions * step.cycles[phase]));
  const parts = cycles.map((count, n) =>
    element("i", { style: `flex: ${count} 0; background: ${PHASE_COLOURS[n]}` }),
  );
  return element("div", { className: "bar", role: "img", title: byPhase(cycles) }, ...parts);
}

function opColumns() {
  const critical = "Cycles on the critical path. Those of all the ops add up to the run";
  const cycles = profile.ops.some((op) => op.busy_cycles !== op.cycles)
    ? [
        numberColumn("busy cycles", "All its cycles, on the critical path or off it", (x) => x.busy_cycles),
        numberColumn("critical path", critical, (x) => x.cycles),
      ]
    : [numberColumn("cycles", critical, (x) => x.cycles)];
  return [
    nameColumn("name", (op) => [aboutOp(op), op.plan && `plan: ${op.plan}`]),
    { heading: "type", className: "type", value: (x) => x.type, show: breakable },
    ...cycles,
    shareColumn("share", "Of the critical path", shareOfRun),
    { heading: "by phase", hint: "How its own cycles divide", show: (_, x) => phaseBar(x) },
    numberColumn("FLOPs", "A multiply-add is two", (x) => x.flops || null, metric),
    shareColumn("of peak", "Its FLOPs over what the IPU could do in its cycles", (x) =>
      x.flops ? x.peak_share : null,
    ),
    shareColumn("balance", "The mean tile's compute cycles over the slowest tile's", (x) => x.tile_balance),
    numberColumn("exchange", "Bytes that all the tiles receive", (x) => x.received_bytes, size),
    numberColumn(
      "memory",
      "The most that its weights, optimiser state, stashes and temporaries take at once. The Memory view lists each of them",
      (x) => x.memory_bytes,
      (bytes, x) => element("span", { title: `${size(x.always_live_bytes)} always live` }, size(bytes)),
    ),
  ];
}

views.push(() => {
  const columns = opColumns();
  $("ops-modules").hidden = HAS_MODULES;
  legend("ops-legend", PHASE_LEGEND);
  new Table("ops", {
    label: "Operations",
    columns,
    rows: () => profile.ops,
    sort: `-${columns[2].heading}`,
    filter: {
      placeholder: `Filter by ${HAS_MODULES ? "module, " : ""}name, type, pass or plan`,
      text: (op) => [op.name, op.type, op.plan, op.added_by, op.module, op.line, ...op.sources],
      module: (op) => op.module,
    },
    groupings: { ...(HAS_MODULES && BY_MODULE), type: (op) => op.type, [UNGROUPED]: null },
    total: totalOfOps,
    pick: (op) => goToStep(dearest(op.steps)),
    summary: (ops) =>
      `${counted(ops.length, "op")}, ${commas(sum(ops, (op) => op.cycles))} cycles on the critical path`,
    csv: ({ key, steps, ...fields }) => csvFields(fields),
  });
});
