// The charts, which Plotly draws. A click on a point goes to that step's replies.
"use strict";

const SHORTEST_SMOOTHED = 100; // points
const MOST_MARKED = 60; // points; a curve with more has no markers
const GRID = "rgba(128, 128, 128, 0.18)";
const FINDING_COLOURS = ["#d6453d", "#7f8791"];
const PLOT_CONFIG = { displayModeBar: false, responsive: true, showTips: false };

const hiddenRuns = new Set();
const drawers = new Map(); // from each chart's element to the function that draws it

// Drawing takes a while, so a chart is only drawn when it is about to be seen.
const whenNear = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      whenNear.unobserve(target);
      plotlyLoaded.then(() => setTimeout(drawers.get(target))); // one at a time, so that clicks are answered in between
    }
  },
  { rootMargin: "200px" },
);

// Plotly's script takes longer than all the rest. As a blob it is compiled on another thread, and holds nothing up.
// The comment before it asks Chromium to compile all of it there, and not each function when it is first called.
const plotlyLoaded = new Promise((resolve) => {
  const source = ["//# allFunctionsCalledOnLoad\n", byId("plotly").textContent];
  const script = element("script");
  script.src = URL.createObjectURL(new Blob(source, { type: "text/javascript;charset=utf-8" }));
  script.addEventListener("load", resolve);
  byId("plotly").replaceWith(script);
});

/** Plotly reads tags and entities in a label. Only hover labels need this: titles and legends are not its work. */
const asPlotlyText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** Returns each value's mean with its neighbours, over a fiftieth of the curve or so. */
function smoothed(values) {
  const reach = Math.max(2, Math.round(values.length / 100));
  return values.map((_, i) => {
    const window = values.slice(Math.max(i - reach, 0), i + reach + 1);
    return window.reduce((sum, value) => sum + value) / window.length;
  });
}

/** Returns Plotly's traces for a line, which has a run, a metric, a colour and a label. */
function tracesOf({ run, metric, colour, label, yaxis }, withRaw) {
  const { steps, values } = data.runs[run].curves.get(metric);
  const isSmoothed = byId("smooth").checked && values.length >= SHORTEST_SMOOTHED && !metric.startsWith("eval/");
  const line = {
    x: steps,
    y: isSmoothed ? smoothed(values) : values,
    yaxis,
    mode: values.length <= MOST_MARKED ? "lines+markers" : "lines",
    line: { color: colour, width: 2 },
    marker: { size: 6 },
    name: asPlotlyText(label),
    customdata: values,
    hovertemplate: "step %{x}: %{customdata:.4~g}<br>%{fullData.name}<extra></extra>",
  };
  if (!isSmoothed || !withRaw) return [line];
  const raw = { x: steps, y: values, yaxis, mode: "lines", line: { color: colour, width: 1 }, opacity: 0.25 };
  return [{ ...raw, hoverinfo: "skip" }, line];
}

/** A denoiser's first phase is far the longest. Its mark would squeeze the curves of the others into a corner. */
function markedPhases({ phases, isDenoiser, curves }, metrics) {
  if (!isDenoiser) return phases;
  const steps = metrics.flatMap((metric) => curves.get(metric).steps);
  const hasPoints = ([, start], i) => steps.some((step) => step > start && step <= (phases[i + 1]?.[1] ?? Infinity));
  return phases.filter(hasPoints);
}

/** Returns Plotly's shapes and annotations that mark where the phases of the lines' runs begin. */
function phaseMarks(lines) {
  const shapes = [];
  const annotations = [];
  const seen = new Set(); // seeds have the same phases
  for (const { run } of lines) {
    const index = data.runs[run].colour;
    const phases = markedPhases(data.runs[run], lines.filter((line) => line.run === run).map((line) => line.metric));
    const key = JSON.stringify(phases);
    if (!phases.length || seen.has(key)) continue;
    const color = paletteColour(index);
    const place = { y: 1, yref: "paper", xanchor: "left", yanchor: "top", yshift: -12 * seen.size, showarrow: false };
    seen.add(key);
    for (const [name, step] of phases) {
      const line = { color, width: 1, dash: "dash" };
      if (step) shapes.push({ type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line, opacity: 0.6 });
      annotations.push({ ...place, x: step, text: asPlotlyText(name), font: { size: 10, color } });
    }
  }
  return { shapes, annotations };
}

