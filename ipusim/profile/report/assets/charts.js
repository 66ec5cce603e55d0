// Canvas charts: axes, stacked columns, pointing and keys.

const FONT = '12px system-ui, "Liberation Sans", sans-serif';
const THINNEST = 2; // pixels; a thinner column would vanish under the marker
const themed = (...names) => names.map((name) => `var(--${name})`);
const [INK, SOFT, LINE, FAINT, CARD, BAD] = themed("ink", "soft", "line", "faint", "card", "bad");

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const resolvedColours = new Map();
darkScheme.addEventListener("change", () => resolvedColours.clear());

/** A canvas knows no CSS variables, so an element works out what a colour is in the present scheme. */
function resolved(colour) {
  if (!resolvedColours.has(colour)) {
    const probe = document.body.appendChild(element("i", { style: `color: ${colour}` }));
    resolvedColours.set(colour, getComputedStyle(probe).color);
    probe.remove();
  }
  return resolvedColours.get(colour);
}

/** A share of a colour, from 0 to 1, over another. */
const tint = (colour, share, under = CARD) =>
  `color-mix(in srgb, ${colour} ${Math.round(100 * share)}%, ${under})`;

function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / Math.max(count, 1), least) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((x) => x * power).find((x) => x >= rough);
  const first = Math.ceil(low / step);
  return range(Math.max(Math.floor(high / step) - first + 1, 0)).map((n) => (first + n) * step);
}

