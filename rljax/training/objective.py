"""A recipe's maths: the stages that derive arrays from a batch, and the terms whose sum is the loss."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import Stage, bind, function_name
from rljax.errors import require
from rljax.training import _pairwise
from rljax.types import one_turn

Arrays = dict[str, Any]

GRAD_NORMS = "grad_norms"  # of each response's summed log-probabilities, before the update
_FIXED = ("step", "progress", "key", GRAD_NORMS, "reward_parts", "reward_weights", "max_length")


_FIELDS = ("tokens", "mask", "turn_ids", "sampler_logprobs", "rewards", "correct", "finished", "valid")
_EPISODES = ("context_ids", "bootstrap", "turn_rewards", "legal", "state_ids", "action_ids")
STEPS = {"step_ends": 3, "step_labels": 3, "has_label": 3}  # of written steps, with their ranks
_EXTRAS = ("task_ids", "given", "unfiltered_logprobs", "sampler_entropy")


def array_names(config: ConfigDict) -> list[str]:
    """The arrays of a batch that stages can ask for."""
    added = getattr(Stage.of(config.recipe.collect).fn, "adds", ())
    if config.recipe.kind != "prompts":
        steps = STEPS if config.recipe.kind == "steps" else ()
        return [*_FIELDS, *_EPISODES, *steps, "task_ids", "given", "beats", "margin", *added]
    return [*_FIELDS, *_EPISODES, *_EXTRAS, *added, *(f"reward_{name}" for name in config.rewards)]


def term(
    fn: Callable[..., Any],
    *,
    coef: float | Callable[..., Any] | ConfigDict = 1.0,
    weights: Callable[..., Any] | ConfigDict = losses.token_mean,
    rowwise: bool = False,
    pairwise: bool = False,
    **settings: Any,
) -> ConfigDict:
    """A config node for one term of a loss, which adds `coef * sum(weights * fn(...))`.

    Args:
      fn: takes [p, G, ...] arrays by name, and returns a loss of shape [p, G, T], [p, G] or [p].
      coef: a number, or a function of `step`. A term whose coefficient is the number 0 is left out.
      weights: a stage that gives [P, G, T] weights for a whole update. They are summed down to the loss's shape.
      rowwise: true if a row's loss does not depend on the rest of its group, which may then be split or skipped.
      pairwise: true if `fn` takes [..., 2, T] arrays, the preferred response first, and returns [...]. A group's loss
        is then the mean over its pairs in `beats`, and the weights should be `losses.pair_mean`.
      **settings: of `fn`.
    """
    result = bind(fn, **settings)
    for name in {"coef", "weights", "rowwise", "pairwise"} & set(result):
        require(False, f"{function_name(fn)} may not have a setting named {name!r}.")
    result.coef = float(coef) if isinstance(coef, int | float) else coef
    result.weights = weights if isinstance(weights, ConfigDict) else bind(weights)
    result.rowwise = rowwise
    result.pairwise = pairwise
    return result


@dataclasses.dataclass(frozen=True)
class Term:
    loss: Stage
    weights: Stage
    coef: float | Stage
    rowwise: bool
    pairwise: bool

    @classmethod
    def of(cls, node: Any) -> "Term":
        node = node if isinstance(node, ConfigDict) else term(node)
        coef = node.coef if isinstance(node.coef, int | float) else Stage.of(node.coef)
        return cls(Stage.of(node), Stage.of(node.weights), coef, node.rowwise and not node.pairwise, node.pairwise)

    @property
    def zero_without(self) -> str | None:
        """The array whose zeros make a row's loss and gradient zero, if the loss says that it has one."""
        return self.loss.inputs.get(getattr(self.loss.fn, "zero_without", ""))


