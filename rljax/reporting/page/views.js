// The three views of replies: a list, a group side by side, and a held-out task over time.
// Each returns a `status` line, its `content`, and the `colours` of its tokens.
"use strict";

const PAGE = 25; // replies, or steps of a task, that are drawn at once
const LONGEST_BRIEF = 70; // characters

const replyStyle = (room, replies) => ({ room, text: state.text, colours: colouring(state.colour, replies) });

/** Draws the first page of the items, and a button for each further page. */
function paged(items, draw, page = PAGE) {
  const rest = items.slice(page);
  const more = button(`Show more (${rest.length.toLocaleString("en")} left)`, () => {
    const next = paged(rest, draw, page);
    more.replaceWith(...next);
    next[0].tabIndex = -1;
    next[0].focus({ preventScroll: true });
  }, "button.more");
  return [...items.slice(0, page).map(draw), ...(rest.length ? [more] : [])];
}

function groupButton(group) {
  if (group.replies.length < 2) return null;
  // The text and the kind of reply stay chosen, so that the group is seen with what was looked for.
  return button(`Group of ${group.replies.length}`, () => jump({ tab: "group", group: group.index }), "button.quiet");
}

function taskButton(group) {
  if (group.task === null) return null;
  return button("This task over time", () => jump({ tab: "task", task: group.task, run: null }), "button.quiet");
}

function emptyView() {
  const clear = button("Clear the filters", () => update(NO_FILTERS));
  return { status: elsewhereButton(0), content: element("p.empty", `No ${things()} match. `, clear) };
}

/** Offers the other steps, if the search or the kind of reply has more matches there. */
function elsewhereButton(here) {
  if (state.step === null || !(state.text || state.only)) return null;
  const count = chosenReplies({ ...state, step: null }).length;
  if (count <= here) return null;
  return button(`${count.toLocaleString("en")} at all steps`, () => update({ step: null }), "button.quiet");
}

function listView() {
  const replies = sortedReplies(chosenReplies(state), state);
  if (!replies.length) return emptyView();
  const where = state.step === null ? "" : ` at step ${state.step}`;
  if (replies.every((reply) => runOf(reply.group).isControl)) {
    const content = element("div.episodes", paged(replies, episodeCard, 4 * PAGE));
    return { status: `${counted(replies.length, "episode", "episodes")}${where}. `, content };
  }
  const style = replyStyle(900, replies);
  const draw = (reply) => listedCard(reply, style);
  const status = [`${countOf(replies)}${where}. `, elsewhereButton(replies.length)];
  if (replies.every(isDenoised)) {
    return { status, content: element("div.samples.listed", paged(replies, draw, 2 * PAGE)) };
  }
  return { status, content: paged(replies, draw), colours: style.colours };
}

function countOf(replies) {
  if (replies.some(isDenoised)) return counted(replies.length, "sample", "samples");
  return counted(replies.length, "reply", "replies");
}

function listedCard(reply, style) {
  if (runOf(reply.group).isControl) return episodeCard(reply);
  if (!isDenoised(reply)) return replyCard(reply, style);
  const group = reply.group;
  const about = [promptElements(reply, style), answerElement(reply, style), scoresElement(reply, state.sort)];
  const actions = element("div.actions", groupButton(group), taskButton(group));
  return sampleCard(reply, style, [placeElement(group), about, actions]);
}

/** A denoiser's sample, beside what is said `about` it. */
function sampleCard(reply, style, about) {
  const beside = element("div.about", about, noteElements(reply, style));
  return element("article.reply.sample", sampleElement(reply, style), beside);
}

function replyCard(reply, style) {
  const group = reply.group;
  const actions = element("div.actions", groupButton(group), taskButton(group));
  return element(
    "article.reply",
    element("header", placeElement(group), scoresElement(reply, state.sort), actions),
    messagesElement(reply, promptElements(reply, style), turnElements(reply, style), answerElement(reply, style)),
  );
}

/** Holds a reply's messages. If they are few and very short, they share a line. */
function messagesElement(reply, ...children) {
  const messages = [...reply.prompt, ...reply.turns];
  const text = textOf(messages) + (reply.answer ?? "");
  const hasImages = messages.some((message) => message.parts.some((part) => part.kind === "image"));
  const isShort = messages.length <= 2 && text.length <= LONGEST_BRIEF;
  const isBrief = isShort && !reply.failure && !reply.columns && !hasImages;
  return element(isBrief ? "div.brief" : "div", children);
}

function episodeCard(episode) {
  const ending = episode.terminated ? "ended" : "reached the limit";
  return element(
    "article.reply",
    placeElement(episode.group),
    element("div", "return ", element("b", number(episode.reward))),
    element("div.muted.small", `seed ${episode.seed}, ${ending} after ${number(episode.length)} time steps`),
  );
}

