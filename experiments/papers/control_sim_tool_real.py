"""SimToolReal: An Object-Centric Policy for Zero-Shot Dexterous Tool Manipulation, arXiv:2602.16863."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm, Claim, Matches, Trial
from rljax.control import AgentState, Seen
from rljax.experiments.papers.tasks import control, rods
from rljax.types import Metrics

EPISODES = 128
PATIENCE = 16  # the clock starts again at each pose


def with_tools(trial: Trial) -> Metrics:
    """For each of the tools, the share of its poses that the trained policy reaches before one takes too long."""
    run: Any = trial.run
    agent = run.learner.agent

    @jax.jit
    def progress(learned: AgentState, task: rods.Task, key: Array) -> tuple[Array, Array]:
        def step(states: rods.State, _: None) -> tuple[rods.State, Array]:
            seen = Seen(jax.vmap(rods.observation)(states), states.time == 0, jnp.zeros(EPISODES), jnp.zeros(()))
            action, _, _ = agent.act(learned, (), seen, key, explore=False)
            return jax.vmap(rods.stepped)(states, action)[0], states.reached

        states = jax.vmap(rods.begun, (None, 0))(task, jax.random.split(key, EPISODES))
        _, reached = jax.lax.scan(step, states, length=rods.POSES * PATIENCE + 1)
        shares = reached / rods.POSES
        has_stalled = reached[PATIENCE:] == reached[:-PATIENCE]
        return jnp.where(has_stalled, shares[PATIENCE:], 1).min(0).mean(), shares[rods.STEPS].mean()

    learned = jax.tree.map(lambda array: array[0], jax.device_get(run.state.train.arrays.agent))
    metrics: dict[str, float] = {}
    for name, task in rods.TOOLS.items():
        share, early_share = progress(learned, task, jax.random.key(trial.seed))
        metrics |= {name: float(share), f"{name}_in_{rods.STEPS}_steps": float(early_share)}
    return metrics


def arm(name: str, tool: str) -> Arm:
    settings = {"steps": 5, "env.args.tool": tool, "normalize.observations": False, "eval.episodes": 32}
    settings |= control.rollout(rounds=12, envs=64, length=24) | control.agent(gamma=0.9)
    return Arm(name, control.config("ppo", settings, env=rods.Rods), measure=with_tools)


CLAIM = Claim(
    paper="SimToolReal",
    statement=(
        "One policy that was trained to move random objects to random poses does an unseen tool's task as well as a "
        "specialist trained on that tool and task."
    ),
    task="Slide a rod with a heavy head through the 8 poses of a hammer's swings, after 92,000 steps of training.",
    arms=[arm("Random rods and poses", ""), arm("Hammer specialist", "hammer")],
    figure="Fraction of the hammer's poses that are reached, with 16 steps for each",
    metric="hammer",
    rule=Matches(0.1, learns=0.7),
    versions=2,
    shows=["brush", "hammer_in_48_steps"],
    note=(
        "Two fingertips in a plane stand in for the dexterous hand, and nothing runs on a real robot. The policy is "
        "plain PPO, without the paper's memory or SAPG. The metric `brush` is for a second tool and path, which "
        "neither arm has seen. The specialist is faster, so the arms match in completion but not in speed. With 48 "
        "steps for all the poses together, the specialist leads by 0.93 to 0.72 on the search seed."
    ),
)
