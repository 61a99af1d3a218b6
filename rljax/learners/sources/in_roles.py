"""Batches that several roles have sampled."""

import pathlib
from collections.abc import Collection, Mapping

from ml_collections import ConfigDict

from rljax.collection import Rollout
from rljax.collection.roles import Roles
from rljax.config import Stage
from rljax.data.json_rows import Row
from rljax.errors import require, unknown
from rljax.learners import _held_out
from rljax.learners.engine import Engine
from rljax.learners.sources.sampled import Sampled
from rljax.learners.state import PolicyState, Snapshot
from rljax.learners.task_pool import drawing
from rljax.models import LanguageModel
from rljax.training import Objective
from rljax.types import Batch, Metrics, Rollouts


def with_own_weights(roles: Mapping[str, object] | ConfigDict) -> list[str]:
    """The roles of `recipe.roles`, or of its record, that do not act with the policy's weights."""
    _, *others = roles["names"]  # type: ignore[misc]
    return [name for name in others if roles["separate"] or name in roles["frozen"]]  # type: ignore[operator]


class InRoles(Sampled):
    """The `Source` of `recipes.with_roles`. Its collector and its evaluation can ask for `roles`."""

    inputs = Sampled.inputs | {"roles"}
    evaluation_inputs = frozenset({"roles"})

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None, objective: Objective):
        _check(config)
        self.own_weights = with_own_weights(config.recipe.roles)
        super().__init__(config, assets, objective)

    @property
    def copies(self) -> set[str]:
        return super().copies | set(self.own_weights)

    def _further_inputs(self, engine: Engine, weights: Snapshot, rollout: Rollout) -> dict[str, object]:
        roles = self.config.recipe.roles
        stages = (*self.objective.early_stages, *(term.loss for term in self.objective.loss.terms))
        compared = []
        if any(getattr(stage.fn, "compares_group", False) for stage in stages):
            compared = [name for name in roles.names if name not in roles.frozen]
        return self._roles(engine, rollout, {name: weights.models[name] for name in self.own_weights}, compared)

    def _roles(
        self, engine: Engine, rollout: Rollout, models: Mapping[str, LanguageModel], compared: Collection[str] = ()
    ) -> dict[str, object]:
        encoder = self.encoder

        def encode(row: Row) -> list[int] | None:
            (tokens,) = encoder.encode_prompts([row])
            return tokens if 0 < len(tokens) <= encoder.room_for_prompts else None

        names = tuple(self.config.recipe.roles.names)
        tokenizer = encoder.policy.tokenizer
        return {"roles": Roles(names, rollout, models, encode, lambda model: engine.reader(model, tokenizer), compared)}

    def _metrics(self, rollout: Rollout, batch: Rollouts) -> Metrics:
        require("role_ids" in batch.extras, "The collector of a recipe with roles must return `roles.batch(...)`.")
        return _renamed(super()._metrics(rollout, batch))

    def evaluate(self, engine: Engine, state: PolicyState, step: int) -> Batch:
        models = {name: engine.model(state.train.others[name]) for name in self.own_weights}
        result = _held_out.by_sampling(
            engine, state, self.held_out, step, further_inputs=lambda rollout: self._roles(engine, rollout, models)
        )
        return Batch(result.data, _renamed(result.metrics), result.samples)


def _renamed(metrics: Metrics) -> Metrics:
    """`Roles.log` keeps its numbers among those that rewards have logged."""
    return {name.replace("logged/roles/", "roles/", 1): value for name, value in metrics.items()}


def _check(config: ConfigDict) -> None:
    recipe = config.recipe
    first, *others = recipe.roles.names
    require(
        set(others) <= set(recipe.trainers) and first not in recipe.trainers,
        "recipe.roles.names cannot be changed by a flag. Give the names to recipes.with_roles.",
    )
    for name in config.needs:
        require(name not in others, f"{name!r} names both a role and a model of config.needs. Rename one of them.")
    for name in recipe.roles.frozen:
        require(name != first, f"The first role, {first!r}, is the run's policy, and cannot be frozen. List it later.")
        if name not in others:
            raise unknown("role in recipe.roles.frozen", name, others)
    for name in set(others) - set(with_own_weights(recipe.roles)):
        require(
            name not in recipe.models or not recipe.models[name].get("path"),
            f"The role {name!r} shares the policy's weights, so it cannot start from recipe.models.{name}.path. Set "
            "recipe.roles.separate, or list it in recipe.roles.frozen.",
        )
    require(
        not (config.search.methods and config.env.make),
        "A search in an environment plays one role, so it cannot evaluate a run with roles. Leave search.methods "
        "empty.",
    )
    require(
        not config.rollout.carry_over,
        "In a run with roles, each role waits for another's replies, so rollout.carry_over must be 0.",
    )
    require(
        not drawing.is_on(config),
        "config.pool keeps one success rate for each task, so it cannot track several roles. Turn the pool off.",
    )
    require(
        not config.eval.kl or not with_own_weights(recipe.roles),
        "eval.kl compares the policy with its reference, but some roles have weights of their own. Set eval.kl=False.",
    )
    evaluated = Stage.of(recipe.evaluate).settings.get("role")
    if evaluated and evaluated not in recipe.roles.names:
        raise unknown("role in recipe.evaluate.role", evaluated, recipe.roles.names)