function plainLayout(plot) {
  return {
    margin: { l: 40, r: 12, t: 6, b: 24 },
    font: { size: 11, color: getComputedStyle(plot).color, family: "system-ui, sans-serif" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "closest",
  };
}

function layoutOf(plot, lines) {
  const axis = { gridcolor: GRID, zerolinecolor: GRID, automargin: true };
  const lastStep = Math.max(...lines.map(({ run, metric }) => data.runs[run].curves.get(metric).steps.at(-1)));
  return {
    ...plainLayout(plot),
    hoverdistance: -1, // any click finds a point
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must be able to scroll
    xaxis: { ...axis, tickformat: ",d", dtick: lastStep < 8 ? 1 : undefined },
    yaxis: { ...axis, fixedrange: true },
    ...phaseMarks(lines),
  };
}

/** Returns a chart of the lines that `getLines` gives. `adjust` may change Plotly's layout. */
function chart(getLines, adjust = () => {}) {
  const plot = element("div.plot");
  let lineOfTrace = [];
  drawers.set(plot, async () => {
    const lines = getLines();
    const traces = lines.map((line) => tracesOf(line, lines.length <= 3));
    lineOfTrace = traces.flatMap((some, i) => some.map(() => lines[i]));
    const layout = layoutOf(plot, lines);
    adjust(layout);
    const isNew = !plot.on;
    await Plotly.react(plot, traces.flat(), layout, PLOT_CONFIG);
    if (!isNew || !data.replies.length) return;
    plot.on("plotly_click", ({ points: [point] }) => {
      const { run, metric } = lineOfTrace[point.curveNumber];
      jumpToPoint(run, metric, point.x);
    });
  });
  whenNear.observe(plot);
  return plot;
}

function metricChart(metric) {
  const getLines = () =>
    data.runs
      .map((run, index) => ({ run: index, metric, colour: paletteColour(run.colour), label: run.name }))
      .filter(({ run }) => data.runs[run].curves.has(metric) && !hiddenRuns.has(run));
  const figure = element("figure.chart", element("figcaption", metric), chart(getLines));
  figure.dataset.metric = metric;
  return figure;
}

/** Draws a finding's one or two metrics. They share an axis if both are shares, and otherwise each has its own. */
function drawFindingChart(figure) {
  const run = Number(figure.dataset.run);
  const curves = data.runs[run].curves;
  const metrics = JSON.parse(figure.dataset.metrics).filter((metric) => curves.has(metric));
  if (!metrics.length) return;
  const areShares = metrics.every((metric) => curves.get(metric).values.every((value) => value >= 0 && value <= 1));
  const hasTwoAxes = metrics.length > 1 && !areShares;
  const lines = metrics.map((metric, i) => {
    return { run, metric, colour: FINDING_COLOURS[i], label: metric, yaxis: hasTwoAxes && i ? "y2" : "y" };
  });
  const legend = lines.map(({ metric, colour, yaxis }) =>
    element("span.run-name", swatch(colour), metric, yaxis === "y2" && " (right)"),
  );
  const withAxes = (layout) => {
    if (!hasTwoAxes) return;
    layout.margin.r = layout.margin.l;
    layout.yaxis.rangemode = "tozero"; // or the noise of a flat curve would look like a trend
    layout.yaxis2 = { ...layout.yaxis, overlaying: "y", side: "right", showgrid: false, tickmode: "auto" };
  };
  fill(figure, element("figcaption", legend), chart(() => lines, withAxes));
}

function redrawCharts() {
  for (const plot of drawers.keys()) whenNear.observe(plot);
}

function drawMetricChoices() {
  const drawn = new Set([...byId("charts").children].map((figure) => figure.dataset.metric));
  const metrics = distinct(data.runs.flatMap((run) => [...run.curves.keys()])).filter((metric) => !drawn.has(metric));
  setOptions(byId("add-metric"), [["", "Add a curve…"], ...metrics.sort().map((metric) => [metric, metric])], "");
}

function setUpCurves() {
  document.querySelectorAll(".finding > figure").forEach(drawFindingChart);
  const nothing = element("p.empty", "Nothing has been logged yet.");
  fill(byId("charts"), data.firstMetrics.length ? data.firstMetrics.map(metricChart) : nothing);
  drawMetricChoices();
  byId("add-metric").addEventListener("change", () => {
    byId("charts").prepend(metricChart(byId("add-metric").value));
    drawMetricChoices();
  });
  byId("smooth").addEventListener("change", redrawCharts);
  for (const box of document.querySelectorAll("[data-shown-run]")) {
    box.addEventListener("change", () => {
      hiddenRuns[box.checked ? "delete" : "add"](Number(box.dataset.shownRun));
      redrawCharts();
    });
  }
}
