// The two profiles' traffic.

views.push(() => {
  const measure = measureOf("traffic", Object.values(paired)[0].traffic, { bytes: "Bytes" });
  changeTable("traffic", {
    label: "Traffic by tensor",
    labels: [nameColumn("tensor"), wordColumn("kind"), wordColumn("cause")],
    rows: () => shown().traffic,
    scale: () => scaleOf(measure.get()),
    filter: { placeholder: "Filter by tensor, kind or cause", text: (x) => [x.name, x.kind, x.cause] },
    groupings: { kind: (x) => x.kind, cause: (x) => x.cause, [UNGROUPED]: null },
  });
});
