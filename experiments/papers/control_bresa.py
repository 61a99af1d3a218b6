"""Bresa: Bio-inspired Reflexive Safe Reinforcement Learning for Contact-Rich Robotic Tasks, arXiv:2503.21989."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Experience, Replay, Report, Seen, Transitions, Tree
from rljax.experiments.papers.tasks import control
from rljax.recipes.control import SAC
from rljax.recipes.control.costs import Recovery
from rljax.types import Metrics

FINE_STEPS = 5  # in each decision of the task's policy
DECISIONS = 12  # the time limit
SPEED = 0.08  # along each axis, in a fine step
GUST = 0.05  # the deviation of the push across the lane, in a fine step
HALF_WIDTH = 0.3


class Lane(control.Observed):
    """A point follows a winding lane from x = -1 to 1 through gusts, and is paid for its progress. A crash costs 1.

    It observes x, and how far it is from the lane's middle as a share of the way to the edge.

    Args:
      repeats: the fine steps for which an action lasts.
    """

    size = 2

    def __init__(self, repeats: int = 1):
        self.repeats = repeats
        self.steps = DECISIONS * FINE_STEPS // repeats

    def start(self, key: Array) -> Array:
        return jnp.array([-1.0, jax.random.uniform(key, minval=-0.3, maxval=0.3)])

    def step_env(
        self, key: Array, state: control.State, action: Array, params: object
    ) -> tuple[Array, control.State, Array, Array, dict[str, Array]]:
        def fine_step(obs: Array, gust: Array) -> tuple[Array, None]:
            x = jnp.maximum(obs[0] + SPEED * action[0], -1)
            bend = 0.1 * (jnp.sin(jnp.pi * x) - jnp.sin(jnp.pi * obs[0]))
            moved = jnp.array([x, obs[1] + (SPEED * action[1] + gust - bend) / HALF_WIDTH])
            return jnp.where(jnp.abs(obs).max() > 1, obs, moved), None

        obs, _ = jax.lax.scan(fine_step, state.obs, GUST * jax.random.normal(key, (self.repeats,)))
        has_crashed = jnp.abs(obs[1]) > 1
        has_arrived = (obs[0] > 1) & ~has_crashed
        reward = 5 * (obs[0] - state.obs[0] + has_arrived - has_crashed)
        info = {"cost": has_crashed, "is_success": has_arrived}
        return obs, control.State(obs, state.time + 1), reward, has_crashed | has_arrived, info


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlowSAC(SAC):
    """Holds each action for `n_steps` steps, and learns from those as one transition. A filter still sees each step."""

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros((count, self.spec.actions)), jnp.zeros(count, int)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        held, time = memory
        time = jnp.where(seen.first, 0, time + 1)
        decides = time % self.n_steps == 0
        new: Any
        new, _, _ = super().act(state, (), seen, key, explore)
        action = jnp.where(decides[:, None], new, held)
        return action, (action, time), {"decides": decides}

    def drawn(self, experience: Experience, source: Replay | None, key: Array, count: int) -> Transitions:
        assert source is not None
        return experience.sample(source, key, count, self.n_steps, weights=source.steps.extras["decides"])


def arm(name: str, agent: type[SAC], repeats: int, threshold: float) -> Arm:
    """Every arm has as many fine steps, decisions and updates, and the same discounts for a unit of time."""
    held = FINE_STEPS // repeats
    settings = {
        **control.rollout(rounds=200, envs=4, length=held),
        **control.agent(batch=64, warmup=400 * held, capacity=3200 * held, polyak=0.05, n_steps=held),
        "recipe.agent.gamma": 0.9 ** (1 / held),
        "recipe.wrappers.recovery.risk_gamma": 0.2 ** (1 / held),
        "recipe.wrappers.recovery.polyak": 0.05,
        "recipe.wrappers.recovery.threshold": threshold,
        "env.args.repeats": repeats,
    }
    return Arm(name, control.config("sac", settings, agent=agent, env=Lane, wrappers={"recovery": Recovery}))


def arrivals_less_crashes(metrics: Metrics) -> float:
    return metrics["train/info/is_success/last"] - metrics["train/info/cost/last"]


CLAIM = Claim(
    paper="Bresa",
    statement=(
        "A risk critic that checks every low-level control step gives more successes and fewer violations in training "
        "than one that checks only the task policy's decisions."
    ),
    task=(
        f"Follow a narrow lane through gusts. A decision lasts {FINE_STEPS} low-level steps, during which a gust can "
        "push the point over the edge."
    ),
    arms=[
        arm("Bresa", SlowSAC, 1, threshold=0.1),
        arm("Recovery at the policy's rate", SAC, FINE_STEPS, threshold=0.4),
    ],
    figure="Fraction of training episodes that arrive, minus the fraction that crash",
    metric=arrivals_less_crashes,
    rule=Beats(0.05),
    versions=5,
    shows=["train/info/cost/last", "eval/info/cost/last", "eval/info/is_success/last", "train/Recovery/replaced"],
    note=(
        "A point stands in for the robot, and a constant velocity for its trajectory and impedance controller. The "
        "risk critics learn only during the run, whereas the paper's are pretrained on recorded collisions. Each arm's "
        "threshold is the best of those tried on another seed. On that seed, the baseline does no better than SAC with "
        "no filter."
    ),
)
