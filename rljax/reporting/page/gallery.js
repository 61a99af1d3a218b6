// A denoiser's held-out samples before and after: grids of pictures, or scatter plots. _gallery.py chooses them.
"use strict";

const OPEN_GALLERIES = 4; // the others are drawn on request
const SYMBOLS = ["circle", "diamond"]; // for more prompts than there are colours
const SYMBOL_SIGNS = ["●", "◆"];

const promptLabel = (prompt) => prompt || "no prompt";
const symbolIndex = (index) => Math.floor(index / PALETTE.length) % SYMBOLS.length;

function tileElement(sample, prompt) {
  if (!sample.picture) return element("span.tile.muted", "missing");
  const tile = pictureElement("img.tile", sample.picture, `A sample for: ${promptLabel(prompt)}`);
  const scores = sample.rewards.map(([name, score]) => `${name} ${number(score)}`);
  tile.title = [...scores, ...(sample.correct === false ? ["wrong"] : [])].join(", ");
  tile.classList.toggle("wrong", sample.correct === false);
  return tile;
}

function gridElement(evaluation) {
  const rows = evaluation.prompts.map(({ prompt, samples }) => {
    const label = element("div.grid-prompt", promptLabel(prompt));
    label.title = prompt;
    return [label, element("div.tiles", samples.map((sample) => tileElement(sample, prompt)))];
  });
  return element("div.grid", rows);
}

const pointsOf = (samples) => samples.map((sample) => sample.point).filter(Boolean);

/** Returns the ranges of x and y, of equal length, that hold every point of some evaluations. */
function sharedRanges(evaluations) {
  const points = evaluations.flatMap(({ prompts }) => prompts.flatMap(({ samples }) => pointsOf(samples)));
  const coordinates = [0, 1].map((axis) => points.map((point) => point[axis]));
  const ends = coordinates.map((values) => [Math.min(...values), Math.max(...values)]);
  const reach = 0.55 * Math.max(...ends.map(([low, high]) => high - low)) || 1;
  return ends.map(([low, high]) => [(low + high) / 2 - reach, (low + high) / 2 + reach]);
}

function drawScatter(plot, evaluation, [xRange, yRange]) {
  const traces = evaluation.prompts.map(({ prompt, samples }, index) => ({
    x: pointsOf(samples).map(([x]) => x),
    y: pointsOf(samples).map(([, y]) => y),
    mode: "markers",
    marker: { size: 6, opacity: 0.8, color: paletteColour(index), symbol: SYMBOLS[symbolIndex(index)] },
    name: asPlotlyText(promptLabel(prompt)),
    hovertemplate: "%{fullData.name}<br>%{x}, %{y}<extra></extra>",
  }));
  const axis = { gridcolor: GRID, zerolinecolor: GRID, fixedrange: true, constrain: "domain" };
  const layout = {
    ...plainLayout(plot),
    xaxis: { ...axis, range: [...xRange] },
    yaxis: { ...axis, range: [...yRange], scaleanchor: "x" },
  };
  return Plotly.react(plot, traces, layout, PLOT_CONFIG);
}

function scatterLegend(evaluation) {
  const entries = evaluation.prompts.map(({ prompt }, index) => {
    const sign = element("span", SYMBOL_SIGNS[symbolIndex(index)]);
    sign.style.color = paletteColour(index);
    return element("span.key", sign, " ", promptLabel(prompt));
  });
  return element("p.keys", element("span.muted", "Prompt:"), entries);
}

/** Returns the first evaluation beside a later one, which a slider chooses. With only one, it is alone. */
function comparison({ evaluations }) {
  const [first] = evaluations;
  const allSamples = evaluations.flatMap(({ prompts }) => prompts.flatMap(({ samples }) => samples));
  const arePoints = allSamples.some((sample) => sample.point);
  const sides = evaluations.slice(0, 2).map(() => ({
    label: element("strong"),
    content: element(arePoints ? "div.plane" : "div"),
  }));
  const slider = element("input");
  Object.assign(slider, { type: "range", min: 1, max: evaluations.length - 1, value: evaluations.length - 1 });
  slider.setAttribute("aria-label", "The later evaluation");

  const draw = () => {
    const shown = [first, evaluations[slider.valueAsNumber]].slice(0, sides.length);
    sides.forEach(({ label, content }, side) => {
      fill(label, `${side ? "After" : "Before"}: step ${shown[side].step.toLocaleString("en")}`);
      if (arePoints) plotlyLoaded.then(() => drawScatter(content, shown[side], sharedRanges(shown)));
      else fill(content, gridElement(shown[side]));
    });
  };
  slider.addEventListener("input", draw);
  draw();

  const figures = sides.map(({ label, content }, side) =>
    element("figure", element("figcaption", label, side > 0 && evaluations.length > 2 && slider), content),
  );
  return [
    element("div.compared", figures, sides.length < 2 && element("p.empty", "There is no later evaluation yet.")),
    arePoints && first.prompts.length > 1 && scatterLegend(first),
    allSamples.some((sample) => sample.correct === false) &&
      element("p.muted.small", "A red line is under each sample that was judged wrong."),
  ];
}

function galleryElement(gallery, index) {
  const isNamed = data.runs.length > 1 || !gallery.phase;
  const title = [isNamed && runName(runOf(gallery)), gallery.phase && `Phase “${gallery.phase}”`];
  const made = element("details.gallery", element("summary", title));
  const content = () => (gallery.problem ? element("p.muted", gallery.problem) : comparison(gallery));
  made.addEventListener("toggle", () => made.append(element("div", content())), { once: true });
  made.open = index < OPEN_GALLERIES;
  return made;
}

function setUpGalleries() {
  if (data.galleries.length) fill(byId("galleries"), data.galleries.map(galleryElement));
}
