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
from rljax.collection import assembly
from rljax.collection.episode import TurnIndex, one_turn
from rljax.config import at_least
from rljax.data.examples import Example
from rljax.errors import require
from rljax.learners import Task, term, text
from rljax.learners.paired import Paired, named
from rljax.marks import adds
from rljax.models.packed import bucket
from rljax.recipes._offline import offline, run_of, summed_logprobs
from rljax.recipes._online import online, with_learner
from rljax.sampling import Samples
from rljax.types import Memory, Metrics, Rollouts, State

_REPLAY = "replay"  # its part of the state


def archer() -> ConfigDict:
    """Each step plays some episodes, updates the critic `steps` times, and then the policy `actor_steps` times.

    The critic is a copy of the policy that reads a state and then its reply, where the paper's encoder reads each
    alone. It bootstraps where a limit cut an episode off. There is no baseline for each token, as in the authors' runs.
    """
    terms = dict(policy=term(losses.reinforce, weights=losses.sequence_sum, rowwise=True))
    own = dict(gamma=0.95, steps=50, actor_steps=3, batch=256, warmup=20, capacity=100_000, polyak=0.1, rate_scale=1.0)
    return with_learner(online(derive=dict(advantages=from_the_critic), losses=terms), Archer, critic_model=own)


def from_the_critic(rewards: Array) -> Array:
    """The learner puts the critic's advantage in place of the reward."""
    return rewards


