"""A claim's result as text, as JSON values and as a plot."""

import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from rljax.claims.reproducing import ArmResult, Result
from rljax.runtime.logs.plots import mark_phases

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def verdict_word(holds: bool) -> str:
    return "holds" if holds else "does not hold at this size"


def as_text(result: Result) -> str:
    """The claim, a Markdown table of its arms, and the verdict."""
    claim = result.claim
    seeds = ", ".join(map(str, result.seeds))
    shown = _shown(result)
    header = ["Arm", "Learning rate", "Mean", "95% interval", f"Seeds {seeds}", *shown]
    rows = [header, ["---"] * len(header)]
    for arm in [*result.arms, *result.beside]:
        name = arm.name if arm in result.arms else f"{arm.name} (not judged)"
        rate = f"{arm.rate:g}" if arm.rate else ""
        interval = ""
        if len(arm.figures) > 1:
            interval = f"{number(arm.mean - arm.half_interval)} to {number(arm.mean + arm.half_interval)}"
        each = ", ".join(map(number, arm.figures))
        rows.append([name, rate, number(arm.mean), interval, each, *(number(arm.mean_of(x)) for x in shown)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    lines = [f"{claim.paper}: {claim.statement}", f"Task: {claim.task}", f"Metric: {claim.figure}"]
    if claim.note:
        lines.append(f"Note: {claim.note}")
    verdict = f"The claim {verdict_word(result.verdict.holds)}. {result.verdict.reason}"
    return "\n".join([*lines, "", *table, "", verdict])


def _shown(result: Result) -> list[str]:
    """The extra metrics to show, of those that some arm has."""
    wanted = [*result.claim.shows, "sampled_tokens"]
    return [name for name in wanted if any(math.isfinite(arm.mean_of(name)) for arm in result.arms)]


def number(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3f}"


def as_json(result: Result) -> dict[str, object]:
    """In a study, "method" is the arm that was expected to be best, and "baseline" the worst."""
    arms = []
    for arm in [*result.arms, *result.beside]:
        means = {name: arm.mean_of(name) for name in _shown(result)}
        shown = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        arms.append({"name": arm.name, "rate": arm.rate, "figures": arm.figures, "shows": shown})
    judged = len(result.arms)
    fields: dict[str, object] = {
        "paper": result.claim.paper,
        "claim": result.claim.statement,
        "method": result.arms[0].figures,
        "baseline": result.arms[-1].figures,
        "holds": result.verdict.holds,
        "reason": result.verdict.reason,
        "seeds": result.seeds,
        "arms": arms[:judged],
        "minutes": round(result.minutes, 2),
    }
    if result.beside:
        fields["beside"] = arms[judged:]
    return fields


def as_picture(result: Result) -> "Figure":
    """Each seed's figure with the mean and its interval; and beside that, the learning curves, if there are any."""
    from matplotlib.figure import Figure

    curves = [name for arm in result.arms for name in arm.outcomes[0].curves]
    figure = Figure((9 if curves else 5.5, 4), layout="constrained")
    panels = figure.subplots(1, 2 if curves else 1, squeeze=False)[0]
    for place, arm in enumerate(result.arms):
        colour = f"C{place}"
        panels[0].plot([place - 0.1] * len(arm.figures), arm.figures, "o", color=colour, alpha=0.5)
        panels[0].errorbar(place + 0.1, arm.mean, np.nan_to_num(arm.half_interval), fmt="s", color=colour, capsize=4)
        if curves:
            _draw_curves(panels[1], arm, curves[0], colour)
            mark_phases(panels[1], arm.outcomes[0].phase_starts, colour, row=place)
    names = [textwrap.fill(arm.name, 16) for arm in result.arms]
    panels[0].set(xticks=range(len(names)), xticklabels=names, xlim=(-0.6, len(names) - 0.4))
    panels[0].set(xlabel="Each seed, and the mean with its 95% interval", ylabel=textwrap.fill(result.claim.figure, 40))
    if curves:
        panels[1].set(xlabel="step", ylabel=curves[0])
        panels[1].legend(frameon=False)
    figure.suptitle(f"{result.claim.paper}: the claim {verdict_word(result.verdict.holds)}")
    return figure


def _draw_curves(panel: "Axes", arm: ArmResult, metric: str, colour: str) -> None:
    """A line for each seed, since a budget of tokens can end them at different steps."""
    curves = [outcome.curves[metric] for outcome in arm.outcomes if metric in outcome.curves]
    for index, (steps, values) in enumerate(curves):
        panel.plot(steps, values, color=colour, linewidth=1, alpha=0.7, label=None if index else arm.name)
