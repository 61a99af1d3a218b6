"""A reward function's config node: its weight, the schedule of that weight, and the datasets that it scores."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from ml_collections import ConfigDict

from rljax.config import bind, listed
from rljax.errors import require, unknown
from rljax.rewards._calling import SUPPLIED

# From the share of the run that has passed to the share of the way from the first weight to the final one.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
}


def weighted(
    fn: Callable[..., object],
    weight: float = 1.0,
    *,
    sets: str | Sequence[str] = (),
    final_weight: float | None = None,
    weight_schedule: str = "linear",
    **settings: object,
) -> ConfigDict:
    """Returns the config node of a reward function, with its weight and its settings.

    Args:
      fn: the reward function.
      weight: multiplies the function's score in the total reward.
      sets: the names of the datasets that the function scores. By default it scores all.
      final_weight: the weight at the last step of the run, or of the phase. `weight` is then the weight at the first.
      weight_schedule: how the weight moves from `weight` to `final_weight`: "linear" or "cosine".
      **settings: values for the function's keyword-only parameters.
    """
    result = bind(fn, **settings)
    for name in ("weight", "sets", "final_weight", "weight_schedule"):
        require(name not in result, f"A reward function may not have a setting named {name!r}.")
    for name in SUPPLIED & set(result):  # the scorer supplies these, so they are no settings
        del result[name]
    result.weight = float(weight)
    if sets:
        result.sets = listed(sets)
    require(final_weight is not None or weight_schedule == "linear", "A weight_schedule needs a final_weight.")
    if final_weight is not None:
        result.final_weight = float(final_weight)
        result.weight_schedule = weight_schedule
    return result


def weight_of(node: ConfigDict | Callable[..., object]) -> float:
    """Returns the weight of a node of `config.rewards`. If the weight has a schedule, this is its first value."""
    return 1.0 if callable(node) else node.get("weight", 1.0)


def sets_of(node: ConfigDict | Callable[..., object]) -> tuple[str, ...]:
    """Returns the names of the datasets that a node of `config.rewards` scores, or () if it scores all."""
    return () if callable(node) else listed(node.get("sets", ()))


@dataclasses.dataclass(frozen=True)
class WeightSchedule:
    """A weight that is `first` at a run's first step, and `final` at its last."""

    first: float
    final: float
    shape: str

    def __post_init__(self) -> None:
        require(math.isfinite(self.final), f"A reward's final_weight must be a finite number, not {self.final}.")
        if self.shape not in _SHAPES:
            raise unknown("weight_schedule", self.shape, _SHAPES)

    @classmethod
    def of(cls, node: ConfigDict | Callable[..., object]) -> "WeightSchedule | None":
        """That of a node from `weighted`, or None if its weight is constant."""
        if callable(node) or "final_weight" not in node:
            return None
        return cls(node.weight, node.final_weight, node.weight_schedule)

    def __call__(self, steps_done: int, steps: int) -> float:
        """The weight in the step that follows `steps_done`, of a run of so many `steps`."""
        progress = min(steps_done / max(steps - 1, 1), 1.0)
        return self.first + (self.final - self.first) * _SHAPES[self.shape](progress)
