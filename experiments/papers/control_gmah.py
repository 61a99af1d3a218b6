"""Subgoal-based Hierarchical Reinforcement Learning for Multi-Agent Collaboration, arXiv:2408.11416."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.claims import Arm, Beats, Claim
from rljax.control import ActionSpec, AgentState, Experience, Net, Report, Seen, Spec, Transitions, Tree
from rljax.control.networks import LinearHead, Network
from rljax.control.specs import ActionPart
from rljax.experiments.papers.tasks import control, games
from rljax.experiments.papers.tasks.small import Settings
from rljax.losses.control import squared_td_error
from rljax.recipes.control.players import QMIX

SIDE = 6
MOVES = ((0, 0), (0, 1), (0, -1), (1, 0), (-1, 0))
SUBGOALS = 3  # to stand on the first piece of trash, on the second, or on the station


class Trash(games.Game):
    """Two players bring two pieces of trash to a station, each one at a time. A delivery pays the team 1.

    The board's rows are the cells of the players, the trash and the station; then which pieces are still lying; and
    then who is carrying one.
    """

    actions = len(MOVES)
    max_steps = 20

    def start(self, key: Array) -> Array:
        return jnp.concatenate([jax.random.randint(key, (5, 2), 0, SIDE), jnp.array([[1, 1], [0, 0]])])

    def move(self, key: Array, board: Array, actions: Array) -> tuple[Array, Array, Array]:
        cells = jnp.clip(board[:2] + jnp.array(MOVES)[actions], 0, SIDE - 1)
        is_on = (cells[:, None] == board[2:5]).all(-1)
        lying, carrying = board[5:] > 0
        delivers = carrying & is_on[:, 2]
        carrying &= ~delivers
        for seat, piece in np.ndindex(2, 2):
            takes = is_on[seat, piece] & lying[piece] & ~carrying[seat]
            lying &= ~(takes & (np.arange(2) == piece))
            carrying |= takes & (np.arange(2) == seat)
        board = jnp.concatenate([cells, board[2:5], jnp.stack([lying, carrying])])
        return board, jnp.full(2, delivers.sum()), ~(lying.any() | carrying.any())

    def view(self, board: Array, seat: int) -> Array:
        """The offsets to the three places and to the partner, which pieces are lying, and who is carrying."""
        offsets = (board[np.array([2, 3, 4, 1 - seat])] - board[seat]) / 2
        return jnp.concatenate([offsets.ravel(), board[5], board[6, np.array([seat, 1 - seat])]])


def offsets_of(views: Array) -> Array:
    """[..., SUBGOALS, 2], from a player to the place of each subgoal."""
    return views[..., : 2 * SUBGOALS].reshape(*views.shape[:-1], SUBGOALS, 2)


def reached(views: Array) -> Array:
    """[..., SUBGOALS], true for the places on which a player stands."""
    return (offsets_of(views) == 0).all(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GMAH(QMIX):
    """An upper QMIX gives each player a subgoal, and a lower policy, which all share, is paid for reaching it.

    A player gets a new subgoal when it has reached the last, after `interval` steps, or when the task's state has
    changed. The upper level is trained as QMIX on a game whose only legal action, until then, is the present subgoal.

    Attributes:
      interval: the most steps that a subgoal lasts.
      lower_gamma: the lower policy's discount.
    """

    interval: int = 8
    lower_gamma: float = 0.8

    @functools.cached_property
    def upper(self) -> QMIX:
        parts = tuple(ActionPart(np.array(0), np.array(SUBGOALS - 1)) for _ in range(self.players.count))
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(QMIX) if field.kw_only}
        return QMIX(Spec(self.spec.observation, ActionSpec.of(parts)), self.model, **settings)

    def init(self, key: Array, returns: Array) -> AgentState:
        upper_key, lower_key = jax.random.split(key)
        # It gives values [..., P, SUBGOALS, moves].
        network = Network(offsets_of, self.torso(), LinearHead(len(MOVES), gain=0.1))
        lower = Net.of(network, lower_key, self.players.views(self.obs), target=True)
        return {"upper": self.upper.init(upper_key, returns), "lower": lower}

    def first_memory(self, count: int) -> Tree:
        zeros = jnp.zeros((count, self.players.count), int)
        views: Any = self.players.views(self.obs)
        return {"subgoal": zeros, "age": zeros}, views.repeat(count, 0)

    def is_due(self, pursuit: Report, before: Array, views: Array) -> Array:
        """[..., P], whether a player needs a new subgoal after a step from the views `before` to `views`."""
        has_arrived = jnp.take_along_axis(reached(views), pursuit["subgoal"][..., None], -1)[..., 0]
        has_changed = (before[..., -4:] != views[..., -4:]).any(-1)
        return has_arrived | has_changed | (pursuit["age"] >= self.interval)

    def for_upper(self, obs: Any, subgoal: Array, is_due: Array) -> Tree:
        legal = is_due[..., None] | (subgoal[..., None] == jnp.arange(SUBGOALS))
        return obs | {"legal": tuple(jnp.unstack(legal, axis=-2))}

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        pursuit, before = memory
        upper_key, move_key, coin_key = jax.random.split(key, 3)
        views: Any = self.players.views(seen.obs)
        is_due = seen.first[:, None] | self.is_due(pursuit, before, views)
        upper_seen = seen._replace(obs=self.for_upper(seen.obs, pursuit["subgoal"], is_due))
        subgoal: Any
        subgoal, _, _ = self.upper.act(state["upper"], (), upper_seen, upper_key, explore)
        best = state["lower"](views).argmax(-1)
        action = jnp.take_along_axis(best, subgoal[..., None], -1)[..., 0]
        if explore:
            random = jax.random.randint(move_key, action.shape, 0, len(MOVES))
            action = jnp.where(jax.random.bernoulli(coin_key, 0.2, action.shape), random, action)
        pursuit = {"subgoal": subgoal, "age": jnp.where(is_due, 0, pursuit["age"]) + 1}
        return action, (pursuit, views), pursuit

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        upper_key, lower_key = jax.random.split(key)

        def of_subgoals(steps: Transitions) -> Transitions:
            subgoal = steps.extras["subgoal"]
            before: Any = self.players.views(steps.obs)
            views: Any = self.players.views(steps.next_obs)
            is_due = self.is_due(steps.extras, before, views)
            return steps._replace(action=subgoal, next_obs=self.for_upper(steps.next_obs, subgoal, is_due))

        upper, report = self.upper.learn(state["upper"], experience.relabelled(of_subgoals), upper_key)

        # Each step teaches the lower policy about every subgoal.
        batch = experience.sample(experience.replay, lower_key, self.batch)
        next_views: Any = self.players.views(batch.next_obs)
        next_values = state["lower"].target(next_views).max(-1)
        targets = jnp.where(reached(next_views), 1.0, self.lower_gamma * next_values)
        is_taken = jax.nn.one_hot(batch.action, len(MOVES))[..., None, :]

        def loss(lower: Net) -> tuple[Array, Report]:
            values = (lower(self.players.views(batch.obs)) * is_taken).sum(-1)
            return squared_td_error(values.ravel(), targets.ravel()).mean(), {}

        lower, lower_report = state["lower"].descend(loss, experience.optimizer)
        lower = lower.followed((experience.round + 1) % self.target_every == 0)
        return {"upper": upper, "lower": lower}, report | {"losses/lower": lower_report["loss"]}


SETTINGS: Settings = {
    **control.rollout(rounds=200, envs=32),
    **control.agent(gamma=0.9, warmup=512, exploring=30_000, target_every=40, width=8, n_steps=3, capacity=64_000),
}

CLAIM = Claim(
    paper="GMAH",
    statement=(
        "With sparse rewards, a team that mixes the values of subgoals, which a low-level policy reaches, learns "
        "sooner than a team that mixes the values of single moves."
    ),
    task=(
        "Two players bring two pieces of trash to a station, on a new 6 by 6 grid in each 20-step episode. Only a "
        "delivery is rewarded."
    ),
    arms=[
        Arm("GMAH", control.config("qmix", SETTINGS, agent=GMAH, env=Trash)),
        Arm("QMIX", control.config("qmix", SETTINGS, env=Trash)),
    ],
    figure="Pieces delivered, out of 2",
    rule=Beats(0.3),
    versions=2,
    note=(
        "As in the paper, GMAH is given the subgoals and the test for reaching one, and QMIX is not. The low-level "
        "policy observes only the offset to its subgoal, and learns by Q-learning together with the high-level policy; "
        "the authors pretrain it with PPO. A change in which items are on the floor or carried stands in for the "
        "paper's learned test for a changed state. The mixer's files in the authors' repository are empty. In these "
        "64,000 steps, QMIX does no better than random play."
    ),
)
