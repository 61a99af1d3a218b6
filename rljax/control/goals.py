"""Goals in the observation, and learning from goals that an episode reached by the way. See docs/control-goals.md.

As in Gymnasium-Robotics, such an observation is a dict. Its "desired_goal" is what the agent is asked for, and its
"achieved_goal" is the goal that the present state fulfils. No other entry may show the desired goal.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import cast

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from rljax.control.agent import AgentState, Replaying, Wrapper, layers_of, within
from rljax.control.net import Report
from rljax.control.replay import Experience, Replay
from rljax.control.rows import where_rows
from rljax.control.specs import GoalRules, Spec, has_goals
from rljax.errors import UsageError, require, unknown
from rljax.types import Transitions, Tree

__all__ = [
    "Futures",
    "GoalRules",
    "Hindsight",
    "achieved_goal",
    "action_free_value_loss",
    "desired_goal",
    "rules_of",
    "with_goal",
    "without_goal",
]

_STRATEGIES = ("future", "final")


def rules_of(spec: Spec, user: str) -> GoalRules:
    """The environment's rules for goals. If it has none, a `UsageError` says that `user` needs them."""
    require(
        has_goals(spec.observation),
        f"{user} needs observations that are a Dict with an achieved_goal and a desired_goal, which are arrays of one "
        "shape. For point_maze, set env.args.observation=goals.",
    )
    if spec.goals is None:
        raise UsageError(
            f"{user} needs an environment with the methods compute_reward and compute_terminated, whose goals are a "
            "Box. It may be gymnax's or Gymnasium's, but not a vector environment."
        )
    return spec.goals


def achieved_goal(obs: Tree) -> Array:
    """The goals that observations fulfil."""
    return cast(Mapping[str, Array], obs)["achieved_goal"]


def desired_goal(obs: Tree) -> Array:
    """The goals that observations ask for."""
    return cast(Mapping[str, Array], obs)["desired_goal"]


def with_goal(obs: Tree, goal: Array) -> Tree:
    """The same observations [N, ...], each asking for its `goal` [N, *shape] at every step and in every frame."""
    old = desired_goal(obs)
    goal = jnp.expand_dims(goal, range(1, 1 + old.ndim - goal.ndim))
    return {**cast(Mapping[str, Array], obs), "desired_goal": jnp.broadcast_to(goal, old.shape).astype(old.dtype)}


def without_goal(obs: Tree) -> Tree:
    """The observations with zeros for the desired goal, for a network that is told in another way where to go."""
    return with_goal(obs, jnp.zeros_like(desired_goal(obs)))


def action_free_value_loss(
    values: ArrayLike,
    delayed: ArrayLike,
    next_delayed: ArrayLike,
    at_goal: ArrayLike,
    *,
    gamma: float,
    expectile: float,
) -> Array:
    """The loss by which K values of a state and a goal learn, without a critic, that each step to the goal costs 1.

    Park et al. 2023, "HIQL", arXiv:2307.11949. It is an expectile of the one-step target, so it is optimistic about
    chance as well as about actions. As in the authors' code, the target networks decide on which side a step counts.

    Args:
      values: [K, N]. Only this gets a gradient.
      delayed: [K, N], the target networks' values of the same states.
      next_delayed: [K, N], their values of the next states.
      at_goal: [N], whether the state is the goal, whose value is 0.
      gamma: the discount.
      expectile: 0.5 gives the values of the data's policy, and nearer to 1 gives nearer to the best.

    Returns:
      [N], summed over the K values.

    >>> action_free_value_loss([[0.0]], [[-4.0]], [[-2.0]], [False], gamma=0.5, expectile=0.75).tolist()
    [3.0]
    """
    values = jnp.asarray(values, jnp.float32)
    delayed = jnp.asarray(delayed, jnp.float32)
    next_delayed = jnp.asarray(next_delayed, jnp.float32)
    chex.assert_equal_shape([values, delayed, next_delayed])
    targets = jax.lax.stop_gradient(jnp.where(jnp.asarray(at_goal), 0.0, gamma * next_delayed - 1))
    weights = jnp.where(targets.min(0) >= delayed.mean(0), expectile, 1 - expectile)
    return weights * jnp.square(targets - values).sum(0)


