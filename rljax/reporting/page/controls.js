// The controls above the replies. They change the state, and are drawn again from it with the view.
"use strict";

const TYPING_PAUSE = 150; // milliseconds before a search begins
const isFramed = window !== window.top; // in a notebook, whose history is not ours to add to

let fixedOptions; // of the controls whose options never change

/** Changes the state, and draws the replies again. */
function update(changes) {
  Object.assign(state, changes);
  let note = "";
  const steps = stepsWithReplies(state);
  if (state.step !== null && steps.length && !steps.includes(state.step)) {
    note = `The report has none of these at step ${state.step}, so this is the nearest step. `;
    state.step = nearestStep(steps, state.step);
  }
  const tasks = heldOutTasks(state.run);
  if (!tasks.has(state.task)) state.task = tasks.keys().next().value ?? null;

  const focused = document.activeElement.id;
  const view = VIEWS[state.tab]();
  fill(byId("status"), note && element("span.note", note), view.status);
  fill(byId("legend"), tokenLegend(view.colours));
  fill(byId("view"), view.content);
  drawControls(steps, tasks);
  if (focused) byId(focused)?.focus({ preventScroll: true }); // a button of the view has been made anew
}

/** Goes to some replies from elsewhere on the page. The browser's Back button returns. */
function jump(changes) {
  if (!isFramed) {
    history.replaceState({ ...state }, "");
    history.pushState({ ...state, ...changes }, "");
  }
  update(changes);
  goToSection("replies");
}

/** Goes to the replies behind a point of a curve. If the run has saved none of that split or set, to any. */
function jumpToPoint(run, metric, step) {
  const { sets, curves } = data.runs[run];
  const isOfSet = (name) => metric.endsWith(`/${name}`) && curves.has(metric.slice(0, -name.length - 1));
  const set = sets.find(isOfSet) ?? "";
  const exact = { ...NO_FILTERS, run, step, set, split: metric.startsWith("eval/") ? "eval" : "train" };
  const filters = [exact, { ...exact, split: "" }].find((some) => stepsWithReplies(some).length);
  const named = metric.replace(/^eval\//, "").slice(0, set ? -set.length - 1 : undefined);
  const ofMetric = named.startsWith("length/") ? "length" : named;
  const sort = fixedOptions.sort.some(([key]) => key === ofMetric) ? ofMetric : "reward";
  jump({ ...(filters ?? { ...exact, split: "", set: "" }), tab: "list", sort, descending: true });
}

function moveStep(direction) {
  const steps = stepsWithReplies(state);
  const fromAll = direction > 0 ? steps[0] : steps.at(-1);
  const step = state.step === null ? fromAll : steps[steps.indexOf(state.step) + direction];
  if (step !== undefined) update({ step });
}

/** Returns the options of each control that the data decides, as pairs of a value and a label. */
function optionsOfData() {
  const some = (test) => data.replies.some(test);
  const orAll = (label, options) => (options.length > 1 ? [["", label], ...options] : []);
  const splits = [["train", "Training"], ["eval", "Held out"]];
  const sets = distinct(data.groups.map((group) => group.set));
  const rewards = distinct(data.replies.flatMap((reply) => reply.rewards.map(([name]) => name)));
  const kinds = [...KINDS_OF_REPLY].filter(([, kind]) => some(kind.has));
  const colours = [["logprob", "Log-probability"], ["advantage", "Advantage"]];
  return {
    run: orAll("All runs", data.runs.map((run, index) => [index, run.name])),
    split: orAll("Both", splits.filter(([split]) => data.groups.some((group) => group.split === split))),
    set: sets.some(Boolean) ? [["", "All sets"], ...sets.filter(Boolean).map((set) => [set, set])] : [],
    only: [["", "All"], ...kinds.map(([key, kind]) => [key, kind.label])],
    sort: [
      ["step", "Step"],
      ...(some((reply) => !isDenoised(reply) || reply.rewards.length) ? [["reward", "Reward"]] : []),
      ...rewards.map((name) => [`rewards/${name}`, `Reward: ${name}`]),
      ...(some((reply) => reply.advantage !== undefined) ? [["advantage", "Advantage"]] : []),
      ...(some((reply) => !isDenoised(reply)) ? [["length", "Length"]] : []),
    ],
    colour: [["", "Nothing"], ...colours.filter(([by]) => some((reply) => canColour(reply, by)))],
  };
}

function taskLabel(groups) {
  const [{ set, replies, task }] = groups;
  const place = isDenoised(replies[0]) ? `task ${task.split("-").at(-1)}, ` : ""; // many have one prompt
  const opening = replies[0].turns.slice(0, 1).filter((turn) => !turn.own);
  const text = textOf([...replies[0].prompt.slice(-1), ...opening]).slice(0, 90);
  return `${set ? `${set}: ` : ""}${text} (${place}${counted(groups.length, "evaluation", "evaluations")})`;
}

function drawControls(steps, tasks) {
  const options = {
    ...fixedOptions,
    step: [["", "All steps"], ...steps.map((step) => [step, step])],
    task: [...tasks].map(([key, groups]) => [key, taskLabel(groups)]),
  };
  for (const [id, choices] of Object.entries(options)) setOptions(byId(id), choices, state[id]);
  if (byId("sort").selectedIndex < 0) byId("sort").value = "reward"; // release 0.1.0 saved no parts of it
  if (byId("text").value !== state.text) byId("text").value = state.text;
  byId("descending").textContent = state.descending ? "high first" : "low first";

  const onlyControl = data.runs.every((run) => run.isControl);
  for (const control of byId("controls").children) {
    const select = control.querySelector("select");
    const isUseful = select ? select.length > 1 : !onlyControl;
    control.hidden = !isUseful || !control.dataset.tabs.split(" ").includes(state.tab);
  }
  byId("tabs").hidden = onlyControl;
  for (const tab of byId("tabs").children) tab.setAttribute("aria-pressed", tab.dataset.tab === state.tab);
}

function onKey(event) {
  const isTyping = event.target.matches("input[type=search], select");
  if (isTyping || event.metaKey || (event.ctrlKey && !event.altKey)) return; // some keyboards type [ with AltGr
  if (event.key === "[") moveStep(-1);
  if (event.key === "]") moveStep(1);
  if (event.key === "/") {
    event.preventDefault();
    byId("text").focus();
  }
}

function setUpControls() {
  fixedOptions = optionsOfData();
  if (!data.replies.length) return;
  for (const id of ["split", "set", "only", "sort", "colour", "task"]) {
    byId(id).addEventListener("change", () => update({ [id]: byId(id).value }));
  }
  for (const id of ["run", "step"]) {
    byId(id).addEventListener("change", () => update({ [id]: byId(id).value === "" ? null : Number(byId(id).value) }));
  }
  for (const tab of byId("tabs").children) tab.addEventListener("click", () => update({ tab: tab.dataset.tab }));
  byId("descending").addEventListener("click", () => update({ descending: !state.descending }));
  byId("earlier").addEventListener("click", () => moveStep(-1));
  byId("later").addEventListener("click", () => moveStep(1));
  let pause;
  byId("text").addEventListener("input", () => {
    state.text = byId("text").value;
    clearTimeout(pause);
    pause = setTimeout(() => update({}), TYPING_PAUSE);
  });
  document.addEventListener("keydown", onKey);
  window.addEventListener("popstate", (event) => update(event.state ?? {}));
  byId("browser").hidden = false;
  update({});
}
