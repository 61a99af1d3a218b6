"""From a batch of rollouts to new weights: derive arrays, then take the gradient and step for each minibatch."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Generic, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax import optimizers
from rljax.errors import require
from rljax.models import LanguageModel
from rljax.models.weights import Layout, Weights
from rljax.optimizers import Optimizer
from rljax.policies.heads import DELAYED
from rljax.policies.protocol import Constants, Model, Policy, read_outputs
from rljax.training._cohorts import COHORT, derived_apart
from rljax.training._row_norms import row_norms
from rljax.training.gradient import Call, Gradient
from rljax.training.loss import Arrays
from rljax.training.objective import GRAD_NORMS, Objective
from rljax.types import Metrics, Rollouts

log = logging.getLogger("rljax")

Copy = Literal["params", "reference", "delayed"]  # of the trained weights
_PREFIXES: dict[Copy, str] = {"params": "old_", "reference": "ref_", "delayed": "delayed_"}
_SHORT_RUN = 20  # steps. A longer run compiles for every size of micro-batch at once, so that it never stalls later.

_derive = jax.jit(Objective.derive, static_argnums=0)
_before_update = jax.jit(Objective.before_update, static_argnums=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """The state that a trainer keeps between steps.

    Weights are flat dicts by name. `reference` and `delayed` are empty if the objective does not need them.
    """

    params: Weights  # the trained weights, with any heads
    optimizer: optax.OptState
    frozen: Weights  # which the copies below share
    reference: Weights  # `params` as the run began
    delayed: Weights  # a copy that follows `params`
    memory: Arrays  # of the recipe's stages, on the host

    def replace(self, **changes: object) -> "TrainState":
        """A copy with other values for some attributes."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


