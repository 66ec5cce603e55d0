// The table of operations.

const MOST_OPEN = 40; // ops, up to which the groups start open

/** A group's figures. Shares are weighted as they are within an op. */
function totalOf(name, ops) {
  const added = (field) => sum(ops, (op) => op[field]);
  const computing = ops.filter((op) => op.tile_balance !== null);
  const mean = (some, field) =>
    sum(some, (op) => op[field] * op.busy_cycles) / (sum(some, (op) => op.busy_cycles) || 1);
  return {
    ...Object.fromEntries(["cycles", "busy_cycles", "flops", "received_bytes"].map((x) => [x, added(x)])),
    name,
    ops,
    type: counted(ops.length, "op"),
    plan: "",
    memory_bytes:
      added("always_live_bytes") + largest(ops.map((op) => op.memory_bytes - op.always_live_bytes)),
    phases: Object.fromEntries(PHASES.map((phase) => [phase, sum(ops, (op) => op.phases[phase])])),
    peak_share: mean(ops, "peak_share"),
    tile_balance: computing.length ? mean(computing, "tile_balance") : null,
  };
}

function phaseBar(phases, most) {
  const part = (name, n) =>
    element("i", { style: `width: ${(100 * phases[name]) / most}%; background: ${PHASE_COLOURS[n]}` });
  return element(
    "div",
    { className: "bar", title: PHASES.map((x) => `${x} ${commas(phases[x])}`).join(", ") },
    ...PHASES.map(part),
  );
}

function showOps() {
  const below = (text) => (text ? element("small", { className: "below" }, text) : null);
  const placeOf = ({ module, line }) =>
    [module && `in ${module}`, line && `at ${line}`].filter(Boolean).join(" ");
  const columns = [
    ["name", "name", (x) => [x.name, x.sources && below(provenance(x)), below(placeOf(x))]],
    ["type", "type", (x) => x.type],
    [">cycles", "cycles", (x) => commas(x.cycles)],
    [">share", "cycles", (x) => percent(x.cycles, profile.cycles.total)],
    ["by phase", "cycles", (x, most) => phaseBar(x.phases, most)],
    ...(IPUS > 1 ? [[">busy cycles", "busy_cycles", (x) => commas(x.busy_cycles)]] : []),
    [">FLOPs", "flops", (x) => (x.flops ? metric(x.flops) : "")],
    [">of peak", "peak_share", (x) => (x.flops ? percent(x.peak_share) : "")],
    [">tile balance", "tile_balance", (x) => (x.tile_balance === null ? "" : percent(x.tile_balance))],
    [">exchange", "received_bytes", (x) => size(x.received_bytes)],
    [">memory", "memory_bytes", (x) => size(x.memory_bytes)],
    ["plan", "plan", (x) => x.plan],
  ];
  const searched = profile.ops.map((op) =>
    [op.name, op.type, op.layer, op.plan, op.added_by, op.module, op.line, ...op.sources].join("\n").toLowerCase(),
  );
  let [sortedBy, descending] = [2, true];

  function update() {
    const field = columns[sortedBy][1];
    const ascending = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    const sorted = (rows) => rows.toSorted((a, b) => (descending ? -1 : 1) * ascending(a[field], b[field]));
    const words = $("ops-filter").value.toLowerCase().split(/\s+/);
    const ops = sorted(profile.ops.filter((_, n) => words.every((word) => searched[n].includes(word))));
    const grouping = $("ops-grouping").value;
    const groups = grouping === "nothing" ? [] : [...groupBy(ops, (op) => op[grouping])];
    const totals = sorted(groups.map(([name, members]) => totalOf(name || "(no layer)", members)));
    const most = largest([...ops, ...totals].map((x) => x.cycles)) || 1;

    const view = table(columns.map(([heading]) => heading));
    const row = (x, properties) => {
      const made = view.row(
        columns.map(([, , show]) => show(x, most)),
        properties,
      );
      made.cells[1].className = "word";
      return made;
    };
    const opRow = (op, className = "") =>
      row(op, {
        className: `op clickable ${className}`,
        onclick: () => goToStep(dearest(stepsByOrigin.get(originKey(op)))),
      });
    const isOpen = (group) =>
      ops.length <= MOST_OPEN ||
      totals.length === 1 ||
      (group === totals[0] && group.ops.length <= MOST_OPEN / 2);
    const groupRows = (group) =>
      expandable(row(group), group.ops, (op) => opRow(op, "member"), isOpen(group));
    view.body.append(...(totals.length ? paged(totals, groupRows) : paged(ops, (op) => opRow(op))));
    view.heads.forEach((head, n) => {
      head.classList.add("sortable");
      if (n === sortedBy) head.ariaSort = descending ? "descending" : "ascending";
      head.onclick = () => {
        [sortedBy, descending] = [
          n,
          n === sortedBy ? !descending : !["name", "type"].includes(columns[n][1]),
        ];
        update();
      };
    });
    $("ops-table").replaceChildren(view.root);
    $("ops-total").textContent =
      `${counted(ops.length, "op")}, ${commas(sum(ops, (op) => op.cycles))} cycles`;
  }

  $("ops-filter").oninput = $("ops-grouping").onchange = update;
  $("ops-csv").onclick = async () => {
    const csv = await (await inflated($("packed-csv").textContent, "gzip")).blob();
    element("a", { href: URL.createObjectURL(csv), download: "ops.csv" }).click();
  };
  update();
}
