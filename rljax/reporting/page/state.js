// Which replies the reader has chosen, and how they are ordered. `View` in _samples.py is a part of this state.
"use strict";

const NO_FILTERS = { run: null, split: "", set: "", step: null, only: "", text: "" };

const state = {
  ...NO_FILTERS,
  tab: "list", // or "group" or "task"
  sort: "step", // or "reward", "rewards/NAME", "advantage" or "length"
  descending: true,
  colour: "", // or "logprob" or "advantage"
  group: null, // the index of the group that is shown side by side; null for that of the list's first reply
  task: null, // the key of the held-out task that is followed; null for the first
};

// The choices of `only`.
const KINDS_OF_REPLY = new Map([
  ["right", { label: "Right", has: (reply) => reply.correct === true }],
  ["wrong", { label: "Wrong", has: (reply) => reply.correct === false }],
  ["cut_off", { label: "Cut off", has: (reply) => reply.finished === false }],
  ["failed", { label: "Failed", has: (reply) => Boolean(reply.failure) }],
  ["best", { label: "Best of a step", has: (reply) => reply.extreme === "best" }],
  ["worst", { label: "Worst of a step", has: (reply) => reply.extreme === "worst" }],
]);

function isChosenGroup(group, filters) {
  return (
    (filters.run === null || group.run === filters.run) &&
    (!filters.split || group.split === filters.split) &&
    (!filters.set || group.set === filters.set) &&
    (filters.step === null || group.step === filters.step)
  );
}

function chosenReplies(filters) {
  const text = filters.text.toLowerCase();
  return data.replies.filter(
    (reply) =>
      isChosenGroup(reply.group, filters) &&
      (!filters.only || KINDS_OF_REPLY.get(filters.only).has(reply)) &&
      (!text || searchedText(reply).includes(text)),
  );
}

/** Returns the steps, in order, at which the filters of run, split and set leave any replies. */
function stepsWithReplies(filters) {
  const anyStep = { ...filters, step: null };
  return distinct(data.groups.filter((group) => isChosenGroup(group, anyStep)).map((group) => group.step));
}

function nearestStep(steps, wanted) {
  return steps.reduce((nearest, step) => (Math.abs(step - wanted) < Math.abs(nearest - wanted) ? step : nearest));
}

function sortValue(reply, sort) {
  if (sort === "step") return reply.group.step;
  if (sort === "length") return lengthOf(reply);
  if (!sort.startsWith("rewards/")) return reply[sort];
  if (!reply.rewards.length) return reply.reward; // release 0.1.0 saved only the sum
  return reply.rewards.find(([name]) => `rewards/${name}` === sort)?.[1];
}

/** Returns the replies in order. Those that lack the value come last. Among equals, the tasks take turns. */
function sortedReplies(replies, { sort, descending }) {
  const keyed = replies.map((reply) => {
    const value = sortValue(reply, sort);
    return { reply, key: typeof value === "number" ? (descending ? -value : value) : Number.MAX_VALUE };
  });
  return keyed.sort((a, b) => a.key - b.key || a.reply.place - b.reply.place).map(({ reply }) => reply);
}

/** Returns the held-out tasks of the chosen runs, as a Map from a task's key to its groups. The most seen is first. */
function heldOutTasks(run) {
  const tasks = new Map();
  for (const group of data.groups) {
    if (group.task === null || (run !== null && group.run !== run)) continue;
    if (!tasks.has(group.task)) tasks.set(group.task, []);
    tasks.get(group.task).push(group);
  }
  return new Map([...tasks].sort(([, a], [, b]) => b.length - a.length));
}

/** Returns the state that a finding's button leads to. */
function linkedState(link) {
  const { data_set: set, ...view } = JSON.parse(link.dataset.view);
  return { ...NO_FILTERS, ...view, set, run: Number(link.dataset.run), group: null };
}
