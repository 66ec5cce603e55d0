// Each IPU's time. Loops are never unrolled: a pixel asks how many cycles of each phase lie before its edges.

const IN_TIME_ORDER = ["sync", "host", "link", "exchange", "compute"].map((name) => PHASES.indexOf(name));
const NO_CYCLES = PHASES.map(() => 0);
const plus = (a, b, times = 1) => a.map((cycles, phase) => cycles + times * b[phase]);
const mainBlock = blocks.at(-1);
const eventsOf = (block) =>
  block.events.map(([step, inner, repeats, start]) => ({
    part: steps[step] ?? blocks[inner],
    repeats,
    start,
  }));

/** The events of a block on one IPU, each with the cycles by phase that come before it. */
function track(block, ipu) {
  block.tracks ??= [];
  if (!block.tracks[ipu]) {
    const events = eventsOf(block).filter(({ part }) => part.ipus.includes(ipu));
    let cycles = NO_CYCLES;
    for (const event of events) {
      event.before = cycles;
      event.each = event.part.cycles ?? track(event.part, ipu).cycles;
      cycles = plus(cycles, event.each, event.repeats);
    }
    block.tracks[ipu] = { events, cycles };
  }
  return block.tracks[ipu];
}

/** An IPU at one time: its cycles by phase so far, and the blocks and the step that it is in, with their starts. */
function locate(ipu, time) {
  let [block, start, cycles] = [mainBlock, 0, NO_CYCLES];
  const path = [];
  for (;;) {
    const { events } = track(block, ipu);
    const begun = countBefore(events, (event) => start + event.start <= time);
    if (!begun) return { cycles, path };
    const { part, repeats, before, each } = events[begun - 1];
    start += events[begun - 1].start;
    const done = part.duration ? Math.min(Math.floor((time - start) / part.duration), repeats) : repeats;
    cycles = plus(plus(cycles, before), each, done);
    if (done === repeats) return { cycles, path };
    start += done * part.duration;
    if (part.cycles) {
      let left = time - start;
      for (const phase of IN_TIME_ORDER) {
        cycles[phase] += clamp(left, 0, part.cycles[phase]);
        left -= part.cycles[phase];
      }
      return { cycles, path, step: part, start };
    }
    path.push({ block: (block = part), start });
  }
}

/** When each step first starts. */
function firstStarts() {
  const starts = new Map();
  const visit = (block, offset) => {
    for (const { part, start } of eventsOf(block)) {
      if (starts.has(part)) continue;
      starts.set(part, offset + start);
      if (part.events) visit(part, offset + start);
    }
  };
  visit(mainBlock, 0);
  return starts;
}