class Objective:
    """Checks at set-up that every name which a stage asks for will be there."""

    def __init__(self, config: ConfigDict):
        recipe = config.recipe
        self.reward_weights = {name: 1.0 if callable(x) else x.get("weight", 1.0) for name, x in config.rewards.items()}
        # The model's outputs are the only names that carry a gradient.
        own = ("scores",) if recipe.scorer else ("logprobs", "entropy", *recipe.readouts)
        self.outputs = (*own, "hidden", *["values"] * bool(recipe.critic))
        self.samples = recipe.kind == "prompts" and not recipe.scorer
        prefixes = ("", "old_", "ref_", *["delayed_"] * bool(recipe.delay))
        model_names = {prefix + name for prefix in prefixes for name in self.outputs} - {"ref_values"}
        self.max_length = config.rollout.max_new_tokens * config.env.max_turns if config.env.make else 0
        self.stages, self.update_stages = (
            {tuple(key.replace(" ", "").split(",")): Stage.of(node) for key, node in part.items()}
            for part in (recipe.derive, recipe.before_update)
        )
        terms = {name: Term.of(node) for name, node in recipe.losses.items()}
        self.terms = {name: term for name, term in terms.items() if term.coef != 0}
        require(self.terms, "Every term of recipe.losses has the coefficient 0, so there is nothing to learn from.")
        stages = [*self.stages.items(), *self.update_stages.items()]
        self.derived = [name for names, _ in stages for name in names]
        self.remembers = any(map(_init_of, self.stages.values()))

        known = {*array_names(config), *model_names, *_FIXED}
        for names, stage in stages:
            stage.check(known | ({"memory"} if _init_of(stage) and names in self.stages else set()))
            for name in set(names) & {*model_names, *_FIXED}:
                require(False, f"recipe.derive may not replace {name!r}. Give the result another name, and `use` it.")
            known |= set(names)
        for term in self.terms.values():
            term.loss.check(known | {"beats", *["head"] * bool(recipe.head)})
            term.weights.check(known | {"beats"})
            if isinstance(term.coef, Stage):
                term.coef.check({"step"})
        _check_order(stages, terms.values())
        early = [*(stage for _, stage in stages), *(term.weights for term in self.terms.values())]
        self.early_needs = {name for stage in early for name in stage.needs}
        self.update_needs = {name for stage in self.update_stages.values() for name in stage.needs}
        self.loss_needs = {name for term in self.terms.values() for name in term.loss.needs}
        self.loss_needs |= {"beats" for term in self.terms.values() if term.pairwise}
        self.needs = self.early_needs | self.loss_needs
        hosts = Stage.of(recipe.collect).needs | Stage.of(recipe.evaluate).needs
        asked = "reference" in hosts or (config.eval.kl and not recipe.scorer)
        self.needs_reference = asked or any(name.startswith("ref_") for name in self.needs & model_names)
        self.rowwise = all(term.rowwise for term in self.terms.values())
        self.functions = [
            stage.fn for stage in (Stage.of(recipe.collect), *early, *(term.loss for term in self.terms.values()))
        ]

    def first_memory(self, tasks: int) -> Arrays:
        """What each stage with memory starts from, in a run with that many training tasks."""
        sizes = {"num_tasks": tasks, "num_rewards": len(self.reward_weights)}
        memory = {}
        for names, stage in self.stages.items():
            if init := _init_of(stage):
                memory[",".join(names)] = Stage.of(init)(sizes)
        return memory

    def derive(self, arrays: Arrays, memory: Arrays) -> Arrays:
        """Runs the stages in order on a whole batch. `mask` is always false on rows that are not valid."""
        arrays = dict(arrays)
        memory = dict(memory)
        defaults = one_turn(arrays) | {"turn_ids": arrays["mask"] - 1}
        defaults["max_length"] = jnp.int32(self.max_length or arrays["mask"].shape[-1])
        arrays = {name: x for name, x in defaults.items() if name in self.needs} | arrays
        arrays["mask"] &= arrays["valid"][..., None]
        if self.needs & {"reward_parts", "reward_weights"}:
            parts = jnp.stack([arrays[f"reward_{name}"] for name in self.reward_weights], -1)
            arrays["reward_parts"] = jnp.where(arrays["valid"][..., None], parts, jnp.nan)
            arrays["reward_weights"] = jnp.broadcast_to(jnp.array([*self.reward_weights.values()]), parts.shape)
        for i, (names, stage) in enumerate(self.stages.items()):
            label = ",".join(names)
            result = stage(arrays | {"key": jax.random.fold_in(arrays["key"], i), "memory": memory.get(label)})
            if _init_of(stage):
                result, memory[label] = result
            arrays |= _named(stage, names, result, arrays)
            arrays["mask"] = _narrowed(arrays)
        if "beats" in self.needs:
            arrays["beats"] = _pairwise.beats(arrays)
        if "advantages" in arrays:
            arrays["advantages"] = _on_tokens(arrays)
        return arrays | {"memory": memory}

    def before_update(self, arrays: Arrays) -> Arrays:
        """What is derived anew for each update, from its rows and the model's outputs as they then are."""
        found: Arrays = {}
        for names, stage in self.update_stages.items():
            found |= _named(stage, names, stage(arrays | found), arrays)
            if {"mask", "valid"} & set(names):  # it can drop rows, but not bring back those of other updates
                found["mask"] = _narrowed(arrays | found) & arrays["valid"][..., None]
        return found | ({"advantages": _on_tokens(arrays | found)} if "advantages" in found else {})

    def weigh(self, arrays: Arrays) -> tuple[Arrays, jax.Array]:
        """Each term's weights for one update, and the rows [P, G] that the model must run."""
        weights = {}
        needed = jnp.zeros(arrays["valid"].shape, bool)
        for name, term in self.terms.items():
            weight = term.weights(arrays)
            require(weight.shape == arrays["mask"].shape, f"The weights of the term {name!r} must be [P, G, T].")
            weights[name] = jnp.where(arrays["mask"], weight, 0.0)
            rows = _any_in_row(weights[name])
            if term.zero_without in arrays:
                rows &= _any_in_row(arrays[term.zero_without])
            needed |= rows if term.rowwise else rows.any(1, keepdims=True) & arrays["mask"].any(-1)
        return weights, needed

    def loss(self, arrays: Arrays, weights: Arrays) -> tuple[jax.Array, Arrays]:
        """A micro-batch's share of the loss, and of each term before its coefficient."""
        values = {}
        total = jnp.float32(0)
        for name, term in self.terms.items():
            value = _pairwise.mean_loss(term.loss, arrays) if term.pairwise else term.loss(arrays)
            weight = weights[name]
            _check_shape(term.loss, jnp.shape(value), weight.shape)
            weight = weight.sum(tuple(range(value.ndim, 3)))
            values[name] = jnp.where(weight != 0, weight * value, 0.0).sum()
            total += (term.coef(arrays) if isinstance(term.coef, Stage) else term.coef) * values[name]
        return total, values


