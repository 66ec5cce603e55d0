// Every move of data, as ipusim/profile/traffic.py lists them, with their totals.

const ALL_KINDS = "all";
const kindOfTraffic = choiceSetting("traffic.kind", [ALL_KINDS, ...Object.keys(WAY_COLOURS)]);

const phasesOfTransfer = ({ step, phases }) =>
  shownCycles(
    steps[step],
    STORED_PHASES.map((phase) => phases[phase]),
  );

function totalOfTransfers(transfers) {
  const added = (value) => sum(transfers, value);
  return {
    bytes: added((x) => x.bytes),
    cycles: added((x) => x.cycles),
    busy_cycles: added((x) => x.busy_cycles),
  };
}

const bytesMoved = numberColumn(
  "bytes",
  "In all its executions. A multicast counts for each tile that receives it, and a collective for its tensor's size",
  (x) => x.bytes || null,
  (bytes) => element("span", { title: `${commas(bytes)} bytes` }, size(bytes)),
);
const cyclesMoving = numberColumn("cycles", "On the critical path", (x) => x.cycles);
const shareMoving = shareColumn("share", "Of the run", shareOfRun);

function showTrafficKinds() {
  const byKind = groupBy(profile.traffic, (x) => x.kind);
  const kinds = Object.keys(WAY_COLOURS).filter((kind) => byKind.has(kind));
  const rowOf = (kind, transfers) => ({
    kind,
    count: transfers.length,
    byPhase: transfers.map(phasesOfTransfer).reduce((total, each) => plus(total, each), NO_CYCLES),
    ...totalOfTransfers(transfers),
  });
  const all = rowOf(ALL_KINDS, profile.traffic);
  const phaseColumn = (phase, n) =>
    numberColumn(
      `in ${phase}`,
      phase === "compute" ? "The additions of collectives" : `Its part of the run's ${phase} cycles`,
      (x) => x.byPhase[n] || null,
    );
  new Table("kinds", {
    label: "Traffic by kind",
    columns: [
      {
        heading: "kind",
        className: "word",
        value: (x) => x.kind,
        show: (kind) => [swatch(WAY_COLOURS[kind] ?? "transparent"), kind],
      },
      numberColumn("moves", "One for each tensor of each step", (x) => x.count),
      bytesMoved,
      cyclesMoving,
      shareMoving,
      ...PHASES.map(phaseColumn).filter((column) => column.value(all)),
    ],
    rows: () => [...kinds.map((kind) => rowOf(kind, byKind.get(kind))), all],
    pick: (row) => kindOfTraffic.set(row.kind),
    isChosen: (row) => row.kind === kindOfTraffic.get(),
  });
}

function showTransfers() {
  const busy = numberColumn("busy cycles", "On the critical path or off it", (x) => x.busy_cycles);
  const hasSlack = profile.traffic.some((x) => x.busy_cycles !== x.cycles);
  const isOfKind = (x) => [ALL_KINDS, x.kind].includes(kindOfTraffic.get());
  new Table("traffic", {
    label: "Every move",
    columns: [
      {
        heading: "tensor",
        className: "name",
        value: (x) => x.tensor,
        show: (tensor, x) => [...breakable(tensor || x.op), element("br"), element("small", {}, x.reason)],
      },
      {
        heading: "kind",
        className: "word",
        value: (x) => x.kind,
        show: (kind, x) => [swatch(WAY_COLOURS[kind]), kind, element("br"), element("small", {}, x.cause)],
      },
      numberColumn("times", "How often it moves in a run", (x) => x.executions),
      bytesMoved,
      ...(hasSlack ? [busy] : []),
      cyclesMoving,
      shareMoving,
    ],
    rows: () => profile.traffic.filter(isOfKind),
    sort: hasSlack ? "-busy cycles" : "-cycles",
    filter: {
      placeholder: "Filter by tensor, op, kind or reason",
      // A bucket's op is named after its first tensor, which would so find all the others.
      text: (x) => [x.tensor, x.kind === "collectives" ? "" : x.op, x.kind, x.cause, x.reason],
      module: (x) => opOf.get(steps[x.step].key).module,
      modules: [...new Set(profile.ops.map((op) => op.module))],
    },
    groupings: {
      [UNGROUPED]: null,
      "like reasons": (x) => x.reason.replace(/\d+/g, "#"),
      tensor: (x) => x.tensor || x.op,
      op: (x) => x.op,
      cause: (x) => x.cause,
    },
    total: totalOfTransfers,
    plainSingles: true,
    pick: (x) => goToStep(steps[x.step]),
    summary(transfers) {
      const { bytes, cycles } = totalOfTransfers(transfers);
      return `${counted(transfers.length, "move")}, ${size(bytes)}, ${commas(cycles)} cycles`;
    },
    csv: csvFields,
  });
}

/** The headings and the rows of bytes from each place to each other. A group of shards is one place. */
function trafficMatrix() {
  const ofIpu = (byIpu, ipu) => byIpu.slice(ipu * SHARDS, (ipu + 1) * SHARDS);
  const between = (from, to) => sum(ofIpu(profile.link_bytes, from), (sent) => sum(ofIpu(sent, to)));
  const byIpu = (counts, bytes = (x) => x.bytes) => {
    const totals = Array(IPUS).fill(0);
    for (const x of profile.traffic.filter(counts))
      for (const ipu of steps[x.step].ipus) totals[ipu] += bytes(x) / steps[x.step].ipus.length;
    return totals;
  };
  const caused = (cause) => byIpu((x) => x.cause === cause);
  const isOfReplicas = (x) => x.kind === "collectives" && !steps[x.step].across_shards;
  const [sinks, sources] = [
    {
      "to the host": caused("stream out"),
      "to streaming memory": caused("remote store"),
      "in collectives": byIpu(isOfReplicas),
    },
    { "from the host": caused("stream in"), "from streaming memory": caused("remote load") },
  ].map((places) => Object.entries(places).filter(([, bytes]) => sum(bytes)));
  const fromIpu = (ipu) => [
    `from ${ipuName(ipu)}`,
    [...range(IPUS).map((to) => between(ipu, to)), ...sinks.map(([, bytes]) => bytes[ipu])],
  ];
  return {
    headings: ["", ...range(IPUS).map((ipu) => `to ${ipuName(ipu)}`), ...sinks.map(([name]) => name)],
    rows: [
      ...range(IPUS).map(fromIpu),
      ...sources.map(([name, bytes]) => [name, [...bytes, ...sinks.map(() => 0)]]),
    ],
  };
}

function showTrafficMatrix() {
  const { headings, rows } = trafficMatrix();
  const most = largest(rows.flatMap(([, loads]) => loads));
  const heading = (text) => element("th", { className: "number", scope: "col" }, text);
  const cell = (bytes) => {
    if (!bytes) return element("td", { className: "number" }, "·");
    const style = `background: ${tint("var(--link)", 0.08 + (0.3 * bytes) / most)}`;
    const title = `${commas(bytes)} bytes`;
    return element("td", { className: "number", style, title }, size(Math.round(bytes)));
  };
  const row = ([name, loads]) => element("tr", {}, element("th", { scope: "row" }, name), ...loads.map(cell));
  const head = element("thead", {}, element("tr", {}, ...headings.map(heading)));
  $("traffic-matrix").replaceChildren(element("table", {}, head, element("tbody", {}, ...rows.map(row))));
}

views.push(showTrafficKinds, showTransfers, showTrafficMatrix);
