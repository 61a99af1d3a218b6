"""What a control agent learns from: fresh transitions, a replay buffer, and recorded episodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rljax.advantages.control import n_step_reward, reference_returns
from rljax.control._scales import Scales
from rljax.control.keys import spare_key
from rljax.control.net import Descent
from rljax.control.rows import Arrays
from rljax.control.specs import Spec
from rljax.errors import UsageError, require
from rljax.types import Transitions, Tree

_LOOKAHEAD = 32  # how many steps at a time are searched for an episode's end


class Replay(NamedTuple):
    """A replay buffer: for each environment, a ring of transitions in the order of time. They are not normalised.

    Recorded episodes are one full ring. A transition's slot is its place in the flattened [E, size].
    """

    steps: Transitions  # [E, size]
    next: Array  # [E] the place that is written next
    filled: Array  # [E] how many places have been written

    @classmethod
    def empty(
        cls,
        spec: Spec,
        envs: int,
        size: int,
        extras: Mapping[str, jax.ShapeDtypeStruct] | None = None,
        info_keys: Sequence[str] = (),
    ) -> "Replay":
        """A buffer with room for these `extras`, given by their shapes [E, ...], and these numbers of `info`."""

        def zeros(dtype: DTypeLike, shape: tuple[int, ...] = ()) -> Array:
            return jnp.zeros((envs, size, *shape), dtype)

        obs = jax.tree.map(lambda array: zeros(array.dtype, array.shape), spec.observation)
        steps = Transitions(
            obs=obs,
            action=spec.action.zeros(envs, size),
            reward=zeros(float),
            next_obs=obs,
            terminated=zeros(bool),
            truncated=zeros(bool),
            valid=zeros(bool),
            extras=jax.tree.map(lambda like: zeros(like.dtype, like.shape[1:]), dict(extras or {})),
            info={name: zeros(float) for name in info_keys},
        )
        return cls(steps, jnp.zeros(envs, int), jnp.zeros(envs, int))

    def adding(self, fresh: Transitions) -> "Replay":
        """Appends the valid transitions of a [T, E] batch, as the steps that follow each ring's newest."""
        envs, size = self.steps.reward.shape
        require(len(fresh.valid) <= size, f"recipe.agent.capacity must hold {fresh.valid.size} transitions at once.")
        fresh = fresh._replace(
            extras={name: fresh.extras[name] for name in self.steps.extras},
            info={name: fresh.info[name] for name in self.steps.info},
        )
        added = fresh.valid.cumsum(0)
        places = jnp.where(fresh.valid, (self.next + added - 1) % size, size)  # one beyond the ring is dropped

        def write(ring: Array, values: Array) -> Array:
            return ring.at[jnp.arange(envs), places].set(values, mode="drop")

        steps = jax.tree.map(write, self.steps, fresh)
        return Replay(steps, (self.next + added[-1]) % size, jnp.minimum(self.filled + added[-1], size))

    def inserting(self, steps: Transitions) -> "Replay":
        """Appends the valid ones of [T, E] transitions that the agent has made up, such as relabelled copies.

        No n-step window runs from the ring's earlier steps into them, or from them into its later ones.
        """
        written = steps.valid.any(0)
        return self.cut(written).adding(steps).cut(written)

    def cut(self, where: Array) -> "Replay":
        """Marks the newest transition as truncated, in each ring that `where` [E] chooses."""
        envs, size = self.steps.reward.shape
        truncated = self.steps.truncated.at[jnp.arange(envs), (self.next - 1) % size].max(where)
        return self._replace(steps=self.steps._replace(truncated=truncated))

    def updating(self, slots: Array, **extras: Array) -> "Replay":
        """Overwrites some extras, such as priorities, of the transitions in `slots` [N]."""
        places = jnp.divmod(slots, self.steps.reward.shape[1])
        changed = {name: self.steps.extras[name].at[places].set(values) for name, values in extras.items()}
        return self._replace(steps=self.steps._replace(extras=self.steps.extras | changed))

    def windows(self, key: Array, count: int, length: int, weights: Array | None = None) -> Transitions:
        """Draws [count, length] consecutive transitions, with their slots as `extras["slot"]`.

        A window is `valid` until its episode ends, or what has been written does. Its start is drawn uniformly, or in
        proportion to `weights` [E, size].
        """
        size = self.steps.reward.shape[1]
        env, start_age = self._starts(key, count, weights)
        age = start_age - jnp.arange(length)  # 0 is a ring's newest transition
        places = (self.next[env] - 1 - age) % size
        steps = jax.tree.map(lambda ring: ring[env, places], self.steps)
        in_first_episode = steps.ended.cumsum(1) == steps.ended
        return steps._replace(valid=(age >= 0) & in_first_episode, extras=steps.extras | {"slot": env * size + places})

    def steps_left(self, slots: Array) -> Array:
        """How many transitions [N] of the same episode follow each of those in `slots`, as far as it is written."""
        size = self.steps.reward.shape[1]
        env, place = jnp.divmod(slots[:, None], size)
        age = (self.next[env] - 1 - place) % size

        # Its cost follows the length of an episode, where a pass over the rings would follow their size.
        def search_on(found: tuple[Array, Array]) -> tuple[Array, Array]:
            left, _ = found
            offsets = left[:, None] + jnp.arange(_LOOKAHEAD)
            places = (place + offsets) % size
            is_last = self.steps.terminated[env, places] | self.steps.truncated[env, places] | (offsets >= age)
            is_found = is_last.any(1)
            return left + jnp.where(is_found, is_last.argmax(1), _LOOKAHEAD), is_found

        nothing = (jnp.zeros(len(slots), int), jnp.zeros(len(slots), bool))
        return jax.lax.while_loop(lambda found: ~found[1].all(), search_on, nothing)[0]

    def at(self, slots: Array, ahead: ArrayLike = 0) -> Transitions:
        """The transitions that are `ahead` steps after those in `slots`. See `steps_left` for how far that may be."""
        size = self.steps.reward.shape[1]
        env, place = jnp.divmod(slots, size)
        return jax.tree.map(lambda ring: ring[env, (place + ahead) % size], self.steps)

    def _starts(self, key: Array, count: int, weights: Array | None) -> tuple[Array, Array]:
        """The ring and the age, each [count, 1], of the transitions that windows start from."""
        envs, size = self.steps.reward.shape
        if weights is None:
            env_key, age_key = jax.random.split(key)
            env = jax.random.randint(env_key, (count, 1), 0, envs)
            return env, jax.random.randint(age_key, (count, 1), 0, self.filled[env])
        chances = jnp.where(self.steps.valid, weights, 0.0).ravel()
        env, place = jnp.divmod(jax.random.choice(key, envs * size, (count, 1), p=chances / chances.sum()), size)
        return env, (self.next[env] - 1 - place) % size


