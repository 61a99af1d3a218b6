"""One trained network of an agent: its weights, its optimiser's state, and perhaps a target network."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from rljax import optimizers
from rljax.control import _flax_modules
from rljax.errors import UsageError
from rljax.types import Tree

Report = dict[str, Array]  # arrays whose means are logged
Outputs = TypeVar("Outputs")


@dataclasses.dataclass(frozen=True)
class Descent:
    """The run's optimiser, at this step's learning rate. An agent passes `experience.optimizer` to `Net.descend`.

    Attributes:
      settings: as `optimizers.apply` takes them.
      transformation: the user's own, in place of AdamW.
    """

    settings: Mapping[str, ArrayLike]
    transformation: optax.GradientTransformation | None = None

    def scaled(self, scale: ArrayLike) -> "Descent":
        """The same optimiser, at `scale` times the learning rate."""
        return Descent({**self.settings, "rate": jnp.multiply(scale, self.settings["rate"])}, self.transformation)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Net(Generic[Outputs]):
    """A Flax module, NNX or Linen, with all that training it needs. It is a pytree. Call it as you would the module.

    Dropout is on, and batch statistics move, only for the net that `descend` gives to its loss. An NNX module is
    switched by `train()` and `eval()`. A module whose call has `train`, `training` or `deterministic` is given that.

    Attributes:
      module: without its arrays.
      params: the trained weights, by their paths.
      moments: the optimiser's state, or None for a net that is not trained.
      delayed: the weights of the target network, if it has one.
      variables: batch statistics, and the state of dropout's random numbers.
      stacks: the weights that stack the matrices of several layers, which an optimiser is shown one by one.
    """

    module: _flax_modules.PureModule = dataclasses.field(metadata={"static": True})
    params: dict[str, Array]
    moments: optax.OptState | None = None
    delayed: dict[str, Array] | None = None
    variables: dict[str, Array] = dataclasses.field(default_factory=dict)
    stacks: tuple[tuple[str, optimizers.Stack], ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(
        cls,
        module: nn.Module | nnx.Module | Callable[[nnx.Rngs], nnx.Module],
        key: Array,
        *inputs: Tree,
        target: bool = False,
        stacks: Mapping[str, optimizers.Stack] | None = None,
    ) -> "Net":
        """A new net. Make it in `Agent.init`.

        Args:
          module: a Linen module; a function from `nnx.Rngs` to an NNX module; or an NNX module, which should be made
            with `nnx.Rngs(key)` so that each seed has weights of its own.
          key: draws the weights.
          inputs: examples of a Linen module's arguments.
          target: whether it has a target network, which starts as a copy.
          stacks: see `optimizers.per_matrix`.
        """
        pure, params, variables = _flax_modules.split(module, key, inputs)
        delayed = params if target else None
        return cls(pure, params, optimizers.first_state(params), delayed, variables, tuple((stacks or {}).items()))

    def __call__(self, *inputs: Tree) -> Outputs:
        outputs, _ = self.module.run(self.params, self.variables, inputs, False)
        return outputs

    @property
    def target(self) -> "Net[Outputs]":
        """The target network. It shares the trained one's batch statistics."""
        if self.delayed is None:
            raise UsageError("This Net has no target network. Make it with Net.of(..., target=True).")
        return Net(self.module, self.delayed, variables=self.variables)

    def frozen(self) -> "Net[Outputs]":
        """The same network without an optimiser's state or a target network, for one that is only called."""
        return Net(self.module, self.params, variables=self.variables)

    def followed(self, share: ArrayLike) -> "Net[Outputs]":
        """Moves the target network this share of the way to the trained one (Polyak averaging). 1 copies it."""
        return dataclasses.replace(self, delayed=optax.incremental_update(self.params, self.target.params, share))  # type: ignore[arg-type]

    def descend(
        self, loss: Callable[["Net[Outputs]"], tuple[Array, Report]], optimizer: Descent, scale: ArrayLike = 1.0
    ) -> tuple["Net[Outputs]", Report]:
        """Takes one step of the optimiser. A gradient that is not finite changes nothing.

        Args:
          loss: from this net to one number and a report. Nothing but that net gets a gradient.
          optimizer: `experience.optimizer`.
          scale: multiplies the learning rate.

        Returns:
          The updated net, and the loss's report with "loss", "grad_norm" and "skipped_updates".
        """

        def loss_of(params: dict[str, Array]) -> tuple[Array, tuple[Report, dict[str, Array]]]:
            training: Net[Outputs] = _TrainingNet(self.module, params, None, self.delayed, dict(self.variables))
            value, report = loss(training)
            return value, (report, training.variables)

        (value, (report, variables)), gradient = jax.value_and_grad(loss_of, has_aux=True)(self.params)
        settings = optimizer.scaled(scale).settings
        transformation = self._adapted(optimizer.transformation)
        params, moments, norm = optimizers.apply(self.params, self.moments, gradient, settings, transformation)
        is_finite = jnp.isfinite(norm)
        variables = optax.tree.where(is_finite, variables, self.variables)
        report = report | {"loss": value, "grad_norm": norm, "skipped_updates": ~is_finite}
        return dataclasses.replace(self, params=params, moments=moments, variables=variables), report

    def with_optimizer(self, transformation: optax.GradientTransformation) -> "Net[Outputs]":
        """Gives a new net the first state of the user's optimiser, in place of AdamW's. The learner calls it."""
        if self.moments is None:
            return self
        return dataclasses.replace(self, moments=optimizers.first_state(self.params, self._adapted(transformation)))

    def _adapted(self, transformation: optax.GradientTransformation | None) -> optax.GradientTransformation | None:
        if transformation is None or not self.stacks:
            return transformation
        return optimizers.per_matrix(transformation, dict(self.stacks))


class _TrainingNet(Net[Outputs]):
    """The net within a loss. Each call is in training mode, and leaves its new variables for `descend` to keep."""

    def __call__(self, *inputs: Tree) -> Outputs:
        outputs, variables = self.module.run(self.params, self.variables, inputs, True)
        self.variables.update(variables)
        return outputs


jax.tree_util.register_dataclass(_TrainingNet)


def map_nets(fn: Callable[..., Net], state: dict, *others: dict) -> dict:
    """Applies `fn` to each `Net` in an agent's state, and to those at the same place in `others`.

    Anything that is not a net is taken from the last of the states.
    """

    def visit(*values: object) -> object:
        return fn(*values) if isinstance(values[0], Net) else values[-1]

    return jax.tree.map(visit, state, *others, is_leaf=lambda value: isinstance(value, Net))


def merge_reports(**reports: Report) -> Report:
    """Merges the reports of several nets' updates. Each one's loss is also kept, as "losses/NAME"."""
    merged: Report = {}
    for name, report in reports.items():
        merged |= report | {f"losses/{name}": report["loss"]}

    def means(key: str) -> Array:
        return jnp.stack([report[key].mean() for report in reports.values()])

    merged["loss"] = means("loss").sum()
    merged["skipped_updates"] = means("skipped_updates").sum()
    merged["grad_norm"] = jnp.sqrt(jnp.square(means("grad_norm")).sum())
    return merged
