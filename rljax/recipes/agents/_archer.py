"""ArCHer: a critic of whole replies learns from replay, and the policy follows it by REINFORCE."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.collection import assembly, of_samples
from rljax.collection.turn_index import TurnIndex
from rljax.config import at_least
from rljax.data.examples import Example
from rljax.errors import require
from rljax.learners import Trainee, term
from rljax.learners.schedule import labelled, warn_of_warmup
from rljax.marks import adds
from rljax.models.packed import bucket
from rljax.recipes._offline import offline, run_of
from rljax.recipes._online import online, with_settings
from rljax.sampling import Samples
from rljax.types import HostData, Metrics, Rollouts, one_turn


def archer() -> ConfigDict:
    """ArCHer: REINFORCE on the advantages of a critic of whole replies, which learns from a replay buffer of turns.

    Each step plays some episodes, updates the critic `steps` times, and then the policy `actor_steps` times. The critic
    is a copy of the policy that reads a state and then its reply, where the paper's encoder reads each alone. It
    bootstraps where a limit cut an episode off. There is no baseline for each token, as in the authors' runs.
    """
    terms = dict(policy=term(losses.reinforce, weights=losses.sequence_sum, rowwise=True))
    settings = dict(
        gamma=0.95, steps=50, actor_steps=3, batch=256, warmup=20, capacity=100_000, polyak=0.1, rate_scale=1.0
    )
    recipe = online(
        derive=dict(advantages=from_the_critic),
        losses=terms,
        trainers=dict(second=archer_critic),
        schedule=archer_schedule,
    )
    return with_settings(recipe, critic_model=settings)


def from_the_critic(rewards: Array) -> Array:
    """The schedule puts the critic's advantage in place of the reward."""
    return rewards


