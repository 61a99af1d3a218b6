"""A denoiser as a policy: it samples a chunk of actions for an observation, and those are carried out in turn."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from ml_collections import ConfigDict

from rljax import diffusion, optimizers
from rljax.config import Stage
from rljax.control import _flax_modules
from rljax.control._flax_modules import Arrays, PureModule
from rljax.control.agent import Agent, within
from rljax.control.net import Net
from rljax.errors import require, unknown
from rljax.models.denoisers import networks
from rljax.types import Tree

# What `config.model` has besides, for a `Denoising` agent. A run that takes over its weights must have the same.
MODEL = dict(chunk=4, process="diffusion", denoising_steps=20, denoiser="mlp", blocks=3)

_PROCESSES = ("diffusion", "flow")
_DENOISERS = {"mlp": networks.MLP, "transformer": networks.Transformer}


class Plan(NamedTuple):
    """The chunks that are under way in E environments. It is a `Denoising` agent's memory."""

    actions: Array  # [E, chunk, A]
    taken: Array  # [E] how many of them have been carried out

    def followed(self, first: Array, make: Callable[[], Array], length: int) -> tuple[Array, "Plan"]:
        """The next actions [E, A], and the plan after them.

        Args:
          first: [E], true where an episode begins, which drops what is left of a chunk.
          make: gives new chunks [E, chunk, A]. A loaded or exported agent runs it only when it needs one.
          length: how many of a chunk's actions are carried out.
        """
        is_due = first | (self.taken >= length)
        new = jax.lax.cond(jnp.any(is_due), make, lambda: self.actions)
        actions = jnp.where(is_due[:, None, None], new, self.actions)
        place = jnp.where(is_due, 0, self.taken)
        return actions[jnp.arange(len(place)), place], Plan(actions, place + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Denoising(Agent):
    """An agent whose policy is a denoiser of chunks of actions, as `config.model` describes it.

    The policy is one `Net`, from `policy_net`. Its input layer and torso encode an observation, and those features are
    the denoiser's condition. It has no likeliest action, so it samples even when it does not explore.

    Attributes:
      executed: how many actions of each chunk are carried out before the next is sampled; 0 for all.
    """

    executed: int = within(0, 0)

    action_kinds = ("continuous",)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        model = self.model
        for key in ("chunk", "denoising_steps", "blocks"):
            require(model[key] >= 1, f"model.{key} must be at least 1, not {model[key]}.")
        if model.process not in _PROCESSES:
            raise unknown("model.process", model.process, _PROCESSES)
        if isinstance(model.denoiser, str) and model.denoiser not in _DENOISERS:
            raise unknown("model.denoiser", model.denoiser, _DENOISERS)
        require(model.widths, "A denoiser is as wide as the last of model.widths, which is empty.")
        require(self.executed <= model.chunk, f"recipe.agent.executed must be at most model.chunk, {model.chunk}.")

    @property
    def chunk_shape(self) -> tuple[int, int]:
        """The actions of a chunk, and the numbers of an action."""
        return self.model.chunk, self.spec.actions

    @property
    def process(self) -> diffusion.Process:
        """A flow, or a diffusion with a level of noise for each denoising step."""
        if self.model.process == "flow":
            return diffusion.Flow()
        return diffusion.Diffusion(levels=self.model.denoising_steps, schedule="cosine", clip=1.0)

    @property
    def sampler(self) -> diffusion.Sampler:
        """For a diffusion, DDIM's steps with DDPM's noise; and for a flow, steps without noise.

        Where the predicted chunk is clipped, the predicted noise is kept, as in diffusers. The papers' DDPM works it
        out again from the clipped chunk, so their means differ a little at the bounds.
        """
        return diffusion.Sampler(self.model.denoising_steps, eta=1.0, noise=0.0, growing=False)

    def first_memory(self, count: int) -> Plan:
        return Plan(jnp.zeros((count, *self.chunk_shape)), jnp.full(count, self.model.chunk, jnp.int32))

    def follow(self, plan: Tree, first: Array, make: Callable[[], Array]) -> tuple[Array, Plan]:
        """The next actions [E, A] and the next memory, for `act`. `make()` gives new chunks [E, chunk, A]."""
        assert isinstance(plan, Plan)
        return plan.followed(first, make, self.executed or self.model.chunk)

    def policy_net(self, key: Array, *, target: bool = False) -> Net:
        """A new policy. `net(obs)` gives features [N, F], and `net(x, time, features)` what the process predicts."""
        encoder_key, denoiser_key = jax.random.split(key)
        encoder, encoder_params, encoder_variables = _flax_modules.split(self.mlp(), encoder_key, [self.obs])
        features, _ = jax.eval_shape(lambda: encoder.run(encoder_params, encoder_variables, [self.obs], False))
        inputs = (jnp.zeros((1, *self.chunk_shape)), jnp.zeros(1), jnp.zeros(features.shape))
        module = self._denoiser(features.shape[-1], denoiser_key)
        denoiser, denoiser_params, denoiser_variables = _flax_modules.split(module, denoiser_key, inputs)
        params = _under("encoder", encoder_params) | _under("denoiser", denoiser_params)
        variables = _under("encoder", encoder_variables) | _under("denoiser", denoiser_variables)
        pure = _Conditioned(encoder, denoiser)
        net: Net = Net(pure, params, optimizers.first_state(params), params if target else None, variables)
        found = jax.eval_shape(lambda: net(*inputs)).shape
        require(
            found == inputs[0].shape,
            f"A denoiser must return the shape of its input, {inputs[0].shape}, but gave {found}.",
        )
        return net

    def _denoiser(self, features: int, key: Array) -> nn.Module | nnx.Module:
        if isinstance(self.model.denoiser, str):
            return _DENOISERS[self.model.denoiser](width=self.model.widths[-1], depth=self.model.blocks)
        return Stage.of(self.model.denoiser)({"shape": self.chunk_shape, "features": features, "rngs": nnx.Rngs(key)})

    def predictor(self, net: Net, obs: Tree, copies: int = 1) -> diffusion.Predict:
        """The denoiser of [N * copies] chunks, `copies` in a row for each of N observations, which are encoded once."""
        features = net(obs).repeat(copies, 0)
        return lambda x, time: net(x, time, features)

    def proposals(self, net: Net, obs: Tree, key: Array, count: int = 1) -> Array:
        """Samples chunks [N, count, chunk, A] for N observations, within the bounds of actions."""
        first, keys = self.first_noise(key, len(jax.tree.leaves(obs)[0]) * count)
        chunks = self.sampler.samples(self.predictor(net, obs, count), self.process, first, keys)
        return chunks.clip(-1, 1).reshape(-1, count, *self.chunk_shape)

    def first_noise(self, key: Array, rows: int) -> tuple[Array, Array]:
        """What a sampler starts from: noise [rows, chunk, A], and a key for each row's steps."""
        noise_key, steps_key = jax.random.split(key)
        return jax.random.normal(noise_key, (rows, *self.chunk_shape)), jax.random.split(steps_key, rows)

    def denoising_loss(self, net: Net, obs: Tree, chunks: Tree, key: Array, copies: int = 1) -> Array:
        """The loss [N] by which the policy imitates `chunks` [N, chunk, A].

        It is the mean over `copies` of each chunk, which have their own times and noises, and share one encoding.
        """
        time_key, noise_key = jax.random.split(key)
        clean = jnp.repeat(jnp.asarray(chunks), copies, 0)
        time = 1 - jax.random.uniform(time_key, clean.shape[:1])
        noise = jax.random.normal(noise_key, clean.shape)
        errors = diffusion.denoising_error(self.predictor(net, obs, copies), self.process, clean, noise, time)
        return errors.reshape(-1, copies).mean(1)


@dataclasses.dataclass(frozen=True)
class _Conditioned:
    """Implements `PureModule` for two that are trained as one, and called apart. Either may be NNX or Linen."""

    encoder: PureModule
    denoiser: PureModule

    def run(self, params: Arrays, variables: Arrays, inputs: Sequence[object], training: bool) -> tuple[Array, Arrays]:
        part = "encoder" if len(inputs) == 1 else "denoiser"
        outputs, changed = getattr(self, part).run(_of(part, params), _of(part, variables), inputs, training)
        return outputs, variables | _under(part, changed)


def _under(part: str, arrays: Mapping[str, Array]) -> Arrays:
    return {f"{part}/{name}": array for name, array in arrays.items()}


def _of(part: str, arrays: Mapping[str, Array]) -> Arrays:
    return {name.removeprefix(f"{part}/"): array for name, array in arrays.items() if name.startswith(f"{part}/")}
