"""Whole networks. They are Linen modules, and the names of their fields are a part of stored runs."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rljax.control._flax_modules import is_training, mode_arguments
from rljax.control.networks._distributions import Distribution, Gaussian, over_actions
from rljax.control.specs import ActionSpec
from rljax.types import Tree


class Network(nn.Module):
    """An input layer, a torso and a head: from observations [...], and any further vectors, to [..., outputs].

    Each part is a Linen module, or a function that makes its layers when it is called. One that has a parameter
    `train`, `training` or `deterministic` is told whether this call is a part of an update.

    Attributes:
      input_layer: from the inputs to features [..., F].
      torso: from features [N, F] to hidden features [N, H]. It may be left out.
      head: from those to the outputs [N, outputs]. Without one, the network gives the hidden features.
    """

    input_layer: Callable[..., Array]
    torso: Callable[..., Array] | None = None
    head: Callable[..., Array] | None = None

    @nn.compact
    def __call__(self, obs: Tree, *vectors: Array) -> Array:
        training = is_training(self)
        features = self.input_layer(obs, *vectors, **mode_arguments(self.input_layer, training))
        rows = features.reshape(-1, features.shape[-1])
        for part in (self.torso, self.head):
            if part is not None:
                rows = part(rows, **mode_arguments(part, training))
        return rows.reshape(*features.shape[:-1], -1)


class Ensemble(nn.Module):
    """`count` networks like `member`, on the same inputs. Their outputs are stacked along a new first axis."""

    member: nn.Module
    count: int

    @nn.compact
    def __call__(self, *inputs: Tree) -> Array:
        # Not `vmap`: a CPU runs separate products faster than a batch of them.
        return jnp.stack([self.member.copy(name=f"member_{i}")(*inputs) for i in range(self.count)])


class Policy(nn.Module):
    """Turns the outputs [..., action.size] of `body` into a distribution over actions.

    They are the logits of the choices, and then the means of the numbers, whose deviation is the same in every state.

    Attributes:
      bounded: keeps the means in [-1, 1], and the deviation from vanishing.
    """

    body: nn.Module
    action: ActionSpec
    bounded: bool = False

    @nn.compact
    def __call__(self, *inputs: Tree) -> Distribution:
        logits, mean = jnp.split(self.body(*inputs), [sum(self.action.choices)], -1)
        if not self.action.numbers:
            return over_actions(self.action, logits, None)
        log_std = self.param("log_std", nn.initializers.zeros, mean.shape[-1:])
        if self.bounded:
            mean = jnp.tanh(mean)
            log_std = jnp.clip(log_std, -5, 2)
        return over_actions(self.action, logits, Gaussian(mean, log_std))


class ActorCritic(nn.Module):
    """From `memory`, observations [T, E] and `first` [T, E] to the next memory, the policy, and values [T, E].

    The actor and the critic share nothing, unless there is a `core` with memory. That reads the features of `encoder`,
    and both of them read its outputs.
    """

    actor: nn.Module
    critic: nn.Module
    encoder: nn.Module | None = None
    core: nn.Module | None = None

    def __call__(self, memory: Tree, obs: Tree, first: Array) -> tuple[Tree, Distribution, Array]:
        inputs = obs
        if self.encoder and self.core:
            memory, inputs = self.core(memory, self.encoder(obs), first, **mode_arguments(self.core, is_training(self)))
        return memory, self.actor(inputs), self.critic(inputs)[..., 0]


class Scalar(nn.Module):
    """One trained number, which starts at zero."""

    @nn.compact
    def __call__(self) -> Array:
        return self.param("bias", nn.initializers.zeros, ())
