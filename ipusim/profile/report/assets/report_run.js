// The run as a tree of blocks, whose loops are never unrolled.
//
// One execution of a step is a route down that tree: a list of stops, each with an `event`, the `round` of
// that event's repeats, and the cycle at which that round starts. The last stop's event is the step.

const mainBlock = blocks.at(-1);
for (const block of blocks)
  block.events = block.events.map(([step, inner, repeats, start]) => ({
    part: steps[step] ?? blocks[inner],
    repeats,
    start,
  }));

const stepOf = (route) => route.at(-1).event.part;

/** The route along the events and rounds that `choose(block, its start, depth)` gives. */
function descend(choose) {
  const route = [];
  for (let [part, start] = [mainBlock, 0]; part.events;) {
    const { event, round } = choose(part, start, route.length);
    part = event.part;
    start += event.start + round * part.duration;
    route.push({ event, round, start });
  }
  return route;
}

/** Numbers the executions of the steps that pass a test, in the order of the program. */
class Executions {
  #counts = new Map();

  constructor(includes) {
    this.includes = includes;
    this.count = this.in(mainBlock);
  }

  /** How many there are in one execution of a block or a step. */
  in(part) {
    if (!part.events) return Number(this.includes(part));
    if (!this.#counts.has(part)) this.#counts.set(part, this.#inEvents(part.events));
    return this.#counts.get(part);
  }

  #inEvents(events) {
    return sum(events, ({ part, repeats }) => repeats * this.in(part));
  }

  routeTo(number) {
    return descend(({ events }) => {
      for (const event of events) {
        const each = this.in(event.part);
        const round = each ? Math.min(Math.floor(number / each), event.repeats) : event.repeats;
        number -= round * each;
        if (round < event.repeats) return { event, round };
      }
    });
  }

  numberOf(route) {
    return sum([...route.entries()], ([depth, { event, round }]) => {
      const { events } = depth ? route[depth - 1].event.part : mainBlock;
      return this.#inEvents(events.slice(0, events.indexOf(event))) + round * this.in(event.part);
    });
  }
}

const executionsOf = (step) => new Executions((each) => each === step);

/** The round of an event that is under way at a time in its block, or else the nearest one. */
const roundAt = ({ part, repeats, start }, time) =>
  clamp(Math.floor((time - start) / (part.duration || 1)), 0, repeats - 1);

/** The route along these events that keeps to the rounds under way at a time. */
const routeAlong = (events, time) =>
  descend((_, start, depth) => ({ event: events[depth], round: roundAt(events[depth], time - start) }));

/** The execution of a step in the round that is under way at a time, or else in the nearest that has one. */
function routeNear(step, time) {
  const executions = executionsOf(step);
  return descend((block, start) => {
    // A pipeline's fill and drain are no loops. There, a round ends with an event that all the IPUs share.
    const ends = block.events
      .filter(({ part }) => part.ipus.length === block.ipus.length)
      .map((event) => event.start + event.repeats * event.part.duration);
    const roundsBefore = (moment) => countBefore(ends, (end) => end <= moment);
    const distance = (event) => Math.abs(roundsBefore(event.start) - roundsBefore(time - start));
    const event = block.events
      .filter(({ part }) => executions.in(part))
      .reduce((best, each) => (distance(each) < distance(best) ? each : best));
    return { event, round: roundAt(event, time - start) };
  });
}

/** Such as "steady state › round 3 of 14 › stage 1". */
function routeName(route) {
  const name = ({ event: { part, repeats }, round }) =>
    repeats > 1 ? `round ${commas(round + 1)} of ${commas(repeats)}` : part.name;
  return route.slice(0, -1).map(name).join(" › ");
}

const IN_TIME_ORDER = ["sync", "host", STREAMING, "link", "exchange", "compute"]
  .filter((name) => PHASES.includes(name))
  .map((name) => PHASES.indexOf(name));
const NO_CYCLES = PHASES.map(() => 0);
const plus = (a, b, times = 1) => a.map((cycles, phase) => cycles + times * b[phase]);

/** The events of a block on one IPU, each with the cycles by phase that come before it. */
function track(block, ipu) {
  block.tracks ??= [];
  if (!block.tracks[ipu]) {
    const entries = [];
    let cycles = NO_CYCLES;
    for (const event of block.events.filter(({ part }) => part.ipus.includes(ipu))) {
      const each = event.part.cycles ?? track(event.part, ipu).cycles;
      entries.push({ event, before: cycles, each });
      cycles = plus(cycles, each, event.repeats);
    }
    block.tracks[ipu] = { entries, cycles };
  }
  return block.tracks[ipu];
}

/** An IPU at one time: its cycles by phase so far, and its route, which ends in a `step` unless it is idle. */
function locate(ipu, time) {
  let [block, start, cycles] = [mainBlock, 0, NO_CYCLES];
  const route = [];
  for (;;) {
    const { entries } = track(block, ipu);
    const begun = countBefore(entries, ({ event }) => start + event.start <= time);
    if (!begun) return { cycles, route };
    const { event, before, each } = entries[begun - 1];
    const { part, repeats } = event;
    start += event.start;
    const round = part.duration ? Math.min(Math.floor((time - start) / part.duration), repeats) : repeats;
    cycles = plus(plus(cycles, before), each, round);
    if (round === repeats) return { cycles, route };
    start += round * part.duration;
    route.push({ event, round, start });
    if (!part.events) {
      let left = time - start;
      for (const phase of IN_TIME_ORDER) {
        cycles[phase] += clamp(left, 0, part.cycles[phase]);
        left -= part.cycles[phase];
      }
      return { cycles, route, step: part };
    }
    block = part;
  }
}
