"""Lipschitzness Is All You Need To Tame Off-policy Generative Adversarial Imitation Learning, arXiv:2006.16785."""

import dataclasses

import jax.numpy as jnp
from jax import Array

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Report, Seen, Tree
from rljax.experiments.papers.tasks import control
from rljax.recipes.control.rewards import GAIL


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reacher(control.Scripted):
    """Heads for the goal of `Reach`."""

    noise: float = 0.1

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        place, goal = jnp.split(jnp.asarray(seen.obs), 2, -1)
        return self.towards(goal - place, key, explore), memory, {}


SPACE = {"env.args.dimensions": 4}
EXPERT = control.recording(Reacher, control.Reach, 20, SPACE)
SETTINGS = {
    **SPACE,
    **control.rollout(rounds=300, envs=8),
    **control.agent(gamma=0.9, batch=64, warmup=1000, capacity=24_000, polyak=0.02),
    **control.agent(data_share=0.0),  # only the discriminator sees the expert's episodes
}


def arm(name: str, penalty: float) -> Arm:
    wrappers = {"gail": rljax.bind(GAIL, penalty=penalty, batch=64)}
    return Arm(name, control.config("sac", SETTINGS, env=control.Reach, wrappers=wrappers), uses={"data.path": EXPERT})


CLAIM = Claim(
    paper="Lipschitz off-policy GAIL",
    statement="Off-policy GAIL imitates far better when a gradient penalty keeps its reward smooth.",
    task=(
        "Move a point to a goal in 4 dimensions, in 24,000 steps, from 20 expert episodes and no rewards. Random play "
        "never resembles the expert's, so a discriminator can separate the two perfectly."
    ),
    arms=[arm("With the penalty", 10.0), arm("Without", 0.0)],
    figure="Return: minus the distance summed over 20 steps; standing still gives -31.",
    rule=Beats(3.0),
    versions=3,
    shows=["train/GAIL/accuracy"],
    note=(
        "The expert is a script, and SAC stands in for the paper's deterministic actor-critic. The paper's optional "
        "shrinking of rewards is not tested. The gain depends on the task: on Pendulum, both arms swing the pendulum "
        "up."
    ),
)
