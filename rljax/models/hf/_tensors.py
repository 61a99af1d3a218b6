"""The tensors in a safetensors file, read a slice at a time.

The file is mapped directly, since safetensors' own reader has no 8-bit floats for numpy.
"""

import dataclasses
import json
import pathlib
from typing import Protocol

import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from rljax.errors import UsageError, require

Index = tuple[slice, ...]  # an entry for each axis

_DTYPES: dict[str, DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "U8": np.uint8,
}


class Tensor(Protocol):
    """A checkpoint's tensor, read by slicing: either one as it is stored, or one that is dequantised as it is read."""

    @property
    def dtype(self) -> str:
        """The type, as safetensors names it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Index) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor that begins `offset` bytes into a file."""

    path: pathlib.Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Index) -> np.ndarray:
        require(self.dtype in _DTYPES, f"{self.path} has a tensor of the type {self.dtype}, which is not implemented.")
        mapped = np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, self.shape)
        return np.array(mapped[index])  # a copy, since the file may be replaced while the model lives


def in_file(path: pathlib.Path) -> dict[str, Stored]:
    """Returns the tensors of a safetensors file by name. Only its header is read."""
    require(path.exists(), f"{path} is missing. Only safetensors weights are read.")
    try:
        with safetensors.safe_open(path, "np"):  # it checks the header against the file
            pass
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged or incomplete: {error}.") from error
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: Stored(path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }
