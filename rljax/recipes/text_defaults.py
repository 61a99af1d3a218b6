"""The config that an experiment starts from. docs/configs.md describes each key."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import optax
from flax import linen, nnx
from ml_collections import ConfigDict

from rljax import envs, optimizers
from rljax.config import bind, function_name, leaves, node, override
from rljax.data.files import Limits
from rljax.errors import require, unknown
from rljax.evaluation import searching
from rljax.learners.learner import START
from rljax.learners.task_pool import drawing
from rljax.policies.decoder import SCRATCH
from rljax.recipes._catalog import METHODS, Method
from rljax.recipes._online import bound
from rljax.rewards import episode_return, lower_case, weighted
from rljax.rewards.grading import ENVIRONMENT
from rljax.sampling import Boundaries

Function: TypeAlias = Callable[..., object] | ConfigDict  # as it is, or with its settings from `bind`
Rewards: TypeAlias = Mapping[str, Function] | Sequence[Callable[..., object]] | Callable[..., object]

DEVICES: dict[str, Any] = dict(
    mesh=dict(fsdp=0, tp=0, sampling_fsdp=0, sampling_tp=0, sampling_devices=0),
    distributed=dict(coordinator="", num_processes=0, process_id=0),
)
# Keys that the configs of language models and of denoisers share.
RUN: dict[str, Any] = dict(
    seed=0, steps=100, epochs=0.0, staleness=0, init_from="", branch_from="", profile=False, compile_cache="auto"
)
COMPUTE: dict[str, Any] = dict(micro_batch_tokens=0, skip_rows=True)
SCORING: dict[str, Any] = dict(correct=dict(reward="", at=1.0), scoring=dict(timeout=1800.0))
_FAMILIES = ("online", "offline", "scorers")  # keys of `method_settings` that stand for many methods


def text_config(
    variant: str = "",
    *,
    method: str = "grpo",
    rewards: Rewards = (),
    env: object = None,
    needs: Mapping[str, Function] | None = None,
    source: Function | Mapping[str, Function] | None = None,
    format: Function | None = None,
    smoke_source: Function | Mapping[str, Function] | None = None,
    settings: Mapping[str, object] | None = None,
    method_settings: Mapping[str, Mapping[str, object]] | None = None,
    model: Callable[..., tuple[object, object]] | ConfigDict | None = None,
    optimizer: Callable[..., optax.GradientTransformation] | ConfigDict | None = None,
    schedule: Callable[..., optax.Schedule] | ConfigDict | None = None,
    pool: Mapping[str, object] | None = None,
) -> ConfigDict:
    """Returns the config of an experiment in which a language model learns from rewards or from written responses.

    Args:
      variant: comma-separated words: a method's name, and `smoke` for a run of seconds on a tiny model.
      method: the method to use if the variant names none.
      rewards: reward functions, as a list or as a dict by name. `rewards.weighted` gives a function its weight and
        settings. The first reward that applies to a task decides whether a response is correct.
      env: an environment, or a function that makes one and may take `name`. The episode's return is added as the last
        reward, named "env".
      needs: other models that the run uses, by name. Each is a function with the setting `path`. If `path` is empty,
        the function is called with the `config`, and returns the config of a run that trains the model first. The
        model named "start" gives the policy its initial weights.
      source: `source(split)` returns the rows of "train" or "test". It is not used if `data.path` names a file. The
        function may also take `kind`, the kind of rows that the method needs, and `data`, the config's node; with
        `data`, it reads any files itself. With an environment, it may take `env` and `max_turns`, and the default is
        `envs.rows`. A dict of such functions gives several datasets, by name. An endless source is read only as far
        as the run needs.
      format: `format(row)` converts a row of the source or the file into one of the layouts of docs/data.md. It may
        also take `as_task`, a function that converts a row of any usual layout into a row with a `prompt`.
      smoke_source: replaces `source` under `smoke`, so that a smoke run downloads nothing.
      settings: the experiment's own defaults, by dotted key.
      method_settings: further defaults, by the name of the method that they apply to. The keys "online", "offline" and
        "scorers" (methods that train reward models) apply to a whole family, and a method's own entry overrides them.
      model: `model(seed)` returns a Flax module, NNX or Linen, and its tokenizer. It replaces `model.name`.
      optimizer: `optimizer(learning_rate)` returns an optax transformation, which replaces AdamW.
      schedule: `schedule(learning_rate, steps)` returns an optax schedule, for the steps after any warm-up.
      pool: the keys of `config.pool`, such as `skip` and the function `write`. docs/task-pool.md describes them.
    """
    method, smoke = read_variant(variant, METHODS, method)
    by_method = checked_method_settings(method_settings, (*METHODS, *_FAMILIES))
    chosen = method_named(method, METHODS)
    recipe = chosen.env_recipe() if env is not None and chosen.env_recipe else chosen.recipe()
    rewards = by_name(rewards)
    needs = dict(needs or {})
    if env is not None:
        rewards.setdefault(ENVIRONMENT, episode_return)
        source = source or envs.rows
        if not isinstance(env, ConfigDict) and not callable(env):
            env = _given(env)
    if START in needs and hasattr(bound(needs[START]).fn, "names_a_phase"):  # see `marks.names_a_phase`
        pass  # the experiment has chosen this phase's start, whatever its method
    elif START in needs and START in recipe.models:
        recipe.models[START] = bound(needs.pop(START))
    elif recipe.kind not in ("prompts", "steps"):  # it is for the online methods, and those that judge their steps
        needs.pop(START, None)
    if smoke:
        rewards["lower_case"] = lower_case
        source = smoke_source or source

    config = node(
        **RUN,
        model=dict(
            name="HuggingFaceTB/SmolLM2-135M-Instruct",
            make=None,
            dtype="auto",
            lora_rank=0,
            lora_alpha=0.0,
            lora_targets="",
            frozen_dtype="",
            encoder="auto",
            image_size=0,
            image_args={},
            chat_template="",
            template_args={},
            scratch={},
            alphabet="",
            words=(),
        ),
        data=dict(
            path="",
            eval_path="",
            source=_sources(source),
            format=bind(format) if callable(format) else format,
            encoding="utf-8",
            columns="",
            image_folder="",
            image_urls=False,
            chat=False,
            system_prompt="",
            shares={},
            curriculum="",
            holdout=0.1,
            max_prompt_tokens=1024,
            max_tokens=2048,
            **dataclasses.asdict(Limits()),
        ),
        env=dict(
            name="",
            make=env and bound(env),
            max_turns=10,
            history=-1,
            max_tokens=4096,
            timeout=60.0,
            workers=64,
            lockstep=False,
        ),
        rewards=reward_nodes(rewards),
        needs={name: bound(fn) for name, fn in needs.items()},
        recipe=recipe,
        rollout=dict(
            prompts=8,
            group_size=8,
            max_new_tokens=256,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            stop=(),
            stop_ids=None,
            slots=0,
            carry_over=0,
        ),
        pool=_pool(pool or {}),
        optimizer=optimizers.DEFAULTS,
        boundaries=dataclasses.asdict(Boundaries()),
        search=searching.DEFAULTS,
        compute=COMPUTE,
        **DEVICES,
        eval=dict(every=0, tasks=256, samples=1, temperature=1.0, reward="", kl=False),
        **SCORING,
        checkpoint=dict(every=50, minutes=10.0, keep=2, best=True),
        log=dict(samples=4, sample_bytes=500_000, show_every=10, wandb=""),
    )
    settings = settings or {}
    if model is not None:
        require("model.name" not in settings, "Give either `model` or the setting model.name, not both.")
        config = override(config, {"model.name": ""})
        config.model.make = maker("model", model)
    if optimizer is not None:
        config.optimizer.make = maker("optimizer", optimizer)
    if schedule is not None:
        require("optimizer.schedule" not in settings, "Give either `schedule` or optimizer.schedule, not both.")
        with config.ignore_type():
            config.optimizer.schedule = maker("schedule", schedule)
    for changes in (chosen.settings, settings, by_method.get(_family(recipe), {}), by_method.get(method, {})):
        config = override(config, changes)
    return _smoke(config, chosen) if smoke else config


def _sources(source: Function | Mapping[str, Function] | None) -> ConfigDict | None:
    """The node of one source, or a node with that of each under its set's name."""
    if not isinstance(source, dict):
        return bind(source) if callable(source) else source
    for name, each in source.items():
        require(
            isinstance(name, str) and name not in ("", "fn") and "." not in name,
            f"A source cannot be named {name!r}. For such a name, give a source's rows the column 'data_source'.",
        )
        require(
            callable(each) or isinstance(each, ConfigDict),
            f"The source {name!r} must be a function of the split, not a {type(each).__name__}.",
        )
    return node(**{name: bound(each) for name, each in source.items()})