class Trainer(Generic[Model]):
    """Trains one policy on one objective.

    Args:
      policy: from `policies.of_model`, or a `policies.DenoiserPolicy`.
      objective: from `Objective.of`.
      optimizer: an `Optimizer`, or an optax transformation. A bare transformation gets the gradient without clipping.
      mesh: the devices to train on; by default the first device.
      steps: the length of the whole run, for stages that read `progress`.
      micro_batch_tokens: the tokens in one forward and backward pass of each data-parallel replica; 0 chooses from the
        device's memory. Gradients are accumulated, so this does not change the gradient.
      skip_rows: skips the responses that cannot change the gradient, such as those with an advantage of zero.
      models: other models that the recipe's readouts take, by name.
    """

    def __init__(
        self,
        policy: Policy[Model],
        objective: Objective,
        optimizer: Optimizer | optax.GradientTransformation,
        mesh: Mesh | None = None,
        *,
        steps: int = 0,
        micro_batch_tokens: int = 0,
        skip_rows: bool = True,
        models: Mapping[str, LanguageModel] | None = None,
    ):
        lacking = ", ".join(sorted(set(objective.outputs) - set(policy.outputs)))
        require(
            not lacking,
            f"The recipe needs {lacking}, which this policy does not give. Make the policy with "
            "heads=objective.heads. `scores` also needs a reward model.",
        )
        self.policy = policy
        self.objective = objective
        self.mesh = mesh or meshes.single()
        self.steps = steps
        self.skip_rows = skip_rows
        self.models = dict(models or {})
        self._knows_rate = isinstance(optimizer, Optimizer)
        if not isinstance(optimizer, Optimizer):
            optimizer = Optimizer(learning_rate=1.0, clip_norm=0.0, transformation=optimizer)
        self.optimizer = optimizer
        self.transformation = None
        if optimizer.transformation:
            self.transformation = optimizers.per_matrix(optimizer.transformation, policy.stacks)
            optimizers.check_transformation(self.transformation, policy.layout(self.mesh).trained)
        self.rate_scales = dict(policy.rate_scales)
        copies = int(objective.needs_reference) + int(objective.delay > 0)
        self.budget = micro_batch_tokens or policy.token_budget(self.mesh, copies)
        self.summed_gradient = Gradient(
            policy, objective.loss, objective.from_sampler, objective.corrects_stale, self.mesh
        )
        self._compiled: set[Hashable] = set()

    def abstract_state(self) -> TrainState:
        """The shapes, types and shardings of the state, as `jax.ShapeDtypeStruct`s."""
        params, frozen = self.policy.layout(self.mesh)
        stacks = self.policy.stacks if self.transformation else {}
        optimizer = optimizers.state_layout(params, self.mesh, self.transformation, stacks)
        return TrainState(params, optimizer, frozen, self._reference_layout, self._delayed_layout, {})  # type: ignore[arg-type]

    def init(self, seed: int, start: Model | None = None, *, tasks: int = 0, trains: bool = True) -> TrainState:
        """Returns the state before the first step. It copies the trained weights, so `start` stays unchanged.

        Args:
          seed: initialises new weights, such as LoRA adapters and heads.
          start: the model to start from, if the policy does not know where to load its weights.
          tasks: the number of training tasks, for stages that remember something about each.
          trains: False for a state that is only evaluated. No optimizer state is then allocated.
        """
        # An update overwrites the arrays that it trains.
        params, frozen = self.policy.init(self.mesh, seed, start)
        if start is not None:
            params = {name: jnp.copy(weight) for name, weight in params.items()}
        shardings = jax.tree.map(lambda like: like.sharding, self.abstract_state().optimizer)
        return TrainState(
            params=params,
            optimizer=optimizers.sharded_first_state(params, self.transformation, shardings) if trains else (),
            frozen=frozen,
            reference=_copied(params, self._reference_layout),
            delayed=_copied(params, self._delayed_layout),
            memory=jax.device_get(self.objective.first_memory(tasks)),
        )

    @functools.cached_property
    def _reference_layout(self) -> Layout:
        if not self.objective.needs_reference:
            return {}
        return self.policy.layout_of_copy(self.mesh, narrow=True, heads=False)

    @functools.cached_property
    def _delayed_layout(self) -> Layout:
        if not self.objective.delay:
            return {}
        # In bfloat16, an average's small steps would be rounded away.
        return self.policy.layout_of_copy(self.mesh, narrow=self.objective.delay_mix == 1, heads=True)

    def model(self, state: TrainState, copy: Copy = "params") -> Model:
        """Returns a model to sample from, which shares the state's arrays.

        The next `update` overwrites the arrays of "params", so call this again after each update.
        """
        return self.policy.holding(self._weights(state, copy), state.frozen)

    def read(
        self, state: TrainState, batch: Rollouts, names: Collection[str] = (), *, copy: Copy = "params"
    ) -> dict[str, np.ndarray]:
        """Runs the policy on a batch without a gradient. Returns its main output and `names`, each [P, G, T, ...]."""
        params = self._weights(state, copy)
        compile_all = self._first_use((copy, frozenset(names)))
        constants = self.constants(state)
        return read_outputs(self.policy, params, constants, batch, names, self.mesh, self.budget, compile_all)

    def _first_use(self, program: Hashable) -> bool:
        """Whether a long run meets this program for the first time."""
        first = self.steps > _SHORT_RUN and program not in self._compiled
        self._compiled.add(program)
        return first

    def _weights(self, state: TrainState, copy: Copy) -> Weights:
        require(copy in _PREFIXES, f"copy must be one of {', '.join(_PREFIXES)}, not {copy!r}.")
        weights = getattr(state, copy)
        require(weights, f"This objective keeps no {copy} weights.")
        return weights

    def constants(self, state: TrainState) -> Constants:
        """Internal: what the forward pass reads and does not train."""
        models: dict[str, LanguageModel] = {}
        for name in self.policy.other_models:
            if name == DELAYED:
                models[name] = self.model(state, "delayed")  # type: ignore[assignment]
            else:
                require(name in self.models, f"A readout reads the model {name!r}, which the trainer was not given.")
                models[name] = self.models[name]
        return Constants(state.frozen, models)

    def update(
        self,
        state: TrainState,
        batch: Rollouts,
        step: int,
        key: jax.Array,
        watch: Callable[[Arrays], None] | None = None,
    ) -> tuple[TrainState, Metrics]:
        """Trains on one batch, and returns the new state and the metrics. It overwrites the arrays of the old `state`.

        `step` is counted from 1. `watch` is called before each optimizer step with all the batch's arrays. Their `mask`
        then marks only that step's minibatch.
        """
        require(step >= 1, f"Steps are counted from 1, not {step}.")
        if "beats" in batch.extras and all(term.pairwise for term in self.objective.loss.terms):
            beats = batch.extras["beats"]
            batch = batch.replace(valid=batch.valid & (beats.any(1) | beats.any(2)))  # the rest need not run
        arrays = self.prepare(state, batch, step, key)
        state = state.replace(memory=arrays.pop("memory"))
        history: list[Metrics] = []
        for prompts in self._minibatches(batch, np.random.default_rng(np.asarray(jax.random.key_data(key)))):
            chosen = self._for_update(state, batch, arrays, prompts, moved=bool(history))
            if watch:
                watch(chosen)
            state, measured = self._descend(state, batch, chosen, step)
            history.append(measured)
        metrics = _summarised(history)
        if metrics["skipped_updates"]:
            log.warning(f"Step {step}: the gradient was not finite, and was not applied.")
        return self._with_refreshed_copies(state, step), metrics

    def prepare(self, state: TrainState, batch: Rollouts, step: int, key: jax.Array) -> Arrays:
        """Runs the recipe's stages. Returns all the arrays that the losses need, except those that carry a gradient."""
        objective = self.objective
        # Before the first update, the model's outputs are the old ones.
        wanted = {f"old_{name}" if name in objective.outputs else name for name in objective.early_needs}
        # With only one update, the loss's own forward pass gives those too.
        several = len(self._minibatches(batch, np.random.default_rng(0))) > 1
        wanted |= {name for name in objective.loss.needs if several or not name.startswith("old_")}
        if several and objective.corrects_stale:
            wanted.add("old_logprobs")
        wanted -= set(batch.extras)  # such as the reference's outputs that were kept from an earlier epoch
        outputs: Arrays = {}
        for copy, prefix in _PREFIXES.items():
            names = {name for name in objective.outputs if prefix + name in wanted}
            if names:
                outputs |= {prefix + name: found for name, found in self.read(state, batch, names, copy=copy).items()}
        outputs |= {name: outputs[f"old_{name}"] for name in objective.outputs if f"old_{name}" in outputs}
        if GRAD_NORMS in objective.needs:
            constants = self.constants(state)
            outputs[GRAD_NORMS] = row_norms(self.policy, state.params, constants, batch, self.mesh, self.budget)
        return self.derive(batch, outputs, state.memory, step, key)

    def derive(self, batch: Rollouts, outputs: Arrays, memory: Arrays, step: int, key: jax.Array) -> Arrays:
        """Internal: runs the recipe's stages on a batch and the model's `outputs`. Their new memory is "memory"."""
        require(
            self.steps or "progress" not in self.objective.needs,
            "A stage reads `progress`, so the Trainer needs `steps`, the length of the run.",
        )
        arrays: Arrays = {name: array for name, array in batch.named().items() if batch.field(name).axes != "PS"}
        arrays["step"] = np.int32(step)
        arrays["progress"] = np.float32((step - 1) / max(self.steps, 1))
        arrays["key"] = np.asarray(jax.random.key_data(key))

        def derived(arrays: Arrays, memory: Arrays) -> Arrays:
            return jax.device_get(_derive(self.objective, arrays, memory))

        if COHORT in arrays:
            return derived_apart(derived, arrays | outputs, memory, self.objective.loss.needs)
        return derived(arrays | outputs, memory)

    def gradient(self, state: TrainState, batch: Rollouts, arrays: Arrays) -> tuple[Weights, Metrics]:
        """Returns the gradient of the loss on a whole batch, and sums of measurements. `arrays` are from `prepare`."""
        arrays = self._for_update(state, batch, arrays, np.ones(len(batch.tokens), bool), moved=False)
        return self.summed_gradient(state.params, self.constants(state), self.calls(state, batch, arrays))

    def calls(self, state: TrainState, batch: Rollouts, arrays: Arrays, blank: bool = False) -> Iterator[Call]:
        """Internal: the micro-batches of one update, or a `blank` one of each shape."""
        minibatches = self.objective.minibatches
        constants = self.constants(state)
        return self.summed_gradient.calls(batch, arrays, constants, self.budget, minibatches, self.skip_rows, blank)

    def _minibatches(self, batch: Rollouts, rng: np.random.Generator) -> list[np.ndarray]:
        """The prompts [P] of each update. Those that a collector has given another `minibatch` are kept apart."""
        count = len(batch.tokens)
        labels = batch.extras.get("minibatch", np.zeros(count))
        minibatches = []
        for _ in range(self.objective.epochs):
            for label in np.unique(labels):
                shuffled = rng.permutation(np.flatnonzero(labels == label))
                parts = np.array_split(shuffled, self.objective.minibatches)
                minibatches += [np.isin(np.arange(count), part) for part in parts if len(part)]
        return minibatches

    def _for_update(
        self, state: TrainState, batch: Rollouts, arrays: Arrays, prompts: np.ndarray, moved: bool
    ) -> Arrays:
        """The arrays with only the chosen `prompts` valid, and what the recipe derives anew for each update."""
        valid = arrays["valid"].astype(bool) & prompts[:, None]
        arrays = arrays | {"mask": arrays["mask"] & prompts[:, None, None], "valid": valid}
        stages = self.objective.update_stages
        if not stages:
            return arrays
        names = {name for each in stages for name in each.stage.needs} & set(self.objective.outputs)
        present = self.read(state, batch.replace(valid=valid), names) if moved and names else {}
        return arrays | jax.device_get(_before_update(self.objective, arrays | present))

    def _descend(self, state: TrainState, batch: Rollouts, arrays: Arrays, step: int) -> tuple[TrainState, Metrics]:
        """One step of the optimiser."""
        if self._first_use("gradient"):
            self.summed_gradient.compile(
                state.params, self.constants(state), self.calls(state, batch, arrays, blank=True)
            )
        gradient, measured = self.summed_gradient(state.params, self.constants(state), self.calls(state, batch, arrays))
        settings = self.optimizer.arguments(step)
        settings["rate"] *= float(arrays.get("rate_scale", 1.0))
        norm = 0.0
        if arrays["mask"].any():  # otherwise momentum alone would move the weights
            with jax.set_mesh(self.mesh):
                params, optimizer, norm = optimizers.apply(
                    state.params, state.optimizer, gradient, settings, self.transformation, self.rate_scales
                )
                if self.transformation:  # the compiler is free to lay out what it returns, and a restored run is not
                    shardings = jax.tree.map(lambda old: old.sharding, (state.params, state.optimizer))
                    params, optimizer = jax.device_put((params, optimizer), shardings)
            state = state.replace(params=params, optimizer=optimizer)
        for each in (*self.objective.stages, *self.objective.update_stages):
            measured |= {f"derived/{name}": arrays[name] for name in each.names if not arrays[name].ndim}
        measured["grad_norm"] = float(norm)
        if self._knows_rate:
            measured["learning_rate"] = settings["rate"]
        return state, measured

    def _with_refreshed_copies(self, state: TrainState, step: int) -> TrainState:
        objective = self.objective
        if objective.delay and step % objective.delay == 0:
            if objective.delay_mix < 1:
                state = state.replace(delayed=_mixed(state.delayed, state.params, objective.delay_mix))
            else:
                state = state.replace(delayed=_copied(state.params, self._delayed_layout))
        if step == objective.reset_reference:
            state = state.replace(reference=_copied(state.params, self._reference_layout))
        return state


