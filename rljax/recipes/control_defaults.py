"""The config of a control experiment, with each method's own defaults. docs/control.md describes the keys."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import optax
from jax import Array
from ml_collections import ConfigDict

from rljax import optimizers
from rljax.config import bind, function_name, leaves, node, override
from rljax.control import Agent, Denoising, Wrapper, denoising
from rljax.control.learner import BASE, EPISODES, Control
from rljax.errors import require
from rljax.recipes import control
from rljax.recipes.control._catalog import CONTROL, WRAPPERS
from rljax.recipes.control._catalog import WRAPPER_PAPERS as WRAPPER_PAPERS
from rljax.recipes.control._general import Settings
from rljax.recipes.control._needs import cloned_policy, pretraining, recording
from rljax.recipes.text_defaults import DEVICES, read_variant, variant_words

_SMOKE: Settings = {
    "steps": 3,
    "model.widths": (16,),
    "rollout.envs": 4,
    "rollout.length": 4,
    "rollout.rounds": 4,
    "env.max_steps": 12,
    "optimizer.schedule": "constant",
    "eval.episodes": 4,
}
_SMOKE_AGENT_LIMITS: dict[str, Any] = dict(
    batch=16, capacity=128, warmup=32, exploring=64, target_every=3, epochs=2, minibatches=2, updates=2, critics=3,
    critic_rounds=2, width=16, layers=1, states=4, window=4, context=4, tuned_steps=2, samples=3, kept=2, climbs=2,
    members=2, particles=2, lookahead=3, candidates=8, elites=2, iterations=2, model_updates=2, model_batch=8,
    model_widths=(16,), rollouts=20, repeats=2,
)  # fmt: skip
_SMOKE_DENOISER: Settings = {"model.denoising_steps": 3, "model.blocks": 1}


def control_config(
    variant: str = "",
    *,
    method: str = "ppo",
    agent: type[Agent] | None = None,
    wrappers: Mapping[str, type[Wrapper] | ConfigDict] | None = None,
    env: Callable[..., object] | None = None,
    denoiser: Callable[..., object] | ConfigDict | None = None,
    potential: Callable[..., Array] | ConfigDict | None = None,
    optimizer: Callable[..., optax.GradientTransformation] | ConfigDict | None = None,
    schedule: Callable[..., optax.Schedule] | ConfigDict | None = None,
    settings: Mapping[str, object] | None = None,
    tuned: Mapping[str, Mapping[str, Mapping[str, object]]] | None = None,
) -> ConfigDict:
    """The config of an experiment in which small networks learn a gym environment.

    Args:
      variant: comma-separated words: a method, any shipped wrappers such as `her`, and `smoke` for a run of seconds.
        Those wrappers go around the ones in `wrappers`, the first named innermost.
      method: the one to use if the variant names none.
      agent: a subclass of that method's class, or of `control.Agent`, to take its place.
      wrappers: subclasses of `control.Wrapper` by name, to go around the agent, the innermost first.
      env: `env()` returns a new environment, in place of `env.name`. It is given `env.args`. The environment may be of
        Gymnasium, gymnax, MuJoCo Playground, JaxMARL or PettingZoo's parallel API.
      denoiser: for a diffusion policy, a function that returns its network `module(x, time, features)`, Linen or NNX.
        It may have the parameters `shape`, of a chunk; `features`, their number; and `rngs`, an `nnx.Rngs`.
      potential: a JAX function of one `obs`, by which rewards are shaped for training. Scores stay unshaped.
      optimizer: `optimizer(learning_rate)` returns an optax transformation, in place of AdamW.
      schedule: `schedule(learning_rate, steps)` returns an optax schedule over the run's steps.
      settings: the experiment's own defaults, by dotted key.
      tuned: further defaults by `env.name` and then by method. `settings` and any override win over them.
    """
    chosen, smoke = read_variant(variant, CONTROL, method, also=WRAPPERS)
    _check_parts(agent, wrappers or {}, env, optimizer, schedule)
    wrappers = _with_named(wrappers or {}, variant)
    if denoiser is not None:
        _check_denoiser(denoiser, agent or CONTROL[chosen].agent)

    # Runs record this function by its name, as `env.defaults`.
    def defaults(name: str, method: str = chosen) -> ConfigDict:
        """The config of `method` on the environment `name`. Another method than the chosen one is for `needs`."""
        is_chosen = method == chosen
        config = _plain(agent if is_chosen and agent else CONTROL[method].agent)
        config.env.name = name
        config.env.defaults_for = name
        config.env.defaults = defaults
        config.env.make = node(fn=env) if env else None
        config.env.potential = _bound(potential) if potential else None
        if denoiser is not None and "denoiser" in config.model:
            with config.model.ignore_type():
                config.model.denoiser = _bound(denoiser)
        changes = _method_settings(config, method, (tuned or {}).get(name.split(":")[-1], {}))
        if is_chosen:
            for wrapper_name, wrapper in wrappers.items():
                config.recipe.wrappers[wrapper_name] = _bound(wrapper)
            if optimizer:
                config.optimizer.make = _bound(optimizer)
                for key in optimizers.ADAMW_KEYS:  # the method's defaults for these are AdamW's
                    changes.pop(f"optimizer.{key}", None)
            if schedule:
                with config.optimizer.ignore_type():
                    config.optimizer.schedule = _bound(schedule)
                changes.pop("optimizer.schedule", None)
            changes |= settings or {}
        config = override(config, changes | {"env.name": name})
        return _shrunk(config) if smoke else config

    default_name = function_name(env) if env else CONTROL[chosen].settings.get("env.name", "CartPole-v1")
    return defaults(str((settings or {}).get("env.name") or default_name))


def _check_parts(agent: object, wrappers: object, env: object, optimizer: object, schedule: object) -> None:
    require(not _is_wrapper(agent), "A Wrapper goes around an agent. Give it as wrappers={name: its class}.")
    require(
        isinstance(wrappers, Mapping) and all(_is_wrapper(getattr(each, "fn", each)) for each in wrappers.values()),
        "wrappers must map a name to each subclass of rljax.control.Wrapper.",
    )
    require(
        env is None or callable(env),
        "env must be a function that makes a new environment, such as its class. To choose one by name, set env.name.",
    )
    require(
        optimizer is None or callable(getattr(optimizer, "fn", optimizer)),
        "optimizer must be a function from a learning rate to an optax transformation, such as optax.sgd.",
    )
    require(
        schedule is None or callable(getattr(schedule, "fn", schedule)),
        "schedule must be a function of (learning_rate, steps). To choose one by name, set optimizer.schedule.",
    )


def _with_named(
    wrappers: Mapping[str, type[Wrapper] | ConfigDict], variant: str
) -> dict[str, type[Wrapper] | ConfigDict]:
    """The experiment's own wrappers, and then those that the variant names."""
    stack = dict(wrappers)
    for word in variant_words(variant):
        if word in WRAPPERS:
            wrapper = WRAPPERS[word]
            is_there = word in stack or any(getattr(each, "fn", each) is wrapper for each in stack.values())
            require(not is_there, f"The variant names the wrapper {word}, which this agent already has.")
            stack[word] = wrapper
    return stack


