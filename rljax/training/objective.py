"""A recipe's maths: the stages that derive arrays from a batch, and the loss that reads them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rljax import types
from rljax.config import Stage
from rljax.errors import require
from rljax.policies import Heads, denoiser
from rljax.rewards.weights import weight_of
from rljax.training.loss import Arrays, Loss, Term, check_shape
from rljax.types import Field

GRAD_NORMS = "grad_norms"  # of each response's summed log-probabilities, before the update
_FIXED = ("step", "progress", "key", GRAD_NORMS, "reward_parts", "reward_weights", "max_length")


@dataclasses.dataclass(frozen=True)
class Derived:
    """A stage of `recipe.derive` or `recipe.before_update`, with the names of its results."""

    names: tuple[str, ...]
    stage: Stage

    @property
    def label(self) -> str:
        return ",".join(self.names)

    @property
    def init_memory(self) -> Callable[..., object] | None:
        return getattr(self.stage.fn, "init_memory", None)

    def named(self, result: object, arrays: Arrays) -> Arrays:
        """What the stage returned, by name, once its shapes are checked."""
        results = result if len(self.names) > 1 else [result]
        values = dict(zip(self.names, map(jnp.asarray, results), strict=True))  # type: ignore[call-overload]
        for value in values.values():
            by_turn = value.shape == jnp.shape(arrays.get("turn_rewards", 0))
            if value.ndim and not by_turn:  # a single number serves the whole batch
                check_shape(self.stage, value.shape[:3], arrays["mask"].shape)
        return values


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss that a `Trainer` minimises, with the stages that feed it. Make one with `Objective.of(recipe)`.

    An objective is frozen and hashable, so equal objectives share their compiled programs.

    Attributes:
      stages: the recipe's `derive`, which run once on a whole batch.
      update_stages: the recipe's `before_update`, which run before each optimizer step.
      loss: the terms of the loss.
      heads: the heads and readouts that the policy must add to its model.
      outputs: the names of the policy's outputs. No other array carries a gradient.
      from_sampler: whether the policy sampled the batches. The trainer then logs how far its log-probabilities are from
        the sampler's.
      needs_reference: whether the trainer must keep a copy of the initial weights.
      reward_weights: the weight of each reward function, by name.
      max_length: the most tokens that the policy may write in one response or episode; 0 for the batch's T.
      epochs: this and the next four attributes are as for `recipes.online`.
      corrects_stale: whether the gradient at a token that older weights sampled is scaled by its importance ratio.
    """

    stages: tuple[Derived, ...]
    update_stages: tuple[Derived, ...]
    loss: Loss
    heads: Heads
    outputs: tuple[str, ...]
    from_sampler: bool
    needs_reference: bool
    reward_weights: tuple[tuple[str, float], ...]
    max_length: int
    epochs: int
    minibatches: int
    reset_reference: int
    delay: int
    delay_mix: float
    corrects_stale: bool = False

    @classmethod
    def of(
        cls,
        recipe: ConfigDict,
        *,
        rewards: Mapping[str, float] | None = None,
        models: Collection[str] = (),
        max_length: int = 0,
        keep_reference: bool = False,
    ) -> "Objective":
        """Makes the objective of a recipe. Raises `UsageError` if a stage or a loss takes an array that will not exist.

        Args:
          recipe: such as `recipes.grpo()`.
          rewards: the weight of each reward function whose own scores the batches have, as `reward_NAME`.
          models: the names of models, beyond the recipe's own, that readouts may take.
          max_length: the most tokens of a response, if that differs from the batch's T.
          keep_reference: keeps the reference weights even if no stage or loss reads them.
        """
        rewards = rewards or {}
        require(min(recipe.epochs, recipe.minibatches) >= 1, "recipe.epochs and recipe.minibatches must be at least 1.")
        outputs = _outputs_of(recipe)
        copies = ["", "old_", "ref_", "delayed_"] if recipe.delay else ["", "old_", "ref_"]
        of_model = {copy + name for copy in copies for name in outputs} - {"ref_values"}
        fields = fields_of(recipe, rewards)
        stages = _derived(recipe.derive)
        update_stages = _derived(recipe.before_update)
        terms = [Term.of(name, node) for name, node in recipe.losses.items()]
        loss = Loss(tuple(term for term in terms if term.coef != 0))
        require(loss.terms, "Every term of recipe.losses has the coefficient 0, so there is nothing to learn from.")
        _check_names(stages, update_stages, loss, set(fields), {*of_model, *_FIXED}, bool(recipe.head))
        _check_order([*stages, *update_stages], terms)
        objective = cls(
            stages=stages,
            update_stages=update_stages,
            loss=loss,
            heads=Heads.of(recipe, fields, models, len(rewards)),
            outputs=tuple(outputs),
            from_sampler=recipe.kind == "prompts" and not recipe.scorer,
            needs_reference=keep_reference,
            reward_weights=tuple(rewards.items()),
            max_length=max_length,
            epochs=recipe.epochs,
            minibatches=recipe.minibatches,
            reset_reference=recipe.reset_reference,
            delay=recipe.delay,
            delay_mix=recipe.delay_mix,
        )
        if any(name.startswith("ref_") for name in objective.needs & of_model):
            return dataclasses.replace(objective, needs_reference=True)
        return objective

    @classmethod
    def of_config(cls, config: ConfigDict) -> "Objective":
        """Makes the objective of an experiment's config, whose collector or evaluation may need the reference too."""
        recipe = config.recipe
        asked = "reference" in Stage.of(recipe.collect).needs | Stage.of(recipe.evaluate).needs
        rewards = {name: weight_of(node) for name, node in config.rewards.items()}
        if denoises(recipe):  # RLG can use the reference of any run
            return cls.of(recipe, rewards=rewards, keep_reference=True)
        objective = cls.of(
            recipe,
            rewards=rewards,
            models=list(config.needs),
            max_length=config.rollout.max_new_tokens * config.env.max_turns if config.env.make else 0,
            keep_reference=asked or bool(config.eval.kl and not recipe.scorer),
        )
        # A recipe that reads the sampler's log-probabilities has a correction of its own.
        uncorrected = objective.from_sampler and "sampler_logprobs" not in objective.needs
        return dataclasses.replace(objective, corrects_stale=uncorrected and config.rollout.carry_over > 0)

    @property
    def early_stages(self) -> list[Stage]:
        """Internal: those that run before the model's forward pass, where its outputs have no gradient."""
        derived = [each.stage for each in (*self.stages, *self.update_stages)]
        return derived + [term.weights for term in self.loss.terms]

    @property
    def early_needs(self) -> set[str]:
        """Internal: the names that `early_stages` ask for."""
        return {name for stage in self.early_stages for name in stage.needs}

    @property
    def needs(self) -> set[str]:
        """The names of all the arrays that a stage or a term takes."""
        return self.early_needs | self.loss.needs

    @property
    def remembers(self) -> bool:
        """Whether any stage keeps a memory from step to step."""
        return any(each.init_memory for each in self.stages)

    def first_memory(self, tasks: int) -> Arrays:
        """Internal: what each stage with memory starts from, in a run with that many training tasks."""
        sizes = {"num_tasks": tasks, "num_rewards": len(self.reward_weights)}
        return {each.label: Stage.of(each.init_memory)(sizes) for each in self.stages if each.init_memory}

    def derive(self, arrays: Arrays, memory: Arrays) -> Arrays:
        """Internal: runs the stages in order on a whole batch. Their next memory is under "memory".

        `mask` is always false on rows that are not valid.
        """
        arrays = self._defaults(arrays) | arrays
        memory = dict(memory)
        arrays["mask"] &= arrays["valid"][..., None]
        if self.needs & {"reward_parts", "reward_weights"}:
            weights = dict(self.reward_weights)
            parts = jnp.stack([arrays[f"reward_{name}"] for name in weights], -1)
            arrays["reward_parts"] = jnp.where(arrays["valid"][..., None], parts, jnp.nan)
            arrays["reward_weights"] = jnp.broadcast_to(jnp.array(list(weights.values())), parts.shape)
        for index, each in enumerate(self.stages):
            own = {"key": jax.random.fold_in(arrays["key"], index), "memory": memory.get(each.label)}
            result = each.stage(arrays | own)
            if each.init_memory:
                result, memory[each.label] = result
            arrays |= each.named(result, arrays)
            arrays["mask"] = _mask_of_valid_rows(arrays)
        if "beats" in self.needs:
            arrays["beats"] = _beats(arrays)
        if "advantages" in arrays:
            arrays["advantages"] = _advantages_on_tokens(arrays)
        return arrays | {"memory": memory}

    def _defaults(self, arrays: Arrays) -> Arrays:
        """What stages ask for and a batch may lack. A single response counts as an episode of one turn."""
        defaults: Arrays = types.one_turn(arrays)
        defaults["turn_ids"] = arrays["mask"] - 1
        defaults["max_length"] = jnp.int32(self.max_length or arrays["mask"].shape[-1])
        return {name: array for name, array in defaults.items() if name in self.needs}

    def before_update(self, arrays: Arrays) -> Arrays:
        """Internal: what is derived anew for each update, from its rows and the model's outputs as they then are."""
        found: Arrays = {}
        for each in self.update_stages:
            found |= each.named(each.stage(arrays | found), arrays)
            if {"mask", "valid"} & set(each.names):  # it can drop rows, but not bring back those of other updates
                found["mask"] = _mask_of_valid_rows(arrays | found) & arrays["valid"][..., None]
        if "advantages" in found:
            found["advantages"] = _advantages_on_tokens(arrays | found)
        return found


