"""ALOE: Action-Level Off-Policy Evaluation for Vision-Language-Action Model Post-Training, arXiv:2602.12691."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.control import advantage_weights
from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Experience, Net, Replay, Report, Seen, Transitions, Tree
from rljax.control.mazes import PointMaze
from rljax.experiments.papers.tasks import control, routes
from rljax.losses.control import squared_td_error
from rljax.recipes.control import ALOE

CHUNK = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Supervised(routes.Demonstrator):
    """A slow and noisy policy. Once it falls behind its own pace, a quick and exact one takes over the episode."""

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros(count, bool), jnp.zeros(count, bool), jnp.zeros(count, int)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        route, intervenes, time = memory
        own, route, _ = super().act(state, route, seen, key, explore)
        time = jnp.where(seen.first, 0, time + 1)
        obs = jnp.asarray(seen.obs)
        covered = jax.vmap(PointMaze(layout=routes.FORK).state_of)(obs).position[:, 0] - 0.5
        intervenes = ~seen.first & (intervenes | (covered < self.speed * time - 0.5))
        action = jnp.where(intervenes[:, None], jax.vmap(self.heading)(obs, route), own)
        return action, (route, intervenes, time), {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByReturns(ALOE):
    """Weights a chunk by its episode's return, less a value of the observation that is fitted to such returns."""

    def init(self, key: Array, returns: Array) -> AgentState:
        actor_key, value_key = jax.random.split(key)
        value = Net.of(self.mlp(1, layer_norm=self.layer_norm), value_key, self.obs)
        return {"actor": self.policy_net(actor_key), "value": value}

    def drawn(self, experience: Experience, source: Replay | None, key: Array, count: int) -> Transitions:
        batch = super().drawn(experience, source, key, count)
        returns = experience.returns(source, key, count, routes.HURRIED["env.args.max_steps"])
        return batch._replace(extras=batch.extras | {"return": returns})

    def update_critics(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        def loss(value: Net) -> tuple[Array, Report]:
            return squared_td_error(value(batch.obs)[:, 0], batch.extras["return"]).mean(), {}

        value, report = state["value"].descend(loss, experience.optimizer)
        return state | {"value": value}, {"value": report}

    def weights(self, state: AgentState, batch: Transitions, key: Array) -> Array:
        values = state["value"](batch.obs)[:, 0]
        return advantage_weights(batch.extras["return"], values, beta=self.beta, most=self.most_weight)


FLOW = routes.HURRIED | routes.DENOISER | {"model.process": "flow", "model.chunk": CHUNK}
DATA = routes.demonstrations(routes.HURRIED, 200, Supervised, speed=0.6, noise=0.3)
USES = DATA | {"needs.base.path": routes.clone(FLOW, DATA)}
SETTINGS = {
    **FLOW,
    **routes.OFF_POLICY,
    **control.rollout(rounds=120, envs=2),
    **control.agent(critics=2, samples=2),
    "optimizer.schedule": "cosine",
}

CLAIM = Claim(
    paper="ALOE",
    statement=(
        "On data from several policies, critics of action chunks that evaluate the current policy improve it more than "
        "a value fitted to whole episodes' returns."
    ),
    task=(
        "Reach the goal of a forked maze within 9 steps. The data are 200 episodes of a slow script in which a fast "
        "script intervenes, followed by 2,400 online steps."
    ),
    arms=[
        Arm("ALOE", routes.config("aloe", SETTINGS | control.agent(beta=30.0)), uses=USES),
        Arm("By returns", routes.config("aloe", SETTINGS | control.agent(beta=10.0), agent=ByReturns), uses=USES),
    ],
    figure=routes.SUCCESS,
    rule=Beats(0.05),
    methods=["control:aloe"],
    versions=6,
    note=(
        "There are no interventions during the online steps. The arms have the same flow policy and initial weights, "
        "and each uses the best of four values of beta. Both improve greatly on the cloned policy. Episodes of 9 steps "
        "leave little credit to assign, and only the returns reflect the time limit, because the critics bootstrap "
        "through it."
    ),
    shows=["train/reward/mean"],
)