def _copied(params: Weights, layout: Layout) -> Weights:
    return {name: jnp.array(params[name], like.dtype) for name, like in layout.items()}


@jax.jit
def _mixed(average: Weights, params: Weights, share: float) -> Weights:
    return {name: old + share * (params[name] - old) for name, old in average.items()}


def _summarised(history: Sequence[Metrics]) -> Metrics:
    """From what each update measured to one line of the log."""

    def total(name: str) -> float:
        return sum(update[name] for update in history)

    def share(part: str, whole: str) -> float:
        return total(part) / max(total(whole), 1)

    first = history[0]  # the only one with the weights that the batch met
    metrics = {}
    for name in first:
        if name.startswith(("loss", "derived/")) or name in ("grad_norm", "learning_rate"):
            metrics[name] = float(np.mean([update[name] for update in history]))
        elif name.startswith("metric/"):
            label = name.removeprefix("metric/")
            weight = total(f"weight/{label}")
            metrics[f"loss/{label}"] = total(name) / weight if weight else math.nan
    metrics["trained_tokens"] = total("tokens")
    metrics["skipped_updates"] = sum(not math.isfinite(update["grad_norm"]) for update in history)
    if "sampled" in first:
        metrics["logprob_gap"] = first["gap"] / max(first["sampled"], 1)
        metrics["effective_sample_size"] = first["effective_sample_size"]
        metrics["kl/sampler"] = share("kl", "sampled")
        if "kl_reference" in first:
            metrics["kl/reference"] = share("kl_reference", "sampled")
        metrics["clipped_share"] = share("clipped", "pushed") if "clipped" in first else 0.0
    return metrics
