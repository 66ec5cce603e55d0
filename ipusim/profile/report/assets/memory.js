// What tiles and IPUs hold, and which of them is chosen. Memory, Liveness and Compare draw from this.

const CODE = "code and stack";
const GAPS = "gaps";
/** In the order in which charts stack them. */
const CATEGORY_COLOURS = new Map([
  [CODE, "var(--code)"],
  ["weights", "var(--compute)"],
  ["model state", "var(--model-state)"],
  ["optimiser state", "var(--optimiser-state)"],
  ["stashes", "var(--link)"],
  ["I/O buffers", "var(--collectives)"],
  ["other always-live", "var(--always-live)"],
  ["temporaries", "var(--host)"],
  ["weights loaded from streaming memory", "var(--streaming)"],
  ["state loaded from streaming memory", "var(--loaded-state)"],
  ["exchange buffers", "var(--exchange)"],
  [GAPS, "var(--gaps)"],
]);
const PEAK_MOMENTS = ofFirstShards(profile.peak_moments);

/** The address has the number of a real IPU, and the value is that of its group of shards. */
function ipuSetting(name, fallback) {
  const parse = (text) =>
    /^\d+$/.test(text) && Number(text) < IPUS * SHARDS ? Math.floor(text / SHARDS) : undefined;
  return setting(name, { parse, format: (ipu) => String(ipu * SHARDS), fallback });
}

/** A setting whose change sends others, which only make sense for its old value, back to their defaults. */
function resetting(chosen, ...others) {
  const andReset = (change) => (value) => {
    others.forEach((other) => other.reset());
    change(value);
  };
  return { ...chosen, set: andReset(chosen.set), adjust: andReset(chosen.adjust) };
}

const fullestTile = (ipu) => argmax(PEAKS[ipu]);
const chosenMoment = indexSetting(
  "liveness.step",
  () => chosenContents().moments.length,
  () => chosenContents().peakPosition,
);
const chosenVariable = indexSetting(
  "memory.variable",
  () => chosenContents().held.length,
  () => Math.max(chosenContents().held.indexOf(chosenContents().top[0]), 0),
);
const chosenTile = resetting(
  indexSetting("tile", TILES, () => fullestTile(chosenIpu.get())),
  chosenMoment,
  chosenVariable,
);
const chosenIpu = resetting(
  ipuSetting("ipu", profile.worst_tile.ipu / SHARDS),
  chosenTile,
  chosenMoment,
  chosenVariable,
);
const chosenContents = derived(() => contentsOf(chosenIpu.get(), chosenTile.get()));

const isLive = (x, moment) => x.first <= moment && moment <= x.last;
const bytesOf = (held) => sum(held, (x) => x.bytes);

/** The code and then the variables, in the order of the profile. */
const HOLDINGS = [
  ...Object.entries(memory.reserved_rows).map(([name, bytes_row]) => ({
    name,
    bytes_row,
    category: CODE,
    cause: CODE,
    always_live: true,
    first: 0,
    last: moments.length - 1,
  })),
  ...variables,
].map((x, number) => ({ ...x, number }));
const holdingsByIpu = range(IPUS).map((ipu) =>
  once(() => HOLDINGS.filter((x) => memoryRows[x.bytes_row].reaches(ipu))),
);

/** What an IPU holds, each with its `bytes` over all the tiles. */
const heldOn = (ipu) =>
  holdingsByIpu[ipu]()
    .map((x) => ({ ...x, ipu, bytes: memoryRows[x.bytes_row].total(ipu) }))
    .filter((x) => x.bytes);

/** What a tile holds, each with its `bytes` and `address`, and what the tile has at the top at its peak. */
function contentsOf(ipu, tile) {
  const [number, stacked] = [ipu * TILES + tile, HOLDINGS.length - placement.offset_rows.length];
  const held = [];
  let end = 0;
  for (const x of holdingsByIpu[ipu]()) {
    const bytes = memoryRows[x.bytes_row].at(number);
    const offset = x.number < stacked ? 0 : offsetRows[placement.offset_rows[x.number - stacked]].at(number);
    if (bytes) held.push({ ...x, ipu, bytes, address: end + offset });
    if (x.number < stacked) end += bytes;
  }
  held.sort((a, b) => a.first - b.first || a.address - b.address);
  const [peakBytes, peakMoment] = [PEAKS[ipu][tile], PEAK_MOMENTS[ipu][tile]];
  const atPeak = held.filter((x) => isLive(x, peakMoment)).sort((a, b) => a.address - b.address);
  const highest = atPeak.filter((x) => !x.interleaved && x.category !== CODE).slice(-1);
  const top = [...highest, ...atPeak.filter((x) => x.interleaved)];
  const own = memory.moments_by_ipu[ipu];
  const peakPosition = own.indexOf(peakMoment);
  return { ipu, tile, held, atPeak, top, peakBytes, peakMoment, peakPosition, moments: own };
}

