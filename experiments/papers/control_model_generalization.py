"""The Benefits of Model-Based Generalization in Reinforcement Learning, arXiv:2211.02222."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import Transitions
from rljax.control.dynamics import Dynamics, DynamicsState
from rljax.experiments.papers.tasks import control
from rljax.recipes.control.world_models import Dyna

PIPES = 6
ENDS = np.cumsum(np.arange(1, PIPES + 1)) - 1
MOUTHS = ENDS - np.arange(PIPES)


class PanFlute(control.Observed):
    """The paper's task. An action sends a puff down one of the pipes, whose lengths are 1, 2, 3 and so on.

    A step pays 1 if a puff is at the end of every pipe. Only one order of actions does that, and at times chance does.
    """

    steps = 100
    size = int(ENDS[-1]) + 1

    def start(self, key: Array) -> Array:
        return jnp.zeros(self.size)

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        cells = jnp.roll(obs, 1).at[MOUTHS].set(jax.nn.one_hot(action, PIPES))
        by_chance = jax.random.bernoulli(key, 1 / PIPES**2).astype(float)
        return cells.at[ENDS].max(by_chance), obs[ENDS].prod(), jnp.array(False)

    def action_space(self, params: object) -> spaces.Space:
        return spaces.Discrete(PIPES)


class Bits(Dynamics):
    """A model that is fitted by least squares, and whose observations are rounded to 0 or 1."""

    def log_likelihood(self, model: DynamicsState, steps: Transitions) -> Array:
        means: Any = super().step(model, steps.obs, steps.action, jax.random.key(0), noise=False)
        return -jnp.square(means.next_obs - steps.next_obs).sum(1) - jnp.square(means.reward - steps.reward)

    def step(self, *inputs: Any, **options: Any) -> Transitions:
        options["noise"] = False
        steps = super().step(*inputs, **options)
        return steps._replace(next_obs=(jnp.asarray(steps.next_obs) > 0.5).astype(float))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BitDyna(Dyna):
    model_updates: int = 100
    model_batch: int = 64
    model_scale: float = 10.0
    members: int = 1
    rollouts: int = 1000
    rollout_length: int = 10
    real_share: float = 0.0

    @property
    def dynamics(self) -> Dynamics:
        return Bits(self.spec, self.members, (64,))


SETTINGS = {
    **control.rollout(rounds=4, length=50),
    **control.agent(gamma=0.9, n_steps=1, updates=200, batch=128, target_every=1, warmup=200, capacity=2000),
    **control.agent(exploring=1000, epsilon=0.3),
    "model.widths": (64,),
    "optimizer.learning_rate": 1e-3,  # so that the search reaches 3e-4, which suited replay best with 5 pipes
    "eval.episodes": 64,
}

CLAIM = Claim(
    paper="Model-based generalization",
    statement=(
        "When the state consists of independent factors, DQN learns more from a learned model's transitions than from "
        "replaying the real ones, at equal steps and updates."
    ),
    task=(
        "The paper's pan flute with 6 pipes, in 2,000 steps. Random play finds the only rewarded sequence once in "
        "46,656 tries."
    ),
    arms=[
        Arm("Model", control.config("dqn", SETTINGS, env=PanFlute, wrappers={"dyna": BitDyna})),
        Arm("Replay", control.config("dqn", SETTINGS, env=PanFlute)),
    ],
    figure="The return over 100 steps, which is 3 by chance and about 18 at best",
    rule=Beats(3.0),
    versions=2,
    note=(
        "The model's means are rounded, whereas the paper's model samples a Bernoulli for each cell. DQN explores with "
        "random actions, and not with a softmax. Only one size is reported, so the gap's growth with the number of "
        "pipes is not tested. The result depends on the set-up: with 5 pipes and a Gaussian model trained at DQN's "
        "learning rate, replay does better."
    ),
)
