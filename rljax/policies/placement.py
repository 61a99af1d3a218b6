"""Which devices train and which sample, how the model is split over each, and moving weights from one to the other."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import at_least, override
from rljax.errors import require
from rljax.models import Decoder, LanguageModel
from rljax.models import weights as weights_lib
from rljax.models.weights import Layout, Weights
from rljax.policies.budget import TRAINED_BYTES

_ROWS_IN_A_LANE = 16
_GPUS_IN_A_NODE = 8  # between nodes, tensor parallelism would wait for the network in every layer


@dataclasses.dataclass(frozen=True)
class Placement:
    """The meshes of a run."""

    training: Mesh
    sampling: Mesh

    @classmethod
    def of(cls, config: ConfigDict, model: LanguageModel, devices: Sequence[jax.Device]) -> "Placement":
        """The meshes that `config.mesh` asks for. A size of 0 is chosen from the model and the devices' memory."""
        at_least(config, 0, "staleness", *(f"mesh.{key}" for key in config.mesh))
        asked = config.mesh
        count = len(devices)
        apart = _devices_apart(config, devices)
        if apart:  # a TPU's devices are not numbered host by host
            devices = sorted(devices, key=lambda device: device.process_index)
        prompts = config.rollout.prompts
        training = _for_training(model, devices[: count - apart], asked.fsdp, asked.tp, prompts)
        least_tp = 1 if apart else training.shape["tp"]
        rows = prompts * config.rollout.group_size
        sampling = _for_sampling(model, devices[-apart:], asked.sampling_fsdp, asked.sampling_tp, least_tp, rows)
        return cls(training, sampling)

    def __str__(self) -> str:
        where = "the same" if self.shares_devices else f"{self.sampling.size} others"
        text = (
            f"Training on {self.training.size} devices ({_sizes(self.training)}), "
            f"and sampling on {where} ({_sizes(self.sampling)})"
        )
        if self.splits_processes:
            text += f". The processes from {self.samplers[0]} on only sample."
        return text

    @property
    def shares_devices(self) -> bool:
        return set(self.training.devices.flat) == set(self.sampling.devices.flat)

    @functools.cached_property
    def trainers(self) -> tuple[int, ...]:
        """The processes that train. The run's first is among them."""
        return _processes(self.training.devices.flat)

    @functools.cached_property
    def samplers(self) -> tuple[int, ...]:
        """The processes that sample: the same as `trainers`, or all the others."""
        return _processes(self.sampling.devices.flat)

    @property
    def splits_processes(self) -> bool:
        return self.trainers != self.samplers

    @property
    def only_trains(self) -> bool:
        """Whether this process does."""
        return jax.process_index() not in self.samplers

    @property
    def only_samples(self) -> bool:
        """Whether this process does."""
        return jax.process_index() not in self.trainers

    @property
    def loading(self) -> Mesh:
        """Where this process puts a model that it reads from files."""
        if not self.only_samples:
            return self.training
        return meshes.make(meshes.lanes(self.sampling), self.sampling.shape["tp"], list(self.sampling.devices.flat))

    def sampling_layout(self, model: LanguageModel) -> Layout:
        """The copy that is sampled from: in the compute type, and spread over all devices. Decoding gathers from it."""
        return weights_lib.layout(model, self.sampling, frozen=True, fsdp=meshes.LANES)

    def to_sampling(self, model: LanguageModel, weights: Weights) -> Weights:
        """A copy of some of the model's weights on the sampling mesh. It moves from device to device."""
        layout = self.sampling_layout(model)
        narrow = _cast(weights, tuple((name, layout[name].dtype) for name in weights))
        return jax.device_put(narrow, {name: layout[name].sharding for name in weights})


def without_samplers(config: ConfigDict) -> ConfigDict:
    """The config with no processes that only sample, for work in which nothing is sampled during an update."""
    if jax.process_count() == 1 or "sampling_devices" not in config.get("mesh", ()):
        return config
    return override(config, {"staleness": 0, "mesh.sampling_devices": 0})


@functools.partial(jax.jit, static_argnames="types")
def _cast(weights: Weights, types: tuple[tuple[str, jnp.dtype], ...]) -> Weights:
    return {name: jnp.array(weights[name], dtype) for name, dtype in types}


def _sizes(mesh: Mesh) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())


def _processes(devices: Iterable[jax.Device]) -> tuple[int, ...]:
    return tuple(sorted({device.process_index for device in devices}))


