"""The two ways from data to noise and back: diffusion, and flow matching."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rljax.errors import require, unknown

# A network with its weights and its condition: from noisy samples [B, ...] and `network_time` [B] to [B, ...].
Predict = Callable[[Array, Array], Array]

_SCHEDULES = ("linear", "scaled_linear", "cosine")
_FLOW_TIME_SCALE = 1000.0  # so that one embedding of time suits both processes
_ROUNDING = 1e-3  # of a level. Without it, float32's 0.3 would be level 301 of 1,000.


class Gaussian(NamedTuple):
    """The distribution of the next state: a `mean` [B, ...], and one `deviation` [B] for all of a row's numbers."""

    mean: Array
    deviation: Array

    def log_density(self, x: Array) -> Array:
        """That of each number of `x`, [B, ...]. It is 0 in a row without noise, which has no density."""
        deviation = _by_row(self.deviation, x)
        safe = jnp.where(deviation > 0, deviation, 1.0)
        density = -0.5 * jnp.square((x - self.mean) / safe) - jnp.log(safe) - 0.5 * math.log(2 * math.pi)
        return jnp.where(deviation > 0, density, 0.0)

    def draw(self, noise: Array) -> Array:
        """The state that standard normal `noise` [B, ...] leads to."""
        return self.mean + _by_row(self.deviation, noise) * noise


