"""Free from Bellman Completeness: Trajectory Stitching via Model-based Return-conditioned Supervised Learning.

arXiv:2310.19308.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import Agent, AgentState, Experience, Net, Report, Seen, Tree
from rljax.control.dynamics import Dynamics
from rljax.control.networks import Categorical
from rljax.experiments.papers.tasks import control

STAY, RIGHT, UP, DOWN = range(4)
MOVES = 0.25 * np.array([[0, 0], [1, 0], [0, 1], [0, -1]])
LENGTH = 16
# Both scripts pass the middle, which is three moves to the right. The goal is three more.
DETOUR = [UP] * 3 + [RIGHT] * 3 + [DOWN] * 3 + [RIGHT] * 3 + [STAY] * 4
HALFWAY = [RIGHT] * 3 + [STAY] * 13


class Plain(control.Observed):
    """A point moves on a plane, and each step pays more the nearer it is to a goal."""

    steps = LENGTH
    size = 2

    def start(self, key: Array) -> Array:
        return jnp.array([-0.75, 0.0]) + 0.02 * jax.random.normal(key, (2,))

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        place = obs + jnp.asarray(MOVES)[action]
        return place, jnp.exp(-3 * jnp.linalg.norm(place - jnp.array([0.75, 0.0]))), jnp.array(False)

    def action_space(self, params: object) -> spaces.Space:
        return spaces.Discrete(len(MOVES))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoScripts(control.Scripted):
    """Half of the episodes reach the goal by a detour. The others go straight to the middle, and stay there."""

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros(count, int)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        time = jnp.where(seen.first, 0, memory + 1)
        return jnp.array([DETOUR, HALFWAY])[jnp.arange(len(time)) % 2, time], time, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MBRCSL(Agent):
    """Rolls a clone out in a model, and learns a return-conditioned policy from the episodes that beat the data's best.

    A round makes `updates` of the model and the clone, imagines new episodes, and makes as many of the policy.
    """

    updates: int = 100
    batch: int = 64
    rollouts: int = 1024

    online = False
    needs_data = True

    @property
    def dynamics(self) -> Dynamics:
        return Dynamics(self.spec, members=2, widths=tuple(self.model.widths))

    def init(self, key: Array, returns: Array) -> AgentState:
        model_key, clone_key, policy_key = jax.random.split(key, 3)
        return {
            "dynamics": self.dynamics.init(model_key),
            "clone": Net.of(self.mlp(self.spec.actions, gain=0.01), clone_key, self.obs),
            "policy": Net.of(self.mlp(self.spec.actions, gain=0.01), policy_key, self.obs, jnp.zeros(1)),
            "best": returns[1],
            "aim": returns[1],
        }

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros(count)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        to_go = jnp.where(seen.first, state["aim"], memory - seen.reward)
        return state["policy"](seen.obs, to_go / LENGTH).argmax(-1), to_go, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        fit_key, start_key, rollout_key, rows_key = jax.random.split(key, 4)

        def imitate(net: Net, action: Any, *inputs: Any, counts: Any = 1.0) -> tuple[Net, Report]:
            def loss(net: Net) -> tuple[Array, Report]:
                return -(counts * Categorical(net(*inputs)).logprob(action)).mean(), {}

            return net.descend(loss, experience.optimizer)

        def fit(before: tuple[Any, Net], key: Array) -> tuple[tuple[Any, Net], None]:
            batch = experience.sample(experience.data, key, self.batch)
            model, _ = self.dynamics.update(before[0], batch, experience.optimizer)
            clone, _ = imitate(before[1], batch.action, batch.obs)
            return (model, clone), None

        before = (state["dynamics"], state["clone"])
        (model, clone), _ = jax.lax.scan(fit, before, jax.random.split(fit_key, self.updates))
        assert experience.data is not None
        is_start = experience.data.steps.extras["time"] == 0
        starts = experience.sample(experience.data, start_key, self.rollouts, weights=is_start).obs
        steps = self.dynamics.rollout(
            model, starts, lambda obs, _, key: Categorical(clone(obs)).sample(key), rollout_key, LENGTH
        )
        to_go = jax.lax.cumsum(steps.reward, reverse=True)
        is_kept = to_go[0] > state["best"]

        def improve(policy: Net, episodes: Array) -> tuple[Net, Report]:
            obs, action, aims = jax.tree.map(lambda array: array[:, episodes], (steps.obs, steps.action, to_go))
            return imitate(policy, action, obs, aims / LENGTH, counts=is_kept[episodes])

        episodes = jax.random.choice(rows_key, self.rollouts, (self.updates, self.batch // LENGTH), p=is_kept + 1e-9)
        policy, report = jax.lax.scan(improve, state["policy"], episodes)
        state = state | {"dynamics": model, "clone": clone, "policy": policy, "aim": to_go[0].max()}
        return state, report | {"kept": is_kept, "aim": state["aim"]}


DATA = {"data.path": control.recording(TwoScripts, Plain, 100, {})}
RAW = {"normalize.observations": False, "normalize.rewards": False, "eval.episodes": 64}
TRANSFORMER = control.rollout(rounds=200) | control.agent(width=32, layers=1, context=2, horizon=LENGTH, batch=32)

CLAIM = Claim(
    paper="MBRCSL",
    statement=(
        "Rolling out a cloned policy in a learned model lets a return-conditioned policy stitch episodes together, "
        "which the decision transformer cannot do."
    ),
    task="Reach a goal quickly, from episodes that either get there by a detour, or go straight but stop halfway.",
    arms=[
        Arm("MBRCSL", control.config("bc", RAW | control.rollout(rounds=2), agent=MBRCSL, env=Plain), uses=DATA),
        Arm("Decision transformer", control.config("decision_transformer", RAW | TRANSFORMER, env=Plain), uses=DATA),
    ],
    figure="The return, which is about 5.7 for the detour and 11 for the straight way",
    rule=Beats(1.0),
    note=(
        "A point with four moves stands in for the paper's maze, so the cloned policy is categorical and not a "
        "diffusion model. The paper's three stages alternate here. Each arm's policy gets 2,000 updates. The "
        "transformer is conditioned on the detour's return, which is the best in the data."
    ),
)
