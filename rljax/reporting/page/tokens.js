// Colouring tokens by their log-probability or their advantage, and the legend of those colours.
"use strict";

const UNLIKELY = "232 128 26";
const PUSHED_UP = "47 126 216";
const PUSHED_DOWN = "214 69 61";
const STRONGEST = 0.6; // opacity; text must stay readable on it

const parsedNumbers = (text) => (text ? text.split(" ").map(Number) : []); // "?" becomes NaN

/** Returns the tokens of one of the model's turns, each with its text, log-probability and advantage. */
function tokensOf(turn, reply) {
  const characters = Array.from(turn.tokens.text); // Python has counted code points
  const logprobs = parsedNumbers(turn.tokens.logprobs);
  const advantages = parsedNumbers(turn.tokens.advantages);
  let end = 0;
  return parsedNumbers(turn.tokens.lengths).map((length, i) => {
    end += length;
    const text = characters.slice(end - length, end).join("");
    return { text, logprob: logprobs[i] ?? NaN, advantage: advantages[i] ?? reply.advantage ?? NaN };
  });
}

/** Whether a reply has what a colouring needs. */
function canColour(reply, by) {
  if (by === "logprob") return reply.turns.some((turn) => turn.tokens?.logprobs);
  return reply.turns.some((turn) => turn.tokens && (turn.tokens.advantages || reply.advantage !== undefined));
}

/** Returns how to colour some replies: `by` "logprob" or "advantage", up to their largest advantage. */
function colouring(by, replies) {
  if (!by) return null;
  let largest = 0;
  for (const reply of by === "advantage" ? replies : []) {
    const ofTokens = reply.turns.flatMap((turn) => parsedNumbers(turn.tokens?.advantages));
    for (const advantage of [reply.advantage, ...ofTokens]) largest = Math.max(largest, Math.abs(advantage) || 0);
  }
  return { by, largest: largest || 1 };
}

function tokenColour(value, { by, largest }) {
  if (Number.isNaN(value)) return "transparent";
  if (by === "logprob") return `rgb(${UNLIKELY} / ${STRONGEST * (1 - Math.exp(value))})`;
  return `rgb(${value > 0 ? PUSHED_UP : PUSHED_DOWN} / ${(STRONGEST * Math.abs(value)) / largest})`;
}

function tokenElement(token, colours) {
  const made = element("span.token", token.text.replaceAll("\n", "↵\n"));
  made.style.background = tokenColour(token[colours.by], colours);
  made.title = `log-probability ${number(token.logprob)}, advantage ${number(token.advantage)}`;
  return made;
}

function tokenLegend(colours) {
  if (!colours) return null;
  const byLogprob = colours.by === "logprob";
  const values = byLogprob ? [0, -0.2, -0.5, -1, -4] : [-1, -0.5, 0, 0.5, 1].map((share) => share * colours.largest);
  const scale = values.map((value) => {
    const step = element("span.token", number(value));
    step.style.background = tokenColour(value, colours);
    return step;
  });
  const [title, left, right] = byLogprob
    ? ["Log-probability:", "certain", "unlikely"]
    : ["Advantage:", "pushed down", "pushed up"];
  return [element("strong", title), left, element("span.scale", scale), right];
}
