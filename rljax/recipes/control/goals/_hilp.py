"""Foundation policies with Hilbert representations."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control import AgentState, ArraySpec, Experience, Net, Report, Seen, Transitions, Tree, merge_reports, within
from rljax.control.goals import achieved_goal, action_free_value_loss, desired_goal, with_goal
from rljax.control.keys import spare_key
from rljax.control.networks import Ensemble, InputLayer, LinearHead, Network
from rljax.recipes.control._iql import IQL
from rljax.recipes.control.goals._gcbc import ValuingGoals


def _length(vectors: Array) -> Array:
    """The lengths [...] of vectors [..., D], with a finite gradient at 0."""
    return jnp.sqrt(jnp.maximum(jnp.square(vectors).sum(-1), 1e-6))


def _with_direction(obs: Tree, direction: Array) -> Tree:
    return {**cast(Mapping[str, Array], obs), "desired_goal": direction}


@dataclasses.dataclass(frozen=True, kw_only=True)
class HILP(ValuingGoals, IQL):
    """Park et al. 2024, "Foundation Policies with Hilbert Representations", arXiv:2402.15567.

    It learns an embedding in which a distance is the number of steps between two states. IQL learns to move along any
    direction of it, and is never shown a goal. To reach one, the agent takes the direction towards it.

    The embedding reads the achieved goal, where the paper's reads the whole state. It has neither the paper's planning
    of midpoints nor its regression of a direction from rewards.

    Attributes:
      embedding_size: the dimensions of the embedding.
      embedding_expectile: of the targets of its distances. `expectile` is that of the policy's IQL.
    """

    embedding_size: int = within(32, 1)
    embedding_expectile: float = within(0.95, 0, 1)
    current_goals: float = dataclasses.field(default=0.0, init=False)  # a state's distance from itself is always 0
    random_goals: float = 0.375
    expectile: float = 0.9
    beta: float = 10.0
    layer_norm: bool = True

    # IQL's networks read a direction where the observation has the desired goal.

    def input_layer(self) -> Callable[..., Array]:
        arrays = {**cast(dict, self.spec.observation), "desired_goal": ArraySpec((self.embedding_size,))}
        return InputLayer(tuple(jax.tree.leaves(arrays)))

    @property
    def obs(self) -> Tree:
        return _with_direction(super().obs, jnp.zeros((1, self.embedding_size)))

    def init(self, key: Array, returns: Array) -> AgentState:
        goal = cast(dict, self.spec.observation)["achieved_goal"]
        network = Network(InputLayer((goal,)), self.torso(self.layer_norm), LinearHead(self.embedding_size))
        embedding_key = spare_key(key)
        embedding = Net.of(Ensemble(network, 2), embedding_key, achieved_goal(self.obs), target=True)
        return super().init(key, returns) | {"embedding": embedding}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        offset = state["embedding"](desired_goal(seen.obs))[0] - state["embedding"](achieved_goal(seen.obs))[0]
        obs = _with_direction(seen.obs, offset / _length(offset)[:, None])
        return super().act(state, memory, seen._replace(obs=obs), key, explore)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        embedding_key, direction_key, policy_key = jax.random.split(key, 3)
        embedding, embedding_report = self._update_embedding(state["embedding"], experience, embedding_key)
        unscaled = dataclasses.replace(experience, scales=dataclasses.replace(experience.scales, returns=None))
        directed = unscaled.relabelled(functools.partial(self._directed, state["embedding"], direction_key))
        state, policy_report = super().learn(state, directed, policy_key)
        return state | {"embedding": embedding}, merge_reports(embedding=embedding_report, policy=policy_report)

    def _directed(self, embedding: Net, key: Array, steps: Transitions) -> Transitions:
        """Gives each transition a random direction, and pays it for how far it has moved that way."""
        direction = jax.random.normal(key, (*steps.reward.shape, self.embedding_size))
        direction /= _length(direction)[..., None]
        moved = embedding(achieved_goal(steps.next_obs))[0] - embedding(achieved_goal(steps.obs))[0]
        return steps._replace(
            obs=_with_direction(steps.obs, direction),
            next_obs=_with_direction(steps.next_obs, direction),
            reward=(moved * direction).sum(-1),
            terminated=jnp.zeros_like(steps.terminated),
        )

    def _update_embedding(self, embedding: Net, experience: Experience, key: Array) -> tuple[Net, Report]:
        batch_key, goal_key = jax.random.split(key)
        futures = self.futures(experience, batch_key, self.batch)
        steps = futures.steps
        goals, ahead = self.value_goals(futures, goal_key)
        goals = desired_goal(with_goal(steps.obs, goals))  # in every frame

        def values(embedding: Net, obs: Tree) -> Array:
            return -_length(embedding(achieved_goal(obs)) - embedding(goals))

        delayed = values(embedding.target, steps.obs)
        next_delayed = values(embedding.target, steps.next_obs)

        def loss(embedding: Net) -> tuple[Array, Report]:
            own = values(embedding, steps.obs)
            losses = action_free_value_loss(
                own, delayed, next_delayed, ahead == 0, gamma=self.gamma, expectile=self.embedding_expectile
            )
            return losses.mean(), {"distance": -own.mean()}

        embedding, report = embedding.descend(loss, experience.optimizer)
        return embedding.followed(self.polyak), report
