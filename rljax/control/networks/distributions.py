"""Distributions over actions. Log-probabilities and entropies are summed over an action's numbers."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Categorical(NamedTuple):
    logits: Array

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Array:
        return self.logits.argmax(-1)

    def logprob(self, action: Array) -> Array:
        return jax.nn.log_softmax(self.logits).sum(-1, where=action[..., None] == jnp.arange(self.logits.shape[-1]))

    def entropy(self) -> Array:
        return -(jax.nn.softmax(self.logits) * jax.nn.log_softmax(self.logits)).sum(-1)


class Gaussian(NamedTuple):
    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Array:
        return self.mean

    def logprob(self, action: Array) -> Array:
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Array:
        return jnp.broadcast_to(self.log_std + 0.5 * math.log(2 * math.pi * math.e), self.mean.shape).sum(-1)

    def squashed(self, key: Array) -> tuple[Array, Array]:
        """The tanh of a sample, and its log-probability. Gradients pass through both."""
        x = self.sample(key)
        log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))  # of tanh, and finite where that saturates
        return jnp.tanh(x), self.logprob(x) - log_slope.sum(-1)

    @classmethod
    def of(cls, outputs: Array) -> "Gaussian":
        """From a network's [..., 2 N], with the log of the deviation mapped into [-5, 2]."""
        mean, spread = jnp.split(outputs, 2, -1)
        return cls(mean, 3.5 * jnp.tanh(spread) - 1.5)