def _devices_apart(config: ConfigDict, devices: Sequence[jax.Device]) -> int:
    """How many devices only sample. Among several processes, they are all those of some of them."""
    asked = config.mesh
    count = len(devices)
    apart = asked.sampling_devices
    require(apart < count, f"mesh.sampling_devices is {apart}, which leaves none of the {count} devices to train.")
    processes = len(_processes(devices))
    if processes == 1:
        halves = config.staleness and count % 2 == 0 and _meshes_fit(asked, count // 2, count // 2)
        return apart or (count // 2 if halves else 0)
    if not config.staleness:
        require(
            not apart,
            "With staleness 0, the processes that only sample and those that train would take turns, and each would "
            "wait for the other. Set staleness to 1, or mesh.sampling_devices to 0.",
        )
        return 0
    each = count // processes
    require(
        apart % each == 0,
        f"A process either samples or trains, so mesh.sampling_devices must be a multiple of the {each} devices that "
        f"each has, not {apart}.",
    )
    apart = apart or processes // 2 * each
    require(
        _meshes_fit(asked, count - apart, apart),
        f"With staleness, {apart} devices only sample and {count - apart} train. mesh.fsdp times mesh.tp must divide "
        f"{count - apart}, and mesh.sampling_fsdp times mesh.sampling_tp must divide {apart}. Change those, or "
        "mesh.sampling_devices.",
    )
    return apart


def _meshes_fit(asked: ConfigDict, training: int, sampling: int) -> bool:
    """Whether the meshes that are asked for can be made of so many devices."""
    for_training = max(asked.fsdp, 1) * max(asked.tp, 1)
    for_sampling = max(asked.sampling_fsdp, 1) * max(asked.sampling_tp, 1)
    return training % for_training == 0 and sampling % for_sampling == 0


def _for_training(model: LanguageModel, devices: Sequence[jax.Device], fsdp: int, tp: int, prompts: int) -> Mesh:
    memory = meshes.memory(devices[0])
    count = len(devices)
    layout = weights_lib.layout(model, None)
    held = sum(
        like.size * (TRAINED_BYTES if model.trains(name) else like.dtype.itemsize) for name, like in layout.items()
    )
    if not tp and isinstance(model, Decoder):
        architecture = model.architecture
        # FSDP gathers one layer, or the embedding, whole. So is its gradient, and only tensor parallelism shrinks them.
        layer = sum(like.size for like in layout.values()) // len(architecture.layers)
        gathered = 8 * (architecture.width * architecture.vocab_size + layer)
        lanes = prompts if held > memory else count  # more would have too little work to hide gathering a large model
        tp = _fewest(_tp_choices(model, devices, fsdp), lambda n: gathered / n <= memory / 4 and count <= n * lanes)
    tp = tp or 1
    if not fsdp:
        small = held / tp <= memory / 8  # such a model is fastest as plain copies
        fsdp = 1 if small else _fsdp_choices(model, count // tp)[-1]
    return meshes.make(fsdp, tp, devices)


def _for_sampling(
    model: LanguageModel, devices: Sequence[jax.Device], fsdp: int, tp: int, least_tp: int, rows: int
) -> Mesh:
    """Tensor parallelism comes first, since FSDP would gather every weight for every token."""
    room = 0.3 * meshes.memory(devices[0])
    count = len(devices)
    size = sum(like.size * like.dtype.itemsize for like in weights_lib.layout(model, None, frozen=True).values())
    if not tp and isinstance(model, Decoder):
        if size > room:  # a lane with few rows only waits for the weights, which more devices would read faster
            least_tp = max(least_tp, count * _ROWS_IN_A_LANE // rows)
        tp = _fewest(_tp_choices(model, devices, fsdp), lambda n: n >= least_tp and size / n <= room)
    tp = tp or least_tp
    if not fsdp:
        fsdp = _fewest(_fsdp_choices(model, count // tp), lambda n: size / (n * tp) <= room)
    return meshes.make(fsdp, tp, devices)


def _tp_choices(model: Decoder, devices: Sequence[jax.Device], fsdp: int) -> list[int]:
    most = _GPUS_IN_A_NODE if devices[0].platform == "gpu" else len(devices)
    return [n for n in _divisors(len(devices) // max(fsdp, 1), model.architecture.heads) if n <= most]


def _fsdp_choices(model: LanguageModel, devices: int) -> list[int]:
    """The decoder's weights are split along its width. Another module's are split wherever they divide."""
    return _divisors(devices, model.architecture.width if isinstance(model, Decoder) else devices)


def _divisors(first: int, second: int) -> list[int]:
    """Those of both numbers, in rising order."""
    return [n for n in range(1, max(first, 1) + 1) if first % n == 0 and second % n == 0]


def _fewest(choices: list[int], enough: Callable[[int], bool]) -> int:
    """The first choice that is enough, or else the last."""
    return next(filter(enough, choices), choices[-1])
