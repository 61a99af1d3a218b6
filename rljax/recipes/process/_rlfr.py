"""RLFR, in which a flow over the policy's hidden states says which tokens are out of the ordinary."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages
from rljax.diffusion import Flow, denoising_error
from rljax.errors import require
from rljax.learners import Rollout, Task
from rljax.marks import adds, reads, reads_correct, single_turn
from rljax.models.denoisers.networks import MLP
from rljax.recipes._online import grpo_with
from rljax.types import HostData, Rollouts

_MINIBATCH = 256  # tokens. Every call of the flow has this many, so that it is compiled once.
_LEAST_WIDTH = 64


def rlfr() -> ConfigDict:
    """RLFR: GRPO with a penalty on tokens whose hidden states a flow, fitted to good solutions, predicts badly.

    The flow predicts the state after a token from the state before it. It is fitted to the column `solution` before the
    first update, and then to each batch's right responses. Its mean error is logged as `derived/flow_error`.

    It departs from the authors' code in these ways. It reads the last layer's states, scaled to a mean square of 1,
    where they read three inner layers. A response's last token has no error. The flow is rljax's `MLP`, and weighs
    all tokens alike. Their first fit predicts a state from the one after it, unlike their RL; here both go forwards.
    """
    return grpo_with(collect=with_flow_errors, derive=dict(advantages=advantages.rlfr, flow_error=mean_flow_error))


@adds(flow_errors=3)
@reads("solution")
@reads_correct
@single_turn
def with_flow_errors(
    rollout: Rollout,
    tasks: Sequence[Task],
    next_tasks: Callable[[int], list[Task]],
    memory: HostData,
    rng: np.random.Generator,
    *,
    solutions: int = 256,
    passes: int = 8,
    time: float = 0.2,
    depth: int = 4,
    learning_rate: float = 1e-4,
) -> Rollouts:
    """Samples groups, and adds the flow's error on each token. Then the flow learns from the right responses.

    At first, it makes that many `passes` over the `solutions` of further tasks. Errors are measured at one `time`,
    where 1 is pure noise, so the default is the paper's 0.8. `depth` and `learning_rate` are the flow's.
    """
    require(0 < time < 1, f"The flow's time must lie between 0 and 1, not {time}.")
    require(min(solutions, passes, depth) >= 1, "The flow's solutions, passes and depth must each be at least 1.")
    require(learning_rate > 0, f"The flow's learning_rate must be above 0, not {learning_rate}.")
    batch = rollout(tasks)
    measured, pairs = state_pairs(rollout, batch, batch.mask)
    flow = StateFlow(pairs.shape[-1], depth, learning_rate)
    if "flow" not in memory:
        further = next_tasks(solutions)
        written = rollout.written(further, [task.row["solution"] for task in further])
        _, good_pairs = state_pairs(rollout, written, written.extras["given"])
        memory["flow"] = flow.fitted(flow.first(rng), good_pairs, rng, passes=passes)
    errors = np.zeros(batch.mask.shape, np.float32)
    errors[measured] = flow.errors(memory["flow"], pairs, rng, time)
    accepted = np.broadcast_to(batch.correct[..., None], measured.shape)[measured]
    memory["flow"] = flow.fitted(memory["flow"], pairs[accepted], rng, time=time)
    return batch.adding(flow_errors=errors)


def mean_flow_error(flow_errors: Array, mask: Array) -> Array:
    return advantages.masked_mean(flow_errors, mask & (flow_errors > 0))


def state_pairs(rollout: Rollout, batch: Rollouts, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `tokens` [P, G, T] are followed by another, and the states before and after each of those, [N, 2, W]."""
    before = rollout.readout(_scaled_state, batch)
    followed = np.zeros_like(tokens)
    followed[..., :-1] = tokens[..., :-1] & tokens[..., 1:] & batch.valid[..., None]
    prompt, response, place = np.nonzero(followed)
    return followed, before[prompt[:, None], response[:, None], place[:, None] + np.arange(2)]