def _check_denoiser(denoiser: object, agent: type[Agent]) -> None:
    require(issubclass(agent, Denoising), f"{agent.__name__} has no denoiser. A method such as diffusion_bc has.")
    require(
        inspect.isfunction(getattr(denoiser, "fn", denoiser)),
        "denoiser must be a function that returns a new Flax module, and not the module or its class.",
    )


def _is_wrapper(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Wrapper)


def _bound(fn: Callable[..., object] | ConfigDict) -> ConfigDict:
    return fn if isinstance(fn, ConfigDict) else bind(fn)


def _method_settings(config: ConfigDict, method: str, tuned: Mapping[str, Mapping[str, object]]) -> Settings:
    """A method's general settings, and then its tuned ones. A user's own agent need not have them all."""
    known = dict(leaves(config))
    general = CONTROL[method].settings
    if config.env.name != general.get("env.name"):  # these are arguments of the method's default environment
        general = {key: value for key, value in general.items() if not key.startswith(("env.args.", "eval.args."))}
    settings = general | dict(tuned.get(method, {}))
    optional = ("recipe.agent.", *(f"model.{key}" for key in denoising.MODEL))
    return {key: value for key, value in settings.items() if key in known or not key.startswith(optional)}


def _shrunk(config: ConfigDict) -> ConfigDict:
    """The config of a smoke run."""
    changes = dict(_SMOKE)
    if not isinstance(config.optimizer.schedule, str):  # the user's own is a part of what is tried out
        del changes["optimizer.schedule"]
    if "denoiser" in config.model:
        changes |= _SMOKE_DENOISER
    for key, value in leaves(config):
        section, _, name = key.rpartition(".")
        if section.startswith(("recipe.agent", "recipe.wrappers")) and name in _SMOKE_AGENT_LIMITS:
            changes[key] = min(value, _SMOKE_AGENT_LIMITS[name])
    return override(config, changes)


def _plain(agent: type[Agent]) -> ConfigDict:
    """Every key of a control config, before any method's settings."""
    needs = {}
    if agent.needs_data:
        needs[EPISODES] = bind(recording)
    if issubclass(agent, control.Residual):
        needs[BASE] = bind(cloned_policy)
    elif agent.from_base is not Agent.from_base:
        needs[BASE] = bind(pretraining)
    model: Settings = dict(widths=(256, 256), activation="relu")
    if issubclass(agent, Denoising):
        model |= denoising.MODEL
    return node(
        seed=0,
        seeds=1,
        steps=50,
        init_from="",
        branch_from="",
        profile=False,
        compile_cache="auto",
        env=dict(
            name="",
            make=None,
            args={},
            max_steps=0,
            frames=1,
            vector="sync",
            workers=0,
            autoreset="same_step",
            replay=True,
            potential=None,
            defaults=None,
            defaults_for="",
        ),
        model=model,
        normalize=dict(observations=False, rewards=False),
        data=dict(path="", expert_path=""),
        needs=needs,
        recipe=dict(learner=Control, kind="control", agent=bind(agent), wrappers={}, models={}),
        rollout=dict(envs=1, length=1, rounds=1000, overlap=False),
        optimizer=optimizers.DEFAULTS | dict(learning_rate=3e-4, clip_norm=0.0),
        mesh=dict(fsdp=0, tp=0),
        distributed=DEVICES["distributed"],
        eval=dict(every=10, episodes=32, max_steps=30_000, explore=False, record=False, args={}),
        checkpoint=dict(every=0, minutes=10.0, keep=2, best=True),
        log=dict(samples=4, wandb=""),
    )
