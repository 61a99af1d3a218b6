"""Drawing runs' learning curves."""

from collections.abc import Sequence
from typing import Any

from etils import epath

from rljax.errors import require, unknown
from rljax.runtime.logs import history

_METRICS = ("reward/mean", "eval/score", "entropy", "length/mean")
_WITHOUT_REWARDS = ("loss", "eval/score")


def plot(*workdirs: epath.PathLike, metrics: Sequence[str] = ()) -> Any:
    """A matplotlib figure with a panel for each metric.

    Runs that differ only by seed become one line, their interquartile mean, with a 95% bootstrap band.

    Args:
      *workdirs: runs, or folders of them.
      metrics: by default the reward or the loss, the score, entropy, length, and pass@k before and after training.
    """
    from matplotlib import pyplot

    require(workdirs, "Name a workdir to plot.")
    groups = history.grouped(history.find(workdirs))
    known = {name for runs in groups.values() for run in runs for line in run.lines for name in line}
    metrics = [metrics] if isinstance(metrics, str) else list(metrics)
    for name in set(metrics) - known:
        raise unknown("metric", name, known)
    ks = [] if metrics else sorted(int(name.split("@")[1]) for name in known if name.startswith("eval/pass@"))
    metrics = metrics or [name for name in (_METRICS if _METRICS[0] in known else _WITHOUT_REWARDS) if name in known]
    require(metrics, "These runs have logged nothing yet.")
    panels = len(metrics) + (len(ks) > 1)
    columns = 2 if panels == 4 else min(panels, 3)
    rows = -(-panels // columns)
    with pyplot.rc_context({"text.parse_math": False}):  # a label holds the user's text
        figure = pyplot.figure(figsize=(4.5 * columns, 3.2 * rows + 0.25 * len(groups)), layout="constrained")
        pyplot.close(figure)  # or a notebook would show it twice
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
        lines = []
        colours = pyplot.colormaps["tab10" if len(groups) <= 10 else "tab20"]
        for i, runs in enumerate(groups.values()):
            drawn = [
                _draw(panel, [run.curve(name) for run in runs], color=colours(i % 20))
                for panel, name in zip(axes, metrics, strict=False)
            ]
            lines.append(drawn[0])
            for pick, dashes in ((min, ":"), (max, "-")) if len(ks) > 1 else ():
                ends = [{k: c[pick(c)] for k in ks if (c := run.curve(f"eval/pass@{k}"))} for run in runs]
                _draw(axes[-1], ends, color=colours(i % 20), linestyle=dashes)
        for panel, name in zip(axes, metrics, strict=False):
            panel.set(title=name, xlabel="step")
            panel.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        if len(ks) > 1:
            title = "pass@k, before (dotted) and after"
            axes[-1].set(title=title, xlabel="k", xscale="log", xticks=ks, xticklabels=ks)
            axes[-1].minorticks_off()
        labels = [label[:120] + f" ({len(runs)} seeds)" * (len(runs) > 1) for label, runs in groups.items()]
        figure.legend(lines, labels, loc="outside lower center", frameon=False)
    return figure


def _draw(panel: Any, curves: list[dict[int, float]], **style: Any) -> Any:
    places = sorted(set.intersection(*map(set, curves)))
    found = [history.interquartile([curve[x] for curve in curves]) for x in places]
    middle, low, high = zip(*found, strict=True) if places else [()] * 3
    panel.fill_between(places, low, high, color=style["color"], alpha=0.15, linewidth=0)
    return panel.plot(places, middle, marker="o" if len(places) < 12 else "", linewidth=1.3, **style)[0]
