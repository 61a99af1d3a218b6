"""Deep Reinforcement Learning with Double Q-learning, arXiv:1509.06461."""

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jax import Array

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import control
from rljax.types import Metrics

PAY = 0.1
GAMMA = 0.95


class Casino(control.Observed):
    """All 16 bets pay `PAY` on average, whatever is seen. So every action has the same true value."""

    size = 8

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        obs_key, luck_key = jax.random.split(key)
        return self.start(obs_key), PAY + jax.random.normal(luck_key), jnp.asarray(False)

    def action_space(self, params: object) -> spaces.Space:
        return spaces.Discrete(16)


def overestimate(trial: Trial) -> Metrics:
    _, values = rljax.runtime.metrics(trial.folder)["q"]
    return {"overestimate": values[-1] - PAY / (1 - GAMMA)}


def arm(name: str, double: bool) -> Arm:
    settings = control.agent(double=double, gamma=GAMMA, batch=64, warmup=8, exploring=1, epsilon=1.0, n_steps=1)
    settings |= control.rollout(rounds=400, envs=8) | {"optimizer.learning_rate": 1e-2}
    return Arm(name, control.config("dqn", settings, env=Casino), measure=overestimate)


CLAIM = Claim(
    paper="Double DQN",
    statement=(
        "Choosing the target's action with one network and evaluating it with another gives more accurate values than "
        "DQN's, which are too high."
    ),
    task="Bet at random on 16 noisy actions, whose true values are all 2. The largest of 16 estimates is biased.",
    arms=[arm("Double DQN", True), arm("DQN", False)],
    figure="Minus the error of the mean value, at the end of training",
    metric=lambda metrics: -abs(metrics["overestimate"]),
    rule=Beats(0.2),
    methods=["control:dqn"],
    versions=2,
    shows=["overestimate"],
    note=(
        "The paper also claims better policies. On another small task, of when to stop betting, the two methods have "
        "similar returns."
    ),
)
