"""Distributions over actions. Log-probabilities and entropies are summed over an action's choices and numbers."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.control.specs import ActionSpec
from rljax.types import Tree

_IMPOSSIBLE = -1e9  # a logit; minus infinity would make the entropy NaN


class Distribution(Protocol):
    """A policy's distribution over actions, for a batch [...] of observations."""

    def sample(self, key: Array) -> Tree:
        """A random action for each."""

    def mode(self) -> Tree:
        """The likeliest action for each."""

    def logprob(self, action: Tree) -> Array:
        """The log-probabilities [...] of these actions."""

    def entropy(self) -> Array:
        """The entropies [...]."""


class Categorical(NamedTuple):
    """One choice among the options of `logits` [..., options]."""

    logits: Array

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Array:
        return self.logits.argmax(-1)

    def logprob(self, action: Tree) -> Array:
        is_chosen = jnp.asarray(action)[..., None] == jnp.arange(self.logits.shape[-1])
        return jax.nn.log_softmax(self.logits).sum(-1, where=is_chosen)

    def entropy(self) -> Array:
        return -(jax.nn.softmax(self.logits) * jax.nn.log_softmax(self.logits)).sum(-1)


class MultiCategorical(NamedTuple):
    """K independent choices. `logits` are [..., K, the most options], padded with impossible ones."""

    logits: Array

    @classmethod
    def from_outputs(cls, outputs: Array, choices: tuple[int, ...]) -> "MultiCategorical":
        """From a network's [..., sum(choices)], which has the logits of one choice after another."""
        options = np.arange(max(choices))
        exists = options < np.array(choices)[:, None]
        starts = np.cumsum((0, *choices[:-1]))[:, None]
        return cls(jnp.where(exists, outputs[..., np.where(exists, starts + options, 0)], _IMPOSSIBLE))

    def sample(self, key: Array) -> Array:
        return Categorical(self.logits).sample(key)

    def mode(self) -> Array:
        return Categorical(self.logits).mode()

    def logprob(self, action: Tree) -> Array:
        return Categorical(self.logits).logprob(action).sum(-1)

    def entropy(self) -> Array:
        return Categorical(self.logits).entropy().sum(-1)


class Gaussian(NamedTuple):
    """Independent normal numbers. `mean` is [..., N], and `log_std` broadcasts to it."""

    mean: Array
    log_std: Array

    @classmethod
    def from_outputs(cls, outputs: Array) -> "Gaussian":
        """From a network's [..., 2 N]: the means, and then the logs of the deviations, mapped into [-5, 2]."""
        mean, spread = jnp.split(outputs, 2, -1)
        return cls(mean, 3.5 * jnp.tanh(spread) - 1.5)

    def sample(self, key: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Array:
        return self.mean

    def logprob(self, action: Tree) -> Array:
        distance = (jnp.asarray(action) - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Array:
        return jnp.broadcast_to(self.log_std + 0.5 * math.log(2 * math.pi * math.e), self.mean.shape).sum(-1)

    def squashed(self, key: Array) -> tuple[Array, Array]:
        """The tanh of a sample, and its log-probability. Gradients pass through both."""
        sample = self.sample(key)
        log_slope = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))  # of tanh; finite where that saturates
        return jnp.tanh(sample), self.logprob(sample) - log_slope.sum(-1)


class Hybrid(NamedTuple):
    """Choices and numbers together, independent of each other. An action is a dict with these two keys."""

    choices: MultiCategorical
    numbers: Gaussian

    def sample(self, key: Array) -> Tree:
        choices_key, numbers_key = jax.random.split(key)
        return {"choices": self.choices.sample(choices_key), "numbers": self.numbers.sample(numbers_key)}

    def mode(self) -> Tree:
        return {"choices": self.choices.mode(), "numbers": self.numbers.mode()}

    def logprob(self, action: Tree) -> Array:
        parts: Any = action
        return self.choices.logprob(parts["choices"]) + self.numbers.logprob(parts["numbers"])

    def entropy(self) -> Array:
        return self.choices.entropy() + self.numbers.entropy()


def over_actions(action: ActionSpec, logits: Array, numbers: Gaussian | None) -> Distribution:
    """The distribution that fits `action`, from the logits [..., sum(choices)] and the Gaussian over its numbers."""
    if action.kind == "discrete":
        return Categorical(logits)
    if numbers is None:
        return MultiCategorical.from_outputs(logits, action.choices)
    if not action.choices:
        return numbers
    return Hybrid(MultiCategorical.from_outputs(logits, action.choices), numbers)
