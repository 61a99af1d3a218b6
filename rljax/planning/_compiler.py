"""Compiling programs for the devices at hand or for some that are not there, and reading the compiler's reports."""

import collections
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from rljax import cards
from rljax.errors import UsageError, require


class _Generation(NamedTuple):
    accelerator_type: str  # as Google Cloud names it
    dimensions: int  # of a slice's shape


LOCAL = "local"
_GENERATIONS = {
    "v4": _Generation("v4", 3),
    "v5e": _Generation("v5litepod", 2),
    "v5p": _Generation("v5p", 3),
    "v6e": _Generation("v6e", 2),
}

# Patterns in the text of a compiled program, and in the compiler's errors.
_COLLECTIVE = re.compile(
    r"(\S+) = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
    r'(?:.*?chain_id="(\d+)")?'
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_KERNEL = re.compile(r"tpu_custom_call|xla.gpu.triton")
_OVERFLOW = re.compile(r"(HLO temporaries \(|Used )([\d.]+)([MGT])(?:\) exceeds|.*? hbm)")  # the wording varies
_UNITS = {"M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def devices_of(topology: str) -> Sequence[jax.Device]:
    """Returns the devices at hand for "local", and otherwise absent cards or the chips of a TPU slice."""
    if topology == LOCAL:
        return jax.devices()
    if topology.lower().startswith("gpu"):
        return gpu_devices(topology)
    return tpu_devices(topology)


def gpu_devices(topology: str) -> Sequence[jax.Device]:
    """Returns the cards that "gpu:L4" or "gpu:H100x8" names. Programs can be compiled for them, but not run."""
    for name in cards.DATASHEETS:
        match = re.fullmatch(rf"gpu:{name}(?:x(\d{{1,4}}))?", topology, re.IGNORECASE)
        if match:
            return cards.absent(name, int(match[1] or 1))
    raise UsageError(
        f"Unknown topology {topology!r}. Name a GPU like gpu:L4, or several like gpu:H100x8. The known GPUs are "
        f"{', '.join(cards.DATASHEETS)}."
    )


def tpu_devices(topology: str) -> Sequence[jax.Device]:
    """Returns the chips of a slice such as "v5e:4x4". Programs can be compiled for them, but not run."""
    kind, _, shape = topology.partition(":")
    require(
        kind in _GENERATIONS and re.fullmatch("x".join([r"[1-9]\d{0,2}"] * _GENERATIONS[kind].dimensions), shape),
        f"Unknown topology {topology!r}. Name local, GPUs like gpu:L4 or gpu:H100x8, or a TPU slice like v4:4x4x4, "
        "v5e:4x4, v5p:2x2x4 or v6e:8x8.",
    )
    require(
        importlib.util.find_spec("libtpu"),
        "Planning for a TPU needs its compiler, which runs on x86-64 Linux. Install rljax with the extra `tpu`, "
        f"or: pip install 'jax[tpu]=={jax.__version__}'",
    )
    generation = _GENERATIONS[kind]
    sides = [int(side) for side in shape.split("x")]
    options: dict[str, Any] = {"chips_per_host_bounds": (min(sides[0], 2), min(sides[1], 2), 1)}
    cores = math.prod(sides)
    if generation.dimensions == 3:  # these chips have two cores, which act as one device
        cores *= 2
        options["chip_config_name"] = "megacore"
    # Without these, libtpu asks the cloud's metadata server what it is running on.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE=f"{generation.accelerator_type}-{cores}",
        TPU_WORKER_HOSTNAMES="localhost",
    )
    os.environ.update(ALLOW_MULTIPLE_LIBTPU_LOAD="1", TPU_LOG_DIR="disabled")
    try:
        return topologies.get_topology_desc(topology, platform="tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UsageError(f"The TPU compiler knows no slice {topology}: {' '.join(str(error).split())[:300]}") from error


def bytes_per_device(tree: object) -> int:
    """Returns how many bytes each device holds of a tree of sharded, abstract arrays."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct)]
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


class Overflow(Exception):
    """The compiler gave up on a program, for lack of memory."""


@dataclasses.dataclass
class Phase:
    """Programs that run one after another, and the most memory that a device holds meanwhile."""

    held: dict[str, int]  # the bytes that stay on a device between programs, by what they are
    complete: bool = False  # whether every program was compiled; otherwise the peak is a lower bound
    peak: dict[str, int] = dataclasses.field(default_factory=dict)  # the bytes at the fullest moment, likewise
    programs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # the report on each

    @property
    def peak_bytes(self) -> int:
        return sum(self.peak.values())

    def run(self, name: str, gives: str | None, fn: Any, *args: object, **kwargs: object) -> Any:
        """Compiles a jitted `fn`, accounts for its memory, and returns its abstract results.

        The results stay in `held` under the label `gives`. If that is None, they count only while the program runs.
        """
        lowered = fn.lower(*args, **kwargs)
        try:
            compiled = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            overflow = _OVERFLOW.search(str(error))
            if not overflow:
                raise
            wording, amount, unit = overflow.groups()
            working = int(float(amount) * _UNITS[unit])
            if wording == "Used ":  # this figure includes the arguments, which are counted already
                working -= bytes_per_device(args)
            self.note({f"working memory of {name}": working})
            raise Overflow from error
        memory = compiled.memory_analysis()
        text = compiled.as_text()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        working = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
        if gives:
            self.held[gives] = self.held.get(gives, 0) + results
        else:
            working += results
        self.note({f"working memory of {name}": working})
        self.programs[name] = {"collectives": collectives(text), "attention_kernel": bool(_KERNEL.search(text))}
        return jax.tree.map(
            lambda result, sharding: jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding),
            lowered.out_info,
            compiled.output_shardings,
        )

    def note(self, more: dict[str, int]) -> None:
        """Notes a moment at which a device has `more` bytes besides those that are `held`."""
        self.peak = max(self.peak, self.held | more, key=lambda parts: sum(parts.values()))


def collectives(program: str) -> dict[str, dict[str, int]]:
    """Counts each kind of collective in a program's text, and finds its largest array. A loop's body counts once."""
    found: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for name, result, kind, chain in _COLLECTIVE.findall(program):
        sizes = [
            int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
            for _, bits, shape in _ARRAY.findall(result)
        ]
        found[kind][chain or name] = max(sizes, default=0)  # one that overlaps other work is printed as a chain
    return {kind: {"count": len(sizes), "largest_bytes": max(sizes.values())} for kind, sizes in sorted(found.items())}
