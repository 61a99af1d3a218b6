"""Offline RL with a token as the action: Q heads learn from recorded episodes, and steer a cloned policy."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.learners import Rollout, Task, term
from rljax.models import LanguageModel
from rljax.recipes.agents._recorded import cloned, recorded
from rljax.sampling.guided import Guided, Mix
from rljax.types import Rollouts

Head = Mapping[str, Array]


def mc_returns() -> ConfigDict:
    """MC returns: a Q head, as in `ilql`, learns each token's discounted return, and steers a cloned policy."""
    return recorded(
        derive=dict(token_rewards=advantages.token_rewards, targets=advantages.discounted_returns),
        losses=dict(q=term(losses.q_error, rowwise=True), cql=term(as_it_is, coef=0.01, rowwise=True)),
        readouts=dict(q=chosen_q, cql=conservatism),
        head=one_head,
        models=dict(start=cloned),
        evaluate=steered,
    )


def ilql() -> ConfigDict:
    """ILQL: implicit Q-learning with a token as the action. The lesser of two Q heads steers a cloned policy.

    The Q network starts from that policy, and its heads at zero, with no biases. So where returns are negative, only
    the `cql` term keeps a token that the data never has from looking best. It bootstraps where a limit cut an episode
    off.
    """
    return recorded(
        derive=dict(token_rewards=advantages.token_rewards, targets=advantages.td_targets),
        losses=dict(
            q=term(losses.q_error, rowwise=True),
            v=term(losses.expectile_error, rowwise=True),
            cql=term(as_it_is, coef=0.01, rowwise=True),
        ),
        readouts=dict(q=chosen_q, v=state_value, cql=conservatism),
        head=three_heads,
        models=dict(start=cloned),
        evaluate=steered,
        delay=1,
        delay_mix=0.005,
    )


def steered(
    rollout: Rollout, tasks: Sequence[Task], reference: LanguageModel, head: Head, *, beta: float = 16.0
) -> Rollouts:
    """Plays with the logits of the cloned policy, which is the reference, plus `beta` times each token's Q."""
    return rollout(tasks, model=Guided(reference, rollout.model, Mix(1.0, beta), least_q, head))


def one_head(width: int, vocabulary: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The first weights of one Q head."""
    return _q_heads(width, vocabulary, rng, 1)


def three_heads(width: int, vocabulary: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The first weights of two Q heads and a V head."""
    v_head = dict(v_in=rng.standard_normal((width, width)) * math.sqrt(2 / width), v_out=np.zeros(width))
    return _q_heads(width, vocabulary, rng, 2) | v_head


def _q_heads(width: int, vocabulary: int, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """Each head is an MLP with one hidden layer, and an output for each token that starts at zero."""
    q_in = rng.standard_normal((count, width, width)) * math.sqrt(2 / width)
    return dict(q_in=q_in, q_tokens=np.zeros((vocabulary, count, width)))


def _q_features(hidden: Array, head: Head) -> Array:
    return jax.nn.relu(jnp.einsum("...w,jwu->...ju", hidden, head["q_in"]))


def every_q(hidden: Array, head: Head) -> Array:
    """Each head's Q of every token in the vocabulary, as [..., heads, V]."""
    return jnp.einsum("...ju,vju->...jv", _q_features(hidden, head), head["q_tokens"])


def least_q(hidden: Array, head: Head) -> Array:
    """The lowest of the heads' Q of every token in the vocabulary, as [..., V]."""
    return every_q(hidden, head).min(-2)


def chosen_q(hidden: Array, tokens: Array, head: Head) -> Array:
    """A readout [..., heads]: each head's Q of the token that was taken."""
    return (_q_features(hidden, head) * head["q_tokens"][tokens]).sum(-1)


def state_value(hidden: Array, head: Head) -> Array:
    """A readout [...]: V of the text before each token."""
    return jax.nn.relu(hidden @ head["v_in"]) @ head["v_out"]


def conservatism(hidden: Array, tokens: Array, head: Head) -> Array:
    """A readout [...]: `losses.cql_penalty`, which needs the Q of the whole vocabulary."""
    return losses.cql_penalty(every_q(hidden, head), chosen_q(hidden, tokens, head))


def as_it_is(cql: Array) -> Array:
    """The readout `cql` is itself the loss."""
    return cql