function showTimeline() {
  const total = Math.max(profile.cycles.total, 1);
  const starts = firstStarts();
  const pipelined = Object.keys(profile.pipeline_cycles).length > 0;
  const [LABELS, BARS, GAP] = [18, IPUS > 4 ? 26 : IPUS > 1 ? 44 : 90, 10];
  const [HEAD, LANE] = [pipelined ? LABELS + GAP : 0, LABELS + BARS + GAP];
  let [from, to] = [0, total];
  let dragged = false;

  /** One box for each run of pixels that have the same key. */
  function band(samples, y, describe) {
    const items = samples.map(describe);
    let [first, count] = [0, 0];
    for (let x = 1; x <= items.length; x++) {
      if (x < items.length && items[x]?.key === items[first]?.key) continue;
      const [item, width] = [items[first], x - first];
      if (item) {
        chart.box(
          chart.left + first,
          y,
          width - (width > 3),
          LABELS - 2,
          item.colour ?? (count++ % 2 ? "#dfe5ee" : "#ebeff5"),
        );
        const label = item.labels.find(
          (text) => width > 8 && chart.context.measureText(text).width < width - 2,
        );
        if (label) chart.text(label, chart.left + first + width / 2, y + LABELS / 2 - 0.5, "center", INK);
      }
      first = x;
    }
  }

  /** The finest of op, layer and stage that is wide enough to be named. */
  function naming(samples) {
    const shortened = (name) => [
      name,
      ...[-3, -2, -1].map((parts) =>
        name
          .split(/(?<=\/|\.(?!\d))/)
          .slice(parts)
          .join(""),
      ),
    ];
    const ways = [
      ({ step }) =>
        step && {
          key: step.key,
          labels: [named(step.origin), ...shortened(step.origin.name), step.origin.type],
        },
      ({ step }) => step && { key: opOf.get(step.key).layer, labels: shortened(opOf.get(step.key).layer) },
      (x) => {
        const number = x.step?.stage;
        const call = x.path.find(({ block }) => block.name === `stage ${number}`);
        return (
          call && {
            key: call.start,
            labels: [call.block.name, `${number}`],
            colour: `hsl(${number * 137} 45% 86%)`,
          }
        );
      },
    ].slice(0, pipelined ? 3 : 2);
    const runs = (way) =>
      samples.map(way).filter((item, x, all) => item && item.key !== all[x - 1]?.key).length;
    const busy = samples.filter((x) => x.step).length;
    if (pipelined && (to - from) * 12 > total) return ways[2];
    return ways.find((way) => runs(way) * 30 <= busy) ?? ways.at(-1);
  }

  function lane(ipu) {
    const y = chart.top + HEAD + ipu * LANE;
    const pixel = (to - from) / chart.width;
    const edges = range(chart.width + 1).map((x) => locate(ipu, from + x * pixel));
    const samples = edges.slice(0, -1);
    chart.box(chart.left, y + LABELS, chart.width, BARS, "#f4f6f9");
    samples.forEach(({ cycles }, x) => {
      let bottom = y + LABELS + BARS;
      cycles.forEach((before, phase) => {
        const height = ((edges[x + 1].cycles[phase] - before) / pixel) * BARS;
        if (height > 0.01) chart.box(chart.left + x, (bottom -= height), 1, height, PHASE_COLOURS[phase]);
      });
    });
    band(samples, y, naming(samples));
    chart.text(ipuName(ipu), 0, y + LABELS + 6, "left", INK);
    if (IPUS > 1) chart.text(`${percent(IDLE[ipu], total)} idle`, 0, y + LABELS + 20);
    return samples;
  }

  const at = (time, y) => ({ ipu: Math.floor((y - HEAD) / LANE), time });
  const pointedAt = ({ ipu, time }) => (ipu >= 0 && ipu < IPUS ? { ipu, ...locate(ipu, time) } : null);
  $("timeline-chart").style.height = `${HEAD + IPUS * LANE + 42}px`;
  const chart = new Chart("timeline-chart", {
    margins: { left: 76, top: 4 },
    draw() {
      chart.domain(from, to, chart.height, 0);
      const lanes = range(IPUS).map(lane);
      const phaseAt = (x) =>
        lanes.flatMap((each) => each[x].path).find(({ block }) => block.kind === "phase")?.block.name;
      if (pipelined)
        band(lanes[0], chart.top, (_, x) => phaseAt(x) && { key: phaseAt(x), labels: [phaseAt(x)] });
      const unit = unitFor((to - from) / 4, 1000, [
        "cycles",
        "thousand cycles",
        "million cycles",
        "billion cycles",
      ]);
      const seconds = unitFor((unit.scale / profile.target.clock_hz) * 1e12, 1000, [
        "ps",
        "ns",
        "µs",
        "ms",
        "s",
      ]);
      const each = commas(((unit.scale / profile.target.clock_hz) * 1e12) / seconds.scale);
      chart.xAxis(`time (${unit.name}; 1 = ${each} ${seconds.name})`, unit.scale, 1 / unit.scale);
      const { step, start = starts.get(step) } = chosenStep.get();
      if (step && start < to && start + step.duration > from) {
        const [left, right] = [Math.max(start, from), Math.min(start + step.duration, to)].map(chart.x);
        for (const ipu of step.ipus)
          chart.outline(left, chart.top + HEAD + ipu * LANE + LABELS, right - left, BARS);
      }
    },
    describe(time, y) {
      const found = pointedAt(at(time, y));
      if (!found?.step) return found && `${ipuName(found.ipu)}: idle`;
      const { step, path } = found;
      const phases = PHASES.flatMap((name, n) => (step.cycles[n] ? `${name} ${commas(step.cycles[n])}` : []));
      const where = path.map(({ block }) => block.name).join(" › ");
      return [where, named(step.origin), `step ${step.name}`, `cycles: ${phases.join(", ")}`]
        .filter(Boolean)
        .join("\n");
    },
    pick(time, y) {
      const found = pointedAt(at(time, y));
      if (found?.step && !dragged) chosenStep.set(found);
    },
  });

  function show(start, span) {
    // Zooming in and out again may round to just under the whole run.
    span = span > total - 1 ? total : clamp(span, Math.min(100, total), total);
    from = clamp(start, 0, total - span);
    to = from + span;
    chart.draw();
  }
  const zoom = (factor, about = (from + to) / 2) =>
    show(about - (about - from) / factor, (to - from) / factor);
  $("zoom-in").onclick = () => zoom(3);
  $("zoom-out").onclick = () => zoom(1 / 3);
  $("zoom-all").onclick = () => show(0, total);
  chart.canvas.ondblclick = (event) => chart.pointed(event, (time) => zoom(4, time));
  chart.canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    chart.pointed(event, (time) => zoom(Math.exp(-clamp(event.deltaY, -50, 50) / 100), time));
  };
  let grip;
  chart.canvas.onpointerdown = (event) => ([grip, dragged] = [{ x: event.clientX, from }, false]);
  chart.canvas.addEventListener("pointermove", (event) => {
    if (!event.buttons || !grip) return void (grip = null);
    dragged ||= Math.abs(event.clientX - grip.x) > 3;
    if (dragged) show(grip.from - ((event.clientX - grip.x) * (to - from)) / chart.width, to - from);
  });

  legend("timeline-legend", [...PHASES.map((name, n) => [name, PHASE_COLOURS[n]]), ["idle", "#e9edf3"]]);
  $("timeline-legend").append(
    element(
      "span",
      {},
      "A column's height is the share of that time spent in each phase. Above it: the stage, layer or op.",
    ),
  );
  chosenStep.watch(() => {
    const { step, reveal } = chosenStep.get();
    if (reveal) show(starts.get(step) - 4 * step.duration, 9 * step.duration);
    else chart.draw();
  });
}

views.push(showTimeline);
