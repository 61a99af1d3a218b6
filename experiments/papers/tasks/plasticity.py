"""DQN from randomly shifted pictures, whose replay ratio may rise when its share of active units has settled."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm
from rljax.control import AgentState, ArraySpec, Experience, Net, Report, Seen, Tree
from rljax.control.networks import InputLayer
from rljax.experiments.papers.tasks import control
from rljax.losses.control import squared_td_error
from rljax.recipes.control import DQN


def framed(pictures: Array, margin: int = 1) -> Array:
    """Pictures [N, H, W] in a blank frame, so that a shift loses nothing: Catch's paddle is on the very edge."""
    return jnp.pad(pictures, ((0, 0), (margin, margin), (margin, margin)))


def shifted(pictures: Array, key: Array) -> Array:
    """As `framed`, with each picture moved at random by up to a pixel along each axis."""
    count, height, width = pictures.shape
    corners = jax.random.randint(key, (count, 2), 0, 3)

    def crop(picture: Array, corner: Array) -> Array:
        return jax.lax.dynamic_slice(picture, corner, (height + 2, width + 2))

    return jax.vmap(crop)(framed(pictures, 2), corners)


def active_share(q: Net, pictures: Array) -> Array:
    """The share of an MLP's hidden ReLUs whose output is above 0, over a batch."""
    features = pictures.reshape(len(pictures), -1)
    active = []
    for layer in range(len(q.params) // 2 - 1):
        features = jax.nn.relu(features @ q.params[f"Dense_{layer}/kernel"] + q.params[f"Dense_{layer}/bias"])
        active.append(features > 0)
    return jnp.concatenate(active, 1).mean()


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveRR(DQN):
    """Ma et al. 2024, "Revisiting Plasticity in Visual Reinforcement Learning", on DQN in place of DrQ-v2.

    It makes `updates` in each round, until the share of active units has changed by at most `gap` from one check to the
    next. From then on it makes `later_updates`. A check takes the mean over all rounds since the last, where the
    authors' takes that over one episode.

    Attributes:
      check_every: the rounds between checks.
      polyak: the share of the way that the target network moves after each update.
    """

    later_updates: int = 16
    check_every: int = 25
    gap: float = 0.005
    polyak: float = 0.02
    target_every: int = dataclasses.field(default=1, init=False)  # not a setting here

    def input_layer(self) -> Callable[..., Array]:
        return InputLayer((ArraySpec(tuple(side + 2 for side in self.spec.shape)),))

    def init(self, key: Array, returns: Array) -> AgentState:
        return {
            "q": Net.of(self.mlp(self.spec.actions), key, framed(jnp.asarray(self.obs)), target=True),
            "shares": jnp.zeros(self.check_every),
            "last": jnp.array(math.inf, float),
            "rounds": jnp.zeros((), int),
            "settled": jnp.array(False),
        }

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        return super().act(state, memory, seen._replace(obs=framed(jnp.asarray(seen.obs))), key, explore)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        def update(number: Array, carried: tuple[Net, Report]) -> tuple[Net, Report]:
            q, _ = carried
            batch_key, obs_key, next_key = jax.random.split(jax.random.fold_in(key, number), 3)
            batch: Any = self.sample(experience, batch_key)
            batch = batch._replace(obs=shifted(batch.obs, obs_key), next_obs=shifted(batch.next_obs, next_key))
            targets = self.targets(q, batch)

            def loss(q: Net) -> tuple[Array, Report]:
                values = (q(batch.obs) * self.spec.action.as_vector(batch.action)).sum(-1)
                return squared_td_error(values, targets).mean(), {}

            active = active_share(q, batch.obs)
            q, report = q.descend(loss, experience.optimizer)
            return q.followed(self.polyak), {"loss": report["loss"], "active": active}

        updates = jnp.where(state["settled"], self.later_updates, self.updates)
        blank = {"loss": jnp.zeros(()), "active": jnp.zeros(())}
        q, report = jax.lax.fori_loop(0, updates, update, (state["q"], blank))
        return self.watching(state, report["active"]) | {"q": q}, report | {"updates": updates}

    def watching(self, state: AgentState, active: Array) -> AgentState:
        """The state after a round with this share of active units."""
        shares = state["shares"].at[state["rounds"] % self.check_every].set(active)
        rounds = state["rounds"] + 1
        is_check = rounds % self.check_every == 0
        settled = state["settled"] | (is_check & (jnp.abs(shares.mean() - state["last"]) <= self.gap))
        last = jnp.where(is_check, shares.mean(), state["last"])
        return state | {"shares": shares, "last": last, "rounds": rounds, "settled": settled}


ENVS = 8
TASK = "bsuite's Catch from randomly shifted 10 by 10 images, in 4,000 steps."
FIGURE = "The return, which is 1 for a catch and -1 for a miss"
SHOWS = ("train/updates", "train/active", "train/reward/mean")


def arm(name: str, first: float, later: float) -> Arm:
    """An arm with these updates for each step, before and after the share has settled."""
    settings = {"env.name": "Catch-bsuite", "env.args.columns": 10, "model.widths": (64, 64)}
    settings |= control.rollout(rounds=50, envs=ENVS) | {"optimizer.schedule": "constant"}
    settings |= control.agent(updates=round(first * ENVS), later_updates=round(later * ENVS))
    settings |= control.agent(gamma=0.9, batch=32, warmup=200, exploring=2000, capacity=4000)
    return Arm(name, control.config("dqn", settings | {"optimizer.learning_rate": 1e-3}, agent=AdaptiveRR))


ADAPTIVE = arm("Adaptive", 0.5, 2)
