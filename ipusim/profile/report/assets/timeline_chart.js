// Each IPU's time, as a lane. A pixel asks how many cycles of each phase lie before its edges.

const IS_PIPELINED = Object.keys(profile.pipeline_cycles).length > 0;
const IS_CROWDED = IPUS > 8;
const [LABEL_HEIGHT, LANE_GAP] = IS_CROWDED ? [14, 1] : [18, 10];
const BAR_HEIGHT = IS_CROWDED ? 12 : IPUS > 4 ? 26 : IPUS > 1 ? 44 : 90;
const LANE_HEIGHT = LABEL_HEIGHT + BAR_HEIGHT + LANE_GAP;
const LANES_TOP = IS_PIPELINED ? LABEL_HEIGHT + LANE_GAP : 0;
const LEAST_LABEL_WIDTH = 30; // pixels, on average

/** A path, and then ever fewer of its last parts. */
function shortenings(path) {
  const parts = path.split(/(?<=\/|\.(?!\d))/);
  return [path, ...[-3, -2, -1].map((count) => parts.slice(count).join(""))];
}

// Ways to label what `locate` found. Neighbours with the same key share a box, and the first label that fits.
const opLabel = ({ step }) =>
  step && {
    key: step.key,
    labels: () => [named(step.origin), ...shortenings(step.origin.name), step.origin.type],
  };

function layerLabel({ step }) {
  const layer = opOf.get(step?.key)?.layer;
  return layer
    ? { key: layer, labels: () => [...shortenings(layer), ...(layer.match(/\d+$/) ?? [])] }
    : undefined;
}

function stageLabel({ step, route }) {
  const name = `stage ${step?.stage}`;
  const call = route.find(({ event }) => event.part.name === name);
  const colour = call && tint(`hsl(${step.stage * 137} 60% 55%)`, 0.3);
  return call && { key: call.start, labels: () => [name, `${step.stage}`], colour };
}

function phaseLabel({ route }) {
  const phase = route.find(({ event }) => event.part.kind === "phase");
  return phase && { key: phase.start, labels: () => [phase.event.part.name] };
}

/** The labels of the finest of op, layer and stage that is wide enough to be named. */
function labelsOf(samples, span) {
  if (IS_PIPELINED && span * 12 > RUN_CYCLES) return samples.map(stageLabel);
  const ways = [opLabel, HAS_MODULES && layerLabel, IS_PIPELINED && stageLabel].filter(Boolean);
  const busy = samples.filter(({ step }) => step).length;
  const boxes = (items) => items.filter((item, x) => item && item.key !== items[x - 1]?.key).length;
  const candidates = ways.map((way) => samples.map(way));
  return candidates.find((items) => boxes(items) * LEAST_LABEL_WIDTH <= busy) ?? candidates.at(-1);
}

/** `items` has a label, or none, for each pixel. */
function drawLabels(chart, items, y) {
  let [first, count] = [0, 0];
  for (let x = 1; x <= items.length; x++) {
    if (x < items.length && items[x]?.key === items[first]?.key) continue;
    const [item, left, width] = [items[first], chart.left + first, x - first];
    first = x;
    if (!item) continue;
    chart.box(left, y, width - (width > 3), LABEL_HEIGHT - 2, item.colour ?? (count++ % 2 ? FAINT : LINE));
    const label =
      width > 8 && item.labels().find((text) => chart.context.measureText(text).width < width - 2);
    if (label) chart.text(label, left + width / 2, y + LABEL_HEIGHT / 2 - 0.5, "center", INK);
  }
}

const barsTop = (chart, ipu) => chart.top + LANES_TOP + ipu * LANE_HEIGHT + LABEL_HEIGHT;

/** Gives what the IPU does at each pixel. */
function drawLane(chart, ipu) {
  const [top, span] = [barsTop(chart, ipu), chart.xHigh - chart.xLow];
  const pixel = span / chart.width;
  const edges = range(chart.width + 1).map((x) => locate(ipu, chart.xLow + x * pixel));
  const samples = edges.slice(0, -1);
  const bottoms = samples.map(() => top + BAR_HEIGHT);
  chart.box(chart.left, top, chart.width, BAR_HEIGHT, FAINT);
  PHASE_COLOURS.forEach((colour, phase) => {
    chart.context.fillStyle = resolved(colour);
    samples.forEach(({ cycles }, x) => {
      const height = ((edges[x + 1].cycles[phase] - cycles[phase]) / pixel) * BAR_HEIGHT;
      if (height > 0.01) chart.context.fillRect(chart.left + x, (bottoms[x] -= height), 1, height);
    });
  });
  drawLabels(chart, labelsOf(samples, span), top - LABEL_HEIGHT);
  chart.text(ipuName(ipu), 0, top + 6, "left", INK);
  const idle = `${percent(IDLE[ipu], RUN_CYCLES)} idle`;
  if (IS_CROWDED) chart.text(idle, chart.left - 6, top + 6, "right");
  else if (IPUS > 1) chart.text(idle, 0, top + 20);
  return samples;
}

