"""Vision-Language Models are Zero-Shot Reward Models for Reinforcement Learning, arXiv:2310.12921."""

import dataclasses
import os
from typing import Any
from unittest import mock

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnax.environments.classic_control import cartpole
from jax import Array

from rljax.claims import Arm, Claim, Matches, Trial
from rljax.control import Transitions
from rljax.control.vision_rewards import vlm_rm
from rljax.experiments.papers.tasks import control, pictured
from rljax.types import Metrics

GOAL = "pole vertically upright on top of the cart"
BASELINE = "pole and cart"
ANGLES = np.linspace(-np.pi, np.pi, 48, endpoint=False)
UPRIGHT = np.radians(12)  # where CartPole's episodes would end
STEPS = 100


class EndlessPole(cartpole.CartPole):
    """CartPole without its early ending, which would give the task away. It pays for the share of steps upright."""

    @property
    def default_params(self) -> cartpole.EnvParams:
        return cartpole.EnvParams(theta_threshold_radians=np.inf, x_threshold=np.inf, max_steps_in_episode=STEPS)

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple[Array, Any, Array, Array, dict]:
        _, state, _, terminated, _ = super().step_env(key, state, action, params)
        state = state.replace(theta=(state.theta + np.pi) % (2 * np.pi) - np.pi)
        return self.get_obs(state), state, (jnp.abs(state.theta) < UPRIGHT) / STEPS, terminated, {}


def pictures() -> np.ndarray:
    """Gymnasium's picture of each of `ANGLES`, with the cart in the middle."""
    drawn = []
    no_devices = mock.patch.dict(os.environ, SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")  # for pygame
    with no_devices, gymnasium.make("CartPole-v1", render_mode="rgb_array") as env:
        env.reset(seed=0)
        for angle in ANGLES:
            env.unwrapped.set_wrapper_attr("state", np.array([0, 0, angle, 0]))
            drawn.append(env.render())
    return np.array(drawn)


def score_angles(trial: Trial) -> Metrics:
    frames, (goal, baseline) = pictured.embed(pictures(), [GOAL, BASELINE], trial.smoke)
    pictured.save(trial, frames=frames, goal=goal, baseline=baseline)
    return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoalSentence(pictured.Prepared):
    alpha: float = 0.5

    def reward(self, model: Any, steps: Transitions) -> Array:
        scores = vlm_rm(**model, alpha=self.alpha)
        # They differ by a small share of their mean. With episodes of one length, a shift changes no best policy.
        scores = (scores - scores.mean()) / scores.std()
        return jnp.interp(jnp.asarray(steps.next_obs)[..., 2], ANGLES, scores, period=2 * np.pi)


SETTINGS = control.rollout(rounds=12, envs=32, length=50) | control.agent(gamma=0.98, epochs=4, minibatches=4)
FROM_SENTENCE = control.config("ppo", SETTINGS, env=EndlessPole, wrappers={"reward": GoalSentence})
SCORES = pictured.preparing("Scores of angles", score_angles)

CLAIM = Claim(
    paper="VLM-RMs",
    statement=(
        "A pretrained model's similarity between an image and one sentence teaches a task as well as the true reward "
        "does."
    ),
    task=f'Balance CartPole\'s pole for 100 steps, with no early ending. The sentence is "{GOAL}".',
    arms=[
        Arm("VLM-RM", FROM_SENTENCE, uses={pictured.FOLDER: SCORES}),
        Arm("The true reward", control.config("ppo", SETTINGS, env=EndlessPole)),
    ],
    figure="Fraction of steps on which the pole is within 12 degrees of upright",
    rule=Matches(0.1, learns=0.8),
    shows=["start/score"],
    note=(
        "SigLIP stands in for CLIP, and PPO for DQN. SigLIP scores 48 pole angles once, with the cart in the middle, "
        "and the reward is interpolated between them. That reward is highest at a lean of 15 degrees, and is also high "
        "for a pole that hangs down. Two seeds balance the pole. On the third, the model's reward rises while the true "
        "reward falls."
    ),
)