def _outputs_of(recipe: ConfigDict) -> list[str]:
    if denoises(recipe):
        return list(denoiser.OUTPUTS)
    outputs = ["scores"] if recipe.scorer else ["logprobs", "entropy", *recipe.readouts]
    outputs.append("hidden")
    if recipe.critic:
        outputs.append("values")
    return outputs


def denoises(recipe: ConfigDict | Mapping[str, object]) -> bool:
    """Whether a recipe, or its record, is for a denoiser."""
    return bool(recipe.get("denoises"))


def fields_of(recipe: ConfigDict, rewards: Collection[str] = ()) -> dict[str, Field]:
    """The arrays of a recipe's batches that its stages can ask for."""
    fields = types.RESPONSE_FIELDS | types.EPISODE_FIELDS
    if recipe.kind == "prompts":
        fields |= types.SAMPLER_FIELDS | {f"reward_{name}": types.REWARD_FIELD for name in rewards}
    else:
        fields |= types.PREFERENCE_FIELDS
    if denoises(recipe):
        fields |= types.PATH_FIELDS
    if recipe.kind == "steps":
        fields |= types.STEP_FIELDS
    for name, added in getattr(Stage.of(recipe.collect).fn, "adds", {}).items():
        fields[name] = added if isinstance(added, Field) else types.PREFERENCE_FIELDS.get(name, Field.of_rank(added))
    return fields


