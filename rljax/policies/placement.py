"""Which devices train and which sample, how the model is split over each, and moving weights from one to the other."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import at_least
from rljax.errors import require
from rljax.models import Decoder
from rljax.models import weights as weights_lib
from rljax.models.weights import Weights
from rljax.policies.budget import TRAINED_BYTES

_ROWS_IN_A_LANE = 16
_GPUS_IN_A_NODE = 8  # between nodes, tensor parallelism would wait for the network in every layer


@dataclasses.dataclass(frozen=True)
class Placement:
    training: Mesh
    sampling: Mesh

    @classmethod
    def of(cls, config: ConfigDict, model: Decoder, devices: Sequence[Any]) -> "Placement":
        """The meshes that `config.mesh` asks for. A size of 0 is chosen from the model and the devices' memory."""
        at_least(config, 0, "staleness", *(f"mesh.{key}" for key in config.mesh))
        asked = config.mesh
        count = len(devices)
        apart = asked.sampling_devices
        require(apart < count, f"mesh.sampling_devices is {apart}, which leaves none of the {count} devices to train.")
        if config.staleness and not apart and count % 2 == 0:
            sizes = (asked.fsdp, asked.tp), (asked.sampling_fsdp, asked.sampling_tp)
            apart = count // 2 * all(count // 2 % (max(fsdp, 1) * max(tp, 1)) == 0 for fsdp, tp in sizes)
        require(
            not (config.staleness or apart) or len({device.process_index for device in devices}) == 1,
            "Asynchronous RL (staleness) and mesh.sampling_devices work only within one process. Set both to 0.",
        )
        prompts = config.rollout.prompts
        rows = config.rollout.prompts * config.rollout.group_size
        training = _for_training(model, devices[: count - apart], asked.fsdp, asked.tp, prompts)
        least = 1 if apart else training.shape["tp"]
        sampling = _for_sampling(model, devices[-apart:], asked.sampling_fsdp, asked.sampling_tp, least, rows)
        return cls(training, sampling)

    def __str__(self) -> str:
        training, sampling = (", ".join(f"{k} {n}" for k, n in m.shape.items()) for m in (self.training, self.sampling))
        where = "the same" if self.shares_devices else f"{self.sampling.size} others"
        return f"Training on {self.training.size} devices ({training}), and sampling on {where} ({sampling})"

    @property
    def shares_devices(self) -> bool:
        return set(self.training.devices.flat) == set(self.sampling.devices.flat)

    def sampling_layout(self, model: Decoder) -> Weights:
        """The copy that is sampled from: in the compute type, and spread over all devices. Decoding gathers from it."""
        return weights_lib.layout(model, self.sampling, frozen=True, fsdp=meshes.LANES)

    def to_sampling(self, model: Decoder, weights: Weights) -> Weights:
        """A copy of some of the model's weights on the sampling mesh. It moves from device to device."""
        layout = self.sampling_layout(model)
        narrow = _cast(weights, tuple(layout[name].dtype for name in weights), tuple(weights))
        return jax.device_put(narrow, {name: layout[name].sharding for name in weights})


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cast(weights: Weights, types: tuple[Any, ...], names: tuple[str, ...]) -> Weights:
    return {name: jnp.array(weights[name], dtype) for name, dtype in zip(names, types, strict=True)}


def _for_training(model: Decoder, devices: Sequence[Any], fsdp: int, tp: int, prompts: int) -> Mesh:
    a = model.architecture
    memory = meshes.memory(devices[0])
    count = len(devices)
    layout = weights_lib.layout(model, None)
    held = sum(
        x.size * (TRAINED_BYTES if weights_lib.is_trained(model, name) else x.dtype.itemsize)
        for name, x in layout.items()
    )
    # FSDP gathers one layer, or the embedding, whole. So is its gradient, and only tensor parallelism shrinks them.
    gathered = 8 * (a.width * a.vocab_size + sum(x.size for x in layout.values()) // len(a.layers))
    lanes = prompts if held > memory else count  # more would have too little work to hide gathering a large model
    tp = tp or _fewest(_tp_choices(model, devices, fsdp), lambda n: gathered / n <= memory / 4 and count <= n * lanes)
    if not fsdp:  # a small model is fastest as plain copies
        fsdp = 1 if held / tp <= memory / 8 else _divisors(count // tp, a.width)[-1]
    return meshes.make(fsdp, tp, devices)


def _for_sampling(model: Decoder, devices: Sequence[Any], fsdp: int, tp: int, least: int, rows: int) -> Mesh:
    """Tensor parallelism comes first, since FSDP would gather every weight for every token."""
    a = model.architecture
    room = 0.3 * meshes.memory(devices[0])
    count = len(devices)
    size = sum(x.size * x.dtype.itemsize for x in weights_lib.layout(model, None, frozen=True).values())
    if size > room:  # a lane with few rows only waits for the weights, which more devices would read faster
        least = max(least, count * _ROWS_IN_A_LANE // rows)
    tp = tp or _fewest(_tp_choices(model, devices, fsdp), lambda n: n >= least and size / n <= room)
    fsdp = fsdp or _fewest(_divisors(count // tp, a.width), lambda n: size / (n * tp) <= room)
    return meshes.make(fsdp, tp, devices)


def _tp_choices(model: Decoder, devices: Sequence[Any], fsdp: int) -> list[int]:
    most = _GPUS_IN_A_NODE if devices[0].platform == "gpu" else len(devices)
    return [n for n in _divisors(len(devices) // max(fsdp, 1), model.architecture.heads) if n <= most]


def _divisors(a: int, b: int) -> list[int]:
    return [n for n in range(1, max(a, 1) + 1) if a % n == 0 and b % n == 0]


def _fewest(choices: list[int], enough: Callable[[int], bool]) -> int:
    return next(filter(enough, choices), choices[-1])
