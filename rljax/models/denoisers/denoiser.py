"""Any Flax module that denoises, with its weights, its process and its labels."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

from rljax.diffusion import Predict, Process, guided
from rljax.errors import require, unknown
from rljax.images import is_picture
from rljax.models import _flax_modules
from rljax.models._flax_modules import Definition

NO_LABEL = 0  # the number that a network gets in place of a label's
_ADAPTERS = ("/lora_a", "/lora_b")  # after the name of the weight that they change


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Denoiser:
    """A network `network(x, time, label)` with its weights. It is a pytree of those, and `Denoiser.of` makes one.

    The network gets noisy samples [B, *shape], the process's `network_time` [B], and each row's label [B]: its place
    in `labels`, counted from 1, or 0 for none. It returns what the process predicts, in the shape of `x`.

    Attributes:
      weights: by name.
      process: `diffusion.Diffusion` or `diffusion.Flow`.
      shape: of a sample. [H, W, 1] and [H, W, 3] are pictures, whose numbers run from -1 to 1.
      labels: the prompts that it tells apart. With none, it ignores its prompt.
    """

    weights: dict[str, Any]
    definition: Definition = dataclasses.field(metadata={"static": True})  # internal
    process: Process = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    labels: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    lora_scale: float = dataclasses.field(default=0.0, metadata={"static": True})  # internal: 0 without adapters

    @classmethod
    def of(
        cls, network: object, process: Process, shape: Sequence[int], labels: Sequence[str] = (), seed: int = 0
    ) -> "Denoiser":
        """Wraps a Flax module, NNX or Linen. An unbound Linen module gets new weights from `seed`."""
        shape = tuple(shape)
        require(shape and min(shape) >= 1, f"A sample's shape must be sizes of 1 or more, not {shape}.")
        definition, weights = _flax_modules.split(network, seed, *_examples(shape))
        denoiser = cls(weights, definition, process, shape, tuple(labels))
        output = jax.eval_shape(cls.__call__, denoiser, *_examples(shape))
        require(
            output.shape == (2, *shape),
            f"A denoiser's network must return the shape of its input, {(2, *shape)}, but gave {output.shape}.",
        )
        return denoiser

    @classmethod
    def abstract(
        cls, network: linen.Module, process: Process, shape: Sequence[int], labels: Sequence[str] = ()
    ) -> "Denoiser":
        """Internal: of a shipped network, with shapes in place of weights. Equal ones share compiled programs."""
        return _abstract(network, process, tuple(shape), tuple(labels))

    @property
    def network(self) -> object:
        """Internal: the module, if it is Linen's."""
        return self.definition.graph

    @property
    def makes_pictures(self) -> bool:
        """Whether its samples are pictures."""
        return is_picture(self.shape)

    def __call__(self, x: Array, time: Array, labels: Array) -> Array:
        """The network's output, in float32."""
        # An accelerator would round the products to 11 bits or fewer. Clip ranges are as narrow as 1e-4.
        with jax.default_matmul_precision("highest"):
            output = self.definition.run(self.merged().weights, "__call__", x, time, labels)
        return jnp.asarray(output, jnp.float32)

    def predictor(self, labels: Array, guidance: float = 1.0) -> Predict:
        """The network for these labels [B], as a sampler takes it. A `guidance` of 1 is none."""
        model = self.merged()  # here, so that a sampler's loop does not add the adapters at each step
        conditioned = functools.partial(model, labels=labels)
        if guidance == 1:
            return conditioned
        return guided(functools.partial(model, labels=jnp.full_like(labels, NO_LABEL)), conditioned, guidance)

    def label_of(self, prompt: str) -> int:
        """The number that the network gets for a prompt."""
        if not prompt or not self.labels:
            return NO_LABEL
        if prompt not in self.labels:
            raise unknown("label", prompt, self.labels)
        return self.labels.index(prompt) + 1

    def holding(self, weights: Mapping[str, Any]) -> "Denoiser":
        """The same denoiser with other arrays."""
        return dataclasses.replace(self, weights={name: weights[name] for name in self.weights})

    def trains(self, name: str) -> bool:
        """Whether the weight of this name is trained: under LoRA the adapters, and otherwise the parameters."""
        if self.lora_scale:
            return name.endswith(_ADAPTERS)
        return any(spec.trained for spec in self.definition.specs if spec.name == name)

    def with_adapters(self, rank: int, alpha: float = 0.0, targets: Sequence[str] = (), seed: int = 0) -> "Denoiser":
        """With new LoRA adapters (Hu et al. 2021, arXiv:2106.09685), after merging any that it has.

        Args:
          rank: of each.
          alpha: `alpha / rank` scales them. By default it is `rank`.
          targets: names of the layers to adapt, such as "to_q". By default, every dense and convolutional layer.
          seed: of their first values, which leave the outputs as they are.
        """
        model = self.merged()
        kernels = [name for name, weight in model.weights.items() if name.endswith("kernel") and weight.ndim > 1]
        layers = {part for name in kernels for part in name.split("/")[:-1]}
        for target in targets:
            if target not in layers:
                raise unknown("layer in model.lora_targets", target, layers)
        require(kernels, "LoRA adapts the weights that Flax names `kernel`, and this network has none.")
        adapters = {}
        for name in kernels:
            if targets and set(targets).isdisjoint(name.split("/")):
                continue
            *inputs, outputs = model.weights[name].shape
            bound = math.prod(inputs) ** -0.5
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            adapters[f"{name}/lora_a"] = rng.uniform(-bound, bound, (math.prod(inputs), rank)).astype(np.float32)
            adapters[f"{name}/lora_b"] = np.zeros((rank, outputs), np.float32)
        return dataclasses.replace(model, weights=model.weights | adapters, lora_scale=(alpha or rank) / rank)

    def merged(self) -> "Denoiser":
        """With its adapters added into the weights that they change."""
        if not self.lora_scale:
            return self
        weights = {name: weight for name, weight in self.weights.items() if not name.endswith(_ADAPTERS)}
        for name, weight in weights.items():
            if f"{name}/lora_a" in self.weights:
                change = jnp.matmul(self.weights[f"{name}/lora_a"], self.weights[f"{name}/lora_b"], precision="highest")
                weights[name] = weight + self.lora_scale * change.reshape(weight.shape)
        return dataclasses.replace(self, weights=weights, lora_scale=0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blend:
    """RLG: samples with `start + weight * (tuned - start)`, where each has had its own guidance first.

    Jin et al. 2025, arXiv:2508.21016. A `weight` of 0 is the start and 1 the tuned model. Above 1, it acts like
    training with the KL coefficient divided by `weight`. The authors' option to leave the first steps to the tuned
    model is not offered.
    """

    start: Denoiser
    tuned: Denoiser
    weight: float

    @property
    def process(self) -> Process:
        """That of both."""
        return self.tuned.process

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a sample."""
        return self.tuned.shape

    def predictor(self, labels: Array, guidance: float = 1.0) -> Predict:
        """As `Denoiser.predictor`."""
        return guided(self.start.predictor(labels, guidance), self.tuned.predictor(labels, guidance), self.weight)


def _examples(shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    return jnp.zeros((2, *shape)), jnp.zeros(2), jnp.zeros(2, jnp.int32)


@functools.lru_cache(32)
def _abstract(network: linen.Module, process: Process, shape: tuple[int, ...], labels: tuple[str, ...]) -> Denoiser:
    return jax.eval_shape(lambda: Denoiser.of(network, process, shape, labels))
