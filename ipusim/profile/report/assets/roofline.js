// Each op against the chip's limits, as ipusim/profile/roofline.py has them. Both axes are logarithms.

const { roofline } = profile;
const NO_LIMIT = "none";
const LIMIT_COLOURS = { compute: "var(--compute)", ...WAY_COLOURS, [NO_LIMIT]: "var(--sync)" };
const RUN_MARK = "◆";
const MOST_DECADES = 6; // of FLOP/s; slower ops lie on the floor
const REACH = 14; // pixels, within which the pointer finds a point

/** The longest first, and those without a point last. */
const bounds = roofline.ops.toSorted((a, b) => Boolean(b.flops) - Boolean(a.flops) || b.seconds - a.seconds);
const plottedBounds = bounds.filter((op) => op.flops);
const boundIndex = indexSetting("roofline.op", bounds.length);
const chosenBound = () => bounds[boundIndex.get()];

const limitOf = (op) => op.limit ?? NO_LIMIT;
const flopRate = (op) => op.flops / op.seconds;

const opsByName = groupBy(profile.ops, named);

/** Names may repeat, so its longest step decides, unless that is a load from streaming memory for it. */
function opOfBound(bound) {
  const ofStep = opOf.get(steps[bound.step].key);
  return named(ofStep) === named(bound) ? ofStep : opsByName.get(named(bound))[0];
}

function perSecond(amount, what) {
  const { scale, name } = metricUnit(amount);
  return inUnit(Math.round(amount), { scale, name: `${name}${what}/s` });
}

const shareOfTime = (op) => op.seconds / (roofline.run.seconds || 1);

function describeBound(op) {
  if (!op.limit) return "It has no FLOPs, and moves nothing between tiles.";
  const rate = op.flops ? `${perSecond(flopRate(op), "FLOP")} in ${op.precision}` : "No FLOPs";
  const shares = Object.entries(op.least_seconds)
    .sort(([, a], [, b]) => b - a)
    .map(([limit, seconds]) => `${percent(seconds, op.seconds)} of the ${limit} roof`);
  return `Bound by ${op.limit}. ${rate}. It reaches ${shares.join(", ")}. Its longest phase is ${op.phase}.`;
}

const boundTip = (op) => `${named(op)}\n${describeBound(op)}`;

function logTick(power) {
  if (power < 0) return power < -3 ? `1e${power}` : (10 ** power).toFixed(-power);
  return metric(10 ** power).replace(".0", "");
}

class RooflineChart extends Chart {
  /** `ways` are the bandwidths whose bytes it counts. `isShown(op)` is false for those to be faint. */
  constructor(id, ways, axisLabel, isShown) {
    super(id, {
      label: `Each op's FLOP/s against its ${axisLabel}`,
      draw: () => this.#draw(axisLabel, isShown),
      cursor: { setting: boundIndex, describe: (index) => boundTip(bounds[index]) },
      keys: { Enter: () => bounds.length && goToStep(steps[chosenBound().step]) },
      describe: (x, y) => this.#nearest(x, y, [...plottedBounds, roofline.run], boundTip),
      pick: (x, y) => this.#nearest(x, y, plottedBounds, (op) => boundIndex.set(bounds.indexOf(op))),
    });
    const rates = roofline.bytes_per_second;
    this.ways = ways.filter((way) => way in rates).sort((a, b) => rates[b] - rates[a]);
    this.precisions = [...new Set(plottedBounds.map((op) => op.precision))];
    if (!this.precisions.length) this.precisions.push("float");
    this.peak = Math.log10(largest(this.precisions.map((name) => roofline.flops_per_second[name])));
  }

