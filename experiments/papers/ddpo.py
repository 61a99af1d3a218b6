"""Training Diffusion Models with Reinforcement Learning, arXiv:2305.13301."""

from collections.abc import Sequence

import jax
from ml_collections import ConfigDict

from rljax import losses, recipes, term
from rljax.claims import Beats, Claim
from rljax.collection import PathRollout
from rljax.data.samples import DenoisingTask
from rljax.experiments.papers.tasks import drawing
from rljax.rewards import compressibility
from rljax.types import Rollouts


def noised_samples(rollout: PathRollout, tasks: Sequence[DenoisingTask]) -> Rollouts:
    """Each sample gets as many noisy copies as DDPO trains steps."""
    return rollout.noised(rollout.scored(tasks, rollout.sample(tasks)), noisings=9)


def exponentiated(rewards: jax.Array, *, beta: float = 10.0) -> jax.Array:
    """Weights with a mean of 1 in each group, from its standardised rewards. This beta was the best of four."""
    standardised = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    return rewards.shape[1] * jax.nn.softmax(beta * standardised)


def reward_weighted_regression(config: ConfigDict) -> ConfigDict:
    terms = dict(policy=term(losses.reinforce, rowwise=True))
    recipe = recipes.online(collect=noised_samples, derive=dict(advantages=exponentiated), losses=terms, minibatches=2)
    config.recipe = recipes.for_denoiser(recipe)
    return config


def _config() -> ConfigDict:
    return drawing.config("ddpo", {"steps": 60, "eval.reward": "jpeg"}, rewards={"jpeg": compressibility})


CLAIM = Claim(
    paper="DDPO",
    statement=(
        "A policy gradient over the denoising steps beats reward-weighted regression with the same number of samples."
    ),
    task="`drawing`, with a diffusion model and the paper's reward for small JPEG files.",
    arms=[
        drawing.arm("ddpo", _config(), "diffusion"),
        drawing.arm("regression", reward_weighted_regression(_config()), "diffusion"),
    ],
    figure="Minus a sample's JPEG size in kilobytes, most of which is the header",
    rule=Beats(0.01),
    methods=["ddpo"],
    shows=["start/score", "eval/spread"],
    versions=3,
    note=(
        "The best images are flat, and unlike any in the data. With a reward for the correct digit, which the starting "
        "model often draws already, the two methods do equally well on the search seed: 0.93 and 0.91."
    ),
)