/** A reply without its prompt, for views that show the prompt once. */
function bareCard(reply, style, sort) {
  if (isDenoised(reply)) return sampleCard(reply, style, scoresElement(reply, sort));
  return element("article.reply.bare", element("header", scoresElement(reply, sort)), turnElements(reply, style));
}

const promptCard = (reply, style, ...header) =>
  element("article.reply.prompt", header, promptElements(reply, style), answerElement(reply, style));

/** Its `id` lets it keep the keyboard's focus when the view is drawn again. */
function neighbourButton(id, label, group) {
  const made = button(label, () => update({ group: group.index }), "button.quiet");
  made.id = id;
  made.disabled = !group;
  return made;
}

function groupView() {
  const listed = sortedReplies(chosenReplies(state), state);
  const groups = distinct(listed.map((reply) => reply.group)).filter((group) => !runOf(group).isControl);
  if (!groups.length) return emptyView();
  const place = Math.max(groups.indexOf(data.groups[state.group]), 0);
  const group = groups[place];
  const order = state.sort === "step" ? { sort: "reward", descending: true } : state;
  const replies = sortedReplies(group.replies, order);
  const style = replyStyle(600, replies);
  const contentOf = (reply) => (isDenoised(reply) ? JSON.stringify(reply.turns) : textOf(reply.turns));
  const different = distinct(replies.map(contentOf)).length;
  const status = [
    `Group ${place + 1} of ${groups.length.toLocaleString("en")}: `,
    `${countOf(replies)}, ${different === 1 ? "all alike" : `${different} different`}. `,
    neighbourButton("previous-group", "Previous group", groups[place - 1]),
    neighbourButton("next-group", "Next group", groups[place + 1]),
  ];
  const header = element("header", placeElement(group), element("div.actions", taskButton(group)));
  const tag = runOf(group).isDenoiser ? "div.samples" : "div.side-by-side";
  const columns = element(tag, replies.map((reply) => bareCard(reply, style, order.sort)));
  return { status, content: [promptCard(replies[0], style, header), columns], colours: style.colours };
}

function taskView() {
  const groups = heldOutTasks(state.run).get(state.task);
  if (!groups) return { status: "", content: element("p.empty", `No held-out ${things()} were saved.`) };
  const steps = distinct(groups.map((group) => group.step));
  const runs = distinct(groups.map((group) => group.run)).sort((a, b) => a - b);
  const style = { ...replyStyle(500, groups.flatMap((group) => group.replies)), text: "" };
  const cell = (step, run) => taskCell(groups.find((group) => group.step === step && group.run === run), style);
  const row = (step) => element("div.task-step", element("strong", `step ${step}`), runs.map((run) => cell(step, run)));
  const table = element("div.over-time", paged(steps, row));
  table.style.setProperty("--runs", runs.length);
  return {
    status: `This task at ${counted(steps.length, "step", "steps")} of ${counted(runs.length, "run", "runs")}.`,
    content: [promptCard(groups[0].replies[0], style), table],
    colours: style.colours,
  };
}

const stripElement = (group, style) => element("div.strip", group.replies.map((reply) => sampleElement(reply, style)));

/** Shows a group's first reply, and the others on request; or all of a denoiser's. A run may lack the step's group. */
function taskCell(group, style) {
  if (!group) return element("div");
  const [first, ...others] = group.replies;
  const rewards = group.replies.map((reply) => reply.reward).filter((reward) => reward !== undefined);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  const name = data.runs.length > 1 && runName(runOf(group));
  if (runOf(group).isDenoiser) {
    const meanReward = rewards.length > 0 && element("p.muted.small", `mean reward ${number(mean)}`);
    return element("div", name, stripElement(group, style), meanReward);
  }
  const summary = `${counted(others.length, "more reply", "more replies")}; mean reward ${number(mean)}`;
  const rest = element("details", element("summary", summary));
  rest.addEventListener("toggle", () => rest.append(...others.map((reply) => bareCard(reply, style))), { once: true });
  return element("div", name, bareCard(first, style), others.length > 0 && rest);
}

/** Returns the reply that best shows a finding, in brief. */
function exampleOf(linked) {
  const [reply] = sortedReplies(chosenReplies(linked), linked);
  if (!reply || runOf(reply.group).isControl) return null;
  const style = { room: 160, text: "", colours: null };
  if (isDenoised(reply)) {
    const prompt = promptElements(reply, style);
    if (linked.tab === "group") return element("div.reply", prompt, stripElement(reply.group, style));
    return sampleCard(reply, style, [prompt, scoresElement(reply, linked.sort)]);
  }
  const messages = [...reply.prompt.slice(-1), ...reply.turns.filter((turn) => turn.own).slice(-1)];
  const drawn = messages.map((message) => messageElement(message, reply, style));
  return element(
    "div.reply",
    element("header", scoresElement(reply, linked.sort)),
    messagesElement(reply, drawn, answerElement(reply, style)),
  );
}

const VIEWS = { list: listView, group: groupView, task: taskView };
