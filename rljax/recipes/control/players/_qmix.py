"""QMIX, and VDN as its special case."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.control import td_target
from rljax.control import AgentState, Experience, Net, Report, Seen, Transitions, Tree, within
from rljax.control.networks import LinearHead, Network
from rljax.control.players import Players, monotonic_mix
from rljax.errors import unknown
from rljax.recipes.control._dqn import DQN
from rljax.recipes.control.players._networks import ILLEGAL

_MIXERS = ("monotonic", "sum")


class TeamValues(NamedTuple):
    """The values in a batch of N games."""

    utilities: Array  # [N, P, A]
    legal: Array  # [N, P, A]
    acting: Array  # [N, P]
    mixing: tuple[Array, ...]  # the last arguments of `monotonic_mix`, or none for a sum

    def greedy(self) -> Array:
        """Each player's best legal action [N, P]."""
        return jnp.where(self.legal, self.utilities, ILLEGAL).argmax(-1)

    def of(self, actions: Array) -> Array:
        """The team's value [N] of these actions [N, P]. A seat whose action is ignored adds nothing."""
        is_taken = actions[..., None] == jnp.arange(self.utilities.shape[-1])
        taken = self.utilities.sum(-1, where=is_taken & self.acting[..., None])
        return monotonic_mix(taken, *self.mixing) if self.mixing else taken.sum(-1)


class TeamNetwork(nn.Module):
    """From a game's observations to `TeamValues`. With a `width`, hypernetworks on the state make the mixer."""

    players: Players
    utility: Network
    seat_ids: bool
    width: int

    @nn.compact
    def __call__(self, obs: Tree) -> TeamValues:
        players = self.players
        seats = [players.seats(obs)] if self.seat_ids else []
        utilities = self.utility(players.views(obs), *seats)
        mixing = self._mixing(players.state_layer()(players.state(obs))) if self.width else ()
        return TeamValues(utilities, players.legal(obs), players.acting(obs), mixing)

    def _mixing(self, state: Array) -> tuple[Array, ...]:
        def two_layers(hidden: int, outputs: int) -> Array:
            features = nn.relu(nn.Dense(hidden)(state))
            return nn.Dense(outputs)(features)

        weights = two_layers(2 * self.width, self.players.count * self.width)
        weights = weights.reshape(*state.shape[:-1], self.players.count, self.width)
        biases = nn.Dense(self.width)(state)
        last_weights = two_layers(2 * self.width, self.width)
        return weights, biases, last_weights, two_layers(self.width, 1)[..., 0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class QMIX(DQN):
    """Rashid et al. 2018, "QMIX: Monotonic Value Function Factorisation for Deep Multi-Agent Reinforcement Learning",
    arXiv:1803.11485.

    It is for a team, and learns from the team's reward alone. The players share one network of utilities. That has no
    memory and is not told the last action, so it learns from single transitions rather than whole episodes; set
    `env.frames` where the past matters. The hypernetworks have two layers, and the targets are double, as in the
    paper's longer version, arXiv:2003.08839. It has Adam in place of RMSProp, and a time limit bootstraps.
    A player that has left gives the mixer 0, where the authors' PyMARL gives it the utility of doing nothing. The
    target network is copied by a count of rounds, not of episodes, and by default epsilon falls half as fast as there.

    Attributes:
      mixer: "monotonic", or "sum", which is VDN (Sunehag et al. 2017, arXiv:1706.05296).
      width: of the mixing network's hidden layer.
      seat_ids: whether the network of utilities is told each player's seat.
    """

    n_steps: int = 1
    mixer: str = "monotonic"
    width: int = within(32, 1)
    seat_ids: bool = True

    action_kinds = ("multi_discrete",)  # type: ignore[assignment]  # an index for each player

    def __post_init__(self) -> None:
        super().__post_init__()
        Players(self.spec)  # refuses what is not a game
        if self.mixer not in _MIXERS:
            raise unknown("recipe.agent.mixer", self.mixer, _MIXERS)

    @functools.cached_property
    def players(self) -> Players:
        """Reads the game's observations and actions."""
        return Players(self.spec)

    def input_layer(self) -> Callable[..., Array]:
        return self.players.view_layer()

    def init(self, key: Array, returns: Array) -> AgentState:
        utility = Network(self.input_layer(), self.torso(), LinearHead(self.players.actions))
        width = self.width if self.mixer == "monotonic" else 0
        return {"q": Net.of(TeamNetwork(self.players, utility, self.seat_ids, width), key, self.obs, target=True)}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        values = state["q"](seen.obs)
        greedy = values.greedy()
        if not explore:
            return greedy, memory, {}
        action_key, coin_key = jax.random.split(key)
        epsilon = self._epsilon_at(seen.env_steps)
        random = jax.random.categorical(action_key, jnp.where(values.legal, 0, ILLEGAL))
        return jnp.where(jax.random.uniform(coin_key, greedy.shape) < epsilon, random, greedy), memory, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        self.players.check_experience(experience)
        return super().learn(state, experience, key)

    def taken_values(self, q: Net, batch: Transitions) -> Array:
        return q(batch.obs).of(batch.action)

    def targets(self, q: Net, batch: Transitions) -> Array:
        next_values = q.target(batch.next_obs)
        selector = q(batch.next_obs) if self.double else next_values
        return td_target(batch.reward, batch.extras["discount"], next_values.of(selector.greedy()))
