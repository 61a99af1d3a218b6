"""Beyond Ten Turns: Unlocking Long-Horizon Agentic Search with Large-Scale Asynchronous RL."""

from collections.abc import Sequence

from rljax import bind
from rljax.claims import Beats, Claim
from rljax.collection.playing import Playing
from rljax.experiments.papers.tasks import lookup
from rljax.learners import Rollout, Task
from rljax.types import Rollouts

TOKENS = 6000


def three_turns(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Plays episodes that are too short for three searches and an answer. Evaluation keeps the whole limit."""
    assert isinstance(rollout, Playing)
    return rollout.limited(3)(tasks)


LONG = lookup.arm("six turns, two steps stale", "decoupled_ppo", {"steps": 100, "staleness": 2}, TOKENS)
SHORT = lookup.arm("three turns, synchronous", "decoupled_ppo", {"steps": 100}, TOKENS)
assert SHORT.config
SHORT.config.recipe.collect = bind(three_turns)

CLAIM = Claim(
    paper="ASearcher",
    statement=(
        "Asynchronous RL with a high turn limit trains a better search agent than RL with a low limit, which prevents "
        "learning long searches."
    ),
    task=f"{lookup.TASK} A third of them take four turns, and both arms are evaluated with six.",
    arms=[LONG, SHORT],
    figure=lookup.FIGURE,
    metric=lookup.SUCCESS,
    rule=Beats(0.05),
    shows=["eval/length/turns"],
    note=(
        "Sampling runs a fixed two steps ahead of training. The paper's speed-up, its question generation and its "
        "published scores are not reproduced."
    ),
)
