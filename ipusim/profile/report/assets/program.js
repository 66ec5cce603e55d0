// The program as a tree: blocks, ops and steps. A branch is built when it is opened.

const MOST_SIBLINGS = 60;

function treeLine(text, note, cycles) {
  return [
    element("span", { className: "number" }, `${commas(cycles)} cycles`),
    text,
    " ",
    element("small", {}, note),
  ];
}

function treeBranch(line, children, open = false) {
  const branch = element("details", { open }, element("summary", {}, ...line));
  const fill = () =>
    branch.open && branch.children.length === 1 && branch.append(element("div", {}, ...children()));
  branch.ontoggle = fill;
  fill();
  return branch;
}

function blockBranch(block, repeats, open) {
  const where = IPUS > 1 ? `on ${ipuName(...block.ipus)}` : "";
  const line = treeLine(
    element("b", {}, block.name + (repeats > 1 ? ` × ${commas(repeats)}` : "")),
    where,
    block.duration,
  );
  return treeBranch(line, () => branchesOf(runsOf(eventsOf(block), ({ part }) => part.key)), open);
}

/** Neighbours with the same key go together. */
function runsOf(items, key) {
  const runs = [];
  items.forEach((item, n) => {
    if (n && key(item) !== undefined && key(item) === key(items[n - 1])) runs.at(-1).push(item);
    else runs.push([item]);
  });
  return runs;
}

/** Each run of events is an op or a block. Many ops are gathered by layer. */
function branchesOf(runs) {
  const cyclesOf = (events) => sum(events, ({ part, repeats }) => part.duration * repeats);
  const stepLine = ({ part: step }) => {
    const line = treeLine(`${step.kind} ${step.name}`, step.vertices || step.moves[0]?.reason, step.duration);
    return element("div", { className: "step", onclick: () => goToStep(step) }, ...line);
  };
  const branch = (events) => {
    const [{ part, repeats }] = events;
    if (part.events) return blockBranch(part, repeats, runs.length === 1);
    return treeBranch(treeLine(named(part.origin), provenance(part.origin), cyclesOf(events)), () =>
      events.map(stepLine),
    );
  };
  if (runs.length <= MOST_SIBLINGS) return runs.map(branch);
  const layerOf = ([{ part }]) => opOf.get(part.key)?.layer || undefined;
  return runsOf(runs, layerOf).map((some) => {
    const line = treeLine(layerOf(some[0]), counted(some.length, "op"), cyclesOf(some.flat()));
    return some.length > 1 ? treeBranch(line, () => some.map(branch)) : branch(some[0]);
  });
}

function showProgram() {
  $("program-tree").replaceChildren(blockBranch(mainBlock, 1, true));
}

views.push(showProgram);