def _narrowed(arrays: Arrays) -> jax.Array:
    return arrays["mask"].astype(bool) & arrays["valid"].astype(bool)[..., None]


def _on_tokens(arrays: Arrays) -> jax.Array:
    return jnp.where(arrays["mask"], arrays["advantages"].reshape((*arrays["advantages"].shape, 1, 1)[:3]), 0.0)


def _init_of(stage: Stage) -> Callable[..., Any] | None:
    return getattr(stage.fn, "init_memory", None)


def _named(stage: Stage, names: tuple[str, ...], result: Any, arrays: Arrays) -> Arrays:
    values = dict(zip(names, map(jnp.asarray, result if len(names) > 1 else [result]), strict=True))
    for value in values.values():
        # A single number serves the whole batch.
        if value.ndim and value.shape != jnp.shape(arrays.get("turn_rewards", 0)):
            _check_shape(stage, value.shape[:3], arrays["mask"].shape)
    return values


def _check_order(stages: list[tuple[tuple[str, ...], Stage]], terms: Collection[Term]) -> None:
    read = {
        "mask",
        "valid",
        *["rewards"] * any(term.pairwise for term in terms),
        *(name for term in terms for name in term.loss.needs | term.weights.needs),
    }
    for i, (names, stage) in reversed(list(enumerate(stages))):
        require(
            read & set(names) or not any(earlier.needs & set(names) for _, earlier in stages[:i]),
            f"Nothing after it reads {','.join(names)!r}, so that stage of recipe.derive would have no effect. "
            f"Stages run in order, here: {' then '.join(','.join(names) for names, _ in stages)}.",
        )
        read |= stage.needs


def _any_in_row(x: jax.Array) -> jax.Array:
    return (x != 0).reshape(*(*x.shape, 1)[:2], -1).any(-1)


def _check_shape(stage: Stage, shape: tuple[int, ...], full: tuple[int, ...]) -> None:
    require(
        shape and shape == full[: len(shape)],
        f"{function_name(stage.fn)} returned the shape {shape}. It must give a value for each token {full}, "
        f"each response {full[:2]} or each prompt {full[:1]}.",
    )