def four_heads(width: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    return dict(first=rng.standard_normal((4, width, width)) * math.sqrt(2 / width), last=np.zeros((4, width)))


def estimates(hidden: Array, head: Mapping[str, Array]) -> Array:
    """[..., 4]: two of V, which count before a reply, and two of Q, which count after it."""
    return (jax.nn.relu(jnp.einsum("...w,jwu->...ju", hidden, head["first"])) * head["last"]).sum(-1)


def critic_error(estimates: Array, targets: Array) -> Array:
    """`targets` [P, G, 4] has those of V and those of Q."""
    first = (jnp.arange(estimates.shape[2]) == 0)[:, None]
    counted = first == (jnp.arange(4) < 2)
    return jnp.square(estimates - targets[:, :, None]).sum(-1, where=counted)


@adds(targets=2)
def _by_the_learner() -> None:
    """Stands for the critic's collector, since `Archer` makes its batches."""


class _Transition(NamedTuple):
    state: np.ndarray
    reply: np.ndarray
    reward: float
    next_state: np.ndarray | None  # None after a true end


class _Replay:
    """The turns of some batches."""

    def __init__(self, batches: Sequence[Rollouts]):
        self.indices = list(map(TurnIndex.of, batches))
        self.places = [
            (b, i) for b, x in enumerate(self.indices) for i in np.flatnonzero(x.spans[:, 2] > x.spans[:, 1])
        ]

    def draw(self, rng: np.random.Generator, count: int) -> list[_Transition]:
        return [self._at(*self.places[i]) for i in rng.integers(len(self.places), size=count)]

    def _at(self, b: int, i: int) -> _Transition:
        index = self.indices[b]
        p, g, turn = index.places[i].tolist()
        goes_on = index.places[i + 1 : i + 2].tolist() == [[p, g, turn + 1]]
        reward = index.batch.extras["turn_rewards"][p, g, turn]
        return _Transition(*index.tokens(i), reward, index.tokens(i + 1)[0] if goes_on else None)


class Archer(Paired):
    def second_config(self, config: ConfigDict) -> ConfigDict:
        require(not config.staleness, "This method samples during its update, so staleness must be 0.")
        self.warn_of_warmup("recipe.critic_model.warmup")
        at_least(config, 1, *(f"recipe.critic_model.{key}" for key in ("steps", "actor_steps", "batch", "capacity")))
        own = config.recipe.critic_model
        terms = dict(critic=term(critic_error, weights=losses.sequence_sum, rowwise=True))
        parts = dict(
            collect=_by_the_learner, head=four_heads, readouts=dict(estimates=estimates), score=summed_logprobs
        )
        recipe = offline(losses=terms, delay=1, delay_mix=own.polyak, **parts)  # type: ignore[arg-type]
        return run_of(config, recipe, 0, own.rate_scale * config.optimizer.learning_rate, 0)

    def abstract_state(self) -> State:
        return super().abstract_state() | {_REPLAY: Memory({})}

    def update(self, state: State, data: Rollouts, step: int) -> tuple[State, Metrics]:
        own = self.config.recipe.critic_model
        rng = np.random.default_rng([self.config.seed, step, 1])
        batches = [*state[_REPLAY].value.get("batches", ()), Rollouts.of(one_turn(data.named()) | data.named())]
        replay = _Replay(batches)
        state = dict(state)
        oldest = replay.places[-own.capacity :][0][0]
        state[_REPLAY] = Memory({"batches": batches[oldest:]})
        replay.places = replay.places[-own.capacity :]

        drawn = replay.draw(rng, own.steps * own.batch)
        history = []
        replies = _replies(self._fresh(state, drawn, step, 0))  # at once, since the policy does not change meanwhile
        for start in range(0, len(drawn), own.batch):
            chosen = drawn[start : start + own.batch]
            fresh = replies[start : start + own.batch]
            later = [(x.state if x.next_state is None else x.next_state, x.reply[:0]) for x in chosen]
            found = self._estimates(state, [(x.state, y) for x, y in zip(chosen, fresh, strict=True)] + later, True)
            going = np.array([[x.next_state is not None] for x in chosen])
            q_targets = np.array([[x.reward] for x in chosen]) + own.gamma * going * found[own.batch :, :2]
            targets = np.concatenate([found[: own.batch, 2:], q_targets], -1)[:, None].astype(np.float32)
            state, metrics = self.update_second(state, _read([x[:2] for x in chosen]).adding(targets=targets), step)
            history.append(named("critic", metrics))

        for draw in range(1, own.actor_steps + 1 if step > own.warmup else 0):
            chosen = replay.draw(rng, own.batch)
            samples = self._fresh(state, chosen, step, draw)
            found = self._estimates(state, [(x.state, y) for x, y in zip(chosen, _replies(samples), strict=True)])
            lead = found[:, 2:].min(-1) - found[:, :2].min(-1)
            yes = np.ones(own.batch, bool)
            tasks = [Task(0, {}, x.state.tolist()) for x in chosen]
            state, metrics = super().update(
                state, assembly.assemble(tasks, samples, {}, lead, ~yes, yes, [0] * own.batch), step
            )
        return state, metrics | {name: float(np.mean([x[name] for x in history])) for name in history[0]}

    def _fresh(self, state: State, transitions: Sequence[_Transition], step: int, draw: int) -> Samples:
        """The policy's own replies in these states."""
        model = self.on_sampling_mesh(state, state["params"], copy=False)
        key = jax.random.fold_in(self.key(text.REPLAYING, step), draw)
        return self.sampler(model, [x.state.tolist() for x in transitions], key)

    def _estimates(self, state: State, pairs: Sequence[Sequence[np.ndarray]], delayed: bool = False) -> np.ndarray:
        """[N, 4]: V of each state, and Q of it with its reply."""
        found = self.read_second(state, _read(pairs), "estimates", delayed=delayed)["estimates"][:, 0]
        return np.concatenate([found[:, 0, :2], found[np.arange(len(pairs)), [len(x[1]) for x in pairs], 2:]], -1)


def _replies(samples: Samples) -> list[np.ndarray]:
    return [tokens[:length] for (tokens,), (length,) in zip(samples.tokens, samples.lengths, strict=True)]


def _read(pairs: Sequence[Sequence[np.ndarray]]) -> Rollouts:
    """States with replies. An estimate is read before a token, so each reply gets one more."""
    examples = []
    for state, reply in pairs:
        ends = np.zeros(len(reply) + 1, bool)
        ends[[0, -1]] = True
        examples.append(Example(0, {}, state, [np.append(reply, 0)], [ends]))
    return assembly.written(examples, width=bucket(max(len(x.responses[0]) for x in examples), 1, 4))
