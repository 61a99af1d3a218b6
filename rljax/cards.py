"""NVIDIA cards: what the common ones are like, and which one a program is for.

XLA compiles for a card that is not there, given its description. So code that chooses a kernel asks `current()`, and
never the devices at hand:

    with jax.set_mesh(mesh.make(devices=cards.absent("L4"))):
        jax.jit(fn).lower(abstract_arrays).compile()  # in `fn`, `cards.current()` is the L4
"""

import dataclasses
import functools

import jax
from jax.experimental import topologies

from rljax import cuda
from rljax.errors import UsageError, require

CARDS_PER_HOST = 8
_GIB = 1 << 30
_KIB = 1 << 10


@dataclasses.dataclass(frozen=True)
class Card:
    """What the choice of a kernel, a type or a batch size depends on."""

    kind: str  # JAX's `device_kind`. Pallas knows a card by it.
    capability: tuple[int, int]  # CUDA's compute capability
    cores: int  # streaming multiprocessors
    shared_memory: int  # the most bytes that one block of a kernel may ask for
    memory: int  # the bytes that a run's arrays may fill

    @property
    def bfloat16(self) -> bool:
        """Whether it multiplies bfloat16 in hardware: Ampere or later."""
        return self.capability >= (8, 0)


@dataclasses.dataclass(frozen=True)
class Datasheet:
    """A model of card, as its maker describes it."""

    kind: str
    capability: tuple[int, int]
    cores: int
    shared_memory_kib: int  # for one block
    memory_gib: float  # as CUDA reports it, which is less than the name says
    bandwidth: float  # bytes a second
    flops: float  # of dense 16-bit matrix products, a second
    clock_ghz: float
    l2_cache_mib: int

    def card(self) -> Card:
        memory = int(self.memory_gib * _GIB * cuda.memory_fraction())
        return Card(self.kind, self.capability, self.cores, self.shared_memory_kib * _KIB, memory)


DATASHEETS = {
    "T4": Datasheet("Tesla T4", (7, 5), 40, 64, 14.7, 320e9, 65e12, 1.59, 4),
    "L4": Datasheet("NVIDIA L4", (8, 9), 58, 99, 22.0, 300e9, 121e12, 2.04, 48),
    "RTX4090": Datasheet("NVIDIA GeForce RTX 4090", (8, 9), 128, 99, 23.6, 1008e9, 165e12, 2.52, 72),
    "A100": Datasheet("NVIDIA A100-SXM4-40GB", (8, 0), 108, 163, 39.4, 1555e9, 312e12, 1.41, 40),
    "A100-80GB": Datasheet("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163, 79.1, 2039e9, 312e12, 1.41, 40),
    "H100": Datasheet("NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 79.1, 3350e9, 989e12, 1.98, 50),
}


def current() -> Card | None:
    """Returns the card that the program being traced is for, or None if it is for another kind of device."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return of(device or jax.local_devices()[0])


def of(device: jax.Device | jax.sharding.AbstractDevice) -> Card | None:
    """Describes a device that is at hand, on another host, or absent. Returns None unless it is an NVIDIA card."""
    if device.platform not in ("gpu", "cuda"):
        return None
    for local in jax.local_devices():  # another host's device cannot be asked, but one of its kind can
        if local.device_kind == device.device_kind:
            return _at_hand(local)
    sheet = datasheet(device.device_kind)
    return sheet.card() if sheet else None


def datasheet(kind: str) -> Datasheet | None:
    """Returns the datasheet for a `device_kind`, if it is one of the common cards."""
    return next((sheet for sheet in DATASHEETS.values() if sheet.kind == kind), None)


def _at_hand(device: jax.Device) -> Card | None:
    major, _, minor = str(device.compute_capability).partition(".")
    if not major.isdigit():  # AMD's are like "gfx942"
        return None
    capability = (int(major), int(minor))
    return Card(device.device_kind, capability, device.core_count, device.shared_memory_per_block_optin, limit(device))


def limit(device: jax.Device) -> int:
    """Returns the bytes that JAX may allocate on an accelerator of this process."""
    statistics = device.memory_stats() or {}  # an allocator that keeps no pool has none
    return statistics.get("bytes_limit") or int(device.device_memory_bytes_limit * cuda.memory_fraction())


def can_compile() -> bool:
    """Whether XLA's GPU compiler is installed, which `absent` needs."""
    return bool(cuda.plugins())


@functools.cache
def absent(name: str, count: int = 1) -> tuple[jax.Device, ...]:
    """Returns devices of a card in `DATASHEETS`, eight to a host. Programs can be compiled for them, but not run."""
    require(name in DATASHEETS, f"Unknown card {name!r}. Name one of {', '.join(DATASHEETS)}.")
    hosts = -(-count // CARDS_PER_HOST)
    require(
        count >= 1 and (hosts == 1 or count % CARDS_PER_HOST == 0),
        f"Name from 1 to {CARDS_PER_HOST} cards, or whole hosts of {CARDS_PER_HOST}, not {count}.",
    )
    cuda.require_plugin()
    target = _target_config(DATASHEETS[name])
    topology = f"1x{hosts}x{count // hosts}"
    try:
        return tuple(topologies.get_topology_desc("gpu", "cuda", target_config=target, topology=topology).devices)
    except NotImplementedError as error:
        raise UsageError(
            "JAX's CUDA plugin did not load. To use it only as a compiler, set JAX_PLATFORMS=cpu before Python starts."
        ) from error


def _target_config(sheet: Datasheet) -> str:
    """Writes XLA's GpuTargetConfigProto, as text."""
    major, minor = sheet.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""  # sm_90a, as on the real card
    threads = {(7, 5): 1024, (8, 9): 1536}.get(sheet.capability, 2048)
    reserved = _KIB if major >= 8 else 0  # of shared memory, which CUDA keeps in each block
    shared_memory = sheet.shared_memory_kib * _KIB
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {sheet.cores}
          fpus_per_core: {64 if sheet.capability <= (8, 0) else 128}
          clock_rate_ghz: {sheet.clock_ghz}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {threads}
          shared_memory_per_block: {48 * _KIB}
          shared_memory_per_block_optin: {shared_memory}
          shared_memory_per_core: {shared_memory + reserved}
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          device_memory_size: {int(sheet.memory_gib * _GIB)}
          memory_bandwidth: {int(sheet.bandwidth)}
          l2_cache_size: {sheet.l2_cache_mib << 20}
        }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 12 }}
        device_description_str: "{sheet.kind}"
    """