function drawTimeAxis(chart) {
  const names = ["cycles", "thousand cycles", "million cycles", "billion cycles"];
  const unit = unitFor((chart.xHigh - chart.xLow) / 4, 1000, names);
  const picoseconds = (unit.scale / profile.target.clock_hz) * 1e12;
  const time = unitFor(picoseconds, 1000, ["ps", "ns", "µs", "ms", "s"]);
  const label = `time (${unit.name}; 1 = ${commas(picoseconds / time.scale)} ${time.name})`;
  chart.xAxis(label, unit.scale, 1 / unit.scale);
}

function drawTimeline(chart) {
  const [{ from, to }, route] = [zoom.get(), chosenRoute()];
  chart.domain(from, to, chart.height, 0);
  const lanes = range(IPUS).map((ipu) => drawLane(chart, ipu));
  const phaseAt = (x) => lanes.map((samples) => phaseLabel(samples[x])).find(Boolean);
  if (IS_PIPELINED) drawLabels(chart, range(chart.width).map(phaseAt), chart.top);
  drawTimeAxis(chart);
  if (!route || !isInSight(route)) return;
  const [{ start }, { duration, ipus }] = [route.at(-1), stepOf(route)];
  const [left, right] = [Math.max(start, from), Math.min(start + duration, to)].map(chart.x);
  for (const ipu of ipus) chart.outline(left, barsTop(chart, ipu), Math.max(right - left, 1), BAR_HEIGHT);
}

function describeRoute(route) {
  const step = stepOf(route);
  const lines = [
    routeName(route),
    named(step.origin),
    `step ${step.name}`,
    `cycles: ${byPhase(step.cycles)}`,
  ];
  return lines.filter(Boolean).join("\n");
}

/** Choose the step that the nearest busy IPU above or below is running meanwhile. */
function moveLane(by) {
  const route = routeInSight();
  const { ipus, duration } = stepOf(route);
  const beyond = range(IPUS).filter((ipu) => (by > 0 ? ipu > ipus.at(-1) : ipu < ipus[0]));
  const found = beyond
    .map((ipu) => locate(ipu, route.at(-1).start + duration / 2))
    .filter(({ step }) => step);
  if (found.length) chooseRoute(found.at(by > 0 ? 0 : -1).route, "adjust");
}

const timelineKeys = {
  ArrowLeft: () => moveStep(-1, "adjust"),
  ArrowRight: () => moveStep(1, "adjust"),
  ArrowUp: () => moveLane(-1),
  ArrowDown: () => moveLane(1),
  PageUp: () => moveRound(-1, "adjust"),
  PageDown: () => moveRound(1, "adjust"),
  Home: () => moveStep(-Infinity, "adjust"),
  End: () => moveStep(Infinity, "adjust"),
  "+": () => zoom.adjust(zoomedBy(2)),
  "=": () => zoom.adjust(zoomedBy(2)),
  "-": () => zoom.adjust(zoomedBy(1 / 2)),
  0: zoom.reset,
};

views.push(() => {
  const canvas = $("timeline-chart");
  let grip; // where the pointer went down, and whether it has been dragged since
  const pointedAt = (time, y) => {
    const ipu = Math.floor((y - LANES_TOP) / LANE_HEIGHT);
    return ipu >= 0 && ipu < IPUS ? { ipu, ...locate(ipu, time) } : null;
  };
  canvas.style.height = `${LANES_TOP + IPUS * LANE_HEIGHT + 42}px`;
  const chart = new Chart("timeline-chart", {
    label: "What each IPU does over time",
    margins: { left: IS_CROWDED ? 150 : 76, top: 4 },
    draw: drawTimeline,
    describe(time, y) {
      const found = pointedAt(time, y);
      return found && (found.step ? describeRoute(found.route) : `${ipuName(found.ipu)}: idle`);
    },
    pick(time, y) {
      const found = pointedAt(time, y);
      if (found?.step && !grip?.dragged) chooseRoute(found.route);
    },
    cursor: { setting: chosenExecution, describe: () => describeRoute(chosenRoute()) },
    keys: steps.length ? timelineKeys : {},
  });

  canvas.ondblclick = (event) => chart.pointed(event, (time) => zoom.set(zoomedBy(4, time)));
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    chart.pointed(event, (time) =>
      zoom.adjust(zoomedBy(Math.exp(-clamp(event.deltaY, -50, 50) / 100), time)),
    );
  };
  canvas.onpointerdown = (event) => {
    grip = { x: event.clientX, ...zoom.get() };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.addEventListener("pointermove", (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    const [distance, span] = [event.clientX - grip.x, grip.to - grip.from];
    grip.dragged ||= Math.abs(distance) > 3;
    if (grip.dragged) zoom.adjust(spanning(grip.from - (distance * span) / chart.width, span));
  });
  legend("timeline-legend", [...PHASE_LEGEND, ["idle", FAINT]]);
});