def _scaled_state(hidden: Array) -> Array:
    """Models' states differ in size by orders of magnitude, and the flow's noise has the size 1."""
    hidden = hidden.astype(jnp.float32)
    return hidden * jax.lax.rsqrt(jnp.square(hidden).mean(-1, keepdims=True) + 1e-12)


@dataclasses.dataclass(frozen=True)
class StateFlow:
    """A flow to the second state of a pair, given the first.

    Its `state` has the weights and Adam's moments, as dicts of host arrays, which a collector's memory can hold.
    """

    size: int  # of a hidden state
    depth: int
    learning_rate: float

    def first(self, rng: np.random.Generator) -> HostData:
        """The untrained state."""
        return jax.device_get(self._first(rng.integers(2**31)))

    def errors(self, state: HostData, pairs: np.ndarray, rng: np.random.Generator, time: float) -> np.ndarray:
        """The squared error [N] of the velocity, for `pairs` [N, 2, size] with fresh noise."""
        params = jax.device_put(state["params"])
        errors = np.zeros(len(pairs), np.float32)
        for rows in _minibatches(np.arange(len(pairs))):
            errors[rows] = self._errors(params, pairs[rows], *self._draw(rng, time))
        return errors

    def fitted(
        self, state: HostData, pairs: np.ndarray, rng: np.random.Generator, passes: int = 1, time: float | None = None
    ) -> HostData:
        """The state after `passes` over the pairs. Without a `time`, each pair draws a logit-normal one."""
        for _ in range(passes):
            for rows in _minibatches(rng.permutation(len(pairs))):
                state = self._updated(state, pairs[rows], *self._draw(rng, time))
        return jax.device_get(state)

    def _draw(self, rng: np.random.Generator, time: float | None) -> tuple[np.ndarray, np.ndarray]:
        """A minibatch's noise and times."""
        noise = rng.standard_normal((_MINIBATCH, self.size), np.float32)
        if time is None:
            return noise, 1 / (1 + np.exp(rng.standard_normal(_MINIBATCH, np.float32)))
        return noise, np.full(_MINIBATCH, time, np.float32)

    @property
    def _network(self) -> MLP:
        return MLP(width=max(self.size, _LEAST_WIDTH), depth=self.depth)  # a narrower one could not pass the noise on

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(self.learning_rate))

    @functools.partial(jax.jit, static_argnums=0)
    def _first(self, seed: Array) -> HostData:
        states = jnp.zeros((1, self.size))
        params = self._network.init(jax.random.key(seed), states, jnp.zeros(1), states)
        return {"params": params, "moments": serialization.to_state_dict(self._optimizer.init(params))}

    @functools.partial(jax.jit, static_argnums=0)
    def _errors(self, params: chex.ArrayTree, pairs: Array, noise: Array, times: Array) -> Array:
        def predict(x: Array, time: Array) -> Array:
            return jnp.asarray(self._network.apply(params, x, time, pairs[:, 0]))  # type: ignore[arg-type]

        return denoising_error(predict, Flow(), pairs[:, 1], noise, times)

    @functools.partial(jax.jit, static_argnums=0)
    def _updated(self, state: HostData, pairs: Array, noise: Array, times: Array) -> HostData:
        params = state["params"]
        moments = serialization.from_state_dict(self._optimizer.init(params), state["moments"])
        gradient = jax.grad(lambda params: self._errors(params, pairs, noise, times).mean())(params)
        updates, moments = self._optimizer.update(gradient, moments)
        return {"params": optax.apply_updates(params, updates), "moments": serialization.to_state_dict(moments)}


def _minibatches(rows: np.ndarray) -> np.ndarray:
    """The rows as [count, _MINIBATCH]. The first ones come again to fill the last minibatch."""
    return np.resize(rows, (-(-len(rows) // _MINIBATCH), _MINIBATCH))
