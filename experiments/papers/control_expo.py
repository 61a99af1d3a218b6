"""EXPO: Stable Reinforcement Learning with Expressive Policies, arXiv:2507.07986."""

import dataclasses

import jax
from jax import Array

from rljax import runtime
from rljax.advantages.control import td_target
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import AgentState, Experience, Net, Report, Transitions, Wrapper
from rljax.control.networks import Gaussian
from rljax.experiments.papers.tasks import control, routes
from rljax.recipes.control import SAC
from rljax.types import Metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLPD(SAC):
    """With no entropy in its targets, as RLPD has for sparse rewards. It would otherwise pay to stay off the goal."""

    def targets(self, state: AgentState, critic: Net, batch: Transitions, key: Array) -> Array:
        action_key, subset_key = jax.random.split(key)
        action, _ = Gaussian.from_outputs(state["actor"](batch.next_obs)).squashed(action_key)
        next_q = self.least(critic.target(batch.next_obs, action)[..., 0], subset_key)
        return td_target(batch.reward, batch.extras["discount"], next_q)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Magnified(Wrapper):
    """Multiplies the rewards, which the entropy's first weight of 1 would swamp in so short a run."""

    scale: float = 30.0

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        magnified = experience.relabelled(lambda steps: steps._replace(reward=self.scale * steps.reward))
        return super().learn(state, magnified, key)


def mean_score(trial: Trial) -> Metrics:
    """Of the evaluations after each step. Training episodes would count RLPD's exploration against it."""
    _, scores = runtime.metrics(trial.folder)["eval/score"]
    return {"mean_score": scores[1:].mean()}


WRAPPERS = {"reward": Magnified}
SINGLE = {"model.chunk": 1}
CLONE = routes.clone(routes.HURRIED | SINGLE, routes.SLOW)
SHARED = {
    **routes.HURRIED,
    **routes.OFF_POLICY,
    **control.rollout(rounds=50, envs=4),
    **control.agent(updates=1, critics=2, layer_norm=True, entropy_scale=0.5),
    "eval.every": 1,
}
EXPO = SHARED | routes.DENOISER | SINGLE | control.agent(samples=4, reach=0.3, actor_polyak=0.05)

CLAIM = Claim(
    paper="EXPO",
    statement=(
        "Editing a diffusion policy's actions and choosing the best by Q learns from fewer steps than a Gaussian "
        "actor-critic with the same prior data."
    ),
    task=f"{routes.HURRIED_TASK}, and 2,000 online steps.",
    arms=[
        Arm(
            "EXPO",
            routes.config("expo", EXPO, wrappers=WRAPPERS),
            routes.SLOW | {"needs.base.path": CLONE},
            measure=mean_score,
        ),
        Arm("RLPD", routes.config("sac", SHARED, agent=RLPD, wrappers=WRAPPERS), routes.SLOW, measure=mean_score),
    ],
    figure="Fraction of evaluation episodes that reach the goal, averaged over the run",
    metric="mean_score",
    rule=Beats(0.1),
    methods=["control:expo"],
    versions=3,
    shows=["eval/score"],
    note=(
        "EXPO starts from a policy cloned from the episodes, and RLPD from scratch, so part of the lead comes from "
        "cloning. Both have 2 critics and one update for every 4 steps, whereas the papers have 10 critics and 20 "
        "updates a step. Measured on training episodes, which count RLPD's exploration against it, EXPO leads by 0.28 "
        "on seeds 0 to 2."
    ),
)
