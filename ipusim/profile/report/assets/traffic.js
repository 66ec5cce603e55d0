// Bytes between IPUs, and every move of data with its reason.

function trafficMatrix() {
  const total = (ipu, bytes) =>
    sum(steps, (step) => (step.ipus.includes(ipu) ? (step.executions * bytes(step)) / step.ipus.length : 0));
  const streamed = (ipu, kind) =>
    total(ipu, (step) => (step.kind === kind ? step.host_bytes : 0)) * (kind === "stream out" ? 1 : SHARDS);
  const reduced = (step) => (step.kind === "all-gather" || step.across_shards ? 0 : step.reduced_bytes);
  const shardsOf = (byIpu, ipu) => byIpu.slice(ipu * SHARDS, (ipu + 1) * SHARDS);
  const between = (from, to) => sum(shardsOf(profile.link_bytes, from), (sent) => sum(shardsOf(sent, to)));
  const replicas = profile.replicas > 1 ? [">all-reduced"] : [];
  const remote = steps.some((step) => step.kind === "remote load") ? [">to streaming memory"] : [];
  const beyond = [">to the host", ...remote, ...replicas];
  const view = table(["", ...range(IPUS).map((ipu) => `>to ${ipuName(ipu)}`), ...beyond]);
  const rows = range(IPUS).map((ipu) => [
    `from ${ipuName(ipu)}`,
    [
      ...range(IPUS).map((to) => between(ipu, to)),
      streamed(ipu, "stream out"),
      ...remote.map(() => streamed(ipu, "remote store")),
      ...replicas.map(() => SHARDS * total(ipu, reduced)),
    ],
  ]);
  const arriving = (kind) => [...range(IPUS).map((ipu) => streamed(ipu, kind)), ...beyond.map(() => 0)];
  rows.push(["from the host", arriving("stream in")]);
  if (remote.length) rows.push(["from streaming memory", arriving("remote load")]);
  const most = largest(rows.flatMap(([, loads]) => loads));
  for (const [name, loads] of rows) {
    const row = view.row([name, ...loads.map((bytes) => (bytes ? size(Math.round(bytes)) : "·"))]);
    loads.forEach((bytes, n) => {
      const style = `background: hsl(272 56% ${95 - (17 * bytes) / most}%)`;
      if (bytes) Object.assign(row.cells[n + 1], { style, title: `${commas(bytes)} bytes` });
    });
    view.body.append(row);
  }
  return view.root;
}

function showTraffic() {
  $("traffic-matrix").replaceChildren(trafficMatrix());
  const moves = steps.flatMap((step) =>
    step.moves.map((move) => ({
      ...move,
      step,
      bytes: move.bytes * step.executions,
      cycles: move.cycles * step.executions,
    })),
  );
  const kinds = Object.entries({
    "Between IPUs": ["link"],
    Rearrangements: ["view", "layout"],
    "Copies on a tile": ["copy", "preparation"],
    Operands: ["operand"],
    "Partial results": ["partials"],
  })
    .map(([name, causes]) => [name, moves.filter((move) => causes.includes(move.cause))])
    .filter(([, some]) => some.length);
  const cyclesOf = (some) => sum(some, (move) => move.cycles);

  function choose(chosen) {
    choices(
      "traffic-kinds",
      kinds.map(([name, some]) => `${name} · ${commas(cyclesOf(some))} cycles`),
      chosen,
      choose,
    );
    const view = table(["reason", ">moved", ">cycles"]);
    const figures = (some) => [size(sum(some, (move) => move.bytes)), commas(cyclesOf(some))];
    const line = (move, className) =>
      view.row([move.reason, ...figures([move])], {
        className: `clickable ${className}`,
        onclick: () => goToStep(move.step),
      });
    const lines = (some) => {
      const head = view.row([
        [some[0].reason, " ", element("small", {}, `and ${some.length - 1} like it`)],
        ...figures(some),
      ]);
      return some.length > 1 ? expandable(head, some, (move) => line(move, "member")) : line(some[0], "");
    };
    const alike = [...groupBy(kinds[chosen][1], (move) => move.reason.replace(/\d+/g, "#")).values()];
    view.body.append(
      ...paged(
        alike.sort((a, b) => cyclesOf(b) - cyclesOf(a)),
        lines,
      ),
    );
    $("traffic-moves").replaceChildren(view.root);
  }
  if (kinds.length) choose(0);
}

views.push(showTraffic);
