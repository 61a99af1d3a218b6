"""Evaluating a policy in an environment by searching over the forks of its episodes."""

import functools
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from rljax.collection import fork_search
from rljax.collection.fork import Fork
from rljax.collection.forks import Forks
from rljax.collection.playing import Playing
from rljax.collection.reader import Reader
from rljax.data.sets import name_of
from rljax.data.tasks import Task
from rljax.errors import require
from rljax.evaluation import scores
from rljax.evaluation.by_set import SetScores
from rljax.types import Batch, Metrics, Rollouts

BEST_FIRST = "best_first"
METHODS = ("single", BEST_FIRST)


def evaluate(
    methods: Sequence[str],
    settings: ConfigDict,
    rollout: Playing,
    tasks: Sequence[Task],
    models: Mapping[str, Reader],
    by_set: SetScores,
) -> Batch:
    """As `searching.evaluate`. It adds each method's calls of the environment's `step` for an answer, less replays."""
    names = [name_of(task.row) for task in tasks]
    metrics: Metrics = {}
    for method in methods:
        rollout.transcripts.clear()
        rollout.logged.clear()
        rollout.counts.clear()
        if method == BEST_FIRST:
            batch = _best_episodes(settings, rollout, tasks, models)
        else:
            batch = rollout(tasks, group_size=settings.budget)
        scores.check_scored(batch)
        summary = by_set(functools.partial(scores.of_tasks, rollout, batch, names), names)
        if method == BEST_FIRST:  # pass@k describes the policy's own samples
            summary = {name: value for name, value in summary.items() if not name.startswith("pass@")}
        metrics |= summary
        # A search that is told when it is right measures whether it ever was, as pass@k does.
        label = f"{method}_pass" if method == BEST_FIRST and settings.until_solved else method
        metrics[label] = summary["score"]
        metrics[f"tokens/{label}"] = rollout.counts["sampled_tokens"] / batch.valid.size
        metrics[f"turns/{label}"] = rollout.counts["env/steps"] / batch.valid.size
    return Batch(batch, metrics, rollout.transcripts)


def _best_episodes(
    settings: ConfigDict, rollout: Playing, tasks: Sequence[Task], models: Mapping[str, Reader]
) -> Rollouts:
    """The batch of the episode that each task's search chooses. An unfinished one is first played to its end."""
    with Forks(rollout, tasks) as forks:
        best = fork_search.best_first(
            forks,
            fork_search.priority_of(settings.priority or fork_search.likelihood, forks, models),
            budget=settings.budget,
            width=settings.width,
            goal=_are_solved if settings.until_solved else None,
            distinct_states=settings.distinct_states,
        )
        return forks.batch([[end] for end in forks.finish(best, keep=False)])


def _are_solved(ends: Sequence[Fork]) -> list[bool]:
    """The environment's own verdicts. A reward function's would show the search the held-out answers."""
    require(
        all(end.step.solved is not None for end in ends if end.finished),
        "search.until_solved needs the environment's own verdict, as `solved` in the Step that ends an episode.",
    )
    return [bool(end.step.solved) for end in ends]