def four_heads(width: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The first weights of the critic's two V heads and two Q heads, each an MLP whose output starts at zero."""
    return dict(first=rng.standard_normal((4, width, width)) * math.sqrt(2 / width), last=np.zeros((4, width)))


def estimates(hidden: Array, head: Mapping[str, Array]) -> Array:
    """A readout [..., 4]: two estimates of V, which count before a reply, and two of Q, which count after it."""
    features = jax.nn.relu(jnp.einsum("...w,jwu->...ju", hidden, head["first"]))
    return (features * head["last"]).sum(-1)


@adds(targets=2)
def _by_the_schedule() -> None:
    """Stands for the critic's collector, since `archer_schedule` makes its batches."""


class _Transition(NamedTuple):
    """One turn. A state is the tokens of the policy's context."""

    state: np.ndarray
    reply: np.ndarray
    reward: float
    next_state: np.ndarray | None  # None after a true end


class _Replay:
    """The replay buffer: every turn of some batches in which the policy replied, the oldest first."""

    def __init__(self, batches: Sequence[Rollouts]):
        self.indices = [TurnIndex.of(batch) for batch in batches]
        self.places = []  # each turn's batch, and its place in that batch's index
        for batch, index in enumerate(self.indices):
            has_reply = index.spans[:, 2] > index.spans[:, 1]
            self.places += [(batch, place) for place in np.flatnonzero(has_reply).tolist()]

    def draw(self, rng: np.random.Generator, count: int) -> list[_Transition]:
        return [self._at(*self.places[i]) for i in rng.integers(len(self.places), size=count)]

    def _at(self, batch: int, place: int) -> _Transition:
        index = self.indices[batch]
        p, g, turn = index.places[place].tolist()
        state, reply = index.tokens(place)
        goes_on = index.places[place + 1 : place + 2].tolist() == [[p, g, turn + 1]]
        next_state = index.tokens(place + 1)[0] if goes_on else None
        return _Transition(state, reply, index.batch.extras["turn_rewards"][p, g, turn], next_state)


def archer_critic(config: ConfigDict) -> ConfigDict:
    """The config of the critic's updates. Its delayed copy is the target network."""
    require(not config.staleness, "This method samples during its update, so staleness must be 0.")
    warn_of_warmup(config, "recipe.critic_model.warmup")
    at_least(config, 1, *(f"recipe.critic_model.{key}" for key in ("steps", "actor_steps", "batch", "capacity")))
    settings = config.recipe.critic_model
    recipe = offline(
        losses=dict(critic=term(losses.archer_critic, weights=losses.sequence_sum, rowwise=True)),
        collect=_by_the_schedule,
        head=four_heads,
        readouts=dict(estimates=estimates),
        score=losses.summed_logprobs,
        delay=1,
        delay_mix=settings.polyak,
    )
    return run_of(config, recipe, learning_rate=settings.rate_scale * config.optimizer.learning_rate)


def archer_schedule(
    policy: Trainee,
    second: Trainee,
    batch: Rollouts,
    step: int,
    rng: np.random.Generator,
    memory: HostData,
    recipe: ConfigDict,
) -> Metrics:
    """Adds the batch's turns to the replay buffer, and updates the critic and then the policy on turns from that."""
    settings = recipe.critic_model
    batches = [*memory.get("batches", ()), Rollouts.of(one_turn(batch.named()) | batch.named())]
    replay = _Replay(batches)
    replay.places = replay.places[-settings.capacity :]
    oldest, _ = replay.places[0]
    memory["batches"] = batches[oldest:]

    drawn = replay.draw(rng, settings.steps * settings.batch)
    replies = _replies(policy.sample(_states(drawn), draw=0))  # at once, since the policy does not change meanwhile
    history = []
    for first in range(0, len(drawn), settings.batch):
        chosen = slice(first, first + settings.batch)
        metrics = _update_critic(second, drawn[chosen], replies[chosen], settings.gamma)
        history.append(labelled("critic", metrics))

    if step > settings.warmup:
        for draw in range(1, settings.actor_steps + 1):
            metrics = _update_actor(policy, second, replay.draw(rng, settings.batch), draw)
    return metrics | {name: float(np.mean([update[name] for update in history])) for name in history[0]}


def _update_critic(
    critic: Trainee, transitions: Sequence[_Transition], fresh: Sequence[np.ndarray], gamma: float
) -> Metrics:
    """V learns the target network's Q of the `fresh` replies, and Q the reward plus its V of the next state."""
    count = len(transitions)
    now = [(each.state, reply) for each, reply in zip(transitions, fresh, strict=True)]
    later = [(each.state if each.next_state is None else each.next_state, each.reply[:0]) for each in transitions]
    found = _estimates(critic, now + later, delayed=True)
    goes_on = np.array([[each.next_state is not None] for each in transitions])
    q_targets = np.array([[each.reward] for each in transitions]) + gamma * goes_on * found[count:, :2]
    targets = np.concatenate([found[:count, 2:], q_targets], -1)[:, None].astype(np.float32)
    return critic.update(_critic_batch([(each.state, each.reply) for each in transitions]).adding(targets=targets))


def _update_actor(policy: Trainee, critic: Trainee, transitions: Sequence[_Transition], draw: int) -> Metrics:
    """REINFORCE on fresh replies. The advantage is the lesser Q less the lesser V."""
    states = _states(transitions)
    samples = policy.sample(states, draw)
    pairs = [(each.state, reply) for each, reply in zip(transitions, _replies(samples), strict=True)]
    found = _estimates(critic, pairs)
    advantages = found[:, 2:].min(-1) - found[:, :2].min(-1)
    return policy.update(of_samples(states, samples, advantages))


def _estimates(critic: Trainee, pairs: Sequence[tuple[np.ndarray, np.ndarray]], delayed: bool = False) -> np.ndarray:
    """[N, 4]: two estimates of V of each state, and two of Q of it with its reply."""
    found = critic.read(_critic_batch(pairs), "estimates", delayed=delayed)["estimates"][:, 0]
    after_replies = found[np.arange(len(pairs)), [len(reply) for _, reply in pairs]]
    return np.concatenate([found[:, 0, :2], after_replies[:, 2:]], -1)


def _states(transitions: Sequence[_Transition]) -> list[list[int]]:
    return [each.state.tolist() for each in transitions]


def _replies(samples: Samples) -> list[np.ndarray]:
    return [tokens[:length] for (tokens,), (length,) in zip(samples.tokens, samples.lengths, strict=True)]


def _critic_batch(pairs: Sequence[Sequence[np.ndarray]]) -> Rollouts:
    """The critic's batch of states with replies. An estimate is read before a token, so each reply gets one more."""
    examples = []
    for state, reply in pairs:
        estimated = np.zeros(len(reply) + 1, bool)
        estimated[[0, -1]] = True
        examples.append(Example(0, {}, state, [np.append(reply, 0)], [estimated]))
    longest = max(len(example.responses[0]) for example in examples)
    return assembly.written(examples, width=bucket(longest, 1, 4))
