"""Towards Bridging the Gap between Large-Scale Pretraining and Efficient Finetuning for Humanoid Control.

arXiv:2601.21363, whose method is called LIFT.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Experience, Replay, Report, Seen, Transitions, Tree
from rljax.control.dynamics import Dynamics
from rljax.experiments.papers.tasks import control, modelled
from rljax.recipes.control.world_models import MBPO


class Physics(Dynamics):
    """The pendulum that was pretrained on, with its reward. The members learn how the new one differs."""

    def prior(self, obs: Any, action: Any) -> Tree:
        speed = jnp.clip(obs[:, 2] + 0.1 * (15 * obs[:, 1] + 6 * action[:, 0]), -8, 8)
        angle = jnp.arctan2(obs[:, 1], obs[:, 0]) + 0.1 * speed
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), speed], 1)

    def step(self, model: Any, obs: Any, action: Any, key: Array, **options: Any) -> Transitions:
        cost = jnp.arctan2(obs[:, 1], obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.004 * action[:, 0] ** 2
        return super().step(model, obs, action, key, **options)._replace(reward=-cost)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LIFT(MBPO):
    """Goes on from a run of SAC, and explores only in its model, unless `explores_for_real` is set."""

    explores_for_real: bool = False

    @property
    def dynamics(self) -> Dynamics:
        return Physics(self.spec, self.members, tuple(self.model_widths))

    def from_base(self) -> dict[str, str]:
        return {name: name for name in ("actor", "critic", "log_alpha")}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        return super().act(state, memory, seen, key, explore and self.explores_for_real)

    def imagined(self, state: AgentState, experience: Experience, key: Array) -> Replay:
        return MBPO.imagined(dataclasses.replace(self, explores_for_real=True), state, experience, key)


MANY_COPIES = control.rollout(rounds=500, envs=16) | control.agent(batch=256, capacity=100_000, warmup=1000)
PRETRAINED = Arm("Pretrained SAC", control.config("sac", modelled.PENDULUM | modelled.SAC | MANY_COPIES))
TUNING = {
    **modelled.PENDULUM,
    **modelled.SAC,
    **modelled.IMAGINING,
    **control.rollout(rounds=1, length=50),
    **control.agent(warmup=0, repeats=500, rollouts=1000),
    "steps": 2,
    "env.args.m": 2.0,
    "env.max_steps": 100,
    "eval.episodes": 128,
    "optimizer.learning_rate": 1e-3,
}


def tuning(name: str, settings: dict[str, object]) -> Arm:
    return Arm(name, control.config("mbpo", TUNING | settings, agent=LIFT), uses={"needs.base.path": PRETRAINED})


CLAIM = Claim(
    paper="Humanoid pretrain-finetune",
    statement=(
        "A pretrained SAC agent adapts to new dynamics in fewer steps if it acts without noise and explores only "
        "inside a model, made of known physics and a learned residual, than if it continues as SAC."
    ),
    task="Swing up a pendulum with twice the mass of the one used in pretraining, from one episode of 100 steps.",
    arms=[
        tuning("LIFT", control.agent(model_updates=200, model_scale=3.0)),
        tuning("SAC", modelled.WITHOUT_MODEL | control.agent(explores_for_real=True)),
    ],
    figure="The return over 100 steps",
    rule=Beats(15.0),
    versions=2,
    shows=["start/score"],
    note=(
        "A pendulum stands in for the humanoid. The model has the old pendulum's equations and reward, and is not "
        "pretrained. Both arms make 10 updates for each step. With 300 steps, they do equally well."
    ),
)
