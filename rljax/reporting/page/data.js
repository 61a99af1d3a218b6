// Unpacking the report's data. _payload.py packs it, and _replies.py says what a reply has.
"use strict";

const data = {
  runs: [], // each with its name, colour, sets, and `curves`, a Map from a metric to its steps and values
  firstMetrics: [], // those that are drawn when the page opens
  galleries: [], // one for each run of a denoiser, or each of its phases
  groups: [], // the replies to one task at one step, in order of step
  replies: [], // those of all groups, each of which knows its `group` and its `place` in that
  images: new Map(), // from the name of an image's file to its data: URL
};

function decodeBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

async function loadData() {
  const bytes = decodeBase64(byId("payload").textContent);
  const unpacked = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  const lines = (await new Response(unpacked).text()).trimEnd().split("\n");
  const [overview, ...groups] = lines.map((line) => JSON.parse(line));

  data.runs = overview.runs;
  data.firstMetrics = overview.firstMetrics;
  data.galleries = overview.galleries;
  for (const run of data.runs) run.curves = new Map(run.curves.map((curve) => [curve.metric, curve]));
  data.images = new Map(groups.flatMap((group) => Object.entries(group.images ?? {})));
  data.groups = groups.filter((group) => group.replies.length).sort((a, b) => a.step - b.step || a.run - b.run);
  data.groups.forEach((group, index) => {
    group.index = index;
    group.replies.forEach((reply, place) => {
      reply.group = group;
      reply.place = place;
      data.replies.push(reply);
    });
  });
}

const runOf = (group) => data.runs[group.run];
const isDenoised = (reply) => runOf(reply.group).isDenoiser;
const things = () => (data.runs.some((run) => run.isDenoiser) ? "samples" : "replies");
const textOf = (messages) => messages.flatMap((message) => message.parts.map((part) => part.text)).join("\n");

/** Returns all the text of a reply that a search looks through, in small letters. */
function searchedText(reply) {
  if (reply.searched === undefined) {
    const columns = (reply.columns ?? []).map(([, value]) => value);
    const texts = [textOf(reply.prompt), textOf(reply.turns), reply.answer, reply.failure, ...columns];
    reply.searched = texts.join("\n").toLowerCase();
  }
  return reply.searched;
}

/** Returns a reply's length in tokens. Release 0.1.0 did not save that, so its replies are measured in characters. */
function lengthOf(reply) {
  if (isDenoised(reply)) return undefined;
  return reply.length ?? textOf(reply.turns.filter((turn) => turn.own)).length;
}
