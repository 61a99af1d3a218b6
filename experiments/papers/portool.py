"""PORTool: Tool-Use LLM Training with Rewarded Tree, arXiv:2510.26020."""

import jax.numpy as jnp
from jax import Array

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import errands


def with_call_rewards(rewards: Array, legal: Array, mask: Array, turn_ids: Array) -> Array:
    """Adds to each episode's outcome the mean of what PORTool gives its turns for their calls."""
    played = rljax.advantages.played_turns(mask, turn_ids, legal.shape[-1])
    return rewards + rljax.advantages.masked_mean(jnp.where(legal, 0.25, -0.25), played, -1)


GRPO = errands.config("grpo")
GRPO.recipe = rljax.recipes.grpo_with(
    derive=dict(rewards=with_call_rewards, advantages=rljax.advantages.group_relative)
)

CLAIM = Claim(
    paper="PORTool",
    statement=(
        "Rollouts that fork at tool calls, with a reward for each turn of the tree, train a more accurate agent than "
        "GRPO with the same number of episodes."
    ),
    task=errands.TASK,
    arms=[
        Arm("PORTool", errands.config("portool"), uses={"init_from": errands.START}),
        Arm("GRPO", GRPO, uses={"init_from": errands.START}),
    ],
    figure=errands.FIGURE,
    rule=Beats(0.05),
    methods=["portool"],
    shows=["start/score", "eval/length/turns"],
    note=(
        "A script gives the outcome, whereas the paper has a judge. Both arms are also rewarded for calls that "
        "succeed, and both start from 0.12. The tree samples as many turns as a group does, but drops some branches "
        "before they end, so it trains on fewer distinct turns."
    ),
)