def _pool(given: Mapping[str, object]) -> dict[str, object]:
    for key in given:
        if key not in drawing.DEFAULTS:
            raise unknown("key of pool", key, drawing.DEFAULTS)
    return drawing.DEFAULTS | {key: bind(value) if callable(value) else value for key, value in given.items()}


def by_name(rewards: Rewards) -> dict[str, Function]:
    """Reward functions that come without names get their own."""
    if isinstance(rewards, Mapping):
        return dict(rewards)
    functions = [rewards] if callable(rewards) else rewards
    named = {function_name(fn).split(":")[1].split(".")[-1]: fn for fn in functions}
    require(len(named) == len(functions), "Two reward functions have the same name. Give them as a dict.")
    return named


def reward_nodes(rewards: Mapping[str, Function]) -> dict[str, ConfigDict]:
    """Returns `config.rewards`, in which a bare function has the weight 1."""
    return {name: weighted(fn) if callable(fn) else fn for name, fn in rewards.items()}


def method_named(name: str, methods: Mapping[str, Method]) -> Method:
    """Looks up a method, and raises for a misspelt one."""
    if name not in methods:
        raise unknown("method", name, methods)
    return methods[name]


def checked_method_settings(
    method_settings: Mapping[str, Mapping[str, object]] | None, known: Collection[str]
) -> Mapping[str, Mapping[str, object]]:
    """Returns `method_settings`. Raises for a misspelt method, whose settings would otherwise be silently ignored."""
    for name in method_settings or {}:
        if name not in known:
            raise unknown("method in method_settings", name, known)
    return method_settings or {}


