"""Running a loss that is written for one pair of responses on every preference within a group."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax.config import Stage


def beats(arrays: dict[str, Any]) -> jax.Array:
    """[P, G, G]: whether one valid response is preferred to another. The batch may say; otherwise the rewards do."""
    rewards = arrays["rewards"]
    valid = arrays["mask"].any(-1)
    preferred = arrays["beats"].astype(bool) if "beats" in arrays else rewards[:, :, None] > rewards[:, None]
    return preferred & valid[:, :, None] & valid[:, None]


def mean_loss(loss: Stage, arrays: dict[str, Any]) -> jax.Array:
    """[p]: the mean of `loss` over each group's pairs."""
    preferred = arrays["beats"]
    first, second = np.triu_indices(preferred.shape[-1], 1)
    forward = preferred[:, first, second]
    backward = preferred[:, second, first]
    rows = jnp.stack([jnp.where(forward, first, second), jnp.where(forward, second, first)], -1)

    def paired(name: str) -> Any:
        x = arrays[name]
        return x[np.arange(len(rows))[:, None, None], rows] if name != "head" and x.ndim > 1 else x

    values = loss({name: paired(name) for name in loss.needs})
    real = forward | backward
    return jnp.where(real, values, 0.0).sum(-1) / jnp.maximum(real.sum(-1), 1)
