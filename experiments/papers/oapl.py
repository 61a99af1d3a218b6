"""KARL: Knowledge Agents via Reinforcement Learning, arXiv:2603.05218: its off-policy training, OAPL."""

from rljax import recipes
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import programs

_ROUNDS = {"steps": 64, "recipe.delay": 16}


def _weighted_grpo() -> Arm:
    """GRPO with truncated importance weights, on the samples of the same lagging sampler."""
    arm = programs.arm("tis", _ROUNDS, name="GRPO with importance weights")
    assert arm.config
    arm.config.recipe.collect = recipes.oapl().collect
    return arm


CLAIM = Claim(
    paper="KARL",
    statement=(
        "With a few large rounds of off-policy samples, regressing on soft advantages learns more than GRPO with "
        "importance weights."
    ),
    task="`programs`, in four rounds. The sampler's weights stay fixed for a round's 16 updates.",
    arms=[programs.arm("oapl", _ROUNDS | {"recipe.losses.policy.beta": 0.1}), _weighted_grpo()],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["oapl"],
    note=(
        "Only the paper's training method is tested. Its search tasks, its question generator, and its finding that a "
        "mixture of tasks generalises are not reproduced. Responses have four tokens, so the loss's beta is 0.1. Both "
        "arms learn. Over four tokens, importance weights may have too little variance to do harm."
    ),
)
