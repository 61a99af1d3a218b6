"""PPO with S5 layers as its memory."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.control import Tree, within
from rljax.recipes.control._ppo import PPO


@dataclasses.dataclass(frozen=True, kw_only=True)
class S5(PPO):
    """Lu et al. 2023, "Structured State Space Models for In-Context Reinforcement Learning", arXiv:2303.03982.

    B and C are drawn in the diagonal basis, and the eigenvalues are kept stable.

    Attributes:
      width: of the layers' inputs and outputs.
      states: the complex numbers in each layer's memory.
    """

    width: int = within(64, 1)
    layers: int = within(2, 1)
    states: int = within(32, 1)

    def network(self) -> nn.Module:
        return self.around(S5Layers(), self.width)

    def first_memory(self, count: int) -> Tree:
        return tuple(jnp.zeros((count, self.states), jnp.complex64) for _ in range(self.layers))


class S5Layers(nn.Module):
    """The core of `S5`: residual state-space layers, each with a gated activation. The memory is their states."""

    @nn.compact
    def __call__(self, memory: tuple[Array, ...], stream: Array, first: Array) -> tuple[tuple[Array, ...], Array]:
        """The next memory and the outputs [T, E, W], from the inputs `stream` [T, E, W] and `first` [T, E]."""
        next_states = []
        for state in memory:
            state, outputs = StateSpace()(state, stream, first)
            next_states.append(state)
            activated = nn.gelu(outputs)
            stream += activated * nn.sigmoid(nn.Dense(stream.shape[-1])(activated))
        return tuple(next_states), stream


class StateSpace(nn.Module):
    """One diagonal state-space layer: `x = A x + B u` and `y = 2 Re(C x) + D u`, for inputs u and states x."""

    @nn.compact
    def __call__(self, state: Array, inputs: Array, first: Array) -> tuple[Array, Array]:
        """The last state [E, S] and the outputs [T, E, W]. The past is dropped where `first` [T, E] is true."""
        size = state.shape[-1]
        width = inputs.shape[-1]

        def complex_matrix(name: str, rows: int, columns: int) -> Array:
            real, imaginary = self.param(name, nn.initializers.normal((2 * rows) ** -0.5), (2, rows, columns))
            return jax.lax.complex(real, imaginary)

        real = self.param("real", nn.initializers.constant(-0.5), (size,))
        imaginary = self.param("imaginary", lambda _: _frequencies(size))
        log_step = self.param("log_step", jax.random.uniform, (size,), float, math.log(0.001), math.log(0.1))
        input_matrix = complex_matrix("b", width, size)
        output_matrix = complex_matrix("c", size, width)
        feedthrough = self.param("d", nn.initializers.normal(1.0), (width,))

        # Discretised by a zero-order hold, each step is `x = decay * x + drive`.
        poles = jax.lax.complex(jnp.minimum(real, -1e-4), imaginary)
        decay = jnp.exp(poles * jnp.exp(log_step))
        decays = jnp.where(first[..., None], 0, decay)
        drives = (decay - 1) / poles * (inputs @ input_matrix)
        _, states = jax.lax.associative_scan(_compose, (decays, drives.at[0].add(decays[0] * state)))
        return states[-1], 2 * (states @ output_matrix).real + feedthrough * inputs


def _compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    """The decay and the drive of two steps in a row."""
    earlier_decay, earlier_drive = earlier
    later_decay, later_drive = later
    return later_decay * earlier_decay, later_decay * earlier_drive + later_drive


def _frequencies(size: int) -> Array:
    """The imaginary parts of the eigenvalues of the HiPPO matrix's normal part, one of each conjugate pair."""
    roots = np.sqrt(np.arange(2 * size) + 0.5)
    skew = np.triu(np.outer(roots, roots), 1)
    return jnp.asarray(np.linalg.eigvalsh(1j * (skew - skew.T))[:size], jnp.float32)
