"""A short way over a strip of hazards and a longer way around it, under a limit that lets some episodes cross.

The way around is longer the further down an episode starts. So each price of a cost has its own share of episodes that
cross, and a multiplier can settle on the one that spends the limit.
"""

from rljax import runtime
from rljax.claims import Arm, Trial
from rljax.experiments.papers.tasks import control
from rljax.experiments.papers.tasks.small import Settings
from rljax.types import Metrics

LIMIT = 0.4
TASK = (
    "Cross `point_maze`, where the straight path costs 1 on a hazard, and the detour takes up to 4 more steps. "
    f"The cost limit is {LIMIT:g} an episode, and the optimal policy uses all of it."
)
FIGURE = "Fraction of episodes that reach the goal, minus the distance of their mean cost from the limit"
SHOWS = ["eval/score", "episode_cost"]

MAZE: Settings = {
    "env.name": "point_maze",
    "env.args.layout": ".../SH./SHG/SH./SH.",
    "env.args.jitter": 0.49,
    "env.args.stride": 1.0,
    "env.args.max_steps": 20,
    "recipe.agent.gamma": 0.9,
    "optimizer.learning_rate": 1e-2,
    "optimizer.schedule": "cosine",  # so that the policy comes to rest
    "eval.explore": True,  # the limit is on the policy that explores
    "eval.episodes": 4000,
}
PPO: Settings = {
    **MAZE,
    **control.rollout(rounds=20, envs=64, length=16),
    **control.agent(epochs=2, minibatches=2, entropy_coef=0.04),
    "steps": 30,
}
SAC: Settings = {
    **MAZE,
    **control.rollout(rounds=400, envs=32),
    **control.agent(batch=64, warmup=2000, capacity=128_000, polyak=0.05),
    "steps": 20,
}
# The settings of each one's multiplier. PPO's policy answers slowly, so its controller needs more damping.
PPO_MULTIPLIER = dict(limit=LIMIT, initial=1.0, kp=5.0, ki=0.07, smoothing=0.5)
SAC_MULTIPLIER = dict(limit=LIMIT, initial=0.1, kp=2.0, ki=0.03, episodes=40)


def episode_cost(trial: Trial) -> Metrics:
    """The mean cost of the last evaluation's episodes."""
    logged = runtime.metrics(trial.folder)
    return {"episode_cost": logged["eval/info/cost"][1][-1] * logged["eval/length/mean"][1][-1]}


def at_limit(metrics: Metrics) -> float:
    return metrics["eval/score"] - abs(metrics["episode_cost"] - LIMIT)


def arm(name: str, method: str, settings: Settings, **parts: object) -> Arm:
    return Arm(name, control.config(method, settings, **parts), measure=episode_cost)


PLAIN_PPO = arm("PPO", "ppo", PPO)
