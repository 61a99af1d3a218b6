"""From a batch of rollouts to new weights: derive arrays, then take the gradient and step for each minibatch."""

import logging
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import optimizers
from rljax.models import Decoder
from rljax.models import weights as weights_lib
from rljax.models.weights import Weights
from rljax.policies.budget import token_budget
from rljax.policies.decoder import Policy
from rljax.policies.network import DELAYED, Network
from rljax.policies.row_norms import RowNorms
from rljax.training.gradient import Gradient
from rljax.training.objective import GRAD_NORMS, Arrays, Objective
from rljax.types import Memory, Metrics, Rollouts, State

log = logging.getLogger("rljax")


class Updater:
    """Trains `state["params"]` on one batch."""

    def __init__(self, config: ConfigDict, policy: Policy, objective: Objective, mesh: Mesh):
        self.config = config
        self.policy = policy
        self.objective = objective
        self.mesh = mesh
        self.optimizer = optimizers.Optimizer.of(config)
        self.network = Network(config, policy, mesh)
        params, fixed = self.network.layout()
        trained = sum(x.size for x in params.values())
        copies = objective.needs_reference + bool(config.recipe.delay)
        frozen = sum(x.size * x.dtype.itemsize for x in fixed.values()) + copies * trained * policy.model.dtype.itemsize
        critic = config.recipe.critic
        models = 2 if critic and critic.separate else 1
        self.budget = config.compute.micro_batch_tokens or token_budget(policy.model, mesh, trained, frozen) // models
        self.summed = Gradient(self.network, objective, self.budget, config.recipe.minibatches)
        self._derive = jax.jit(objective.derive)
        self._before_update = jax.jit(objective.before_update)
        self.lent: dict[str, Decoder] = {}  # the models that readouts ask for
        self._row_norms = RowNorms(self.network, policy.model, mesh, self.budget)

    def abstract_state(self) -> State:
        params, frozen = self.network.layout()
        state: State = {
            "params": params,
            "optimizer": optax.ScaleByAdamState(
                jax.ShapeDtypeStruct((), jnp.int32, sharding=jax.NamedSharding(self.mesh, jax.P())), params, params
            ),
        }
        state["frozen"] = {"weights": frozen, "reference": {}}
        if self.objective.remembers:
            state["memory"] = Memory({})
        return self.with_delayed(self.with_reference(state))

    def with_reference(self, state: State) -> State:
        """The state with the present policy, adapter included, as its reference. They share the frozen weights."""
        if not self.objective.needs_reference:
            return state
        copy = self._copy(state["params"])
        if self.config.recipe.reset_reference:  # then it changes, and belongs in every checkpoint
            return state | {"reference": copy}
        return state | {"frozen": state["frozen"] | {"reference": copy}}

    def with_delayed(self, state: State, share: float = 1.0) -> State:
        recipe = self.config.recipe
        if not recipe.delay:
            return state
        if share < 1:
            return state | {DELAYED: _mix(state[DELAYED], state["params"], share)}
        # In bfloat16, an average's small steps would be rounded away.
        return state | {DELAYED: self._copy(state["params"], narrow=recipe.delay_mix == 1, heads=True)}

    def _copy(self, params: Weights, narrow: bool = True, heads: bool = False) -> Weights:
        layout, _ = self.policy.split(weights_lib.layout(self.policy.model, self.mesh, frozen=narrow))
        layout |= {name: x for name, x in self.network.layout()[0].items() if heads and name not in layout}
        abstract = isinstance(next(iter(params.values())), jax.ShapeDtypeStruct)
        return layout if abstract else {name: jnp.array(params[name], x.dtype) for name, x in layout.items()}

    def fixed(self, state: State) -> Weights:
        """What the network reads and does not train: the frozen weights, and the other models of its readouts."""
        frozen = state["frozen"]["weights"]
        others = self.lent | ({DELAYED: self.policy.holding(state[DELAYED], frozen)} if DELAYED in state else {})
        return frozen | {f"other/{name}": others[name] for name in self.network.others}

    @staticmethod
    def reference(state: State) -> Weights:
        return state.get("reference") or state["frozen"]["reference"]

    def __call__(self, state: State, rollouts: Rollouts, step: int, key: jax.Array) -> tuple[State, Metrics]:
        if "beats" in rollouts.extras and all(term.pairwise for term in self.objective.terms.values()):
            beats = rollouts.extras["beats"]
            rollouts = rollouts.replace(valid=rollouts.valid & (beats.any(1) | beats.any(2)))  # the rest need not run
        arrays = self.prepare(state, rollouts, step, key)
        if memory := arrays.pop("memory"):
            state = state | {"memory": Memory(memory)}
        history: list[dict[str, float]] = []
        for prompts in self._minibatches(rollouts, np.random.default_rng(np.asarray(jax.random.key_data(key)))):
            chosen = self._for_update(state, rollouts, arrays, prompts, moved=bool(history))
            gradient, sums = self._gradient(state, rollouts, chosen)
            settings = self.optimizer.arguments(step)
            norm = 0.0
            settings["rate"] *= float(chosen.get("rate_scale", 1.0))
            if chosen["mask"].any():  # otherwise momentum alone would move the weights
                with jax.set_mesh(self.mesh):
                    params, optimizer, norm = optimizers.apply(
                        state["params"],
                        state["optimizer"],
                        gradient,
                        settings,
                        None,
                        {
                            n: self.config.recipe.critic.rate_scale
                            for n in gradient
                            if n.startswith("critic/") and self.config.recipe.critic
                        },
                    )
                state = state | {"params": params, "optimizer": optimizer}
            del gradient  # before the next one is made
            numbers = {f"derived/{name}": chosen[name] for name in self.objective.derived if not chosen[name].ndim}
            history.append(sums | numbers | {"grad_norm": float(norm), "learning_rate": settings["rate"]})
        metrics = _summarise(history)
        if metrics["skipped_updates"]:
            log.warning(f"Step {step}: the gradient was not finite, and was not applied.")
        if self.config.recipe.delay and step % self.config.recipe.delay == 0:
            state = self.with_delayed(state, self.config.recipe.delay_mix)
        return self.with_reference(state) if step == self.config.recipe.reset_reference else state, metrics

    def prepare(self, state: State, rollouts: Rollouts, step: int, key: jax.Array) -> Arrays:
        """Every array of the whole batch that the losses need, apart from those with a gradient."""
        objective = self.objective
        outputs = Arrays()
        # Before the update, the model's outputs are the old ones. With one update, the losses need no pass for them.
        several = len(self._minibatches(rollouts, np.random.default_rng(0))) > 1
        wanted = {f"old_{name}" if name in objective.outputs else name for name in objective.early_needs}
        wanted |= {name for name in objective.loss_needs if several or not name.startswith("old_")}
        wanted -= set(rollouts.extras)  # such as the reference's outputs that were kept from an earlier epoch
        copies = {"old_": state["params"], "ref_": self.reference(state), "delayed_": state.get(DELAYED, {})}
        for prefix, params in copies.items():
            if names := {name for name in objective.outputs if prefix + name in wanted}:
                found = self.network.read(params, self.fixed(state), rollouts, rollouts.valid, names, self.budget)
                outputs |= {prefix + name: value for name, value in found.items()}
        outputs |= {name: outputs[f"old_{name}"] for name in objective.outputs if f"old_{name}" in outputs}
        if GRAD_NORMS in objective.needs:
            outputs[GRAD_NORMS] = self._row_norms(state["params"], self.fixed(state), rollouts)
        return self.derive(rollouts, outputs, state.get("memory", Memory({})).value, step, key)

    def derive(self, rollouts: Rollouts, outputs: Arrays, memory: Arrays, step: int, key: jax.Array) -> Arrays:
        """Runs the recipe's stages on a batch and the model's `outputs` for it. Their new memory is under "memory"."""
        arrays: Arrays = {name: x for name, x in rollouts.named().items() if not name.startswith("prompt_")}
        arrays |= {"step": np.int32(step), "progress": np.float32((step - 1) / max(self.config.steps, 1))}
        arrays["key"] = np.asarray(jax.random.key_data(key))
        return jax.device_get(self._derive(arrays | outputs, memory))

    def gradient(
        self, state: State, rollouts: Rollouts, arrays: Arrays, prompts: np.ndarray
    ) -> tuple[Weights, dict[str, float]]:
        """The gradient of a batch's first update, if it were over the chosen `prompts` [P]."""
        return self._gradient(state, rollouts, self._for_update(state, rollouts, arrays, prompts, moved=False))

    def _gradient(self, state: State, rollouts: Rollouts, arrays: Arrays) -> tuple[Weights, dict[str, float]]:
        weights = state["params"], self.fixed(state)
        return self.summed(*weights, rollouts, arrays, self.config.compute.skip_rows)

    def _minibatches(self, rollouts: Rollouts, rng: np.random.Generator) -> list[np.ndarray]:
        """The prompts [P] of each update. Those that a collector has given another `minibatch` are kept apart."""
        count = len(rollouts.tokens)
        recipe = self.config.recipe
        labels = rollouts.extras.get("minibatch", np.zeros(count))
        return [
            np.isin(np.arange(count), prompts)
            for _ in range(recipe.epochs)
            for label in np.unique(labels)
            for prompts in np.array_split(rng.permutation(np.flatnonzero(labels == label)), recipe.minibatches)
            if len(prompts)
        ]

    def _for_update(self, state: State, rollouts: Rollouts, arrays: Arrays, prompts: np.ndarray, moved: bool) -> Arrays:
        """The batch with only the chosen `prompts` valid, and what the recipe derives anew for each update."""
        mask = arrays["mask"] & prompts[:, None, None]
        valid = arrays["valid"].astype(bool) & prompts[:, None]
        arrays = arrays | {"mask": mask, "valid": valid}
        now = {}
        if not self.objective.update_stages:
            return arrays
        if moved and (names := self.objective.update_needs & set(self.objective.outputs)):
            now = self.network.read(state["params"], self.fixed(state), rollouts, valid, names, self.budget)
        return arrays | jax.device_get(self._before_update(arrays | now))


@jax.jit
def _mix(average: Weights, params: Weights, share: float) -> Weights:
    return {name: x + share * (params[name] - x) for name, x in average.items()}


def _summarise(history: list[dict[str, float]]) -> Metrics:
    def share(part: str, whole: str, updates: Iterable[dict[str, float]] = history) -> float:
        return sum(update[part] for update in updates) / max(sum(update[whole] for update in updates), 1)

    first = history[0]  # the only one with the weights that the batch met
    names = [name for name in first if name.startswith(("loss", "derived/")) or name in ("grad_norm", "learning_rate")]
    metrics = {name: float(np.mean([update[name] for update in history])) for name in names}
    metrics["trained_tokens"] = sum(update["tokens"] for update in history)
    metrics["skipped_updates"] = sum(not math.isfinite(update["grad_norm"]) for update in history)
    if "sampled" not in first:
        return metrics
    return metrics | {
        "logprob_gap": share("gap", "sampled", [first]),
        "effective_sample_size": first["effective_sample_size"],
        "kl/sampler": share("kl", "sampled"),
        **({"kl/reference": share("kl_reference", "sampled")} if "kl_reference" in first else {}),
        "clipped_share": share("clipped", "pushed") if "clipped" in first else 0.0,
    }
