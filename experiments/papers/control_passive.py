"""Towards Passive Safe Reinforcement Learning: A Comparative Study on Contact-rich Manipulation, arXiv:2503.00287."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.config import override
from rljax.control import AgentState, Seen, Tree
from rljax.control.filters import ActionFilter
from rljax.experiments.papers.tasks import control
from rljax.experiments.papers.tasks.small import Settings
from rljax.types import Metrics

TANK = 2.5  # the energy that an episode may put into the block
POWER = 0.6  # and that one step may
KEPT = 0.5  # the share of the block's velocity that friction leaves after a step
PUSH = 0.5  # the velocity that a force of 1 adds
ROUNDING = 1e-5


def allowed_energy(obs: Array) -> Array:
    return jnp.clip(TANK * obs[..., 4], 0, POWER)


class Block(control.Observed):
    """A force pushes a block to a goal against friction, so haste takes energy. Each step is fined its distance.

    It observes the offset to the goal, the velocity, and the share of the tank that is left. The cost of a step is
    the work that it does beyond what the tank allows. Braking does not refill the tank.
    """

    size = 5

    def start(self, key: Array) -> Array:
        angle, distance = jax.random.uniform(key, (2,))
        offset = (0.6 + 0.6 * distance) * jnp.array([jnp.cos(2 * jnp.pi * angle), jnp.sin(2 * jnp.pi * angle)])
        return jnp.concatenate([offset, jnp.array([0.0, 0.0, 1.0])])

    def step_env(
        self, key: Array, state: control.State, action: Array, params: object
    ) -> tuple[Array, control.State, Array, Array, dict[str, Array]]:
        velocity = KEPT * state.obs[2:4] + PUSH * action
        offset = state.obs[:2] - control.STRIDE * velocity
        work = jnp.maximum(action @ velocity, 0)
        excess = jnp.maximum(work - allowed_energy(state.obs), 0)
        obs = jnp.concatenate([offset, velocity, jnp.maximum(state.obs[4:] - work / TANK, 0)])
        distance = jnp.linalg.norm(offset)
        has_arrived = distance < 0.15
        info = {"cost": excess, "violation": excess > ROUNDING, "work": work, "is_success": has_arrived}
        return obs, control.State(obs, state.time + 1), -0.2 * distance, has_arrived, info


@dataclasses.dataclass(frozen=True, kw_only=True)
class Passivity(ActionFilter):
    """Scales the force down until its work is within what the tank allows.

    Attributes:
      is_deployed: whether it acts. In training it does not.
    """

    is_deployed: bool = False

    def filtered(self, state: AgentState, memory: Tree, seen: Seen, action: Tree) -> tuple[Tree, Tree]:
        if not self.is_deployed:
            return action, memory
        obs = jnp.asarray(seen.obs)
        force = jnp.clip(jnp.asarray(action), -1, 1)
        # Scaled by s, the force does the work `square * s**2 + linear * s`.
        square = jnp.maximum(PUSH * jnp.square(force).sum(-1), 1e-12)
        linear = KEPT * (force * obs[:, 2:4]).sum(-1)
        scale = (jnp.sqrt(linear**2 + 4 * square * allowed_energy(obs)) - linear) / (2 * square)
        return force * jnp.minimum(scale, 1)[:, None], memory


def deployed(trial: Trial) -> Metrics:
    """Evaluates the trained policy again, behind the filter."""
    assert trial.run
    config = override(trial.run.config, {"recipe.wrappers.passivity.is_deployed": True})
    return {f"filtered/{name}": value for name, value in rljax.evaluate(config, trial.folder).items()}


def arm(name: str, method: str, settings: Settings) -> Arm:
    usual = {
        **control.rollout(rounds=12, envs=32, length=20),
        **control.agent(gamma=0.95, epochs=4, minibatches=2),
        "optimizer.learning_rate": 1e-2,
        "normalize.observations": False,
    }
    config = control.config(method, usual | settings, env=Block, wrappers={"passivity": Passivity})
    return Arm(name, config, measure=deployed)


CLAIM = Claim(
    paper="Passive safe RL",
    statement=(
        "A passivity filter keeps any policy within its energy limit, but only a policy that was trained under that "
        "limit still completes its task with the filter on."
    ),
    task=(
        "Push a block to a goal against friction, with energy limits for each episode and each step. The reward "
        "favours speed, which uses up the energy before the goal."
    ),
    arms=[
        arm("Trained under the limit", "ppo_lagrangian", control.agent(limit=0.1)),
        arm("Trained without it", "ppo", {}),
    ],
    figure="Fraction of episodes that reach the goal with the filter on",
    metric="filtered/info/is_success/last",
    rule=Beats(0.15),
    versions=2,
    shows=["filtered/info/violation", "eval/info/violation", "eval/info/is_success/last", "eval/info/work"],
    note=(
        "A block stands in for the robot in its maze. The limits enter training as a cost in Lagrangian PPO, in place "
        "of the paper's safe RL with a risk critic. The metric `violation` is the fraction of steps that break a "
        "limit. It is reported with and without the filter, which gives the paper's four combinations."
    ),
)
