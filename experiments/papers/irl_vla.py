"""IRL-VLA: Training an Vision-Language-Action Policy via Reward World Model, arXiv:2508.06571.

It is written from the paper's abstract. A point in a maze stands for the car, and its place for the cameras.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Experience, Net, Report, Tree, merge_reports, within
from rljax.control.mazes import MazeState, PointMaze
from rljax.experiments.papers.tasks import control, routes
from rljax.losses.control import squared_td_error
from rljax.recipes.control import Decisions, DiffusionPPO
from rljax.types import Metrics

WAYPOINTS = 8
HAZARD_COST = 0.2
MAZE: dict[str, Any] = {"layout": "hazards", "stride": 1.0, "max_steps": WAYPOINTS + 2}


def simulated(obs: Array, plan: Array) -> Array:
    """The simulator's score of one plan: 1 if it reaches the goal, less the cost of each hazard until then."""
    rules = PointMaze(**MAZE)

    def drive(state: MazeState, action: Array) -> tuple[MazeState, Array]:
        step = rules.step(state, action)
        return step.state, jnp.stack([step.reward, step.info["cost"]])

    _, outcomes = jax.lax.scan(drive, rules.state_of(obs), plan)
    rewards, costs = outcomes.T
    return (rewards - HAZARD_COST * costs).sum(where=rewards.cumsum() == rewards)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithRewardModel(DiffusionPPO):
    """Tunes a planner on a model's scores of its plans for recorded observations, and never plays.

    In the first `critic_rounds`, the model learns the simulator's scores of the clone's plans. It is frozen after that.

    Attributes:
      plans: how many are sampled in each round.
      imitation: the weight of the denoising loss on the demonstrations.
    """

    plans: int = within(256, 2)
    imitation: float = within(1.0, 0)

    online = False
    needs_data = True

    def init(self, key: Array, returns: Array) -> AgentState:
        policy_key, model_key = jax.random.split(key)
        model = Net.of(self.mlp(1), model_key, self.obs, jnp.zeros((1, *self.chunk_shape)))
        return super().init(policy_key, returns) | {"reward": model}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        obs_key, plans_key, update_key = jax.random.split(key, 3)
        obs = experience.sample(experience.data, obs_key, self.plans).obs
        states = self.paths(state, obs, plans_key, explore=True)
        plans = states[:, -1].clip(-1, 1)
        places = jnp.asarray(experience.plain().sample(experience.data, obs_key, self.plans).obs)  # not normalised
        true_scores = jax.vmap(simulated)(places, plans)
        model, model_report = self.fitted(state["reward"], obs, plans, true_scores, experience)
        scores = model(obs, plans)[:, 0]
        carried = jnp.ones(plans.shape[:2], bool)
        decisions = Decisions(obs, states, carried, scores - state["critic"](obs)[:, 0], scores)
        state, report = self.improve(state, decisions, experience, update_key)
        report = merge_reports(policy=report, reward=model_report)
        return state | {"reward": model}, report | {"model_score": scores, "true_score": true_scores}

    def fitted(self, model: Net, obs: Tree, plans: Array, scores: Array, experience: Experience) -> tuple[Net, Report]:
        scale = jnp.where(experience.round < self.critic_rounds, self.critic_scale, 0.0)

        def loss(model: Net) -> tuple[Array, Report]:
            return squared_td_error(model(obs, plans)[:, 0], scores).mean(), {}

        return jax.lax.scan(lambda net, _: net.descend(loss, experience.optimizer, scale), model, length=self.updates)

    def actor_loss(
        self, actor: Net, old: Net, batch: Decisions, places: Array, experience: Experience, key: Array
    ) -> tuple[Array, Report]:
        batch_key, noise_key = jax.random.split(key)
        shown = experience.chunks(experience.data, batch_key, self.batch, self.model.chunk)
        imitation = self.denoising_loss(actor, shown.obs, shown.action, noise_key).mean()
        loss, report = super().actor_loss(actor, old, batch, places, experience, key)
        return loss + self.imitation * imitation, report | {"imitation": imitation}


def true_score(metrics: Metrics) -> float:
    return metrics["eval/score"] - HAZARD_COST * metrics["eval/info/cost"] * metrics["eval/length/mean"]


PLANNING = routes.maze(**MAZE) | routes.DENOISER | {"model.chunk": WAYPOINTS}
DATA = routes.demonstrations(routes.maze(**MAZE), 200, routes.Careful, noise=0.3)
CLONE = routes.clone(PLANNING, DATA)
SETTINGS = {
    **PLANNING,
    **control.rollout(rounds=30),
    **control.agent(tuned_steps=3, batch=128, updates=4, critic_rounds=200, first_clip=0.1, clip=0.1),
    "optimizer.learning_rate": 3e-4,
}
TUNED = routes.config("diffusion_ppo", SETTINGS, agent=WithRewardModel)

CLAIM = Claim(
    paper="IRL-VLA",
    statement="PPO against a learned model of a simulator's scores improves a cloned diffusion planner's true score.",
    task="Plan 8 moves at a time around a field of hazards, from 200 episodes of a noisy script.",
    arms=[Arm("IRL-VLA", TUNED, uses=DATA | {"needs.base.path": CLONE}), CLONE],
    figure="Fraction of episodes that reach the goal, minus 0.2 for each step of an episode on a hazard",
    metric=true_score,
    rule=Beats(0.1),
    versions=5,
    note=(
        "The reward model is fitted to the simulator's scores by regression. With a tenth of the imitation weight, PPO "
        "soon exploits it: the model's score keeps rising while the true score falls."
    ),
    shows=["eval/score", "eval/info/cost"],
)