/** The slice of some moments, which are in order, in which something is live. */
const lifeIn = (some, { first, last }) =>
  [first, last + 1].map((edge) => countBefore(some, (moment) => moment < edge));

/** The bytes that are live at each of some moments. */
function liveBytes(held, some) {
  const changes = new Float64Array(some.length + 1);
  for (const x of held) {
    const [start, stop] = lifeIn(some, x);
    changes[start] += x.bytes;
    changes[stop] -= x.bytes;
  }
  let live = 0;
  return some.map((_, n) => (live += changes[n]));
}

/** The most that is live at one time. IPUs have memories of their own, so the most on each is added up. */
function mostLive(held) {
  const births = (some) => [...new Set(some.map((x) => x.first))].sort((a, b) => a - b);
  return sum([...groupBy(held, (x) => x.ipu).values()], (some) => largest(liveBytes(some, births(some))));
}

/** At each of a tile's moments. profile/occupancy.py says how they are reckoned. */
function highestAddresses({ ipu, tile, held, peakBytes, moments: own }) {
  const [fromBottom, fromTop, forBanks] = range(3).map(() => new Float64Array(own.length));
  const raise = (series, life, height) => {
    const [start, stop] = lifeIn(own, life);
    for (let n = start; n < stop; n++) series[n] = Math.max(series[n], height);
  };
  for (const x of held) {
    if (x.interleaved) raise(fromTop, x, peakBytes - x.address);
    else raise(fromBottom, x, x.address + x.bytes);
  }
  for (const [first, last, row] of placement.bank_needs) {
    const needed = offsetRows[row].at(ipu * TILES + tile);
    if (needed) raise(forBanks, { first, last }, needed);
  }
  return own.map((_, n) => Math.max(fromBottom[n] + fromTop[n], forBanks[n]));
}

/** What is live, with the gaps as one more entry, so that the bytes add up to this address. */
function withGaps(live, highest) {
  const gaps = { name: GAPS, category: GAPS, cause: GAPS, bytes: highest - bytesOf(live) };
  return gaps.bytes ? [...live, gaps] : live;
}

/** For each category, its bytes on each of an IPU's tiles at that tile's peak. */
const layersByIpu = range(IPUS).map((ipu) =>
  once(() => {
    const layers = new Map([...CATEGORY_COLOURS.keys()].map((name) => [name, new Float64Array(TILES)]));
    layers.get(GAPS).set(PEAKS[ipu]);
    for (const [moment, tiles] of groupBy(range(TILES), (tile) => PEAK_MOMENTS[ipu][tile])) {
      for (const x of holdingsByIpu[ipu]().filter((each) => isLive(each, moment))) {
        const [row, layer, gaps] = [memoryRows[x.bytes_row], layers.get(x.category), layers.get(GAPS)];
        for (const tile of tiles) {
          const bytes = row.at(ipu * TILES + tile);
          layer[tile] += bytes;
          gaps[tile] -= bytes;
        }
      }
    }
    return new Map([...layers].filter(([, layer]) => layer.some(Boolean)));
  }),
);

/** For each category, its bytes at each of some moments. */
function layersOver(held, some) {
  const byCategory = groupBy(held, (x) => x.category);
  const present = [...CATEGORY_COLOURS.keys()].filter((name) => byCategory.has(name));
  return new Map(present.map((name) => [name, liveBytes(byCategory.get(name), some)]));
}

/** A tile's memory over the program. With the gaps, the layers reach the highest address in use. */
function tileHistory(contents) {
  const { held, moments: own } = contents;
  const [live, highest] = [liveBytes(held, own), highestAddresses(contents)];
  const gaps = highest.map((address, n) => address - live[n]);
  return { held, live, highest, layers: layersOver(held, own).set(GAPS, gaps) };
}

/** As TileMemory.peak_reason. */
function peakReason({ atPeak, top, peakMoment }) {
  if (atPeak.every((x) => x.always_live))
    return "All that the tile holds is always live, so every step reaches its peak.";
  const buffer = (x) => (x.first === peakMoment ? "its exchange buffer" : `the ${x.name}`);
  const names = top.map((x) => (x.category === "exchange buffers" ? buffer(x) : `'${x.name}'`));
  const rest = names.length > 3 ? ` and ${names.length - 3} more` : "";
  const list = names.slice(0, 3).join(names.length === 2 ? " and " : ", ") + rest;
  return `The peak comes at the step '${moments[peakMoment]}', where the highest addresses hold ${list}.`;
}