@dataclasses.dataclass(frozen=True)
class Futures:
    """N recorded transitions with the rest of their episodes, from which an offline method draws goals.

    All that it hands out is normalised. A goal is named by how many steps `ahead` of a transition's `obs` it lies.
    It is that state's "achieved_goal", where HIQL's and OGBench's code take the whole observation.

    Attributes:
      steps: [N], as `Experience.sample` gives them.
      left: [N], how many states follow each `obs` in its episode, which is at least 1.
      experience: that they were drawn from.
      rules: the environment's.
    """

    steps: Transitions
    left: Array
    experience: Experience
    rules: GoalRules

    @classmethod
    def drawn(cls, experience: Experience, rules: GoalRules, key: Array, count: int) -> "Futures":
        """Draws `count` transitions from the recorded episodes."""
        steps = experience.sample(experience.data, key, count)
        return cls(steps, cast(Replay, experience.data).steps_left(steps.extras["slot"]) + 1, experience, rules)

    def obs(self, ahead: Array) -> Tree:
        """The observations so many steps [N] ahead, from 0 to `left`."""
        steps = cast(Replay, self.experience.data).at(self.steps.extras["slot"], jnp.maximum(ahead - 1, 0))
        return self.experience.scales.of_obs(where_rows(ahead == 0, steps.obs, steps.next_obs))

    def goal(self, ahead: Array) -> Array:
        """The goals [N, *shape] that those observations fulfil."""
        return self.rules.newest(achieved_goal(self.obs(ahead)))

    def uniform(self, key: Array) -> Array:
        """Draws steps ahead [N], uniformly from 1 to `left`."""
        return jax.random.randint(key, self.left.shape, 1, self.left + 1)

    def geometric(self, key: Array, gamma: float) -> Array:
        """Draws steps ahead [N], going on from 1 with the chance `gamma`, but no further than `left`."""
        ahead = jnp.ceil(jax.random.exponential(key, self.left.shape) / jnp.log(1 / jnp.float32(gamma)))
        return ahead.clip(1, self.left).astype(int)

    def mixed(self, key: Array, ahead: Array, *, current: float = 0.0, random: float = 0.0) -> tuple[Array, Array]:
        """The goals so far `ahead`, but for a share that are the `current` state's, and a share from `random` states.

        Returns the goals [N, *shape], and how far ahead each lies [N]: 0 if it is current, `left` + 1 if it is random.
        """
        draw = jax.random.uniform(key, ahead.shape)
        is_random = draw >= 1 - random
        ahead = jnp.where(draw < current, 0, ahead)
        # The transitions were drawn independently, so each one's neighbour is a random state.
        others = jnp.roll(self.rules.newest(achieved_goal(self.steps.next_obs)), 1, 0)
        return where_rows(is_random, others, self.goal(ahead)), jnp.where(is_random, self.left + 1, ahead)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hindsight(Wrapper):
    """Andrychowicz et al. 2017, "Hindsight Experience Replay", arXiv:1707.01495.

    It gives transitions goals that their episodes went on to achieve, with the rewards and the endings that the
    environment computes for those. It goes around any agent that has a replay buffer, or that learns offline.

    The paper stores relabelled copies. This relabels each batch as it is drawn, as OpenAI's Baselines do, so an
    episode under way is used as far as it has got. The steps of an n-step target, or of a chunk, share one goal.
    A transition that keeps its goal keeps its recorded reward, which Baselines compute anew. The agent's targets are
    not clipped to the range of possible returns, as they are in Baselines' DDPG.

    To give numbers of a step's `info` to `compute_reward`, name them in the `info_keys` of a subclass.

    Attributes:
      share: of the transitions that get a new goal. The paper's 4 copies for each original make 0.8.
      strategy: "future" takes the goal from any later state of the episode, and "final" from its last.
    """

    share: float = within(0.8, 0, 1)
    strategy: str = "future"

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        if self.strategy not in _STRATEGIES:
            raise unknown("strategy of Hindsight", self.strategy, _STRATEGIES)
        method = layers_of(self)[-1]
        name = type(method).__name__
        require(
            isinstance(method, Replaying) or not method.online,
            f"Hindsight relabels what is drawn from a replay buffer or from recorded episodes, and {name} learns only "
            "from its latest steps. Use a method such as sac, td3 or dqn.",
        )
        require(
            not getattr(method, "reads_returns", False),
            f"{name} reads the returns of recorded episodes, which Hindsight does not compute for a new goal.",
        )
        require(not getattr(method, "draws_goals", False), f"{name} draws its own goals, so it needs no Hindsight.")
        goals = jnp.zeros((1, *self._rules.shape))
        for rule in (self._rules.reward, self._rules.terminated):  # tracing refuses those that cannot work
            jax.eval_shape(rule, goals, goals, dict.fromkeys(self.info_keys, jnp.zeros(1)))

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        state, report = super().learn(state, experience.rewritten(functools.partial(self._rewrite, experience)), key)
        fresh = experience.raw_fresh
        if fresh is None:
            return state, report
        # Above 0, the environment pays for something that its `compute_reward` leaves out.
        errors = jnp.abs(experience.shaped(fresh._replace(reward=self._reward(fresh))).reward - fresh.reward)
        return state, report | {"Hindsight/reward_error": jnp.where(fresh.valid, errors, 0)}

    def goals(self, source: Replay, slots: Array, key: Array) -> Array:
        """New goals [N, *shape] for the transitions in `slots` [N]. Override it for a strategy of your own."""
        ahead = source.steps_left(slots)
        if self.strategy == "future":
            ahead = jax.random.randint(key, slots.shape, 0, ahead + 1)
        return self._rules.newest(achieved_goal(source.at(slots, ahead).next_obs))

    def _rewrite(self, experience: Experience, source: Replay, steps: Transitions, key: Array) -> Transitions:
        goal_key, choice_key = jax.random.split(key)
        slots = steps.extras["slot"][:, 0]
        towards = experience.shaped(self._towards(steps, self.goals(source, slots, goal_key)))
        is_chosen = jax.random.bernoulli(choice_key, self.share, slots.shape)
        steps = where_rows(is_chosen, towards, steps)
        return steps._replace(extras={name: values for name, values in steps.extras.items() if name != "to_go"})

    def _towards(self, steps: Transitions, goals: Array) -> Transitions:
        """The windows [count, length] as they would have gone, had each asked for its one of `goals`."""
        new = steps._replace(obs=with_goal(steps.obs, goals), next_obs=with_goal(steps.next_obs, goals))
        # An end that the old goal does not explain, such as a crash, is an end for every goal. After one that it does
        # explain, the episode would have gone on, and so the step bootstraps as at a time limit.
        both = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), steps, new)  # a call to the host is slow
        at_old_goal, at_new_goal = jnp.split(self._terminated(both), 2)
        terminated = at_new_goal | (steps.terminated & ~at_old_goal)
        new = new._replace(reward=self._reward(new), terminated=terminated, truncated=steps.ended & ~terminated)
        return new._replace(valid=steps.valid & (new.ended.cumsum(1) == new.ended))

    def _reward(self, steps: Transitions) -> Array:
        return self._rules.reward(*self._arguments(steps)).reshape(steps.reward.shape)

    def _terminated(self, steps: Transitions) -> Array:
        return self._rules.terminated(*self._arguments(steps)).reshape(steps.reward.shape)

    def _arguments(self, steps: Transitions) -> tuple[Array, Array, dict[str, Array]]:
        """What the environment's rules take, for transitions with two leading axes."""
        achieved = self._rules.newest(achieved_goal(steps.next_obs), 2).reshape(-1, *self._rules.shape)
        desired = self._rules.newest(desired_goal(steps.next_obs), 2).reshape(-1, *self._rules.shape)
        return achieved, desired, {name: steps.info[name].ravel() for name in self.info_keys}

    @property
    def _rules(self) -> GoalRules:
        return rules_of(self.spec, "Hindsight")
