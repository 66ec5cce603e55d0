// Draw the views one at a time, so that the first are usable while the rest are built.

for (const show of views) {
  await show();
  await new Promise((resolve) => setTimeout(resolve));
}
bindDisclosures();
trackPlace();
document.body.dataset.ready = "true";
