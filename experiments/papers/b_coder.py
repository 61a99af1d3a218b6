"""B-Coder: Value-Based Deep Reinforcement Learning for Program Synthesis, arXiv:2310.03173.

It follows the abstract, and the formulas are our own choices. A token's Q is a value of the text before it, plus its
logit's distance below the highest, so acting on Q is at first acting as the language model. Only the value learns in
the first steps. The conservative target takes its next token from the starting model, and not from the highest Q.
"""

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import advantages, recipes
from rljax.claims import Arm, Claim, Matches
from rljax.experiments.papers.tasks import programs, small

_NEVER = 10**6  # a delay after which no run is still going, so that `delayed` stays the starting model
_SETTINGS: small.Settings = programs.STEADY | {"data.source.words": programs.WORDS[:39], "eval.temperature": 0.0}


def logit_gaps(logprobs: Array, tokens: Array, delayed: Array, *, scale: float = 0.03) -> Array:
    """A readout [..., 2]: Q less the value, for the token that was taken and for the starting model's likeliest."""
    gaps = scale * (logprobs - logprobs.max(-1, keepdims=True))
    return jnp.take_along_axis(gaps, jnp.stack([tokens, delayed.argmax(-1)], -1), -1)


def conservative_targets(token_rewards: Array, values: Array, gaps: Array, mask: Array) -> Array:
    """Each token's reward, plus the Q of the token that the starting model would write next. There is no discount."""
    _, targets = advantages.gae(token_rewards, values + gaps[..., 1], mask, lam=0.0)
    return targets


def bellman_error(values: Array, gaps: Array, targets: Array, step: Array, *, warmup: int = 6) -> Array:
    """The squared error of each token's Q. For `warmup` steps, the logits get no gradient."""
    gap = jnp.where(step <= warmup, jax.lax.stop_gradient(gaps[..., 0]), gaps[..., 0])
    return jnp.square(values + gap - targets)


def b_coder() -> ConfigDict:
    return recipes.online(
        derive=dict(token_rewards=advantages.token_rewards, targets=conservative_targets),
        losses=dict(q=rljax.term(bellman_error, rowwise=True)),
        readouts=dict(gaps=logit_gaps),
        critic=recipes.critic(separate=True),
        minibatches=4,
        delay=_NEVER,
    )


def _arm() -> Arm:
    arm = programs.arm("ppo", _SETTINGS, name="B-Coder")
    assert arm.config
    arm.config.recipe = b_coder()
    return arm


CLAIM = Claim(
    paper="B-Coder",
    statement=(
        "Token-level Q-learning, initialised from a language model's logits and with a conservative target, writes "
        "programs as well as a policy gradient does."
    ),
    task="`programs`, without the hardest words. Both arms learn only from their own samples and the tests' verdicts.",
    arms=[_arm(), programs.arm("ppo", _SETTINGS)],
    figure="Held-out problems solved by greedy decoding",
    rule=Matches(0.05, learns=0.6),
    versions=2,
    shows=["start/score"],
    note=(
        "Unlike the paper's, neither arm has human-written programs or a cross-entropy loss on them. The paper's "
        "ranking of candidates by the reward that Q implies is not run. On the search seed, Q-learning fails at both "
        "logit scales that were tried: at 0.2 the policy flattens until it solves nothing, and at 0.03 its samples "
        "stop passing within two steps of the logits' first gradient. The cause is unknown, and may lie in our choice "
        "of formulas."
    ),
)
