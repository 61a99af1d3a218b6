"""Drawing runs' learning curves."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from etils import epath

from rljax.errors import require, unknown
from rljax.runtime.logs import history
from rljax.runtime.trained import is_denoiser

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.typing import ColorType

# The metrics that are drawn unless the user names others.
_ONLINE_METRICS = ("reward/mean", "eval/score", "entropy", "length/mean")
_OFFLINE_METRICS = ("loss", "eval/score")
_DENOISER_METRICS = ("eval/spread", "eval/loss")
_OF_EACH_SET = ("eval/score/", "reward/mean/")
_MOST_SETS = 12


def plot(*workdirs: epath.PathLike, metrics: Sequence[str] = ()) -> "Figure":
    """Returns a matplotlib figure with a panel for each metric.

    Runs that differ only by seed become one line, their interquartile mean, with a 95% bootstrap band. A dashed line
    marks where a phase begins.

    Args:
      *workdirs: runs, or folders of them.
      metrics: by default the reward or the loss, the score, entropy, length, and pass@k before and after training.
        With several data sets, each one's score and reward too. For a denoiser, its samples' spread and its
        held-out loss, in the place of entropy, length and pass@k.
    """
    from matplotlib import pyplot

    require(workdirs, "Name a workdir to plot.")
    groups = history.grouped(history.find(workdirs))
    every_run = [run for runs in groups.values() for run in runs]
    metrics, ks = _choose_panels([metrics] if isinstance(metrics, str) else list(metrics), every_run)
    count = len(metrics) + 1 if ks else len(metrics)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)

    with pyplot.rc_context({"text.parse_math": False}):  # a label holds the user's text
        figure = pyplot.figure(figsize=(4.5 * columns, 3.2 * rows + 0.25 * len(groups)), layout="constrained")
        pyplot.close(figure)  # or a notebook would show it twice
        panels = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
        palette = pyplot.colormaps["tab10" if len(groups) <= 10 else "tab20"]
        lines = []
        labels = []
        for i, (label, runs) in enumerate(groups.items()):
            colour = palette(i % 20)
            drawn = [
                _draw(panel, [run.curve(name) for run in runs], colour)
                for panel, name in zip(panels, metrics, strict=False)
            ]
            furthest = max(runs, key=lambda run: len(run.phases))
            for panel, name in zip(panels, metrics, strict=False):
                mark_phases(panel, _marked_phases(furthest, name), colour, row=i)
            if ks and not is_denoiser(furthest.config):
                _draw_pass_at_k(panels[-1], runs, ks, colour)
            lines.append(drawn[0])
            labels.append(f"{label[:120]} ({len(runs)} seeds)" if len(runs) > 1 else label[:120])

        for panel, name in zip(panels, metrics, strict=False):
            panel.set(title=name, xlabel="step")
            panel.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        if ks:
            title = "pass@k, before (dotted) and after"
            panels[-1].set(title=title, xlabel="k", xscale="log", xticks=ks, xticklabels=ks)
            panels[-1].minorticks_off()
        figure.legend(lines, labels, loc="outside lower center", frameon=False)
    return figure


def mark_phases(panel: "Axes", starts: Mapping[str, int], colour: "ColorType", row: int = 0) -> None:
    """Draws a dashed line where each phase begins, with its name. Each curve has a `row` for its names."""
    for name, step in starts.items():
        panel.axvline(step, color=colour, linestyle="--", linewidth=0.8, alpha=0.6)
        panel.annotate(
            name,
            (step, 1),
            xycoords=("data", "axes fraction"),
            xytext=(2, -2 - 9 * row),
            textcoords="offset points",
            verticalalignment="top",
            fontsize=7,
            color=colour,
        )


def _marked_phases(run: history.LoggedRun, metric: str) -> dict[str, int]:
    """A denoiser's first phase is far the longest. Its mark would squeeze the curves of the others into a corner."""
    if not is_denoiser(run.config):
        return run.phase_starts
    return {name: phase.steps_before for name, phase in run.phases.items() if phase.curve(metric)}


def _choose_panels(wanted: list[str], runs: Sequence[history.LoggedRun]) -> tuple[list[str], list[int]]:
    """Returns the metrics to draw, and the values of k for a last panel of pass@k; none if it is left out."""
    of_denoisers = {name for run in runs if is_denoiser(run.config) for name in run.metric_names()}
    of_others = {name for run in runs if not is_denoiser(run.config) for name in run.metric_names()}
    logged = of_denoisers | of_others
    for name in wanted:
        if name not in logged:
            raise unknown("metric", name, logged)
    if wanted:
        return wanted, []
    usual = _ONLINE_METRICS if "reward/mean" in logged else _OFFLINE_METRICS
    metrics = [name for name in usual if name in logged]
    if {"phase", "loss"} <= of_others and "loss" not in metrics:  # all that an offline phase has to show
        metrics.append("loss")
    metrics += [name for name in _DENOISER_METRICS if name in of_denoisers]
    require(metrics, "These runs have logged nothing yet.")
    for prefix in _OF_EACH_SET:
        of_sets = sorted(name for name in logged if name.startswith(prefix))
        if len(of_sets) > 1:
            metrics += of_sets[:_MOST_SETS]
    ks = sorted(int(match[1]) for name in of_others if (match := re.fullmatch(r"eval/pass@(\d+)", name)))
    return metrics, ks if len(ks) > 1 else []


def _draw_pass_at_k(panel: "Axes", runs: list[history.LoggedRun], ks: list[int], colour: "ColorType") -> None:
    """Draws pass@k against k, for the runs' first evaluation and for their last."""
    before = []
    after = []
    for run in runs:
        curves = {k: run.curve(f"eval/pass@{k}") for k in ks}
        before.append({k: curve[min(curve)] for k, curve in curves.items() if curve})
        after.append({k: curve[max(curve)] for k, curve in curves.items() if curve})
    _draw(panel, before, colour, linestyle=":")
    _draw(panel, after, colour)


def _draw(panel: "Axes", curves: list[dict[int, float]], colour: "ColorType", linestyle: str = "-") -> "Line2D":
    """Draws the curves' interquartile mean and its band, at the points that all of them have."""
    points = sorted(set.intersection(*map(set, curves)))
    summaries = [history.interquartile([curve[point] for curve in curves]) for point in points]
    means = [mean for mean, _, _ in summaries]
    lows = [low for _, low, _ in summaries]
    highs = [high for _, _, high in summaries]
    panel.fill_between(points, lows, highs, color=colour, alpha=0.15, linewidth=0)
    marker = "o" if len(points) < 12 else ""
    (line,) = panel.plot(points, means, marker=marker, linewidth=1.3, color=colour, linestyle=linestyle)
    return line
