"""AdamW with clipping and a schedule. A gradient that is not finite is never applied."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from ml_collections import ConfigDict

from rljax.config import at_least
from rljax.errors import require, unknown

Weights = dict[str, Any]

CRITIC = "critic/"  # begins the names of a critic's weights
DEFAULTS: dict[str, Any] = dict(
    learning_rate=1e-6, schedule="constant", warmup_steps=0, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0, clip_norm=1.0
)
_SCHEDULES: dict[str, Callable[[int], optax.Schedule]] = {
    "constant": lambda steps: optax.constant_schedule(1.0),
    "linear": lambda steps: optax.linear_schedule(1.0, 0.0, steps),
    "cosine": lambda steps: optax.cosine_decay_schedule(1.0, steps),
}


class Optimizer:
    """Its settings are arguments of the compiled update, so that runs which differ in them share one program."""

    def __init__(self, config: ConfigDict):
        settings = self.settings = config.optimizer
        if settings.schedule not in _SCHEDULES:
            raise unknown("optimizer.schedule", settings.schedule, _SCHEDULES)
        at_least(config, 0, *(f"optimizer.{key}" for key in settings if key != "schedule"))
        require(max(settings.b1, settings.b2) < 1, "optimizer.b1 and optimizer.b2 must be below 1.")
        self.critic_scale = config.recipe.critic.rate_scale if config.recipe.get("critic") else 1.0
        self.decay = _SCHEDULES[settings.schedule](max(config.steps - settings.warmup_steps, 1))

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 1."""
        warmup = self.settings.warmup_steps
        return self.settings.learning_rate * (step / warmup if step <= warmup else float(self.decay(step - warmup - 1)))

    @staticmethod
    def layout(params: Weights, mesh: Mesh) -> optax.ScaleByAdamState:
        """The state's shapes. The moments are float32, and sharded as the weights are."""
        count = jax.ShapeDtypeStruct((), jnp.int32, sharding=NamedSharding(mesh, jax.P()))
        return optax.ScaleByAdamState(count, params, params)  # type: ignore[arg-type]

    def arguments(self, step: int) -> dict[str, float]:
        names = ("b1", "b2", "eps", "weight_decay", "clip_norm")
        return {"rate": self.rate(step), "critic_scale": self.critic_scale} | {
            name: self.settings[name] for name in names
        }


def zeros(layout: Any) -> Any:
    def make() -> Any:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), layout)

    return jax.jit(make, out_shardings=jax.tree.map(lambda like: like.sharding, layout))()


@functools.partial(jax.jit, donate_argnames=("params", "state"))
def apply(params: Weights, state: Any, gradient: Weights, settings: dict[str, Any]) -> tuple[Weights, Any, jax.Array]:
    """The new weights and state, and the gradient's norm before clipping."""
    norm = optax.tree.norm(gradient)
    limit = settings["clip_norm"]
    gradient = optax.tree.scale(jnp.where((limit > 0) & (norm > limit), limit / norm, 1.0), gradient)
    adamw = optax.adamw(
        settings["rate"],
        *(settings[name] for name in ("b1", "b2", "eps")),
        weight_decay=settings["weight_decay"],
        mask={name: not name.endswith(("bias", "scale")) for name in params},
    )
    updates, (new_state, *_) = adamw.update(gradient, (state, *adamw.init(params)[1:]), params)  # type: ignore[index,misc]
    updates = {name: x * settings["critic_scale"] if name.startswith(CRITIC) else x for name, x in updates.items()}
    new = optax.apply_updates(params, updates), new_state
    return *optax.tree.where(jnp.isfinite(norm), new, (params, state)), norm
