"""GRAPE, arXiv:2411.19309: its comparison with DPO on single steps."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rljax import advantages, recipes
from rljax.claims import Beats
from rljax.experiments.papers import grape
from rljax.experiments.papers.tasks import point_maze


def step_dpo(logprobs: Array, ref_logprobs: Array, mask: Array, turn_ids: Array, *, beta: float = 0.1) -> Array:
    """DPO between the two episodes' first actions, between their second ones, and so on while both have one."""
    ratios = advantages.by_turn(logprobs - ref_logprobs, mask, turn_ids, turns=point_maze.TURNS)
    both = advantages.played_turns(mask, turn_ids, point_maze.TURNS).all(-2)
    each = -jax.nn.log_sigmoid(beta * (ratios[..., 0, :] - ratios[..., 1, :]))
    return (each * both).sum(-1) / jnp.maximum(both.sum(-1), 1)


ON_STEPS = grape.ranking(grape.collisions)
ON_STEPS.losses.policy = recipes.pairwise_term(step_dpo)

CLAIM = dataclasses.replace(
    grape.CLAIM,
    statement="DPO on whole episodes teaches a policy more than DPO on their single steps does.",
    arms=[grape.SAFE, grape.arm("DPO on steps", ON_STEPS)],
    rule=Beats(0.05),
    note=(
        "Both arms rank episodes in the same way, with a script's count of collisions in place of a vision model's "
        "costs. The first arm's runs are those of the claim `grape`. Episodes have only about six turns."
    ),
)
