"""The rewards that a run trains on, and whether one has risen without the held-out score."""

import dataclasses

import numpy as np

from rljax.config import listed
from rljax.reporting._levels import LARGE_SHARE, REAL, SURE, Level, TrainingCurve
from rljax.reporting._runs import ReportedRun, of_set

_SMALL_RISE = 0.05  # of the reward itself


@dataclasses.dataclass(frozen=True)
class TrainedReward:
    """A reward on one data set, or on all of a run's data."""

    name: str  # empty for the whole reward, such as the return of a control run
    metric: str
    sign: int  # that of its weight
    curve: TrainingCurve  # multiplied by `sign`, so that higher is always better
    gives_score: bool  # whether the held-out score is this reward on other tasks
    # Where `curve` is a mean over several sets: this set's whole reward, which must show the rise too.
    set_total: TrainingCurve | None = None

    def outruns(self, since: Level, last: Level, negligible: float) -> bool:
        """Whether this reward has risen much between two evaluations that show at most a `negligible` rise."""
        has_learned = last.exceeds(since, REAL) and last.value - since.value >= negligible
        if has_learned:
            return False
        if not all(has_risen(curve, since.step, last.step) for curve in (self.curve, self.set_total) if curve):
            return False
        if not self.gives_score:
            return True
        # The two have one unit. A small held-out set must not raise the alarm just by being too noisy to show the rise.
        after = self.curve.at(last.step)
        expected = Level(last.step, since.value + after.value - self.curve.at(since.step).value, since.error)
        return expected.exceeds(last, REAL) and after.exceeds(last, REAL)


def has_risen(curve: TrainingCurve, first_step: int, last_step: int) -> bool:
    """Whether a curve has risen surely, and by much, between two steps."""
    if not curve.has_trend:
        return False
    before = curve.at(first_step)
    after = curve.at(last_step)
    large = max(LARGE_SHARE * np.ptp(curve.smoothed()), _SMALL_RISE * abs(after.value))
    return after.value - before.value >= large and after.exceeds(before, SURE)


def trained_rewards(run: ReportedRun, data_set: str) -> list[TrainedReward]:
    """Returns the reward functions that have a weight on a set; or the whole reward, if the run logs no parts of it."""
    total_metric = of_set("reward/mean", data_set)
    total = run.curve(total_metric)
    if not run.rewards:
        return [TrainedReward("", total_metric, 1, TrainingCurve(total), gives_score=True)]
    weights = {name: _weight(run, name, data_set) for name in run.rewards if _weight(run, name, data_set)}
    rewards = []
    for name, weight in weights.items():
        sign = 1 if weight > 0 else -1
        metric = f"rewards/{name}"
        curve = TrainingCurve({step: sign * value for step, value in run.curve(metric).items()})
        is_score = gives_score(run, name, data_set)
        is_shared = sum(bool(_weight(run, name, other)) for other in run.trained_sets) > 1
        if not data_set or not is_shared:
            rewards.append(TrainedReward(name, metric, sign, curve, is_score))
        elif len(weights) == 1:  # the set's whole reward is then this one, weighted
            curve = TrainingCurve({step: value / abs(weight) for step, value in total.items()})
            rewards.append(TrainedReward(name, total_metric, sign, curve, is_score))
        elif not is_score:  # the task's own reward may well have risen on the other sets alone
            rewards.append(TrainedReward(name, metric, sign, curve, is_score, set_total=TrainingCurve(total)))
    return rewards


def gives_score(run: ReportedRun, reward: str, data_set: str) -> bool:
    """Whether a set's held-out score is the mean of a reward function."""
    config = run.logged.config
    if data_set and reward == (config["eval"].get("reward") or next(iter(config["rewards"]), "")):
        return True
    held_out = run.curve(f"eval/rewards/{reward}")
    scores = run.curve("eval/score", data_set)
    return all(step in held_out and np.isclose(held_out[step], score) for step, score in scores.items())


def _weight(run: ReportedRun, reward: str, data_set: str) -> float:
    """Returns a reward's weight on a set, which is 0 if it does not score that set."""
    node = run.logged.config["rewards"].get(reward)
    if not isinstance(node, dict):  # a bare function, or the environment's own reward
        return 1.0
    sets = listed(node.get("sets", ()))
    return 0.0 if data_set and sets and data_set not in sets else node.get("weight", 1.0)
