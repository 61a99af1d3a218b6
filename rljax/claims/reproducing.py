"""Running all of a claim's arms over seeds, and judging them."""

import contextlib
import dataclasses
import logging
import math
import os
import pathlib
import statistics
from collections.abc import Iterator, Mapping, Sequence

from rljax.claims import _search
from rljax.claims._claim import Arm, Claim
from rljax.claims._rules import Verdict, half_interval
from rljax.claims._trials import KEPT_SEEDS, SEARCH_SEED, Outcome, Trials
from rljax.errors import require
from rljax.runtime.logs import display
from rljax.runtime.workdir.storage import is_remote


@dataclasses.dataclass(frozen=True)
class ArmResult:
    """One arm's figures, in the order of the seeds."""

    name: str
    rate: float | None  # None if it trains nothing
    searched: dict[float, float]  # the figure at each rate that was tried, on the search's seed
    figures: list[float]
    outcomes: list[Outcome]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.figures)

    @property
    def half_interval(self) -> float:
        return half_interval(self.figures)

    def mean_of(self, metric: str) -> float:
        """The mean over seeds of any of its metrics; NaN if it has none of that name."""
        return statistics.fmean(outcome.metrics.get(metric, math.nan) for outcome in self.outcomes)


@dataclasses.dataclass(frozen=True)
class Result:
    """A claim's result. Each of `arms` has a `name`, a learning `rate`, and `figures`: its metric on each seed."""

    claim: Claim
    seeds: list[int]
    arms: list[ArmResult]
    verdict: Verdict
    beside: list[ArmResult] = dataclasses.field(default_factory=list)  # those that the verdict leaves out

    @property
    def minutes(self) -> float:
        """The time of the reported runs, without the search and the runs that they share."""
        return sum(outcome.seconds for arm in [*self.arms, *self.beside] for outcome in arm.outcomes) / 60


def reproduce(
    claim: Claim,
    workdir: str | os.PathLike[str],
    seeds: Sequence[int] = (0, 1, 2),
    *,
    rates: Mapping[str, float | None] | None = None,
    data: str = "",
    smoke: bool = False,
) -> Result:
    """Runs a claim's arms, and gives the verdict. If it is interrupted, calling it again resumes.

    Args:
      claim: the `CLAIM` of a claim's file.
      workdir: a folder for all the runs. Claims in the same folder reuse each other's identical runs.
      seeds: the seeds to report.
      rates: learning rates that an earlier search chose, by the arm's name. The other arms search for theirs.
      data: the path of the public data, for a claim that needs some.
      smoke: takes two steps of each run and searches nothing, only to see that the claim runs.
    """
    _check_seeds(seeds)
    trials = _trials(claim, workdir, data, smoke)
    arms = []
    with _only_own_messages():
        for arm in [*claim.arms, *claim.beside]:
            searched = {}
            if not arm.config:
                rate = None
            elif rates and rates.get(arm.name):
                rate = rates[arm.name]
            elif smoke:
                rate = arm.rate
            else:
                searched = _searched(claim, arm, trials)
                rate = next(iter(searched))
            outcomes = [trials.outcome(arm, seed, rate) for seed in seeds]
            figures = [claim.figure_of(outcome.metrics) for outcome in outcomes]
            require(all(map(math.isfinite, figures)), f"The figures of the arm {arm.name!r} are not finite: {figures}.")
            arms.append(ArmResult(arm.name, rate, searched, figures, outcomes))
    judged = arms[: len(claim.arms)]
    return Result(claim, list(seeds), judged, claim.rule([arm.figures for arm in judged]), arms[len(judged) :])


def preview(claim: Claim, workdir: str | os.PathLike[str], data: str = "") -> list[ArmResult]:
    """Runs only the search, and gives each arm's best run in it. This is all that a task may be tuned on."""
    trials = _trials(claim, workdir, data, smoke=False)
    arms = []
    with _only_own_messages():
        for arm in [*claim.arms, *claim.beside]:
            searched = _searched(claim, arm, trials) if arm.config else {}
            rate = next(iter(searched), None)
            outcome = trials.outcome(arm, SEARCH_SEED, rate)
            arms.append(ArmResult(arm.name, rate, searched, [claim.figure_of(outcome.metrics)], [outcome]))
    return arms


def _searched(claim: Claim, arm: Arm, trials: Trials) -> dict[float, float]:
    return _search.search(arm.rate, lambda rate, seed: claim.figure_of(trials.outcome(arm, seed, rate).metrics))


def _check_seeds(seeds: Sequence[int]) -> None:
    require(seeds, "Name at least one seed.")
    require(len(set(seeds)) == len(seeds), f"A seed that is named twice would count as two runs: {list(seeds)}.")
    require(all(0 <= seed < 2**31 for seed in seeds), f"A seed must be from 0 to {2**31 - 1}: {list(seeds)}.")
    require(
        not set(KEPT_SEEDS) & set(seeds),
        f"The seeds {min(KEPT_SEEDS)} to {max(KEPT_SEEDS)} are kept for shared runs and for the search. Choose others.",
    )


def _trials(claim: Claim, workdir: str | os.PathLike[str], data: str, smoke: bool) -> Trials:
    require(not is_remote(os.fspath(workdir)), "A claim's workdir must be a local or mounted folder.")
    if claim.data:
        require(data, f"This claim needs {claim.data}. Give its path as --data.")
        data = os.path.abspath(os.path.expanduser(data))
        require(os.path.exists(data), f"There is no {data}. This claim needs {claim.data}.")
    else:
        require(not data, "This claim makes its own data, so it takes no --data.")
    return Trials(pathlib.Path(workdir).expanduser().absolute(), data, smoke)


@contextlib.contextmanager
def _only_own_messages() -> Iterator[None]:
    """Shows a line for each run, in place of all that the runs say. A baseline that is stuck is expected here."""
    display.show_messages()
    logging.getLogger("rljax.claims").setLevel(logging.INFO)
    log = logging.getLogger("rljax")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
