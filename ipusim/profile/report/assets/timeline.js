// The timeline's state, which is the chosen execution of a step and the zoom, and the ways to change it.

const RUN_CYCLES = Math.max(profile.cycles.total, 1);
const LEAST_SPAN = Math.min(100, RUN_CYCLES); // cycles
const allExecutions = new Executions(() => true);

/** The dearest step's middle execution, which in a pipeline lies in the steady state. */
const firstChoice = once(() => {
  const executions = executionsOf(dearest(steps.filter((step) => step.flops)) ?? dearest(steps));
  return executions.count && allExecutions.numberOf(executions.routeTo(executions.count >> 1));
});

/** It counts executions from the start of the run, so it names both a step and a round. */
const chosenExecution = indexSetting("step", allExecutions.count, firstChoice);
const chosenRoute = derived(() => (steps.length ? allExecutions.routeTo(chosenExecution.get()) : null));

const zoom = setting("zoom", {
  fallback: { from: 0, to: RUN_CYCLES },
  format: ({ from, to }) => `${from}-${to}`,
  parse(text) {
    const [from, to] =
      text
        .match(/^(\d+)-(\d+)$/)
        ?.slice(1)
        .map(Number) ?? [];
    if (to - from >= LEAST_SPAN && to <= RUN_CYCLES) return { from, to };
  },
});

/** The nearest zoom to this that lies within the run. */
function spanning(start, cycles) {
  // Zooming in and out again may round to just under the whole run.
  const span = cycles > RUN_CYCLES - 3 ? RUN_CYCLES : Math.max(Math.round(cycles), LEAST_SPAN);
  const from = clamp(Math.round(start), 0, RUN_CYCLES - span);
  return { from, to: from + span };
}

function isInSight(route) {
  const [{ from, to }, { start }] = [zoom.get(), route.at(-1)];
  return start <= to && start + stepOf(route).duration >= from;
}

/** The time that the reader is looking at: the chosen step's if it is in sight, or else the middle. */
function timeInSight() {
  const [{ from, to }, route] = [zoom.get(), chosenRoute()];
  return route && isInSight(route) ? Math.max(route.at(-1).start, from) : (from + to) / 2;
}

function zoomedBy(factor, about = timeInSight()) {
  const { from, to } = zoom.get();
  return spanning(about - (about - from) / factor, (to - from) / factor);
}

function centredOn(route, span) {
  return spanning(route.at(-1).start - Math.max(span - stepOf(route).duration, 0) / 2, span);
}

/** The scale never changes, and the timeline pans only if it must. `how` is "set" or "adjust". */
function chooseRoute(route, how = "set") {
  const { from, to } = zoom.get();
  chosenExecution[how](allExecutions.numberOf(route));
  if (!isInSight(route)) zoom[how](centredOn(route, to - from));
}

/** The chosen step, in the round that the reader has panned to. */
function routeInSight() {
  const route = chosenRoute();
  return isInSight(route) ? route : routeNear(stepOf(route), timeInSight());
}

function moveAmong(executions, by, how) {
  const number = clamp(executions.numberOf(routeInSight()) + by, 0, executions.count - 1);
  chooseRoute(executions.routeTo(number), how);
}

const moveStep = (by, how) => moveAmong(allExecutions, by, how);
const moveRound = (by, how) => moveAmong(executionsOf(stepOf(chosenRoute())), by, how);

function goToRoute(route) {
  chooseRoute(route);
  goTo("timeline");
}

function goToStep(step) {
  goToRoute(routeNear(step, timeInSight()));
}

views.push(() => {
  const actions = {
    "zoom-in": () => zoom.set(zoomedBy(3)),
    "zoom-out": () => zoom.set(zoomedBy(1 / 3)),
    "zoom-all": zoom.reset,
    "zoom-step": () =>
      zoom.set(centredOn(chosenRoute(), Math.max(9 * stepOf(chosenRoute()).duration, LEAST_SPAN))),
    "step-previous": () => moveStep(-1),
    "step-next": () => moveStep(1),
    "round-previous": () => moveRound(-1),
    "round-next": () => moveRound(1),
  };
  for (const [id, onclick] of Object.entries(actions)) $(id).onclick = onclick;
  $("zoom-step").hidden = $("step").hidden = !steps.length;
});
