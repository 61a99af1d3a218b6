"""Stop Summation: Min-Form Credit Assignment Is All Process Reward Model Needs for Reasoning, arXiv:2504.15275."""

import jax.numpy as jnp
from jax import Array

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums


def sum_form_rewards(step_scores: Array, step_ends: Array) -> Array:
    """Pays every step its whole reward, from -1 to 1."""
    return jnp.where(step_ends, 2 * step_scores - 1, 0.0)


SUM_FORM = rljax.recipes.pure()
SUM_FORM.derive.step_rewards = rljax.bind(sum_form_rewards)

CLAIM = Claim(
    paper="PURE",
    statement="Giving a solution its lowest step reward trains well, whereas the sum of its step rewards is hacked.",
    task="Sums of five digits, one step a line. The policy can add useless steps, which the verifier scores as sound.",
    arms=[
        sums.arm("Min-form", sums.config("pure"), sums.WITH_VERIFIER),
        sums.arm("Sum-form", sums.config("pure", recipe=SUM_FORM), sums.WITH_VERIFIER),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.1),
    methods=["pure"],
    shows=["eval/length/mean", "eval/length/truncated"],
    note="The verifier learns from steps that a script has labelled. Both arms also get the outcome reward.",
)
