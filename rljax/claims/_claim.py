"""What a claim's file states."""

import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence

from ml_collections import ConfigDict

from rljax.claims._rules import Beats, Matches
from rljax.errors import require, unknown
from rljax.runtime import Run, phases
from rljax.types import Metrics


@dataclasses.dataclass(frozen=True)
class Trial:
    """One seed of one arm, as the arm's `measure` sees it."""

    seed: int
    folder: pathlib.Path  # the trial's own folder, which is the workdir of its run
    paths: Mapping[str, str]  # the workdir of each run in the arm's `uses`
    data: str  # the path of the public data that the user gave
    searching: bool  # the trial is part of the search, so it must not look at the test rows
    smoke: bool  # the trial should take as little time as it can
    run: Run | None = None  # the run of the arm's config: trained, and still open


@dataclasses.dataclass(frozen=True)
class Arm:
    """One side of a comparison, or a run that several arms share.

    An arm has these metrics: "eval/NAME" from the last evaluation, "start/score" from before training, "train/NAME" for
    each training metric's mean over all steps, and whatever `measure` returns.

    Attributes:
      name: for the table and the plot.
      config: the run to train. The search starts from its learning rate. If the data source has the setting
        `validation`, the search turns it on, and the source must then evaluate on rows outside the test set.
        If the config has phases, the search varies the last phase's learning rate, and scales by the same factor the
        phases that read the same kind of rows. The metrics and the budget cover all phases that are not shared.
      uses: runs that are trained first, once for all seeds and claims. Each run's workdir is assigned to the config
        key that it is listed under, such as "init_from". If that name is not a key, only `measure` gets the workdir.
      tokens: a budget of sampled tokens, at which training ends; 0 for none. It is for methods that sample more or less
        than `rollout` says, as DAPO does. `config.steps` must then be enough to spend it.
      measure: returns extra metrics for a `Trial`. An arm that trains nothing has a `measure` and no `config`.
      shared_phases: how many of the config's first phases are trained once, for all seeds, rates and claims. Each
        seed's run starts from a copy of those phases, and continues with the next.
    """

    name: str
    config: ConfigDict | None = None
    uses: Mapping[str, "Arm"] = dataclasses.field(default_factory=dict)
    tokens: int = 0
    measure: Callable[[Trial], Metrics] | None = None
    shared_phases: int = 0

    def __post_init__(self) -> None:
        require(self.config or self.measure, f"The arm {self.name!r} needs a config or a measure.")
        for name, used in self.uses.items():
            require(used.config, f"The arm {self.name!r} uses {name!r}, which has no config to train.")
        count = len(phases.runs_of(self.config)) if self.config and self.shared_phases else 1
        require(
            0 <= self.shared_phases < count,
            f"The arm {self.name!r} cannot share {self.shared_phases} phases: at least one must be left to train.",
        )

    @property
    def shared(self) -> "Arm":
        """The run of the shared phases. Another arm can list it in `uses`, to score it as a baseline."""
        assert self.config
        require(self.shared_phases, f"The arm {self.name!r} shares no phases.")
        names = list(self.config.phases)[: self.shared_phases]
        config = phases.in_phases(**{name: self.config.phases[name] for name in names})
        uses = {key: used for key, used in self.uses.items() if phases.has_key(config, key)}
        return Arm(names[-1], config, uses, shared_phases=self.shared_phases - 1)

    @property
    def rate(self) -> float:
        """Internal: the learning rate of its config, from which the search starts."""
        return float(phases.run_named(self.config).optimizer.learning_rate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Claim:
    """What a paper claims, with the comparison that checks it. A claim's file names one `CLAIM`.

    Attributes:
      paper: the paper's short name.
      statement: what the paper claims, in one sentence.
      task: a few words on the task, and on why the claim matters there.
      arms: the method and then its baseline. A study lists more, from the one expected to be best to the worst.
      beside: further arms of a study, which are run and shown in the same way, but take no part in the verdict.
      figure: the metric that decides the verdict, in words. Higher must be better.
      metric: that metric's name among an arm's metrics, or a function of an arm's metrics.
      rule: `Beats` or `Matches`, with the margin.
      methods: the names from `rljax list` for which this claim is the evidence.
      versions: how many versions of the task and its settings were tried, including this one.
      shows: extra metrics to print, such as the accuracy when length decides the verdict.
      data: describes the file that the user must give as `--data`, if any. That file becomes each run's `data.path`.
      note: how the comparison differs from the paper's, and anything else that limits the verdict.
    """

    paper: str
    statement: str
    task: str
    arms: Sequence[Arm]
    beside: Sequence[Arm] = ()
    figure: str
    metric: str | Callable[[Metrics], float] = "eval/score"
    rule: Beats | Matches
    methods: Sequence[str] = ()
    versions: int = 1
    shows: Sequence[str] = ()
    data: str = ""
    note: str = ""

    def __post_init__(self) -> None:
        every = [*self.arms, *self.beside]
        names = [arm.name for arm in every]
        require(len(self.arms) >= 2, "A claim needs at least two arms: the method, and its baseline.")
        require(len(set(names)) == len(names), f"A claim's arms need different names, not {', '.join(names)}.")
        require(len(self.arms) == 2 or isinstance(self.rule, Beats), "A claim to match has two arms.")
        require(len({arm.tokens for arm in every}) == 1, "A claim's arms must have the same budget of tokens.")

    def figure_of(self, metrics: Metrics) -> float:
        """Internal: the figure that decides, from the metrics of one seed of one arm."""
        if callable(self.metric):
            return float(self.metric(metrics))
        if self.metric not in metrics:
            raise unknown("metric", self.metric, metrics)
        return metrics[self.metric]
