"""The config of a control experiment, with each method's own defaults. docs/control.md describes the keys."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rljax import optimizers
from rljax.config import bind, leaves, node, override
from rljax.control.learner import BASE, EPISODES, Control
from rljax.recipes import control
from rljax.recipes._online import bound
from rljax.recipes.control._needs import cloned_policy, recording
from rljax.recipes.text_defaults import DEVICES, read_variant


class ControlMethod(NamedTuple):
    agent: type
    paper: str
    settings: dict[str, Any]  # for an environment that has none of its own


def _sized(steps: int, envs: int, length: int, rounds: int, rate: float) -> dict[str, Any]:
    sizes = {"rollout.envs": envs, "rollout.length": length, "rollout.rounds": rounds}
    return sizes | {"steps": steps, "optimizer.learning_rate": rate}


_PPO = {"model.widths": (64, 64), "model.activation": "tanh", "normalize.observations": True, "normalize.rewards": True}
_PPO |= {"optimizer.schedule": "linear", "optimizer.eps": 1e-5, "optimizer.clip_norm": 0.5}
_MEMORY = _PPO | _sized(50, 32, 32, 4, 1e-3) | {"env.name": "MemoryChain-bsuite", "model.widths": (64,)}
_MEMORY |= {"recipe.agent.entropy_coef": 0.01, "recipe.agent.epochs": 2}
_CONTINUOUS = {"env.name": "Pendulum-v1"}
_OFFLINE = _CONTINUOUS | _sized(50, 1, 1, 2000, 3e-4)
_OFFLINE |= {"optimizer.schedule": "cosine", "normalize.observations": True, "normalize.rewards": True}
_TRANSFORMER = {"optimizer.learning_rate": 1e-4, "optimizer.weight_decay": 1e-4, "optimizer.clip_norm": 0.25}

CONTROL = {
    "ppo": ControlMethod(
        control.PPO,
        "Proximal Policy Optimization Algorithms, arXiv:1707.06347",
        _PPO | _sized(61, 4, 512, 8, 3e-4) | {"recipe.agent.epochs": 10, "recipe.agent.minibatches": 32},
    ),
    "dqn": ControlMethod(
        control.DQN,
        "Deep Reinforcement Learning with Double Q-learning, arXiv:1509.06461",
        _sized(50, 10, 1, 1000, 2.5e-4) | {"model.widths": (128, 128), "optimizer.schedule": "linear"},
    ),
    "sac": ControlMethod(
        control.SAC,
        "Soft Actor-Critic Algorithms and Applications, arXiv:1812.05905",
        _CONTINUOUS | _sized(100, 1, 1, 10_000, 3e-4),
    ),
    "dsac_t": ControlMethod(
        control.DSACT,
        "Distributional Soft Actor-Critic with Three Refinements, arXiv:2310.05858",
        _CONTINUOUS | _sized(100, 1, 2, 5000, 1e-4) | {"model.widths": (256, 256, 256), "model.activation": "gelu"},
    ),
    "residual": ControlMethod(
        control.Residual,
        "Residual Off-Policy RL for Finetuning Behavior Cloning Policies, arXiv:2509.19301",
        _CONTINUOUS | _sized(20, 1, 1, 10_000, 1e-4) | {"normalize.observations": True},
    ),
    "gtrxl": ControlMethod(control.GTrXL, "Stabilizing Transformers for RL, arXiv:1910.06764", _MEMORY),
    "s5": ControlMethod(control.S5, "Structured State Space Models for In-Context RL, arXiv:2303.03982", _MEMORY),
    "bc": ControlMethod(control.BC, "ALVINN (Pomerleau, 1988)", _OFFLINE),
    "iql": ControlMethod(control.IQL, "Offline RL with Implicit Q-Learning, arXiv:2110.06169", _OFFLINE),
    "f_dvl": ControlMethod(control.FDVL, "Dual RL, arXiv:2302.08560", _OFFLINE),
    "recoil": ControlMethod(control.ReCOIL, "Dual RL, arXiv:2302.08560", _OFFLINE),
    "decision_transformer": ControlMethod(
        control.DecisionTransformer,
        "Multi-Objective Decision Transformers, arXiv:2308.16379",
        _OFFLINE | _TRANSFORMER,
    ),
}


def control_config(
    variant: str = "",
    *,
    method: str = "ppo",
    agent: type | None = None,
    potential: Callable[..., Any] | ConfigDict | None = None,
    settings: Mapping[str, Any] | None = None,
    tuned: Mapping[str, Mapping[str, Mapping[str, Any]]] | None = None,
) -> ConfigDict:
    """The config of an experiment in which small networks learn a gym environment.

    Args:
      variant: comma-separated words: a method, and `smoke` for a run of seconds.
      method: the one to use if the variant names none.
      agent: a subclass of that method's class, or of `learners.Agent`, to take its place.
      potential: a JAX function of one `obs`, by which rewards are shaped for training. Scores stay unshaped.
      settings: the experiment's own defaults, by dotted key.
      tuned: further ones by `env.name` and then by method, which `settings` and any override come before.
    """
    chosen, smoke = read_variant(variant, CONTROL, method)

    def defaults(name: str, method: str = chosen) -> ConfigDict:
        own = method == chosen
        kind = (own and agent) or CONTROL[method].agent
        config = _plain(kind, potential and bound(potential), defaults)
        changes = CONTROL[method].settings | dict((tuned or {}).get(name.split(":")[-1], {}).get(method, {}))
        known = dict(leaves(config))  # a user's own agent need not have the method's settings
        changes = {key: x for key, x in changes.items() if key in known or not key.startswith("recipe.agent.")}
        changes |= dict(settings or {}) if own else {}
        config.env.name = config.env.defaults_for = name
        config = override(config, changes | {"env.name": name})
        small = {key: min(x, _SMOKE_MOST[key]) for key, x in leaves(config) if key in _SMOKE_MOST}
        return override(config, small | _SMOKE) if smoke else config

    return defaults((settings or {}).get("env.name") or CONTROL[chosen].settings.get("env.name", "CartPole-v1"))


def _plain(agent: Any, potential: ConfigDict | None, defaults: Callable[..., ConfigDict]) -> ConfigDict:
    needs = {EPISODES: bind(recording)} if agent.needs_data else {}
    needs |= {BASE: bind(cloned_policy)} if issubclass(agent, control.Residual) else {}
    return node(
        seed=0,
        seeds=1,
        steps=50,
        init_from="",
        profile=False,
        compile_cache="auto",
        env=dict(
            name="",
            args={},
            max_steps=0,
            vector="sync",
            autoreset="same_step",
            replay=True,
            potential=potential,
            defaults=defaults,
            defaults_for="",
        ),
        model=dict(widths=(256, 256), activation="relu"),
        normalize=dict(observations=False, rewards=False),
        data=dict(path="", expert_path=""),
        needs=needs,
        recipe=dict(learner=Control, kind="control", agent=bind(agent), models={}),
        rollout=dict(envs=1, length=1, rounds=1000),
        optimizer=optimizers.DEFAULTS | dict(learning_rate=3e-4, clip_norm=0.0),
        mesh=dict(fsdp=0, tp=0),
        distributed=DEVICES["distributed"],
        eval=dict(every=10, episodes=32, max_steps=30_000, explore=False, record=False),
        checkpoint=dict(every=0, minutes=10.0, keep=2),
        log=dict(samples=4, wandb=""),
    )


_SMOKE = {"steps": 3, "model.widths": (16,), "rollout.envs": 4, "rollout.length": 4, "rollout.rounds": 4}
_SMOKE |= {"env.max_steps": 12, "optimizer.schedule": "constant", "eval.episodes": 4}
_SMOKE_MOST = {
    f"recipe.agent.{key}": most
    for key, most in dict(
        batch=16, capacity=128, warmup=32, exploring=64, target_every=3, epochs=2, minibatches=2, updates=2, critics=3,
        critic_rounds=2, width=16, layers=1, states=4, window=4, context=4,
    ).items()
}  # fmt: skip
