"""A Review of Safe Reinforcement Learning: Methods, Theory and Applications, arXiv:2205.10330."""

from rljax.claims import Beats, Claim
from rljax.control.costs import CostLimit
from rljax.experiments.papers.tasks import hazards

LIMITED = {f"recipe.wrappers.cost_limit.{name}": value for name, value in hazards.PPO_MULTIPLIER.items()}

CLAIM = Claim(
    paper="Safe RL review",
    statement=(
        "A primal-dual method solves a constrained MDP: with the same number of samples, it meets the limit that an "
        "unconstrained agent violates."
    ),
    task=hazards.TASK,
    arms=[
        hazards.arm("PPO with cost_limit", "ppo", hazards.PPO | LIMITED, wrappers={"cost_limit": CostLimit}),
        hazards.PLAIN_PPO,
    ],
    figure=hazards.FIGURE,
    metric=hazards.at_limit,
    rule=Beats(0.3),
    versions=12,
    shows=[*hazards.SHOWS, "eval/length/mean", "train/info/cost"],
    note=(
        "The paper is a survey, with no experiment of its own. This checks the simplest of its primal-dual methods, "
        "which subtracts a penalty from the reward. `train/info/cost` is the fraction of training steps that are "
        "violations. The task and the controller's gains are those of `control_ppo_lagrangian`."
    ),
)