class Chart {
  /**
   * label     Says what it shows, to those who cannot see it.
   * draw      Paints it: at first, and when a setting that it read, the size or the colour scheme changes.
   * describe  Gives the tooltip for the pointer's x and y, in the units of the axes. `pick` answers a click.
   * cursor    What the arrow keys move: an index `setting`, with `describe(index)`. In a grid, `across` is the
   *           length of a row. `move(index)` replaces the setting's own `adjust`.
   * keys      Handlers of further keys, by name.
   */
  constructor(id, { label, draw, describe, pick, cursor, keys = {}, margins = {} }) {
    this.canvas = Object.assign($(id), { role: "img", ariaLabel: label, tabIndex: 0 });
    this.context = this.canvas.getContext("2d");
    this.margins = { left: 68, right: 12, top: 10, bottom: 38, ...margins };
    this.paint = draw;
    this.canvas.onpointermove = (event) =>
      showTip(this.pointed(event, describe), event.clientX + 14, event.clientY + 14);
    this.canvas.onpointerleave = this.canvas.onblur = hideTip;
    this.canvas.onclick = (event) => this.pointed(event, pick);
    onKeys(this.canvas, { Escape: hideTip, ...(cursor && this.#cursorKeys(cursor)), ...keys });
    new ResizeObserver(() => this.canvas.clientWidth !== this.drawnWidth && this.draw()).observe(this.canvas);
    darkScheme.addEventListener("change", () => this.draw());
    // Later, so that `draw` can use the variable that this chart is assigned to.
    queueMicrotask(() => {
      follow(() => this.draw());
      if (cursor) this.#announce(cursor);
    });
  }

  #cursorKeys({ setting, across = 1, move = setting.adjust }) {
    const by = (distance) => () =>
      setting.count() && move(clamp(setting.get() + distance(), 0, setting.count() - 1));
    const page = () => Math.ceil(setting.count() / 20);
    return {
      ArrowLeft: by(() => -1),
      ArrowRight: by(() => 1),
      ArrowUp: by(() => -across),
      ArrowDown: by(() => across),
      PageUp: by(() => -page()),
      PageDown: by(page),
      Home: by(() => -Infinity),
      End: by(() => Infinity),
    };
  }

  /** Say what the cursor is on: to a screen reader, and in the tooltip while the keyboard is in use. */
  #announce({ setting, describe }) {
    const { canvas } = this;
    const tip = () => showTipUnder(canvas, canvas.ariaValueText);
    canvas.onfocus = () => requestAnimationFrame(tip); // once the browser has scrolled to it
    follow(() => {
      const [index, count] = [setting.get(), setting.count()];
      const range = { ariaValueMin: 0, ariaValueMax: Math.max(count - 1, 0), ariaValueNow: index };
      Object.assign(canvas, range, { role: "slider", ariaValueText: count ? describe(index) : "" });
      tip();
    });
  }

  draw() {
    const { canvas, context, margins } = this;
    const { clientWidth: width, clientHeight: height } = canvas;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = FONT;
    context.textBaseline = "middle";
    this.drawnWidth = width;
    this.left = margins.left;
    this.top = margins.top;
    this.width = Math.max(width - margins.left - margins.right, 1);
    this.height = height - margins.top - margins.bottom;
    this.paint(this);
  }

  domain(xLow, xHigh, yLow, yHigh) {
    Object.assign(this, { xLow, xHigh, yLow, yHigh });
  }

  x = (value) => this.left + ((value - this.xLow) / (this.xHigh - this.xLow)) * this.width;
  y = (value) => this.top + ((this.yHigh - value) / (this.yHigh - this.yLow)) * this.height;

  pointed(event, handler) {
    const across = (event.offsetX - this.left) / this.width;
    const down = (event.offsetY - this.top) / this.height;
    if (!handler || across < 0 || across >= 1 || down < 0 || down >= 1) return null;
    return handler(
      this.xLow + across * (this.xHigh - this.xLow),
      this.yHigh - down * (this.yHigh - this.yLow),
    );
  }

  box(x, y, width, height, colour) {
    this.context.fillStyle = resolved(colour);
    this.context.fillRect(x, y, width, height);
  }

  outline(x, y, width, height) {
    for (const [colour, lineWidth] of [
      [CARD, 5],
      [INK, 2],
    ]) {
      Object.assign(this.context, { strokeStyle: resolved(colour), lineWidth });
      this.context.strokeRect(x, y, width, height);
    }
  }

  text(text, x, y, align = "left", colour = SOFT) {
    Object.assign(this.context, { fillStyle: resolved(colour), textAlign: align });
    this.context.fillText(text, x, y);
  }

  xAxis(label, scale = 1, least = 1) {
    const bottom = this.top + this.height;
    this.box(this.left, bottom, this.width, 1, SOFT);
    for (const tick of ticks(this.xLow / scale, this.xHigh / scale, this.width / 110, least)) {
      const x = this.x(tick * scale);
      this.box(Math.round(x), bottom, 1, 4, SOFT);
      this.text(commas(tick), x, bottom + 13, x > this.left + this.width - 12 ? "right" : "center");
    }
    this.text(label, this.left + this.width / 2, bottom + 30, "center");
  }

  yAxis(label, unit) {
    for (const tick of ticks(0, this.yHigh / unit.scale, this.height / 34, 1 / unit.scale)) {
      const y = Math.round(this.y(tick * unit.scale));
      this.box(this.left, y, this.width, 1, LINE);
      this.text(commas(tick), this.left - 6, y, "right");
    }
    this.context.save();
    this.context.rotate(-Math.PI / 2);
    this.text(`${label} (${unit.name})`, -this.top - this.height / 2, 8, "center");
    this.context.restore();
  }

  /** Where several columns share a slot it shows the tallest, so that no peak is lost. */
  columns(layers, colours) {
    const count = layers[0].length;
    const heights = range(count).map((n) => sum(layers, (layer) => layer[n]));
    const slots = Math.min(count, Math.ceil(this.width / THINNEST));
    this.tallest = (position) => {
      const reach = Math.floor((2 * count) / this.width);
      const start = Math.max(Math.floor(position) - reach, 0);
      const near = heights.slice(start, start + 2 * reach + 1);
      return largest(near) > 1.02 * heights[Math.floor(position)]
        ? start + argmax(near)
        : Math.floor(position);
    };
    for (let slot = 0; slot < slots; slot++) {
      const [start, stop] = [slot, slot + 1].map((edge) => Math.floor((edge * count) / slots));
      const [left, right] = [slot, slot + 1].map((edge) =>
        Math.round(this.left + (edge * this.width) / slots),
      );
      const n = start + argmax(heights.slice(start, stop));
      let below = 0;
      layers.forEach((layer, index) => {
        const [bottom, top] = [below, (below += layer[n])].map(this.y);
        this.box(left, top, right - left - (right - left > 12), bottom - top, colours[index]);
      });
    }
  }

  limit(value, label) {
    const y = Math.round(this.y(value));
    for (let x = 0; x < this.width - 5; x += 9) this.box(this.left + x, y, 5, 1.5, BAD);
    const width = this.context.measureText(label).width + 8;
    this.box(this.left + this.width - width, y - 16, width, 14, tint(CARD, 0.88, "transparent"));
    this.text(label, this.left + this.width - 4, y - 8, "right", BAD);
  }

  marker(position) {
    this.box(Math.round(this.x(position)), this.top, 1, this.height, tint(INK, 0.4, "transparent"));
    this.text("▼", Math.round(this.x(position)) + 0.5, this.top - 3, "center", INK);
  }
}
