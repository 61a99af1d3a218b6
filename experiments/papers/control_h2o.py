"""When to Trust Your Simulator: Dynamics-Aware Hybrid Offline-and-Online Reinforcement Learning, arXiv:2206.13464."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Report, Seen, Tree
from rljax.experiments.papers.tasks import control
from rljax.experiments.papers.tasks.small import Settings


class Miswired(control.Reach):
    """`Reach`, whose second motor's effect is multiplied by `gain` in the right half of the space. Reality has 1."""

    def __init__(self, gain: float = 1.0):
        super().__init__()
        self.gain = gain

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        return super().move(key, obs, action.at[1].multiply(jnp.where(obs[0] > 0, self.gain, 1)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unsteady(control.Scripted):
    """Heads for the goal, with much noise."""

    noise: float = 1.0

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        place, goal = jnp.split(jnp.asarray(seen.obs), 2, -1)
        return self.towards(goal - place, key, explore), memory, {}


REAL = {"data.path": control.recording(Unsteady, Miswired, 50, {})}
SETTINGS = {
    "env.args.gain": -1.0,
    "eval.args.gain": 1.0,
    **control.OFF_POLICY,
    **control.rollout(rounds=300, envs=2),
    **control.agent(gamma=0.9),
}


def arm(name: str, method: str, settings: Settings, uses: dict[str, Arm]) -> Arm:
    return Arm(name, control.config(method, SETTINGS | settings, env=Miswired), uses=uses)


CLAIM = Claim(
    paper="H2O",
    statement=(
        "Given real episodes and an inaccurate simulator, weighting each simulated step by how real it looks gives a "
        "better real-world policy than simply mixing the two, or than using the simulator alone."
    ),
    task="Move a point to a goal, from 50 real episodes and 6,000 steps in a simulator that reverses one motor in half "
    "of the space.",
    arms=[
        arm("H2O", "h2o", control.agent(input_noise=0.03, samples=4), REAL),
        arm("SAC on both", "sac", {}, REAL),
        arm("SAC in the simulator", "sac", {}, {}),
    ],
    figure="The return in reality, which is minus the distance summed over 20 steps",
    rule=Beats(0.5),
    methods=["control:h2o"],
    versions=3,
    note=(
        "As in the paper, reality is another simulation. A script stands in for the policy that recorded the real "
        "episodes. Learning from the real episodes alone is not compared. On the search seed, H2O does little or no "
        "better than mixing when the simulator only adds wind or lacks a wall."
    ),
)
