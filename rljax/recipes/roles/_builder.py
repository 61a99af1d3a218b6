"""The builder of recipes in which several roles act, with its schedule, and the collectors of games."""

from collections.abc import Mapping, Sequence

import numpy as np
import optax
from ml_collections import ConfigDict

from rljax import marks, optimizers
from rljax.collection import Playing, Reader
from rljax.collection.matches import Script
from rljax.collection.role_replies import Replies
from rljax.collection.roles import Roles
from rljax.config import Stage, bind, function_name, node, override
from rljax.data.tasks import Task
from rljax.errors import require, unknown
from rljax.learners import Trainee
from rljax.learners.learner import START
from rljax.learners.schedule import update_policy
from rljax.learners.sources import sample_groups
from rljax.learners.sources.in_roles import InRoles, with_own_weights
from rljax.models import LanguageModel
from rljax.recipes._online import Bindable, bound, with_settings
from rljax.types import Metrics, Rollouts

_SUMMED = ("trained_tokens", "skipped_updates", "time/update")
_OF_EACH_MODEL = ("loss", "grad_norm", "kl/reference", "logprob_gap")


def with_roles(
    recipe: ConfigDict,
    names: Sequence[str],
    *,
    collect: Bindable | None = None,
    evaluate: Bindable | None = None,
    separate: bool = False,
    frozen: Sequence[str] = (),
) -> ConfigDict:
    """Returns a copy of an online recipe that trains several roles, such as two players, or a writer and a solver.

    The recipe's stages see one role at a time, so no advantage compares the responses of two roles.

    Args:
      recipe: a recipe that samples plain groups and trains one model, such as `grpo()` or `turn_ppo()`.
      names: the roles' names. The first role uses the run's policy.
      collect: a collector that may take `roles`, and returns `roles.batch(...)`. By default, the roles play the games
        of the experiment's environment.
      evaluate: the same for held-out tasks. The default is `evaluate_games` for games, and otherwise `evaluate_role`.
      separate: gives every role its own weights, which start as the policy's. Otherwise all roles share the policy.
      frozen: the roles that have their own weights, and are not trained.
    """
    require(not isinstance(names, str) and not isinstance(frozen, str), "Give the roles as a list of names.")
    require(len(set(names)) == len(names) > 0, f"The roles need different names, not {tuple(names)}.")
    for name in names:
        require(name.isidentifier(), f"A role's name is part of config keys, so it cannot be {name!r}.")
        require(name not in (*recipe.models, "opponent"), f"{name!r} names another model, so it cannot name a role.")
        require(
            not name.startswith(START), f"A role cannot be named {name!r}, since {START!r} names the initial model."
        )
    require(recipe.kind == "prompts" and not recipe.scorer, "Roles need an online recipe, such as recipes.grpo().")
    require(
        Stage.of(recipe.schedule).fn is update_policy and Stage.of(recipe.evaluate).fn is sample_groups,
        "This recipe trains or evaluates in a way of its own, which roles would replace. Choose one such as grpo().",
    )
    own = Stage.of(recipe.collect).fn
    require(
        own is sample_groups,
        f"This recipe collects with {function_name(own)}, which the roles' collector would replace. Choose one that "
        "samples plain groups, such as grpo().",
    )
    models = dict(recipe.models.items()) | {name: bind(given_model) for name in names[1:]}
    if evaluate is None:
        evaluate = evaluate_games if collect is None else evaluate_role
    if "opponent" in Stage.of(evaluate).needs:
        models["opponent"] = bind(given_model)
    return with_settings(
        recipe,
        source=bind(InRoles),
        collect=bound(play_games if collect is None else collect),
        evaluate=bound(evaluate),
        schedule=bind(update_roles),
        trainers={name: bind(own_weights, role=name) for name in names[1:]},
        models=models,
        roles=node(names=tuple(names), separate=separate, frozen=tuple(frozen)),
    )


def given_model(*, path: str = "") -> None:
    """For `recipe.models`: the model at `path`, a workdir or a Hugging Face name or folder, if one is given."""