def _derived(nodes: ConfigDict) -> tuple[Derived, ...]:
    return tuple(Derived(tuple(key.replace(" ", "").split(",")), Stage.of(node)) for key, node in nodes.items())


def _check_names(
    stages: Sequence[Derived],
    update_stages: Sequence[Derived],
    loss: Loss,
    of_batch: set[str],
    fixed: set[str],
    has_head: bool,
) -> None:
    known = of_batch | fixed
    for index, each in enumerate([*stages, *update_stages]):
        remembers = each.init_memory and index < len(stages)
        each.stage.check(known | {"memory"} if remembers else known)
        for name in each.names:
            require(
                name not in fixed,
                f"recipe.derive may not replace {name!r}. Give the result another name, and pass it on with rljax.use.",
            )
        known |= set(each.names)
    known.add("beats")
    for term in loss.terms:
        term.loss.check(known | {"head"} if has_head else known)
        term.weights.check(known)
        if isinstance(term.coef, Stage):
            term.coef.check({"step"})


def _check_order(stages: Sequence[Derived], terms: Sequence[Term]) -> None:
    """Refuses a stage that comes after everything that reads its result."""
    read_later = {"mask", "valid"}
    for term in terms:
        read_later |= term.loss.needs | term.weights.needs
        if term.pairwise:
            read_later.add("rewards")
    for index, each in reversed(list(enumerate(stages))):
        read_earlier = {name for earlier in stages[:index] for name in earlier.stage.needs}
        require(
            read_later & set(each.names) or not read_earlier & set(each.names),
            f"The stage {each.label!r} of recipe.derive would have no effect, since no later stage or loss reads its "
            f"result. Stages run in order, here: {' then '.join(other.label for other in stages)}.",
        )
        read_later |= each.stage.needs


def _mask_of_valid_rows(arrays: Arrays) -> jax.Array:
    return arrays["mask"].astype(bool) & arrays["valid"].astype(bool)[..., None]


def _advantages_on_tokens(arrays: Arrays) -> jax.Array:
    """[P, G, T], from advantages for each token, each response or each prompt."""
    advantages = arrays["advantages"]
    return jnp.where(arrays["mask"], advantages.reshape((*advantages.shape, 1, 1)[:3]), 0.0)


def _beats(arrays: Arrays) -> jax.Array:
    """[P, G, G]: whether one valid response is preferred to another. The batch may say; otherwise the rewards do."""
    rewards = arrays["rewards"]
    valid = arrays["mask"].any(-1)
    preferred = arrays["beats"].astype(bool) if "beats" in arrays else rewards[:, :, None] > rewards[:, None]
    return preferred & valid[:, :, None] & valid[:, None]
