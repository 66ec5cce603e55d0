// The program as a tree: blocks, ops and steps. A branch is built when it is opened.

const MOST_SIBLINGS = 60; // beyond which ops are gathered by layer

/** Neighbours with the same key go together. */
function runsOf(items, key) {
  const runs = [];
  items.forEach((item, n) => {
    if (n && key(item) && key(item) === key(items[n - 1])) runs.at(-1).push(item);
    else runs.push([item]);
  });
  return runs;
}

/** `above` has the events that lead to the block, from the top. */
function blockRow(block, above) {
  const repeats = above.at(-1)?.repeats ?? 1;
  return {
    name: element("b", {}, block.name + (repeats > 1 ? ` × ${commas(repeats)}` : "")),
    note: IPUS > 1 ? `on ${ipuName(...block.ipus)}` : "",
    cycles: block.duration,
    children: () => rowsWithin(block, above),
    startsOpen: !above.length || above.at(-2)?.part.events.length === 1,
  };
}

function rowsWithin(block, above) {
  const cyclesOf = (events) => sum(events, ({ part, repeats }) => part.duration * repeats);
  const stepRow = (event) => {
    const { kind, name, vertices, moves, duration } = event.part;
    const note = vertices || moves[0]?.reason;
    return { name: `${kind} ${name}`, note, cycles: duration, events: [...above, event] };
  };
  const opOrBlockRow = (events) => {
    const [{ part }] = events;
    if (part.events) return blockRow(part, [...above, ...events]);
    const [name, note] = [named(part.origin), provenance(part.origin)];
    return { name, note, cycles: cyclesOf(events), children: () => events.map(stepRow) };
  };
  const layerOf = ([{ part }]) => opOf.get(part.key)?.layer;
  const layerRow = (ops) => ({
    name: layerOf(ops[0]),
    note: counted(ops.length, "op"),
    cycles: cyclesOf(ops.flat()),
    children: () => ops.map(opOrBlockRow),
  });
  const runs = runsOf(block.events, ({ part }) => part.key);
  if (runs.length <= MOST_SIBLINGS) return runs.map(opOrBlockRow);
  return runsOf(runs, layerOf).map((ops) => (ops.length > 1 ? layerRow(ops) : opOrBlockRow(ops[0])));
}

views.push(() => {
  new Table("program", {
    label: "The program",
    columns: [
      { heading: "block, op or step", show: (_, { name, note }) => [name, " ", element("small", {}, note)] },
      numberColumn("cycles", "", (row) => row.cycles),
    ],
    rows: () => [blockRow(mainBlock, [])],
    children: (row) => row.children,
    startsOpen: (row) => row.startsOpen,
    pick: ({ events }) => goToRoute(routeAlong(events, timeInSight())),
    isChosen: ({ events }) => events.every((event, depth) => event === chosenRoute()[depth]?.event),
  });
});
