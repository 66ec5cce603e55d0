// The two profiles' ops.

views.push(() => {
  const { has_modules, ops } = Object.values(paired)[0];
  const hasModules = has_modules.every(Boolean);
  const lacking = has_modules.some(Boolean)
    ? `The profile ${SIDES[has_modules.indexOf(false)]} records no`
    : "Neither profile records";
  Object.assign($("ops-modules"), {
    hidden: hasModules,
    textContent: `${lacking} modules, so the ops cannot be grouped by layer or by module.`,
  });
  const measure = measureOf("ops", ops);
  changeTable("ops", {
    label: "Time by op",
    labels: [nameColumn("name"), wordColumn("type")],
    rows: () => shown().ops,
    scale: () => scaleOf(measure.get()),
    filter: {
      placeholder: `Filter by ${hasModules ? "module, " : ""}name or type`,
      text: (op) => [op.name, op.type, op.module],
      module: (op) => op.module ?? "",
    },
    groupings: { type: (op) => op.type, ...(hasModules && BY_MODULE), [UNGROUPED]: null },
  });
});
