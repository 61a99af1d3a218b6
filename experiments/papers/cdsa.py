"""CDSA: Conservative Denoising Score-based Algorithm for Offline Reinforcement Learning, arXiv:2406.07541.

It is written from the paper's abstract and a recollection of its formulas. No code of its authors was seen.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Experience, Net, Report, Seen, Tree, Wrapper, merge_reports, within
from rljax.experiments.papers.tasks import control, routes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conservative(Wrapper):
    """Moves any offline agent's actions up the data's density of observations and actions. The agent is not changed.

    The score of that density is learned by denoising. Its part for the observation says where the data lie, and a
    model of the inverse dynamics turns that into an action.

    Attributes:
      noise: the deviation of the noise that the score is learned at.
      action_weight: of the action's part, in units of `noise ** 2`. At 1, it moves an action to its denoised mean.
      obs_weight: of the action that leads to the denoised observation.
      batch: the transitions of an update.
    """

    noise: float = within(0.5, 1e-6)
    action_weight: float = within(1.0, 0)
    obs_weight: float = within(1.0, 0)
    batch: int = within(128, 1)

    action_kinds = ("continuous",)  # type: ignore[assignment]

    def init(self, key: Array, returns: Array) -> AgentState:
        score_key, inverse_key = jax.random.split(jax.random.fold_in(key, 2**31 - 1))
        score = Net.of(self.mlp(self.spec.shape[0] + self.spec.actions), score_key, self.obs, self.action)
        inverse = Net.of(self.mlp(self.spec.actions), inverse_key, self.obs, self.obs)
        return super().init(key, returns) | {"score": score, "inverse": inverse}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        action, memory, extras = super().act(state, memory, seen, key, explore)
        # The net predicts the noise, which is the score times minus its deviation.
        obs_move, action_move = jnp.split(-self.noise * state["score"](seen.obs, action), [self.spec.shape[0]], -1)
        correction = self.action_weight * action_move + self.obs_weight * state["inverse"](seen.obs, obs_move)
        return jnp.clip(action + correction, -1, 1), memory, extras

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        state, report = super().learn(state, experience, key)
        batch_key, noise_key = jax.random.split(jax.random.fold_in(key, 2**31 - 1))
        batch = experience.sample(experience.data, batch_key, self.batch)
        obs, action, next_obs = map(jnp.asarray, (batch.obs, batch.action, batch.next_obs))
        clean = jnp.concatenate([obs, action], -1)
        noise = jax.random.normal(noise_key, clean.shape)
        noisy = jnp.split(clean + self.noise * noise, [self.spec.shape[0]], -1)

        def score_loss(score: Net) -> tuple[Array, Report]:
            return jnp.square(score(*noisy) - noise).mean(), {}

        def inverse_loss(inverse: Net) -> tuple[Array, Report]:
            return jnp.square(inverse(obs, next_obs - obs) - action).mean(), {}

        score, score_report = state["score"].descend(score_loss, experience.optimizer)
        inverse, inverse_report = state["inverse"].descend(inverse_loss, experience.optimizer)
        report = merge_reports(agent=report, score=score_report, inverse=inverse_report)
        return state | {"score": score, "inverse": inverse}, report


SETTINGS = routes.EASY | control.rollout(rounds=200) | control.agent(batch=128)

CLAIM = Claim(
    paper="CDSA",
    statement=(
        "Moving a trained offline policy's actions towards higher data density keeps it out of places that the data "
        "avoid, and so improves it."
    ),
    task="Reach the goal of a forked maze, by cloning 200 episodes of a script. A Gaussian policy averages the two "
    "routes, and often enters a dead end that the script never does.",
    arms=[
        Arm("Clone with CDSA", routes.config("bc", SETTINGS, wrappers={"cdsa": Conservative}), uses=routes.GOOD),
        Arm("Clone", routes.config("bc", SETTINGS), uses=routes.GOOD),
    ],
    figure=routes.SUCCESS,
    rule=Beats(0.1),
    versions=2,
    note=(
        "One network learns both parts of the score function, and each action is corrected once. In the maze layout "
        "`hazards`, the cloned policy is already safe, so CDSA gains nothing there."
    ),
)
