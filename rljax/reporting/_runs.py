"""The runs of a report, each under a short name."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from etils import epath

from rljax.runtime.logs import history
from rljax.runtime.trained import is_control, is_denoiser
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir

Curve = dict[int, float]  # a metric's values by step


@dataclasses.dataclass(frozen=True)
class ReportedRun:
    """What a report knows of a run, apart from its samples."""

    name: str
    colour: int  # its place in the page's palette
    logged: history.LoggedRun
    is_phase: bool = False

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """Every metric that has a value at some step."""
        curves = {name: self.logged.curve(name) for name in self.logged.metric_names()}
        return {name: curve for name, curve in curves.items() if curve}

    @property
    def sets(self) -> list[str]:
        """The names of its data sets, if they have any."""
        return list(dict.fromkeys([*self.trained_sets, *self._named_after("eval/score/")]))

    @property
    def trained_sets(self) -> list[str]:
        return self._named_after("reward/mean/")

    @property
    def rewards(self) -> list[str]:
        """The names of the reward functions whose scores it has logged in training."""
        return self._named_after("rewards/")

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(Workdir(self.logged.path).path)

    @property
    def kept_steps(self) -> list[int]:
        """The steps that have a checkpoint. A later phase starts from one."""
        before = self.logged.steps_before
        steps = [before + step for step in self.checkpoints.steps()]
        return [before, *steps] if before else steps

    @functools.cached_property
    def phases(self) -> list["ReportedRun"]:
        """Each phase that has begun, under its own name."""
        return [ReportedRun(name, self.colour, logged, is_phase=True) for name, logged in self.logged.phases.items()]

    @property
    def planned_steps(self) -> int:
        """The step at which it ends, or its latest phase does."""
        return int(max(self.logged.phase_starts.values(), default=0) + self.logged.config["steps"])

    @property
    def is_control(self) -> bool:
        return is_control(self.logged.config)

    @property
    def is_denoiser(self) -> bool:
        return is_denoiser(self.logged.config)

    @property
    def things(self) -> str:
        """What its samples are called."""
        if self.is_control:
            return "episodes"
        return "samples" if self.is_denoiser else "replies"

    @functools.cached_property
    def has_verdicts(self) -> bool:
        """Whether `correct` means anything. Many of a denoiser's rewards, such as a file's size, know no right."""
        if not self.is_denoiser or self.logged.config["correct"]["reward"]:
            return True
        if self.phases:
            return any(phase.has_verdicts for phase in self.phases)
        return bool(self.curve("eval/score")) and self.scores_share_right()

    def scores_share_right(self, data_set: str = "") -> bool:
        """Whether the held-out score is the share of right replies."""
        shares = self.curve("eval/pass@1", data_set)
        scores = self.curve("eval/score", data_set)
        return all(np.isclose(shares.get(step, np.nan), score) for step, score in scores.items())

    @property
    def last_step(self) -> int:
        return self.logged.lines[-1]["step"] if self.logged.lines else 0

    def curve(self, metric: str, data_set: str = "") -> Curve:
        """Returns a metric's curve, of one set or of the whole run. It is empty if the run did not log it."""
        return self.curves.get(of_set(metric, data_set), {})

    def _named_after(self, prefix: str) -> list[str]:
        return [metric.removeprefix(prefix) for metric in self.curves if metric.startswith(prefix)]


def of_set(metric: str, data_set: str) -> str:
    """Returns the name under which a metric is logged for one set; for no set, the metric's own."""
    return f"{metric}/{data_set}" if data_set else metric


def find_runs(workdirs: Sequence[epath.PathLike]) -> list[ReportedRun]:
    """Reads the run in each workdir, or all the runs below it. A run that is named twice is read once."""
    logged = list({run.path: run for run in history.find(workdirs)}.values())
    names = _short_names([run.path for run in logged])
    return list(map(ReportedRun, names, _colours(logged), logged))


def _short_names(paths: list[str]) -> list[str]:
    """Returns the end of each path, with as few folders as tell them all apart."""
    depth = 1
    while True:
        names = ["/".join(path.split("/")[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            return names
        depth += 1


def _colours(runs: list[history.LoggedRun]) -> list[int]:
    """Gives each run a colour. Where settings are compared over several seeds, those seeds share one."""
    groups = list(history.grouped(runs).values())
    if len(groups) == 1:
        return list(range(len(runs)))
    by_path = {run.path: colour for colour, group in enumerate(groups) for run in group}
    return [by_path[run.path] for run in runs]