class Sharing(Protocol):
    """Splits one axis of a pytree's arrays over the devices that one agent has."""

    def __call__(self, arrays: Arrays, axis: int, /) -> Arrays: ...


@dataclasses.dataclass(frozen=True)
class Experience:
    """What `Agent.learn` gets. All the transitions that it hands out are normalised.

    Attributes:
      fresh: this round's transitions [T, E], or None offline. Their `extras` have what `act` added; "first", which
        begins an episode; and the episode's "total" reward and "length" so far. Their `info` has `Agent.info_keys`.
      memory: the agent's, as this round began.
      replay: the buffer of a `Replaying` agent. It and the next two are sources for `sample` and `windows`.
      data: the recorded episodes, if there are any. Their `extras` have the return "to_go" and the "time".
      expert: the expert's episodes, for an agent that has the setting `expert_share`.
      round: how many rounds came before this one.
      optimizer: for `Net.descend`.
      scales: normalises transitions.
      gamma: the agent's discount.
      shared: splits a batch over devices.
      raw_fresh: `fresh`, before it was normalised or relabelled.
      relabellings: the functions that `relabelled` has added.
      rewards: the functions that `rewarded` has added, the innermost wrapper's first.
      rewritings: the functions that `rewritten` has added.
      shaped: adds the shaping of `env.potential` to the rewards of transitions that are not normalised. Those of
        `fresh` and of every source have it already.
    """

    fresh: Transitions | None
    memory: Tree
    replay: Replay | None
    data: Replay | None
    expert: Replay | None
    round: Array
    optimizer: Descent
    scales: Scales
    gamma: float
    shared: Sharing
    raw_fresh: Transitions | None = None
    relabellings: tuple[Callable[[Transitions], Transitions], ...] = ()
    rewards: tuple[Callable[[Transitions], Array], ...] = ()
    rewritings: tuple[Callable[[Replay, Transitions, Array], Transitions], ...] = ()
    shaped: Callable[[Transitions], Transitions] = lambda steps: steps

    def rewritten(self, rewrite: Callable[[Replay, Transitions, Array], Transitions]) -> "Experience":
        """The same experience, with `rewrite(source, windows, key)` in place of the windows that are drawn.

        It gets windows [count, length] as they are stored, and may change any part of them, as `Hindsight` does. It
        comes before `rewarded`, normalisation and `relabelled`, whichever wrapper is outermost. `fresh` is left alone.
        """
        return dataclasses.replace(self, rewritings=(*self.rewritings, rewrite))

    def relabelled(self, relabel: Callable[[Transitions], Transitions]) -> "Experience":
        """The same experience, with `relabel` applied to `fresh` and to every transition that is drawn from it.

        A wrapper changes rewards with it. `relabel` gets transitions with two leading axes, before any n-step sum.
        Their observations are normalised, and their rewards are still in the environment's units. The buffer is left
        as it is, so old transitions always get today's labels.
        """
        return dataclasses.replace(self, relabellings=(*self.relabellings, relabel))._refreshed()

    def rewarded(self, reward: Callable[[Transitions], Array]) -> "Experience":
        """The same experience, with `reward(steps)` in place of the rewards, as `LearnedReward` needs it.

        It comes before all that `relabelled` does, and gets transitions as `plain` hands them out.
        """
        return dataclasses.replace(self, rewards=(reward, *self.rewards))._refreshed()

    def plain(self) -> "Experience":
        """The same experience, neither relabelled nor normalised. Images are still divided by 255."""
        plain = dataclasses.replace(self, scales=self.scales.fixed(), relabellings=(), rewards=(), rewritings=())
        return plain._refreshed()

    def _refreshed(self) -> "Experience":
        return dataclasses.replace(self, fresh=None if self.raw_fresh is None else self._prepared(self.raw_fresh))

    def _prepared(self, steps: Transitions) -> Transitions:
        for reward in self.rewards:
            steps = steps._replace(reward=reward(self.scales.fixed().of_transitions(steps)))
        return self.scales.of_transitions(steps, self.relabellings)

    def windows(
        self, source: Replay | None, key: Array, count: int, length: int, weights: Array | None = None
    ) -> Transitions:
        """Draws [count, length] consecutive transitions from `source`, as `Replay.windows` does."""
        if source is None:
            raise UsageError("There is nothing to sample: a replay buffer needs Replaying, and episodes data.path.")
        steps = source.windows(key, count, length, weights)
        for place, rewrite in enumerate(self.rewritings):
            steps = rewrite(source, steps, spare_key(key, place))
        return self._prepared(self.shared(steps, 0))

    def sample(
        self, source: Replay | None, key: Array, count: int, n_steps: int = 1, weights: Array | None = None
    ) -> Transitions:
        """Draws [count] transitions from `source`, each of which merges up to `n_steps` consecutive ones.

        `obs`, `action`, `extras` and `info` are the first step's, and `next_obs` and the flags are the last's.
        `extras["discount"]` is the weight of the value of `next_obs`.
        """
        return self._merged(self.windows(source, key, count, n_steps, weights))

    def chunks(self, source: Replay | None, key: Array, count: int, length: int) -> Transitions:
        """Draws [count] chunks of `length` continuous actions, each merged into one transition as by `sample`.

        `action` is [count, length, A], within [-1, 1]. Where the episode or the buffer ends first, the last action is
        repeated. Unless the episode terminated there, `extras["whole"]` is then false: what would have come of the
        chunk is unknown.
        """
        steps = self.windows(source, key, count, length)
        places = jnp.minimum(jnp.arange(length), steps.valid.sum(1, keepdims=True) - 1)
        actions = jnp.take_along_axis(jnp.asarray(steps.action), places[..., None], 1).clip(-1, 1)
        merged = self._merged(steps)
        return merged._replace(action=actions, extras=merged.extras | {"whole": steps.valid[:, -1] | merged.terminated})

    def returns(self, source: Replay | None, key: Array, count: int, horizon: int) -> Array:
        """The `reference_returns` [count] of what `sample` or `chunks` draws with this `key`, over `horizon` steps."""
        steps = self.windows(source, key, count, horizon)
        return reference_returns(steps.reward, steps.terminated, steps.valid, gamma=self.gamma)

    def _merged(self, steps: Transitions) -> Transitions:
        count, n_steps = steps.valid.shape
        first = jax.tree.map(lambda array: array[:, 0], steps)
        last = first
        if n_steps > 1:
            ends = steps.valid.sum(1) - 1
            last = jax.tree.map(lambda array: array[jnp.arange(count), ends], steps)
        reward, discount = n_step_reward(steps.reward, steps.terminated, steps.valid, gamma=self.gamma)
        return first._replace(
            reward=reward,
            next_obs=last.next_obs,
            terminated=last.terminated,
            truncated=last.truncated,
            extras=first.extras | {"discount": discount},
        )