def _family(recipe: ConfigDict) -> str:
    """The key of `method_settings` that a recipe falls under, beside its own name."""
    if recipe.scorer:
        return "scorers"
    return "online" if recipe.kind == "prompts" else "offline"


def maker(name: str, make: object) -> ConfigDict:
    """The node of a function that makes the model, the optimizer or the schedule."""
    require(
        isinstance(make, ConfigDict) or (callable(make) and not isinstance(make, nnx.Module | linen.Module)),
        f"`{name}` must be a function that makes the {name}, not a {type(make).__name__}. docs/own.md has examples.",
    )
    return bound(make)


def _smoke(config: ConfigDict, method: Method) -> ConfigDict:
    """The config, shrunk to a run of seconds."""
    changes: dict[str, Any] = dict(_SMOKE)
    if config.model.make:
        del changes["model.name"]
    if not isinstance(config.optimizer.schedule, str):
        del changes["optimizer.schedule"]
    if config.pool.write:  # so that the writer has its turn
        changes |= {"pool.every": min(config.pool.every, 2), "pool.count": min(config.pool.count, 4)}
    for key, _ in leaves(config):
        if key.startswith(("needs.", "recipe.models.")) and key.endswith(_SIZES_OF_A_RUN):
            changes[key] = "0"  # which makes a run that it needs as small as its own
    return override(config, changes | smoke_changes(config, method, _SMOKE_LIMITS))


def smoke_changes(config: ConfigDict, method: Method, limits: Mapping[str, int]) -> dict[str, object]:
    """Returns the changes that hold a config's sizes to `limits` and to the method's own, and its smoke settings."""
    limits = {**limits, **method.smoke_limits}
    limited = {key: min(value, limits[key]) for key, value in leaves(config) if key in limits}
    return {**limited, **method.smoke_settings}


def variant_words(variant: str) -> list[str]:
    return [word.strip() for word in variant.split(",") if word.strip()]


def read_variant(variant: str, known: Collection[str], default: str, also: Collection[str] = ()) -> tuple[str, bool]:
    """Returns the method that a variant names, and whether it has the word `smoke`. It may `also` have these words."""
    words = variant_words(variant)
    allowed = (*known, *also, "smoke")
    for word in words:
        if word not in allowed:
            raise unknown("variant", word, allowed)
    methods = [word for word in words if word in known] or [default]
    require(len(methods) == 1, f"A variant names one method, not {' and '.join(methods)}.")
    return methods[0], "smoke" in words


def _given(env: object) -> Callable[[], object]:
    """An environment that is already made, as a function that makes it."""

    def given() -> object:
        return env

    return given


_SIZES_OF_A_RUN = (".steps", ".learning_rate", ".prompts", ".episodes")
_SMOKE_LIMITS = {"env.max_turns": 3, "data.source.episodes": 16}
_SMOKE = {
    "steps": 3,
    "model.name": SCRATCH,
    "model.dtype": "float32",
    "rollout.prompts": 4,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": 8,
    "optimizer.learning_rate": 1e-3,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "boundaries.length": 3,  # a random model seldom writes a separator
    "search.budget": 4,
    "search.width": 2,
    "eval.tasks": 4,
    "eval.samples": 4,
    "correct.reward": "lower_case",
    "correct.at": 0.1,
}
