// The two profiles' phases, and the choices that hold for the whole page.

views.push(() => {
  const programs = Object.keys(paired).map((value) => ({ value, label: value }));
  if (programs.length > 1) buttons("programs", program, () => programs);
  buttons("units", unit, () => Object.entries(UNITS).map(([value, { name }]) => ({ value, label: name })));
  changeTable("phases", {
    label: "Time by phase",
    labels: [nameColumn("phase")],
    rows: () => shown().phases,
    scale: () => scaleOf("cycles"),
    withBars: true,
  });
});
