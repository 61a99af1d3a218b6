"""Residual Off-Policy RL for Finetuning Behavior Cloning Policies, arXiv:2509.19301."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import AgentState, Report, Seen, Tree
from rljax.experiments.papers.tasks import control


@dataclasses.dataclass(frozen=True, kw_only=True)
class Askew(control.Scripted):
    """Heads for a place beside the goal."""

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        place, goal = jnp.split(jnp.asarray(seen.obs), 2, -1)
        return self.towards(goal + 0.13 - place, key, explore), memory, {}


SPARSE = {"env.args.radius": 0.15}
DATA = {"data.path": control.recording(Askew, control.Reach, 100, SPARSE)}
CLONE = Arm("Clone", control.config("bc", SPARSE | control.OFFLINE, env=control.Reach), uses=DATA)
SETTINGS = {
    **SPARSE,
    **control.OFF_POLICY,
    **control.rollout(rounds=300, envs=2),
    **control.agent(gamma=0.9, updates=1, critics=2, critic_rounds=500, reach=0.5, noise=0.2, actor_scale=0.1),
}
RESIDUAL = control.config("residual", SETTINGS, env=control.Reach)

CLAIM = Claim(
    paper="Residual off-policy finetuning",
    statement="From success rewards alone, a small learned correction raises a frozen cloned policy's success rate.",
    task=(
        "Bring a point to a goal, from 100 episodes of a script that aims slightly off the goal, and 6,000 online "
        "steps."
    ),
    arms=[Arm("Clone and residual", RESIDUAL, uses=DATA | {"needs.base.path": CLONE}), CLONE],
    figure="Fraction of episodes that succeed",
    rule=Beats(0.1),
    methods=["control:residual"],
    note=(
        "As in the paper, the baseline is the cloned policy, which gets no online steps. A script stands in for human "
        "demonstrations."
    ),
)
