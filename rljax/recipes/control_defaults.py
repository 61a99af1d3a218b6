"""The config of a control experiment, with each method's own defaults. docs/control.md describes the keys."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import optax
from jax import Array
from ml_collections import ConfigDict

from rljax import optimizers
from rljax.config import bind, function_name, leaves, node, override
from rljax.control import Agent, Denoising, Wrapper, denoising
from rljax.control.learner import BASE, EPISODES, Control
from rljax.errors import require
from rljax.recipes import control
from rljax.recipes.control._needs import cloned_policy, pretraining, recording
from rljax.recipes.text_defaults import DEVICES, read_variant

Settings = dict[str, object]  # by dotted key


class ControlMethod(NamedTuple):
    agent: type[Agent]
    paper: str
    settings: Settings  # for an environment that has no tuned ones


def _sized(*, steps: int, envs: int, length: int, rounds: int, rate: float) -> Settings:
    return {
        "steps": steps,
        "rollout.envs": envs,
        "rollout.length": length,
        "rollout.rounds": rounds,
        "optimizer.learning_rate": rate,
    }


_NORMALIZED: Settings = {"normalize.observations": True, "normalize.rewards": True}
_CONTINUOUS: Settings = {"env.name": "Pendulum-v1"}
_ON_POLICY: Settings = {
    **_NORMALIZED,
    "model.widths": (64, 64),
    "model.activation": "tanh",
    "optimizer.schedule": "linear",
    "optimizer.eps": 1e-5,
    "optimizer.clip_norm": 0.5,
}
_PPO: Settings = {
    **_ON_POLICY,
    **_sized(steps=61, envs=4, length=512, rounds=8, rate=3e-4),
    "recipe.agent.epochs": 10,
    "recipe.agent.minibatches": 32,
}
_MEMORY: Settings = {
    **_ON_POLICY,
    **_sized(steps=50, envs=32, length=32, rounds=4, rate=1e-3),
    "env.name": "MemoryChain-bsuite",
    "model.widths": (64,),
    "recipe.agent.entropy_coef": 0.01,
    "recipe.agent.epochs": 2,
}
_DQN: Settings = {
    **_sized(steps=50, envs=10, length=1, rounds=1000, rate=2.5e-4),
    "model.widths": (128, 128),
    "optimizer.schedule": "linear",
}
_SAC: Settings = {**_CONTINUOUS, **_sized(steps=100, envs=1, length=1, rounds=10_000, rate=3e-4)}
_DSAC_T: Settings = {
    **_CONTINUOUS,
    **_sized(steps=100, envs=1, length=2, rounds=5000, rate=1e-4),
    "model.widths": (256, 256, 256),
    "model.activation": "gelu",
}
_RESIDUAL: Settings = {
    **_CONTINUOUS,
    **_sized(steps=20, envs=1, length=1, rounds=10_000, rate=1e-4),
    "normalize.observations": True,
}
_OFFLINE: Settings = {
    **_CONTINUOUS,
    **_NORMALIZED,
    **_sized(steps=50, envs=1, length=1, rounds=2000, rate=3e-4),
    "optimizer.schedule": "cosine",
}
_TRANSFORMER: Settings = {
    **_OFFLINE,
    "optimizer.learning_rate": 1e-4,
    "optimizer.weight_decay": 1e-4,
    "optimizer.clip_norm": 0.25,
}
_DIFFUSION_PPO: Settings = {
    **_CONTINUOUS,
    **_NORMALIZED,
    **_sized(steps=50, envs=40, length=256, rounds=4, rate=1e-4),
}
_FROM_DATA: Settings = {
    **_CONTINUOUS,
    **_sized(steps=50, envs=1, length=1, rounds=2000, rate=3e-4),
    "normalize.observations": True,
}
_EXPO: Settings = {**_FROM_DATA, "model.chunk": 1, "model.denoising_steps": 10}
_PA_RL: Settings = {**_FROM_DATA, "model.chunk": 1, "model.denoising_steps": 5}
_ALOE: Settings = {**_FROM_DATA, "model.process": "flow", "model.denoising_steps": 10}

CONTROL = {
    "ppo": ControlMethod(control.PPO, "Proximal Policy Optimization Algorithms, arXiv:1707.06347", _PPO),
    "dqn": ControlMethod(control.DQN, "Deep Reinforcement Learning with Double Q-learning, arXiv:1509.06461", _DQN),
    "sac": ControlMethod(control.SAC, "Soft Actor-Critic Algorithms and Applications, arXiv:1812.05905", _SAC),
    "dsac_t": ControlMethod(
        control.DSACT, "Distributional Soft Actor-Critic with Three Refinements, arXiv:2310.05858", _DSAC_T
    ),
    "residual": ControlMethod(
        control.Residual, "Residual Off-Policy RL for Finetuning Behavior Cloning Policies, arXiv:2509.19301", _RESIDUAL
    ),
    "gtrxl": ControlMethod(control.GTrXL, "Stabilizing Transformers for RL, arXiv:1910.06764", _MEMORY),
    "s5": ControlMethod(control.S5, "Structured State Space Models for In-Context RL, arXiv:2303.03982", _MEMORY),
    "bc": ControlMethod(control.BC, "ALVINN (Pomerleau, 1988)", _OFFLINE),
    "iql": ControlMethod(control.IQL, "Offline RL with Implicit Q-Learning, arXiv:2110.06169", _OFFLINE),
    "f_dvl": ControlMethod(control.FDVL, "Dual RL, arXiv:2302.08560", _OFFLINE),
    "recoil": ControlMethod(control.ReCOIL, "Dual RL, arXiv:2302.08560", _OFFLINE),
    "decision_transformer": ControlMethod(
        control.DecisionTransformer, "Multi-Objective Decision Transformers, arXiv:2308.16379", _TRANSFORMER
    ),
    "cql": ControlMethod(control.CQL, "Conservative Q-Learning for Offline RL, arXiv:2006.04779", _FROM_DATA),
    "cal_ql": ControlMethod(control.CalQL, "Cal-QL: Calibrated Offline RL Pre-Training, arXiv:2303.05479", _FROM_DATA),
    "diffusion_bc": ControlMethod(control.DiffusionBC, "Diffusion Policy, arXiv:2303.04137", _OFFLINE),
    "diffusion_ppo": ControlMethod(
        control.DiffusionPPO, "Diffusion Policy Policy Optimization, arXiv:2409.00588", _DIFFUSION_PPO
    ),
    "expo": ControlMethod(control.EXPO, "EXPO: Stable RL with Expressive Policies, arXiv:2507.07986", _EXPO),
    "pa_rl": ControlMethod(control.PARL, "Policy Agnostic RL, arXiv:2412.06685", _PA_RL),
    "aloe": ControlMethod(control.ALOE, "ALOE: Action-Level Off-Policy Evaluation, arXiv:2602.12691", _ALOE),
}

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
_SMOKE_AGENT_LIMITS = dict(
    batch=16, capacity=128, warmup=32, exploring=64, target_every=3, epochs=2, minibatches=2, updates=2, critics=3,
    critic_rounds=2, width=16, layers=1, states=4, window=4, context=4, tuned_steps=2, samples=3, kept=2, climbs=2,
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
      variant: comma-separated words: a method, and `smoke` for a run of seconds.
      method: the one to use if the variant names none.
      agent: a subclass of that method's class, or of `control.Agent`, to take its place.
      wrappers: subclasses of `control.Wrapper` by name, to go around the agent, the innermost first.
      env: `env()` returns a new Gymnasium or gymnax environment, in place of `env.name`. It is given `env.args`.
      denoiser: for a diffusion policy, a function that returns its network `module(x, time, features)`, Linen or NNX.
        It may have the parameters `shape`, of a chunk; `features`, their number; and `rngs`, an `nnx.Rngs`.
      potential: a JAX function of one `obs`, by which rewards are shaped for training. Scores stay unshaped.
      optimizer: `optimizer(learning_rate)` returns an optax transformation, in place of AdamW.
      schedule: `schedule(learning_rate, steps)` returns an optax schedule over the run's steps.
      settings: the experiment's own defaults, by dotted key.
      tuned: further defaults by `env.name` and then by method. `settings` and any override win over them.
    """
    chosen, smoke = read_variant(variant, CONTROL, method)
    _check_parts(agent, wrappers or {}, env, optimizer, schedule)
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
            for wrapper_name, wrapper in (wrappers or {}).items():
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
    settings = CONTROL[method].settings | dict(tuned.get(method, {}))
    optional = ("recipe.agent.", *(f"model.{key}" for key in denoising.MODEL))
    return {key: value for key, value in settings.items() if key in known or not key.startswith(optional)}


def _shrunk(config: ConfigDict) -> ConfigDict:
    """The config of a smoke run."""
    changes = dict(_SMOKE)
    if not isinstance(config.optimizer.schedule, str):  # the user's own is a part of what is tried out
        del changes["optimizer.schedule"]
    if "denoiser" in config.model:
        changes |= _SMOKE_DENOISER
    for name, limit in _SMOKE_AGENT_LIMITS.items():
        if name in config.recipe.agent:
            changes[f"recipe.agent.{name}"] = min(config.recipe.agent[name], limit)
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
        eval=dict(every=10, episodes=32, max_steps=30_000, explore=False, record=False),
        checkpoint=dict(every=0, minutes=10.0, keep=2, best=True),
        log=dict(samples=4, wandb=""),
    )
