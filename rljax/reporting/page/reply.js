// Drawing one reply: its scores, its prompt, and its turns with their reasoning and tool calls.
// `style` says how: `colours` (see tokens.js), the searched `text` to mark, and the `room` in characters before a fold.
"use strict";

const PART_LABELS = { reasoning: "reasoning", call: "tool call" };
const CHARACTERS_OF_A_TOKEN = 4; // roughly
const MOST_UNFOLDED_TURNS = 12;

const badge = (text, tone = "plain") => element(`span.badge.${tone}`, text);

/** Shows the start and the end of a long list, and a button for the middle. The end often holds the answer. */
function folded(items, room, draw, unit) {
  if (items.length <= 1.25 * room) return draw(items);
  const half = Math.floor(room / 2);
  const middle = items.slice(half, -half);
  const unfold = button(`show ${middle.length.toLocaleString("en")} more ${unit}`, () => {
    const shown = element("span.unfolded", draw(middle));
    shown.tabIndex = -1;
    unfold.replaceWith(shown);
    shown.focus({ preventScroll: true });
  }, "button.fold");
  return [draw(items.slice(0, half)), unfold, draw(items.slice(-half))];
}

/** Returns a text with every match of the search marked. */
function marked(text, searched) {
  const pattern = new RegExp(`(${searched.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  return text.split(pattern).map((piece, i) => (i % 2 ? element("mark", piece) : piece));
}

const hasMatch = (text, style) => Boolean(style.text) && text.toLowerCase().includes(style.text.toLowerCase());

function textElement(text, style) {
  if (hasMatch(text, style)) return element("div.text", marked(text, style.text)); // no match is hidden in a fold
  return element("div.text", folded(Array.from(text), style.room, (characters) => characters.join(""), "characters"));
}

function imageElement(part, tag = "img.seen", description = "An image that the model was shown") {
  if (!data.images.has(part.file)) return element("em.muted", `${part.file} is missing`);
  return pictureElement(tag, data.images.get(part.file), description);
}

/** Returns a denoiser's sample: its picture, or its numbers. */
function sampleElement(reply, style) {
  const [part] = reply.turns[0].parts;
  return part.kind === "image" ? imageElement(part, "img.drawn", "A sample") : textElement(part.text, style);
}

function partElement(part, style) {
  if (part.kind === "image") return imageElement(part);
  const label = PART_LABELS[part.kind];
  if (!label) return textElement(part.text, style);
  return element(`div.${part.kind}`, element("div.label", label), textElement(part.text, style));
}

function messageBody(message, reply, style) {
  if (style.colours && message.tokens && canColour(reply, style.colours.by)) {
    const draw = (tokens) => tokens.map((token) => tokenElement(token, style.colours));
    return element("div.text", folded(tokensOf(message, reply), style.room / CHARACTERS_OF_A_TOKEN, draw, "tokens"));
  }
  if (!message.parts.length) return element("em.muted", "empty");
  return message.parts.map((part) => partElement(part, style));
}

function labelled(label, body, tag = "div.message") {
  return element(tag, element("div.role", label), element("div.body", body));
}

function messageElement(message, reply, style) {
  const label = [
    message.role,
    message.turn && element("small", `turn ${message.turn}`),
    message.reward !== undefined && element("small", `reward ${number(message.reward)}`),
  ];
  const kind = message.own ? ".own" : message.role === "tool" ? ".tool" : "";
  return labelled(label, messageBody(message, reply, style), `div.message${kind}`);
}

function promptElements(reply, style) {
  const shorter = { ...style, room: style.room / 2 };
  return reply.prompt.map((message) => messageElement(message, reply, shorter));
}

function turnElements(reply, style) {
  const draw = (messages) => messages.map((message) => messageElement(message, reply, style));
  const uncoloured = style.colours && !canColour(reply, style.colours.by);
  const room = hasMatch(textOf(reply.turns), style) ? Infinity : MOST_UNFOLDED_TURNS;
  return [
    folded(reply.turns, room, draw, "messages"),
    noteElements(reply, style),
    uncoloured && element("p.muted.small", "Not coloured: those values were not saved for this reply."),
  ];
}

/** Returns a reply's error, and the columns that rewards have logged. */
function noteElements(reply, style) {
  return [
    reply.failure && labelled("error", textElement(reply.failure, style), "div.message.failure"),
    (reply.columns ?? []).map(([name, value]) => labelled(name, textElement(value, style))),
  ];
}

function answerElement(reply, style) {
  return reply.answer !== undefined && labelled("gold", textElement(reply.answer, style), "div.message.gold");
}

/** Returns where a group is from: its run, step, split and set. */
function placeElement(group) {
  return element(
    "div.place",
    data.runs.length > 1 && runName(runOf(group)),
    element("strong", `step ${group.step}`),
    element("span", group.split === "eval" ? "held out" : "training"),
    group.set && badge(group.set),
  );
}

function verdictBadges(reply) {
  return [
    reply.correct === true && badge("right", "good"),
    reply.correct === false && badge("wrong", "bad"),
    reply.finished === false && badge("cut off", "warning"),
    reply.failure && badge("failed", "bad"),
    reply.extreme && badge(`${reply.extreme} of its step`),
  ];
}

/** Returns a reply's verdicts and figures. The one that the list is sorted by stands out. */
function scoresElement(reply, sort) {
  const figure = (key, label, value) =>
    element(key === sort ? "span.figure.sorted" : "span.figure", label, " ", element("b", number(value)));
  return element(
    "div.scores",
    verdictBadges(reply),
    (!isDenoised(reply) || reply.rewards.length > 0) && figure("reward", "reward", reply.reward),
    reply.rewards.map(([name, score]) => figure(`rewards/${name}`, name, score)),
    reply.advantage !== undefined && figure("advantage", "advantage", reply.advantage),
    !isDenoised(reply) && figure("length", reply.length === undefined ? "characters" : "tokens", lengthOf(reply)),
  );
}
