"""All that training knows of a model, and running one over a batch without a gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import chex
import jax
import numpy as np
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import LanguageModel
from rljax.models.weights import Layout, Leaf, Weights
from rljax.optimizers import Stack
from rljax.types import Field, Rollouts

Model = TypeVar("Model")  # a language model or a denoiser, with its weights


class Parameters(NamedTuple, Generic[Leaf]):
    """A policy's weights, or their layout, as flat dicts by name."""

    trained: dict[str, Leaf]
    frozen: dict[str, Leaf]


class Constants(NamedTuple):
    """What a forward pass reads and does not train."""

    weights: Weights  # the policy's frozen ones
    models: dict[str, LanguageModel]  # those of `Policy.other_models`


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """Some rows of a batch, laid out for `Policy.forward`. A lane is one device's share of them."""

    inputs: chex.ArrayTree  # arrays whose first axis is the lanes
    rows: np.ndarray  # [lanes * rows] each row's place in the flattened [P * G] batch; -1 for none
    keep: str | None = None  # what the backward pass keeps of each layer, where the policy has a choice
    # internal: makes an empty micro-batch of each shape that later batches may have, smallest first
    blanks: Callable[[], Iterable["MicroBatch"]] = tuple

    def select(self, array: np.ndarray) -> np.ndarray:
        """This micro-batch's rows of a [P, G, ...] array; zeros where there is no row."""
        chosen = array.reshape(-1, *array.shape[2:])[self.rows]
        chosen[self.rows < 0] = 0
        return chosen


class Policy(Hashable, Protocol[Model]):
    """A model without its weights. It is frozen and hashable, so that equal policies share compiled programs."""

    @property
    def outputs(self) -> Mapping[str, Field]:
        """What `forward` can give: `logprobs` or `scores`, and such others as `entropy`, `values` and readouts."""

    @property
    def other_models(self) -> frozenset[str]:
        """The names of the other models that `forward` reads."""

    @property
    def rate_scales(self) -> Mapping[str, float]:
        """Multiples of the learning rate, for the weights that have one of their own."""

    @property
    def stacks(self) -> Mapping[str, Stack]:
        """The trained weights that hold several layers in one array."""

    def layout(self, mesh: Mesh) -> Parameters[jax.ShapeDtypeStruct]:
        """The shape, type and sharding of each weight, as `jax.ShapeDtypeStruct`s."""

    def layout_of_copy(self, mesh: Mesh, *, narrow: bool, heads: bool) -> Layout:
        """The layout of a copy of the trained weights: `narrow` in the compute type, and with or without `heads`."""

    def init(self, mesh: Mesh, seed: int, start: Model | None = None) -> Parameters[jax.Array]:
        """The weights that a run begins with: those of `start`, or else the model's own."""

    def token_budget(self, mesh: Mesh, copies: int) -> int:
        """The tokens that a lane has room to train on, beside so many further `copies` of the trained weights."""

    def micro_batches(
        self,
        batch: Rollouts,
        rows: np.ndarray,
        mesh: Mesh,
        budget: int,
        *,
        whole_groups: bool = False,
        parts: int = 1,
        constants: Constants | None = None,
    ) -> Iterator[MicroBatch]:
        """Cuts the chosen `rows` [P, G] into micro-batches of about `budget` tokens a lane, on the host.

        With `whole_groups`, each group stays together. The rows are those of one of `parts` minibatches. With the
        `constants` that `forward` will get, a frozen image encoder runs here, and only on images that are new to it.
        """

    def lone_rows(self, batch: Rollouts, places: Sequence[tuple[int, int]], lanes: int) -> Iterator[chex.ArrayTree]:
        """Inputs for `forward` with one response in each of `lanes` lanes, for the (prompt, response) `places`."""

    def arrays_for(self, names: Collection[str]) -> frozenset[str]:
        """The arrays of the batch that `forward` needs, to give those outputs."""

    def forward(
        self,
        params: Weights,
        constants: Constants,
        inputs: chex.ArrayTree,
        arrays: Mapping[str, jax.Array],
        names: Collection[str],
        keep: str | None = None,
    ) -> dict[str, jax.Array]:
        """The main output and those among `names`, each [rows, T, ...], as are `arrays`. It is pure."""

    def compiler_options(self, mesh: Mesh) -> dict[str, str]:
        """XLA's options for the programs that call `forward`."""

    def head(self, params: Weights) -> Weights:
        """The weights that the recipe's `head` made."""

    def holding(self, *weights: Weights) -> Model:
        """The model with these weights, which a sampler takes."""


def chosen_places(rows: np.ndarray, whole_groups: bool) -> np.ndarray:
    """The places in the flattened batch of the chosen `rows` [P, G], or of all the rows of their groups."""
    return np.flatnonzero(np.broadcast_to(rows.any(1, keepdims=True), rows.shape) if whole_groups else rows)


def rows_in_a_lane(rows: np.ndarray, row_tokens: int, lanes: int, budget: int, whole_groups: bool, parts: int) -> int:
    """How many rows of one size a lane's micro-batch takes. The rest is as for `Policy.micro_batches`.

    It depends on the whole batch and not on the chosen rows, so that few shapes are compiled.
    """
    together = rows.shape[1] if whole_groups else 1
    fitting = max(budget // (together * row_tokens), 1)
    each_lane = math.ceil(rows.size / (together * lanes * parts))
    return together * math.ceil(each_lane / math.ceil(each_lane / fitting))


def read_outputs(
    policy: Policy,
    params: Weights,
    constants: Constants,
    batch: Rollouts,
    names: Collection[str],
    mesh: Mesh,
    budget: int,
    compile_all: bool = False,
) -> dict[str, np.ndarray]:
    """A policy's outputs [P, G, T, ...] on a batch's valid rows, without a gradient. They are zero elsewhere.

    With `compile_all`, the programs for all the sizes that later batches may need are compiled too.
    """
    rows = batch.valid & (batch.turn_ids >= 0).any(-1)
    if not rows.any():  # one row runs all the same, to tell the outputs' names and shapes
        rows = (np.arange(rows.size) == 0).reshape(rows.shape)
    forward = _compiled_forward(policy, mesh)
    needed = {name: batch.named()[name] for name in policy.arrays_for(names)}

    def inputs_of(micro: MicroBatch) -> chex.ArrayTree:
        return meshes.put((micro.inputs, jax.tree.map(micro.select, needed)), mesh, meshes.LANES)

    parts: list[tuple[np.ndarray, dict[str, jax.Array]]] = []
    with jax.set_mesh(mesh):
        for micro in policy.micro_batches(batch, rows, mesh, budget, constants=constants):
            if compile_all and not parts:
                for blank in micro.blanks():
                    forward.lower(params, constants, *inputs_of(blank), names=frozenset(names)).compile()
            parts.append((micro.rows, forward(params, constants, *inputs_of(micro), names=frozenset(names))))
    outputs = {name: np.zeros((rows.size, *part.shape[1:]), part.dtype) for name, part in parts[0][1].items()}
    for places, part in meshes.fetch(parts):
        for name, values in part.items():
            outputs[name][places[places >= 0]] = values[places >= 0]
    return {name: values.reshape(*rows.shape, *values.shape[1:]) for name, values in outputs.items()}


@functools.lru_cache(64)
def _compiled_forward(policy: Policy, mesh: Mesh) -> jax.stages.Wrapped:
    return jax.jit(policy.forward, static_argnames="names", compiler_options=policy.compiler_options(mesh))
