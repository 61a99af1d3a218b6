"""PPO with S5 layers as its memory."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.control.agent import within
from rljax.recipes.control._ppo import PPO


@dataclasses.dataclass(frozen=True, kw_only=True)
class S5(PPO):
    """Lu et al. 2023, "Structured State Space Models for In-Context Reinforcement Learning", arXiv:2303.03982.

    B and C are drawn in the diagonal basis, and the eigenvalues are kept stable. `states` counts complex numbers.
    """

    width: int = within(64, 1)
    layers: int = within(2, 1)
    states: int = within(32, 1)

    def network(self) -> nn.Module:
        return self.around(Layers(), self.width)

    def first_memory(self, count: int) -> Any:
        return tuple(jnp.zeros((count, self.states), jnp.complex64) for _ in range(self.layers))


class Layers(nn.Module):
    @nn.compact
    def __call__(self, memory: tuple[Array, ...], x: Array, first: Array) -> tuple[tuple[Array, ...], Array]:
        kept = []
        for state in memory:
            state, y = StateSpace()(state, x, first)
            kept.append(state)
            x += nn.gelu(y) * nn.sigmoid(nn.Dense(x.shape[-1])(nn.gelu(y)))
        return tuple(kept), x


class StateSpace(nn.Module):
    @nn.compact
    def __call__(self, state: Array, u: Array, first: Array) -> tuple[Array, Array]:
        """`x = A x + B u` and `y = 2 Re(C x) + D u` for `u` [T, E, W], where `first` [T, E] drops the past."""
        size = state.shape[-1]
        width = u.shape[-1]

        def drawn(name: str, *shape: int) -> Array:
            return jax.lax.complex(*self.param(name, nn.initializers.normal((2 * shape[0]) ** -0.5), (2, *shape)))

        real = self.param("real", nn.initializers.constant(-0.5), (size,))
        poles = jax.lax.complex(jnp.minimum(real, -1e-4), self.param("imaginary", lambda _: _frequencies(size)))
        log_step = self.param("log_step", jax.random.uniform, (size,), float, math.log(0.001), math.log(0.1))
        decay = jnp.exp(poles * jnp.exp(log_step))
        a = jnp.where(first[..., None], 0, decay)
        b = (decay - 1) / poles * (u @ drawn("b", width, size))
        _, x = jax.lax.associative_scan(lambda p, q: (q[0] * p[0], q[0] * p[1] + q[1]), (a, b.at[0].add(a[0] * state)))
        return x[-1], 2 * (x @ drawn("c", size, width)).real + self.param(
            "d", nn.initializers.normal(1.0), (width,)
        ) * u


def _frequencies(size: int) -> Array:
    """Of the normal part of the HiPPO matrix, one of each conjugate pair."""
    roots = np.sqrt(np.arange(2 * size) + 0.5)
    skew = np.triu(np.outer(roots, roots), 1)
    return jnp.asarray(np.linalg.eigvalsh(1j * (skew - skew.T))[:size], jnp.float32)