def own_weights(config: ConfigDict, *, role: str, rate_scale: float = 1.0) -> ConfigDict | None:
    """The config of a role's updates, at `rate_scale` times the run's rate; or None if it has the policy's weights."""
    roles = config.recipe.roles
    if role not in with_own_weights(roles):
        require(
            rate_scale == 1,
            f"The role {role!r} shares the policy's weights, and so its learning rate. Leave its rate_scale at 1, or "
            "set recipe.roles.separate.",
        )
        return None
    own = override(config, {"optimizer.learning_rate": rate_scale * config.optimizer.learning_rate})
    if role in roles.frozen:
        own = override(own, {f"optimizer.{key}": optimizers.DEFAULTS[key] for key in optimizers.ADAMW_KEYS})
        with own.ignore_type():
            own.optimizer.make = bind(_no_steps)  # which keeps no state
    return own


def _no_steps(learning_rate: float) -> optax.GradientTransformation:
    return optax.set_to_zero()


def update_roles(policy: Trainee, trainees: Mapping[str, Trainee], batch: Rollouts, recipe: ConfigDict) -> Metrics:
    """Updates each set of weights once, on the groups of the roles that act with it.

    The metrics without a prefix are the policy's. Weights whose roles have no reply in the batch stay as they are.
    """
    names = recipe.roles.names
    role_ids = batch.extras["role_ids"]
    batch = batch.adding(cohort=role_ids)
    shared = [index for index, name in enumerate(names) if name not in trainees]
    groups = {names[0]: np.isin(role_ids, shared)}
    groups |= {name: role_ids == names.index(name) for name in trainees if name not in recipe.roles.frozen}
    metrics: Metrics = dict.fromkeys(_SUMMED, 0)
    for name, own in groups.items():
        valid = batch.valid & own[:, None]
        if not valid.any():
            continue
        own_batch = batch.replace(valid=valid)  # of the same shape for all, so that they share their programs
        if recipe.minibatches > 1:  # but others' groups would leave some minibatches short or empty
            own_batch = own_batch.take(own)
        measured = trainees.get(name, policy).update(own_batch)
        totals = {key: metrics[key] + measured[key] for key in _SUMMED}
        if name == names[0]:
            metrics |= measured
        if len(groups) > 1:
            metrics |= {f"roles/{name}/{key}": measured[key] for key in _OF_EACH_MODEL if key in measured}
        metrics |= totals
    return metrics


def play_games(roles: Roles, tasks: Sequence[Task]) -> Rollouts:
    """The roles play a group of games against each other for each task, and all their sides are trained on."""
    return roles.batch(*roles.play(tasks).values())


def evaluate_role(roles: Roles, tasks: Sequence[Task], *, role: str = "") -> Rollouts:
    """Scores a `role`, by default the first, on the held-out tasks with the experiment's rewards."""
    return roles.batch(roles.solve(role or roles.names[0], tasks))


@marks.shares_tokens("opponent")
def evaluate_games(
    roles: Roles, tasks: Sequence[Task], opponent: Reader | None, *, against: str = "", role: str = ""
) -> Rollouts:
    """Each role in turn, or only `role`, plays the held-out games while a fixed player takes all the other roles.

    That player is the model at `recipe.models.opponent.path`, or else the script that the environment's `players` has
    under the name `against`. With neither, the roles play each other.
    """
    sides = [role] if role else roles.names
    player = opponent.model if opponent else _script(roles, against)
    if player is None:
        played = roles.play(tasks)
        return roles.batch(*(played[side] for side in sides))
    return roles.batch(*(_against(roles, tasks, side, player) for side in sides))


def _against(roles: Roles, tasks: Sequence[Task], side: str, player: Script | LanguageModel) -> Replies:
    return roles.play(tasks, fixed={role: player for role in roles.names if role != side})[side]


def _script(roles: Roles, name: str) -> Script | None:
    if not name or not isinstance(roles.rollout, Playing):
        return None
    players = getattr(roles.rollout.env.env, "players", {})
    if name not in players:
        raise unknown("player (recipe.evaluate.against) among the environment's `players`", name, players)
    return players[name]
