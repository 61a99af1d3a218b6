"""The policy of a denoiser, in which a step of denoising stands where a token does."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.diffusion import Sampler, denoising_error
from rljax.errors import UsageError, require
from rljax.models import weights as weights_lib
from rljax.models.denoisers.denoiser import Denoiser
from rljax.models.weights import Layout, Weights
from rljax.optimizers import Stack
from rljax.policies import budget
from rljax.policies.protocol import Constants, MicroBatch, Parameters, chosen_places, rows_in_a_lane
from rljax.types import Field, Rollouts

OUTPUTS = {"logprobs": Field("PGT"), "means": Field("PGT")}


class Transitions(NamedTuple):
    """Steps that were sampled. Each array is [rows, A, ...], for the A steps of a row that are run."""

    times: np.ndarray
    next_times: np.ndarray
    states: np.ndarray
    next_states: np.ndarray


class Noisings(NamedTuple):
    """Clean samples, each with A times and noises."""

    times: np.ndarray
    noise: np.ndarray
    clean: np.ndarray


class Inputs(NamedTuple):
    """The rows of a micro-batch. Steps that are not trained on are left out, and cost nothing."""

    labels: np.ndarray  # [rows]
    steps: Transitions | Noisings
    places: np.ndarray  # [rows, T] each step's place among those that are run; -1 for none
    at_once: np.ndarray  # [rows, steps] only its shape counts: how many of a row's steps run together


@dataclasses.dataclass(frozen=True)
class DenoiserPolicy:
    """A `Policy` for a `models.Denoiser`.

    On a sampled path, `logprobs` are those of its steps, and `means` are their Gaussians' means. On noised data,
    `logprobs` is minus the denoising error, which stands for the sample's log-likelihood as in Diffusion-DPO.

    Attributes:
      model: it need have only the shapes of its weights.
      sampler: the one that paths are drawn with.
      guidance: classifier-free, as in sampling; 1 for none. Noised data gets none.
      make: gives the model with its first weights, from a seed and any model to start from.
    """

    model: Denoiser = dataclasses.field(compare=False)
    sampler: Sampler = dataclasses.field(default_factory=Sampler)
    guidance: float = 1.0
    make: Callable[[int, Denoiser | None], Denoiser] | None = dataclasses.field(default=None, compare=False)
    _structure: jax.tree_util.PyTreeDef = dataclasses.field(init=False, repr=False)
    _shapes: tuple[tuple[int, ...], ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        require(math.isfinite(self.guidance), f"The guidance must be a finite number, not {self.guidance}.")
        abstract = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), self.model)
        object.__setattr__(self, "model", abstract)
        object.__setattr__(self, "_structure", jax.tree.structure(abstract))
        object.__setattr__(self, "_shapes", tuple(like.shape for like in jax.tree.leaves(abstract)))

    @property
    def outputs(self) -> Mapping[str, Field]:
        """As for `Policy`, like all that follow."""
        return OUTPUTS

    @property
    def other_models(self) -> frozenset[str]:
        return frozenset()

    @property
    def rate_scales(self) -> Mapping[str, float]:
        return {}

    @property
    def stacks(self) -> Mapping[str, Stack]:
        return {}

    def layout(self, mesh: Mesh) -> Parameters[jax.ShapeDtypeStruct]:
        return self._split(weights_lib.denoiser_layout(self.model, mesh))

    def layout_of_copy(self, mesh: Mesh, *, narrow: bool, heads: bool) -> Layout:
        return self.layout(mesh).trained

    def init(self, mesh: Mesh, seed: int, start: Denoiser | None = None) -> Parameters[jax.Array]:
        model = self.make(seed, start) if self.make else start
        if model is None:
            raise UsageError("This policy has no weights of its own. Give the denoiser to start from.")
        layout = weights_lib.denoiser_layout(self.model, mesh)
        for name in sorted({*layout, *model.weights}):
            ours, theirs = (getattr(weights.get(name), "shape", "missing") for weights in (layout, model.weights))
            require(ours == theirs, f"The weight {name!r} is {theirs} in the model to start from, and {ours} here.")
        # Through the host, since an update overwrites its arrays, and every process has made the whole model.
        on_host = jax.tree.map(np.array, meshes.fetch(model.weights))
        return self._split({name: weights_lib.place(like, on_host[name].__getitem__) for name, like in layout.items()})

    def _split(self, weights: dict[str, weights_lib.Leaf]) -> Parameters[weights_lib.Leaf]:
        trained = {name: weight for name, weight in weights.items() if self.model.trains(name)}
        return Parameters(trained, {name: weight for name, weight in weights.items() if name not in trained})

    def token_budget(self, mesh: Mesh, copies: int) -> int:
        trained, frozen = (sum(like.size for like in part.values()) for part in self.layout(mesh))
        return budget.for_denoiser(_bytes_per_step(self), mesh, trained, 4 * (frozen + copies * trained))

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
        places = chosen_places(rows, whole_groups)
        lanes = meshes.lanes(mesh)
        count = rows_in_a_lane(rows, _most_steps(batch), lanes, budget, whole_groups, parts)
        for first in range(0, len(places), lanes * count):
            own = places[first : first + lanes * count]
            own = np.pad(own, (0, lanes * count - len(own)), constant_values=-1)
            yield MicroBatch(_inputs(batch, own, max(budget // count, 1)), own)

    def lone_rows(self, batch: Rollouts, places: Sequence[tuple[int, int]], lanes: int) -> Iterator[Inputs]:
        flat = np.array([prompt * batch.valid.shape[1] + row for prompt, row in places])
        for part in np.pad(flat, (0, -len(flat) % lanes), constant_values=-1).reshape(-1, lanes):
            yield _inputs(batch, part, 1)

    def arrays_for(self, names: Collection[str]) -> frozenset[str]:
        return frozenset()

    def forward(
        self,
        params: Weights,
        constants: Constants,
        inputs: Inputs,
        arrays: Mapping[str, jax.Array],
        names: Collection[str],
        keep: str | None = None,
    ) -> dict[str, jax.Array]:
        model = self.holding(params, constants.weights).merged()
        rows, count = inputs.steps.times.shape
        at_once = inputs.at_once.shape[1]

        def of_some_steps(steps: Transitions | Noisings) -> dict[str, jax.Array]:
            flat = jax.tree.map(lambda array: meshes.constrain(jax.lax.collapse(array, 0, 2), meshes.LANES), steps)
            outputs = self._outputs(model, jnp.repeat(inputs.labels, at_once), flat, names)
            return {name: output.reshape(rows, at_once, *output.shape[1:]) for name, output in outputs.items()}

        if at_once == count:
            outputs = of_some_steps(inputs.steps)
        else:
            # The backward pass runs each part again, so it keeps the activations of one part, however many there are.
            parts = jax.tree.map(lambda x: x.reshape(rows, -1, at_once, *x.shape[2:]).swapaxes(0, 1), inputs.steps)
            by_part = jax.lax.map(jax.checkpoint(of_some_steps), parts)
            outputs = {name: jax.lax.collapse(output.swapaxes(0, 1), 1, 3) for name, output in by_part.items()}

        def in_place(output: jax.Array) -> jax.Array:
            taken = jax.vmap(lambda row, places: row[places])(output, inputs.places)
            return jnp.where(inputs.places.T >= 0, taken.T, 0).T

        return jax.tree.map(in_place, outputs)

    def _outputs(
        self, model: Denoiser, labels: jax.Array, steps: Transitions | Noisings, names: Collection[str]
    ) -> dict[str, jax.Array]:
        """Of N single steps."""
        times, *arrays = map(jnp.asarray, steps)
        if isinstance(steps, Noisings):
            require("means" not in names, "Noised data has no steps of a sampler, and so no `means`.")
            noise, clean = arrays
            return {"logprobs": -denoising_error(model.predictor(labels), model.process, clean, noise, times)}
        next_times, states, next_states = arrays
        predict = model.predictor(labels, self.guidance)
        step = self.sampler.transition(predict, model.process, states, times, next_times)
        outputs = {"logprobs": self.sampler.logprobs(step, next_states)}
        if "means" in names:
            outputs["means"] = step.mean
        return outputs

    def compiler_options(self, mesh: Mesh) -> dict[str, str]:
        return {}

    def head(self, params: Weights) -> Weights:
        return {}

    def holding(self, *weights: Weights) -> Denoiser:
        return self.model.holding({name: weight for part in weights for name, weight in part.items()})


def _most_steps(batch: Rollouts) -> int:
    return max(int(batch.mask.sum(-1).max()), 1)


def _inputs(batch: Rollouts, rows: np.ndarray, room: int) -> Inputs:
    """Of some `rows` of the flattened batch, with -1 for none. Each may run `room` steps together."""
    prompts, responses = np.divmod(np.maximum(rows, 0), batch.valid.shape[1])
    mask = batch.mask[prompts, responses] & (rows >= 0)[:, None]
    parts = math.ceil(_most_steps(batch) / room)
    at_once = math.ceil(_most_steps(batch) / parts)
    run = np.arange(parts * at_once) < mask.sum(1, keepdims=True)

    def packed(array: np.ndarray, filler: float = 0.0) -> np.ndarray:
        """A filler step must be finite too, or its NaN would reach the gradient through a weight of zero."""
        result = np.full((*run.shape, *array.shape[3:]), filler, np.float32)
        row_of_step, step = np.nonzero(mask)
        result[run] = array[prompts[row_of_step], responses[row_of_step], step]
        return result

    extras = batch.extras
    steps: Transitions | Noisings
    if "noise" in extras:
        clean = np.broadcast_to(extras["samples"][:, :, None], extras["noise"].shape)
        steps = Noisings(packed(extras["times"], 1.0), packed(extras["noise"]), packed(clean))
    else:
        times = (packed(extras["times"], 1.0), packed(extras["next_times"], 0.5))
        steps = Transitions(*times, packed(extras["states"]), packed(extras["next_states"]))
    places = np.where(mask, mask.cumsum(1) - 1, -1).astype(np.int32)
    labels = batch.prompt_tokens[prompts, 0].astype(np.int32)
    return Inputs(labels, steps, places, np.zeros((len(rows), at_once), bool))


@functools.lru_cache(16)
def _bytes_per_step(policy: DenoiserPolicy) -> int:
    return budget.bytes_per_step(policy.model, policy.guidance)