  /** The logarithm of its FLOPs for each byte of the way that takes it longest. Infinite if it has none. */
  #intensity(op) {
    const way = this.ways[argmax(this.ways.map((each) => op.least_seconds[each] ?? 0))];
    return Math.log10(op.flops / (op.bytes[way] ?? 0));
  }

  /** Where a way's roof is at this height. */
  #meeting = (way, height) => height - Math.log10(roofline.bytes_per_second[way]);

  /** The last decade holds the ops that move no such bytes. */
  #setDomain() {
    const points = [...plottedBounds, roofline.run].filter((op) => op.flops);
    const ridges = this.ways.map((way) => this.#meeting(way, this.peak));
    const xs = points.map((op) => this.#intensity(op)).filter(Number.isFinite);
    const lowest = (numbers) => numbers.reduce((least, x) => Math.min(least, x));
    const floor = lowest([this.peak - 2, ...points.map((op) => Math.log10(flopRate(op)))]);
    const left = Math.floor(lowest([...xs, ...ridges.map((x) => x - 2.5)]) - 0.1);
    const right = Math.ceil(largest([...xs, ...ridges.map((x) => x + 2.5)]) + 0.1) + 1;
    this.domain(left, right, Math.floor(Math.max(floor - 0.1, this.peak - MOST_DECADES)), this.peak + 0.45);
  }

  #place(op) {
    const [x, y] = [Math.min(this.#intensity(op), this.xHigh - 0.5), Math.log10(flopRate(op))];
    return [this.x(x), this.y(Math.max(y, this.yLow + 0.02))];
  }

  #nearest(x, y, ops, answer) {
    const closeness = ops.map((op) => {
      const [across, down] = this.#place(op);
      return Math.max(REACH - Math.hypot(across - this.x(x), down - this.y(y)), 0) || 0;
    });
    return largest(closeness) ? answer(ops[argmax(closeness)]) : null;
  }

  #draw(axisLabel, isShown) {
    this.#setDomain();
    this.#drawAxes(axisLabel);
    this.#drawRoofs();
    for (const op of plottedBounds) this.#drawPoint(op, isShown(op) ? 0.65 : 0.06);
    if (roofline.run.flops) this.text(RUN_MARK, ...this.#place(roofline.run), "center", INK);
    if (chosenBound()?.flops) {
      const [x, y] = this.#place(chosenBound());
      this.outline(x - 8, y - 8, 16, 16);
    }
  }

  #drawAxes(label) {
    const [bottom, gutter] = [this.top + this.height, this.x(this.xHigh - 1)];
    this.box(gutter, this.top, this.left + this.width - gutter, this.height, FAINT);
    this.text("no bytes", this.x(this.xHigh - 0.5), bottom + 13, "center");
    for (const power of ticks(this.xLow, this.xHigh - 2, this.width / 50, 1)) {
      this.box(Math.round(this.x(power)), this.top, 1, this.height, LINE);
      this.text(logTick(power), this.x(power), bottom + 13, "center");
    }
    for (const power of ticks(this.yLow, this.yHigh, this.height / 30, 1)) {
      this.box(this.left, Math.round(this.y(power)), this.width, 1, LINE);
      this.text(logTick(power), this.left - 6, this.y(power), "right");
    }
    this.text(label, this.left + this.width / 2, bottom + 30, "center");
    this.#textAt("FLOP/s on each IPU", 8, this.top + this.height / 2, -Math.PI / 2, SOFT);
  }

  #drawRoofs() {
    for (const precision of this.precisions) {
      const rate = roofline.flops_per_second[precision];
      const height = Math.log10(rate);
      const start = Math.min(...this.ways.map((way) => this.#meeting(way, height)));
      this.#line([Math.max(start, this.xLow), height], [this.xHigh, height], LIMIT_COLOURS.compute);
      const label = `${precision}, ${perSecond(rate, "FLOP")}`;
      // Roofs lie too close for a label between them, so it interrupts its own.
      const [right, width] = [this.x(this.xHigh - 1) - 8, this.context.measureText(label).width];
      this.box(right - width - 4, this.y(height) - 6, width + 8, 12, CARD);
      this.text(label, right, this.y(height), "right", INK);
    }
    // Two slopes may lie close together, so the faster one's label is above it, and the other's below.
    this.ways.forEach((way, n) => {
      const rate = roofline.bytes_per_second[way];
      const foot = Math.max(this.yLow, this.xLow + Math.log10(rate));
      const [from, to] = [foot, this.peak].map((height) => [this.#meeting(way, height), height]);
      this.#line(from, to, LIMIT_COLOURS[way]);
      const angle = Math.atan2(this.y(to[1]) - this.y(from[1]), this.x(to[0]) - this.x(from[0]));
      const label = `${way}, ${perSecond(rate, "B")}`;
      const offsets = [this.context.measureText(label).width / 2 + 22, n ? 11 : -10];
      this.#textAt(label, this.x(from[0]), this.y(from[1]), angle, INK, offsets);
    });
  }

  #drawPoint(op, strength) {
    const { context } = this;
    const longest = plottedBounds[0].seconds;
    context.fillStyle = resolved(tint(LIMIT_COLOURS[op.limit], strength, "transparent"));
    context.beginPath();
    context.arc(...this.#place(op), 2.5 + 5 * Math.sqrt(op.seconds / longest), 0, 2 * Math.PI);
    context.fill();
  }

  #line(from, to, colour) {
    const { context } = this;
    Object.assign(context, { strokeStyle: resolved(colour), lineWidth: 2 });
    context.beginPath();
    for (const [x, y] of [from, to]) context.lineTo(this.x(x), this.y(y));
    context.stroke();
  }

  #textAt(text, x, y, angle, colour, offsets = [0, 0]) {
    this.context.save();
    this.context.translate(x, y);
    this.context.rotate(angle);
    this.text(text, ...offsets, "center", colour);
    this.context.restore();
  }
}

