// Draw the views one at a time, so that the first are usable while the rest are built.

for (const show of [
  showMemory,
  showTile,
  showLiveness,
  showTimeline,
  showStep,
  showOps,
  showTraffic,
  showProgram,
]) {
  show();
  await new Promise((resolve) => setTimeout(resolve));
}
document.body.dataset.ready = "true";
