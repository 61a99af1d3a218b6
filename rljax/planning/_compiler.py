"""Compiling programs for the devices at hand or for TPUs that are not there, and reading the compiler's reports."""

import collections
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies

from rljax.errors import UsageError, require

LOCAL = "local"
_TYPES = {"v4": ("v4", 3), "v5e": ("v5litepod", 2), "v5p": ("v5p", 3), "v6e": ("v6e", 2)}  # and their dimensions
_COLLECTIVE = re.compile(
    r"(\S+) = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
    r'(?:.*?chain_id="(\d+)")?'
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_KERNEL = re.compile(r"tpu_custom_call|__cudnn\$fmha|xla.gpu.triton")
_OVERFLOW = re.compile(r"(HLO temporaries \(|Used )([\d.]+)([MGT])(?:\) exceeds|.*? hbm)")  # the wording varies


def devices_of(topology: str) -> Sequence[Any]:
    return jax.devices() if topology == LOCAL else tpu_devices(topology)


def tpu_devices(topology: str) -> Sequence[Any]:
    """The chips of a slice such as "v5e:4x4", for compiling only."""
    kind, _, shape = topology.partition(":")
    require(
        kind in _TYPES and re.fullmatch("x".join([r"[1-9]\d{0,2}"] * _TYPES[kind][1]), shape),
        f"Unknown topology {topology!r}. Name local, or a slice like v4:4x4x4, v5e:4x4, v5p:2x2x4 or v6e:8x8.",
    )
    require(
        importlib.util.find_spec("libtpu"),
        "Planning needs the TPU compiler, which runs on x86-64 Linux. Install rljax with the extra `plan`.",
    )
    name, dimensions = _TYPES[kind]
    sides = [int(side) for side in shape.split("x")]
    # Without these, libtpu asks the cloud's metadata server what it is running on.
    cores = math.prod(sides) * (2 if dimensions == 3 else 1)
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE=f"{name}-{cores}", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(ALLOW_MULTIPLE_LIBTPU_LOAD="1", TPU_LOG_DIR="disabled")
    options: dict[str, Any] = {"chip_config_name": "megacore"} if dimensions == 3 else {}
    options["chips_per_host_bounds"] = (min(sides[0], 2), min(sides[1], 2), 1)
    try:
        return topologies.get_topology_desc(topology, platform="tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UsageError(f"The TPU compiler knows no slice {topology}: {' '.join(str(error).split())[:300]}") from error


def bytes_per_device(tree: Any) -> int:
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct)]
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


class Overflow(Exception):
    """The compiler gave up on a program, for lack of memory."""


@dataclasses.dataclass
class Phase:
    """Programs that run one after another, and the most memory that a device holds meanwhile."""

    held: dict[str, int]  # by what it is
    complete: bool = False  # otherwise the peak is a lower bound
    peak: dict[str, int] = dataclasses.field(default_factory=dict)
    programs: dict[str, Any] = dataclasses.field(default_factory=dict)

    def run(self, name: str, gives: str | None, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Compiles a jitted `fn` and returns its abstract results. They stay in memory, under the label `gives`."""
        lowered = fn.lower(*args, **kwargs)
        try:
            compiled = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            if not (used := _OVERFLOW.search(str(error))):
                raise
            size = int(float(used[2]) * 1024 ** (2 + "MGT".index(used[3])))
            self.note({f"working memory of {name}": size - bytes_per_device(args) * (used[1] == "Used ")})
            raise Overflow from error
        memory = compiled.memory_analysis()
        text = compiled.as_text()
        fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
        working = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
        if gives:
            self.held[gives] = self.held.get(gives, 0) + fresh
        self.note({f"working memory of {name}": working + (0 if gives else fresh)})
        self.programs[name] = {"collectives": collectives(text), "attention_kernel": bool(_KERNEL.search(text))}
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            lowered.out_info,
            compiled.output_shardings,
        )

    def note(self, more: dict[str, int]) -> None:
        self.peak = max(self.peak, self.held | more, key=lambda parts: sum(parts.values()))


def collectives(program: str) -> dict[str, dict[str, int]]:
    """For each kind: how many the program's text has, a loop's body counted once, and the largest array among them."""
    found: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for name, result, kind, chain in _COLLECTIVE.findall(program):
        sizes = [
            int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
            for _, bits, shape in _ARRAY.findall(result)
        ]
        found[kind][chain or name] = max(sizes, default=0)  # one that overlaps other work is printed as a chain
    return {kind: {"count": len(sizes), "largest_bytes": max(sizes.values())} for kind, sizes in sorted(found.items())}
