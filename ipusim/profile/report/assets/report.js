// The profile, as in profile.json.

/** The rows of a table of per-tile counts. Tiles are numbered on through the IPUs. */
async function unpackCounts(packed) {
  const buffer = await (await inflated(packed.values, "deflate")).arrayBuffer();
  const values = packed.dtype === "<u4" ? new Uint32Array(buffer) : new Float64Array(buffer);
  let start = 0;
  return packed.lengths.map((length, n) => {
    const first = packed.first_tiles[n];
    const counts = values.subarray(start, (start += length));
    const on = (ipu) =>
      counts.subarray(Math.max(ipu * TILES - first, 0), Math.max((ipu + 1) * TILES - first, 0));
    const totals = [];
    return {
      at: (tile) => counts[tile - first] ?? 0,
      on,
      reaches: (ipu) => first < (ipu + 1) * TILES && ipu * TILES < first + length,
      total: (ipu) => (totals[ipu] ??= sum(on(ipu))),
    };
  });
}

const profile = await embedded("profile");
const { execution, memory, placement } = profile.detail;
const { steps, blocks } = execution;
const { variables, moments } = memory;
const TILES = profile.target.tiles;
const LIMIT = profile.target.tile_bytes;
const SHARDS = profile.shards;

// Shards do the same, so the page shows each group of them as one IPU, as `detail` records it.
const ofFirstShards = (byIpu) => byIpu.filter((_, ipu) => ipu % SHARDS === 0);
const PEAKS = ofFirstShards(profile.tiles.peak_bytes);
const IDLE = ofFirstShards(profile.idle_cycles);
const IPUS = PEAKS.length;

/** Such as "IPU 3" or "IPUs 0-7, 12". */
function ipuName(...ipus) {
  const firsts = ipus.filter((ipu) => !ipus.includes(ipu - 1)).map((ipu) => ipu * SHARDS);
  const lasts = ipus.filter((ipu) => !ipus.includes(ipu + 1)).map((ipu) => (ipu + 1) * SHARDS - 1);
  const runs = firsts.map((first, n) => (first === lasts[n] ? first : `${first}-${lasts[n]}`));
  return `IPU${ipus.length * SHARDS > 1 ? "s" : ""} ${runs.join(", ")}`;
}

const [stepRows, memoryRows, offsetRows] = await Promise.all(
  [execution, memory, placement].map((part) => unpackCounts(part.counts)),
);

// The profile counts the cycles of streaming memory in `host`. Like the summary, the views show them apart.
const STREAMING = "streaming memory";
const STORED_PHASES = ["compute", "exchange", "sync", "link", "host"];
const isRemote = (step) => step.kind.startsWith("remote");
const PHASES = [...STORED_PHASES, ...(steps.some(isRemote) ? [STREAMING] : [])];
const PHASE_COLOURS = themed(...PHASES.map((phase) => (phase === STREAMING ? "streaming" : phase)));
const PHASE_LEGEND = PHASES.map((phase, n) => [phase, PHASE_COLOURS[n]]);

/** A step's cycles, or a part of them, from the order of STORED_PHASES to that of PHASES. */
function shownCycles(step, [compute, exchange, sync, link, host]) {
  const offChip = isRemote(step) ? [0, host] : [host, 0];
  return [compute, exchange, sync, link, ...offChip].slice(0, PHASES.length);
}

/** An op's or a move's columns in a CSV file, as Profile.save_csv has them. */
function csvFields({ phases, ...fields }) {
  const cells = Object.entries(fields).map(([name, x]) => [name, Array.isArray(x) ? x.join(" ") : x]);
  return Object.fromEntries([...cells, ...STORED_PHASES.map((phase) => [`${phase}_cycles`, phases[phase]])]);
}

const originKey = (x) => JSON.stringify([x.name, x.type, x.sources, x.added_by]);
const named = ({ type, name }) => (name ? [...new Set([type, name])].join(" ").trim() : "the program");

const byPhase = (cycles) =>
  PHASES.flatMap((name, n) => (cycles[n] ? `${name} ${commas(cycles[n])}` : [])).join(", ");

function provenance({ name, sources, added_by }) {
  const nodes = sources.length === 1 && sources[0] === name ? "" : sources.join(", ");
  return [added_by && `added by ${added_by}`, nodes && `${added_by ? "for" : "from"} ${nodes}`]
    .filter(Boolean)
    .join(" ");
}

function aboutOp(op) {
  const module = !op.name.startsWith(op.module) && `in ${op.module}`;
  return [module, op.line && `at ${op.line}`, provenance(op)].filter(Boolean).join(", ");
}

for (const step of steps) {
  step.cycles = shownCycles(step, step.cycles);
  Object.assign(step, { duration: sum(step.cycles), key: originKey(step.origin) });
}
const stepsByOrigin = groupBy(steps, (step) => step.key);
for (const op of profile.ops)
  Object.assign(op, { key: originKey(op), steps: stepsByOrigin.get(originKey(op)) });
const opOf = new Map(profile.ops.map((op) => [op.key, op]));
const shareOfRun = (x) => x.cycles / (profile.cycles.total || 1);
const HAS_MODULES = profile.ops.some((op) => op.module);
const dearest = (some) => some[argmax(some.map((step) => step.executions * step.duration))];
