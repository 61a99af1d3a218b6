"""From noise to a sample in a few steps, each of which is a Gaussian with a log-probability."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rljax.diffusion._processes import Diffusion, Gaussian, Predict, Process
from rljax.errors import require


class Paths(NamedTuple):
    """B paths of K steps."""

    states: Array  # [B, K + 1, ...] from the first noise to the sample
    logprobs: Array  # [B, K]; 0 for a step without noise
    deviations: Array  # [B, K]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """How a denoiser is stepped. Sampling and training both call `transition`, so they agree on every probability.

    Attributes:
      steps: from noise to a sample.
      eta: the noise of a diffusion's steps: 0 for none, and 1 for DDPM's. Its last step never has any.
      noise: the noise of a flow's steps; 0 for none.
      growing: makes a flow's noise `noise * sqrt(t / (1 - t))`, as in Flow-GRPO. Otherwise it is constant.
      shift: above 1, it puts more of the steps near pure noise: a time t becomes `shift t / (1 + (shift - 1) t)`.
      least_deviation: a floor under every step's deviation.
      summed: makes a step's log-probability the sum over its D numbers, which is the true one. The papers take their
        mean, so that a ratio is the D-th root of the true ratio.
    """

    steps: int = 10
    eta: float = 1.0
    noise: float = 0.7
    growing: bool = True
    shift: float = 1.0
    least_deviation: float = 0.0
    summed: bool = False

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"A sampler needs at least 1 step, not {self.steps}.")
        require(0 <= self.eta <= 1, f"A sampler's eta must be from 0 to 1, not {self.eta}.")
        require(0 <= self.noise < math.inf, f"A sampler's noise must be 0 or more, not {self.noise}.")
        require(0 < self.shift < math.inf, f"A sampler's shift must be above 0, not {self.shift}.")
        require(self.least_deviation >= 0, f"least_deviation must be 0 or more, not {self.least_deviation}.")

    @property
    def times(self) -> np.ndarray:
        """[steps + 1], from 1 to 0."""
        even = np.linspace(1, 0, self.steps + 1)
        return (self.shift * even / (1 + (self.shift - 1) * even)).astype(np.float32)

    def at_temperature(self, temperature: float) -> "Sampler":
        """With that share, from 0 to 1, of each step's noise. At 0, a sample depends only on its first noise."""
        require(0 <= temperature <= 1, f"A denoiser's temperature must be from 0 to 1, not {temperature}.")
        return dataclasses.replace(
            self,
            eta=temperature * self.eta,
            noise=temperature * self.noise,
            least_deviation=temperature * self.least_deviation,
        )

    def transition(self, predict: Predict, process: Process, x: Array, time: Array, next_time: Array) -> Gaussian:
        """The distribution of the states that follow `x` [B, ...]. Each row has its own two times."""
        output = predict(x, process.network_time(time))
        if isinstance(process, Diffusion):
            step = process.step(output, x, time, next_time, self.eta)
        elif self.growing:
            # The formula is infinite at pure noise, so there its denominator takes the next time.
            remaining = 1 - jnp.where(time < 1, time, next_time)
            step = process.step(output, x, time, next_time, self.noise * jnp.sqrt(time / remaining))
        else:
            step = process.step(output, x, time, next_time, self.noise)
        return Gaussian(step.mean, jnp.maximum(step.deviation, self.least_deviation))

    def logprobs(self, step: Gaussian, next_x: Array) -> Array:
        """[B]: the log-probability of reaching `next_x`, through which no gradient flows."""
        densities = jax.lax.collapse(step.log_density(jax.lax.stop_gradient(next_x)), 1)
        return densities.sum(-1) if self.summed else densities.mean(-1)

    def paths(self, predict: Predict, process: Process, first: Array, keys: Array) -> Paths:
        """Samples, and keeps every step.

        Args:
          predict: the network.
          process: what it predicts.
          first: [B, ...] standard normal noise.
          keys: [B], from which each row's steps draw their noise. So a row does not depend on the rest of its batch.
        """

        def advance(x: Array, index: Array) -> tuple[Array, Paths]:
            step, next_x = self._advanced(predict, process, x, keys, index)
            return next_x, Paths(next_x, self.logprobs(step, next_x), step.deviation)

        _, by_step = jax.lax.scan(advance, first, jnp.arange(self.steps))
        paths = jax.tree.map(lambda array: jnp.moveaxis(array, 0, 1), by_step)
        return paths._replace(states=jnp.concatenate([first[:, None], paths.states], 1))

    def samples(self, predict: Predict, process: Process, first: Array, keys: Array) -> Array:
        """The ends [B, ...] of `paths`, in memory that does not grow with the steps."""

        def advance(index: Array, x: Array) -> Array:
            return self._advanced(predict, process, x, keys, index)[1]

        return jax.lax.fori_loop(0, self.steps, advance, first)

    def _advanced(
        self, predict: Predict, process: Process, x: Array, keys: Array, index: Array
    ) -> tuple[Gaussian, Array]:
        times = jnp.asarray(self.times)
        step = self.transition(predict, process, x, jnp.full(len(x), times[index]), jnp.full(len(x), times[index + 1]))
        noise = jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, index), x.shape[1:]))(keys)
        return step, step.draw(noise)


def guided(base: Predict, other: Predict, weight: ArrayLike) -> Predict:
    """The network `base + weight * (other - base)`.

    With the same network without and with its condition, this is classifier-free guidance (Ho and Salimans 2022,
    arXiv:2207.12598). With a network before and after RL, it is RLG (Jin et al. 2025, arXiv:2508.21016).

    Example:
      >>> print(guided(lambda x, time: x, lambda x, time: 2 * x, 3.0)(jnp.ones(1), jnp.ones(1)))
      [4.]
    """

    def predict(x: Array, time: Array) -> Array:
        plain = base(x, time)
        return plain + weight * (other(x, time) - plain)

    return predict
