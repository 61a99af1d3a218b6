"""Running a denoiser's sampler on a mesh, on as many rows at a time as fit."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.diffusion import Paths, Sampler
from rljax.errors import require
from rljax.models.denoisers.denoiser import Blend, Denoiser

NOT_FINITE = (
    "The denoiser gave numbers that are not finite. If it has diverged, start again with a lower learning rate. A "
    "network of your own must take every label from 0 to their count."
)


@dataclasses.dataclass(frozen=True)
class Drawer:
    """Draws a denoiser's samples. A row's noise comes from the key and its place, and never from the devices.

    Attributes:
      sampler: the steps.
      guidance: classifier-free; 1 for none.
      mesh: over whose lanes the rows are split.
      rows: the most that one lane denoises at a time.
    """

    sampler: Sampler
    guidance: float
    mesh: Mesh
    rows: int

    def samples(self, model: Denoiser | Blend, labels: np.ndarray, key: jax.Array) -> np.ndarray:
        """A sample [N, ...] for each of `labels` [N]."""
        return np.concatenate(self._in_parts(model, labels, np.arange(len(labels)), key, False))[: len(labels)]

    def paths(self, model: Denoiser | Blend, labels: np.ndarray, starts: np.ndarray, key: jax.Array) -> Paths:
        """A path for each of `labels` [N], on the host. Rows with equal `starts` [N] begin with the same noise."""
        parts = self._in_parts(model, labels, starts, key, True)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(labels)], *parts)

    def _in_parts(
        self, model: Denoiser | Blend, labels: np.ndarray, starts: np.ndarray, key: jax.Array, keeps_paths: bool
    ) -> list[np.ndarray]:
        lanes = meshes.lanes(self.mesh)
        count = math.ceil(len(labels) / (lanes * self.rows))
        size = lanes * math.ceil(len(labels) / (lanes * count))
        rows = np.stack([labels, starts, np.arange(len(labels))], 1).astype(np.int32)
        rows = np.pad(rows, [(0, count * size - len(rows)), (0, 0)])
        key_data = np.asarray(jax.random.key_data(key))
        parts = []
        with jax.set_mesh(self.mesh):
            for part in np.split(rows, count):
                placed = meshes.put(part, self.mesh, meshes.LANES)
                parts.append(meshes.fetch(_draw(model, placed, key_data, self.sampler, self.guidance, keeps_paths)))
        # A picture would show such numbers as grey, and a reward might well prefer that.
        require(all(np.isfinite(array).all() for array in jax.tree.leaves(parts)), NOT_FINITE)
        return parts


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _draw(
    model: Denoiser | Blend, rows: jax.Array, key_data: jax.Array, sampler: Sampler, guidance: float, keeps_paths: bool
) -> Paths | jax.Array:
    labels, starts, places = rows.T
    first_key, step_key = jax.random.split(jax.random.wrap_key_data(key_data))
    first = jax.vmap(lambda start: jax.random.normal(jax.random.fold_in(first_key, start), model.shape))(starts)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, places)
    draw = sampler.paths if keeps_paths else sampler.samples
    return draw(model.predictor(labels, guidance), model.process, meshes.constrain(first, meshes.LANES), keys)
