"""The general settings of the control methods, for an environment that has no tuned ones."""

from typing import NamedTuple

from rljax.control import Agent, Wrapper

Settings = dict[str, object]  # by dotted key


class ControlMethod(NamedTuple):
    agent: type[Agent]
    paper: str
    settings: Settings  # for an environment that has no tuned ones


class ControlWrapper(NamedTuple):
    wrapper: type[Wrapper]
    paper: str


def sized(*, steps: int, envs: int, length: int, rounds: int, rate: float) -> Settings:
    return {
        "steps": steps,
        "rollout.envs": envs,
        "rollout.length": length,
        "rollout.rounds": rounds,
        "optimizer.learning_rate": rate,
    }


NORMALIZED: Settings = {"normalize.observations": True, "normalize.rewards": True}
CONTINUOUS: Settings = {"env.name": "Pendulum-v1"}
ON_POLICY: Settings = {
    **NORMALIZED,
    "model.widths": (64, 64),
    "model.activation": "tanh",
    "optimizer.schedule": "linear",
    "optimizer.eps": 1e-5,
    "optimizer.clip_norm": 0.5,
}
PPO: Settings = {
    **ON_POLICY,
    **sized(steps=61, envs=4, length=512, rounds=8, rate=3e-4),
    "recipe.agent.epochs": 10,
    "recipe.agent.minibatches": 32,
}
MEMORY: Settings = {
    **ON_POLICY,
    **sized(steps=50, envs=32, length=32, rounds=4, rate=1e-3),
    "env.name": "MemoryChain-bsuite",
    "model.widths": (64,),
    "recipe.agent.entropy_coef": 0.01,
    "recipe.agent.epochs": 2,
}
DQN: Settings = {
    **sized(steps=50, envs=10, length=1, rounds=1000, rate=2.5e-4),
    "model.widths": (128, 128),
    "optimizer.schedule": "linear",
}
SAC: Settings = {**CONTINUOUS, **sized(steps=100, envs=1, length=1, rounds=10_000, rate=3e-4)}
DSAC_T: Settings = {
    **CONTINUOUS,
    **sized(steps=100, envs=1, length=2, rounds=5000, rate=1e-4),
    "model.widths": (256, 256, 256),
    "model.activation": "gelu",
}
RESIDUAL: Settings = {
    **CONTINUOUS,
    **sized(steps=20, envs=1, length=1, rounds=10_000, rate=1e-4),
    "normalize.observations": True,
}
OFFLINE: Settings = {
    **CONTINUOUS,
    **NORMALIZED,
    **sized(steps=50, envs=1, length=1, rounds=2000, rate=3e-4),
    "optimizer.schedule": "cosine",
}
TRANSFORMER: Settings = {
    **OFFLINE,
    "optimizer.learning_rate": 1e-4,
    "optimizer.weight_decay": 1e-4,
    "optimizer.clip_norm": 0.25,
}
DIFFUSION_PPO: Settings = {
    **CONTINUOUS,
    **NORMALIZED,
    **sized(steps=50, envs=40, length=256, rounds=4, rate=1e-4),
}
FROM_DATA: Settings = {
    **CONTINUOUS,
    **sized(steps=50, envs=1, length=1, rounds=2000, rate=3e-4),
    "normalize.observations": True,
}
EXPO: Settings = {**FROM_DATA, "model.chunk": 1, "model.denoising_steps": 10}
PA_RL: Settings = {**FROM_DATA, "model.chunk": 1, "model.denoising_steps": 5}
ALOE: Settings = {**FROM_DATA, "model.process": "flow", "model.denoising_steps": 10}