function boundsTable() {
  const intensity = (way) =>
    numberColumn(
      `intensity: ${way}`,
      `Its FLOPs for each byte of ${way}`,
      (op) => (op.flops && op.bytes?.[way] ? op.flops / op.bytes[way] : null),
      (x) => commas(Number(x.toPrecision(3))),
    );
  const ways = ["exchange", "streaming memory"].filter((way) => roofline.run.bytes[way]);
  return new Table("roofline", {
    label: "Ops and the limits that bind them",
    columns: [
      nameColumn("name", (op) => [aboutOp(opOfBound(op))]),
      wordColumn("type"),
      wordColumn(
        "bound by",
        (op) => op.limit,
        (limit) => [swatch(LIMIT_COLOURS[limit]), limit],
      ),
      shareColumn("of its roof", "How near it comes to the limit that binds it", (op) => op.share || null),
      {
        heading: "longest phase",
        hint: "Where most of its time goes. Far below the roof, that may not be the limit that binds it",
        className: "word",
        value: (op) => op.phase,
      },
      shareColumn("time", "Its share of the time for which the IPUs are busy", shareOfTime),
      numberColumn(
        "FLOP/s",
        "On each of its IPUs",
        (op) => (op.flops ? Math.round(flopRate(op)) : null),
        metric,
      ),
      ...ways.map(intensity),
    ],
    rows: () => bounds,
    sort: "-time",
    filter: {
      placeholder: `Filter by ${HAS_MODULES ? "module, " : ""}name, type or limit`,
      text: (op) => [op.name, op.type, limitOf(op), op.precision, ...opOfBound(op).sources],
      module: (op) => opOfBound(op).module,
    },
    groupings: { [UNGROUPED]: null, limit: limitOf, type: (op) => op.type },
    total: (ops) => ({ seconds: sum(ops, (op) => op.seconds), flops: sum(ops, (op) => op.flops) }),
    pick: (op) => boundIndex.set(bounds.indexOf(op)),
    isChosen: (op) => op === chosenBound(),
    csv: true,
  });
}

views.push(() => {
  const table = boundsTable();
  const matching = derived(() => new Set(table.matching()));
  const isShown = (op) => matching().has(op);
  new RooflineChart("roofline-exchange", ["exchange"], "FLOPs for each byte of exchange", isShown);
  const offChip = ["streaming memory", "host"];
  new RooflineChart(
    "roofline-streaming",
    offChip,
    "FLOPs for each byte from or to streaming memory or the host",
    isShown,
  );
  const entry = ([limit, ops]) => [
    `${limit === NO_LIMIT ? "no limit applies" : `bound by ${limit}`}: ${counted(ops.length, "op")}, ${percent(sum(ops, shareOfTime))} of the time`,
    LIMIT_COLOURS[limit],
  ];
  legend("roofline-legend", [...groupBy(bounds, limitOf)].map(entry));
  $("roofline-legend").append(`${RUN_MARK} ${roofline.run.name}`);
  Object.assign($("roofline-step"), {
    disabled: !bounds.length,
    onclick: () => goToStep(steps[chosenBound().step]),
  });
  follow(() => {
    const op = chosenBound();
    $("roofline-title").textContent = op ? named(op) : "No ops";
    $("roofline-facts").textContent = op ? describeBound(op) : "";
  });
});