@dataclasses.dataclass(frozen=True)
class Diffusion:
    """Denoising diffusion (Ho et al. 2020, arXiv:2006.11239). The network predicts the noise, or a velocity.

    Attributes:
      levels: of noise. A time t stands for level `ceil(t * levels)`, which diffusers calls timestep `level - 1`.
      schedule: of the betas: "linear", "scaled_linear", or the "cosine" of Nichol and Dhariwal 2021, arXiv:2102.09672.
      beta_start: the first beta of a linear schedule.
      beta_end: its last.
      clip: the bound on each number of a predicted clean sample, such as 1 for pixels and actions; 0 for none.
      velocity: the network predicts `sqrt(alpha) noise - sqrt(1 - alpha) clean` (Salimans and Ho 2022,
        arXiv:2202.00512). Near pure noise, an error in the noise is hugely magnified in the sample, and this is not.
    """

    levels: int = 1000
    schedule: str = "linear"
    beta_start: float = 1e-4
    beta_end: float = 0.02
    clip: float = 0.0
    velocity: bool = False

    def __post_init__(self) -> None:
        if self.schedule not in _SCHEDULES:
            raise unknown("schedule of noise", self.schedule, _SCHEDULES)
        require(self.levels >= 1, f"A diffusion needs at least one level of noise, not {self.levels}.")
        require(0 < self.beta_start <= self.beta_end < 1, "The betas must rise, from above 0 to below 1.")

    @functools.cached_property
    def _log_alphas(self) -> np.ndarray:
        """The logarithm of the cumulative alpha at each level, from 0. Float32 keeps both ends only in this form."""
        if self.schedule == "linear":
            betas = np.linspace(self.beta_start, self.beta_end, self.levels)
        elif self.schedule == "scaled_linear":
            betas = np.linspace(self.beta_start**0.5, self.beta_end**0.5, self.levels) ** 2
        else:
            alphas = np.cos((np.linspace(0, 1, self.levels + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            betas = np.minimum(1 - alphas[1:] / alphas[:-1], 0.999)
        return np.concatenate([[0], np.cumsum(np.log1p(-betas))]).astype(np.float32)

    def _level(self, time: ArrayLike) -> Array:
        return jnp.ceil(jnp.asarray(time) * self.levels - _ROUNDING).astype(jnp.int32)

    def _log_alpha(self, time: ArrayLike) -> Array:
        return jnp.asarray(self._log_alphas)[self._level(time)]

    def network_time(self, time: ArrayLike) -> Array:
        """What the network is told of a time: diffusers' timestep."""
        return jnp.maximum(self._level(time) - 1, 0).astype(jnp.float32)

    def noised(self, clean: Array, noise: Array, time: Array) -> tuple[Array, Array]:
        """A noisy sample, and what the network should predict for it."""
        log_alpha = _by_row(self._log_alpha(time), clean)
        signal = jnp.exp(log_alpha / 2)
        deviation = jnp.sqrt(-jnp.expm1(log_alpha))
        target = signal * noise - deviation * clean if self.velocity else noise
        return signal * clean + deviation * noise, target

    def step(self, output: Array, x: Array, time: Array, next_time: Array, eta: float) -> Gaussian:
        """DDIM's step (Song et al. 2021, arXiv:2010.02502). An `eta` of 0 has no noise, and 1 has DDPM's."""
        log_alpha = self._log_alpha(time)
        next_log_alpha = self._log_alpha(next_time)
        variance = -jnp.expm1(log_alpha)
        next_variance = -jnp.expm1(next_log_alpha)
        added = eta**2 * next_variance / variance * -jnp.expm1(log_alpha - next_log_alpha)
        signal = _by_row(jnp.exp(log_alpha / 2), x)
        deviation = _by_row(jnp.sqrt(variance), x)
        if self.velocity:
            clean = signal * x - deviation * output
            noise = deviation * x + signal * output
        else:
            clean = (x - deviation * output) / signal
            noise = output
        if self.clip:
            clean = jnp.clip(clean, -self.clip, self.clip)
        kept = jnp.sqrt(jnp.maximum(next_variance - added, 0))
        mean = _by_row(jnp.exp(next_log_alpha / 2), x) * clean + _by_row(kept, x) * noise
        return Gaussian(mean, jnp.sqrt(jnp.abs(added)))


@dataclasses.dataclass(frozen=True)
class Flow:
    """Flow matching along straight lines (Liu et al. 2022, arXiv:2209.03003). The network predicts noise less data."""

    def network_time(self, time: ArrayLike) -> Array:
        """What the network is told of a time: a thousand times it."""
        return jnp.asarray(time, jnp.float32) * _FLOW_TIME_SCALE

    def noised(self, clean: Array, noise: Array, time: Array) -> tuple[Array, Array]:
        """A noisy sample, and what the network should predict for it."""
        time = _by_row(time, clean)
        return (1 - time) * clean + time * noise, noise - clean

    def step(self, output: Array, x: Array, time: Array, next_time: Array, noise: ArrayLike) -> Gaussian:
        """An Euler step of the stochastic equation whose samples are those of the flow.

        Liu et al. 2025, "Flow-GRPO", arXiv:2505.05470. `noise` is its g(t), as a number or [B]; 0 is the flow itself.
        """
        size = time - next_time
        score = -(x + _by_row(1 - time, x) * output) / _by_row(time, x)
        mean = x - _by_row(size, x) * output + _by_row(size * jnp.square(noise) / 2, x) * score
        return Gaussian(mean, jnp.sqrt(size) * noise)


Process = Diffusion | Flow


def denoising_error(predict: Predict, process: Process, clean: Array, noise: Array, time: Array) -> Array:
    """The loss by which a denoiser learns from data: its squared error, as a mean over each row's numbers.

    Args:
      predict: the network.
      process: what it predicts.
      clean: [B, ...].
      noise: standard normal, in the same shape.
      time: [B], above 0 and at most 1. Training draws it uniformly.

    Returns:
      [B].

    Example:
      >>> clean = jnp.array([[1.0, 3.0]])
      >>> print(denoising_error(lambda x, time: 0 * x, Flow(), clean, 0 * clean, jnp.array([0.5])))
      [5.]
    """
    noisy, target = process.noised(clean, noise, time)
    errors = jnp.square(predict(noisy, process.network_time(time)) - target)
    return jax.lax.collapse(errors, 1).mean(-1)


def _by_row(values: ArrayLike, x: Array) -> Array:
    """A number for each row, shaped to multiply `x`."""
    return jnp.reshape(values, (-1,) + (1,) * (x.ndim - 1))
