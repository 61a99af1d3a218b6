"""Learning from short rollouts of a model, which branch from real observations."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control import AgentState, Experience, Replay, Replaying, Report, Seen, Transitions, Tree, Wrapper, within
from rljax.control.dynamics import Dynamics
from rljax.control.keys import spare_key
from rljax.errors import require
from rljax.recipes.control.world_models._model_based import ModelBased

_SPARE = 999  # the number of its spare keys, which no stack of wrappers reaches


@dataclasses.dataclass(frozen=True, kw_only=True)
class Imagining(ModelBased):
    """The first base class of an agent, or a wrapper, whose other base learns from imagined transitions.

    In each round it trains the model, imagines a new buffer, and lets that base learn from it `repeats` times.
    Imagined transitions are drawn as real ones are, so they get wrappers' rewards, and are normalised.

    Attributes:
      model_widths: of each member's hidden layers.
      model_scale: multiplies the learning rate for the model.
      rollouts: how many each round imagines.
      rollout_length: their most steps.
      real_share: the share of the new buffer's rollouts that are copied from the real one instead.
      repeats: how often the agent learns in each round.
      predicted_info: the numbers of `info` that the model predicts, for wrappers that read them, such as ("cost",).
    """

    model_widths: tuple[int, ...] = (200, 200, 200, 200)
    model_scale: float = within(3.0, 0)
    rollouts: int = within(400, 1)
    rollout_length: int = within(1, 1)
    real_share: float = within(0.05, 0, 1)
    repeats: int = within(1, 1)
    predicted_info: tuple[str, ...] = ()

    @property
    def info_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*super().info_keys, *self.predicted_info)

    @property
    def dynamics(self) -> Dynamics:
        return Dynamics(self.spec, self.members, tuple(self.model_widths), info_keys=tuple(self.predicted_info))

    def init(self, key: Array, returns: Array) -> AgentState:
        return super().init(key, returns) | {"dynamics": self.dynamics.init(spare_key(key, _SPARE))}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        self._check_imaginable(experience)
        model_key, rollout_key = jax.random.split(spare_key(key, _SPARE))
        for_model = dataclasses.replace(_as_stored(experience), optimizer=experience.optimizer.scaled(self.model_scale))
        model, model_report = self.fit_model(state["dynamics"], for_model, model_key)
        imagined = self.imagined(state | {"dynamics": model}, experience, rollout_key)
        rewritings = tuple(functools.partial(_except_from, imagined, rewrite) for rewrite in experience.rewritings)
        experience = dataclasses.replace(experience, replay=imagined, rewritings=rewritings)
        learn = super().learn

        def repeat(state: AgentState, key: Array) -> tuple[AgentState, Report]:
            state, report = learn(state, experience, key)
            return state, jax.tree.map(jnp.mean, report)

        rest = {name: value for name, value in state.items() if name != "dynamics"}
        rest, report = jax.lax.scan(repeat, rest, jax.random.split(key, self.repeats))
        return rest | {"dynamics": model}, report | {f"dynamics/{name}": model_report[name] for name in model_report}

    def imagined(self, state: AgentState, experience: Experience, key: Array) -> Replay:
        """A buffer of one ring, with the exploring policy's rollouts in the model and then the share of real ones."""
        assert experience.fresh is not None
        start_key, real_key, rollout_key = jax.random.split(key, 3)
        env_steps = (experience.round + 1.0) * experience.fresh.valid.size
        stored = _as_stored(experience)
        real_count = round(self.real_share * self.rollouts)
        count = self.rollouts - real_count

        def policy(obs: Tree, time: Array, key: Array) -> Tree:
            seen = Seen(experience.scales.of_obs(obs), jnp.full(count, time == 0), jnp.zeros(count), env_steps)
            action, _, _ = self.act(state, self.first_memory(count), seen, key, True)
            return action

        parts = []
        if count:
            starts = stored.sample(stored.replay, start_key, count).obs
            steps = self.dynamics.rollout(state["dynamics"], starts, policy, rollout_key, self.rollout_length)
            parts.append(jax.tree.map(lambda array: array.swapaxes(0, 1), steps))
        if real_count:
            parts.append(stored.windows(stored.replay, real_key, real_count, self.rollout_length)._replace(extras={}))
        return _ring_of(jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts))

    def _check_imaginable(self, experience: Experience) -> None:
        """Refuses a buffer that has what an imagined transition would lack. Only `learn` sees the outer wrappers."""
        assert experience.replay is not None
        name = type(self).__name__
        kept = experience.replay.steps
        require(
            set(kept.info) <= set(self.predicted_info),
            f"The agent learns from the environment's info, so {name}'s model must predict that too. Set its "
            f"predicted_info to {tuple(sorted(kept.info))}.",
        )
        require(
            not kept.extras,
            f"The replay buffer keeps {', '.join(kept.extras)} from acting, which {name} cannot imagine. Leave out "
            "the wrapper whose act returns that, or use an agent without a model.",
        )
        require(
            not jax.tree.leaves(self.first_memory(1)),
            f"{name} starts rollouts in the middle of episodes, so its agent may have no memory or plan.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dyna(Imagining, Wrapper):
    """Trains an agent that has a replay buffer on rollouts of a learned model. The variant's word is `dyna`.

    The idea is that of Sutton 1990, "Integrated Architectures for Learning, Planning, and Reacting". The model and the
    rollouts are `MBPO`'s, and so are the settings. Its defaults suit an agent that learns once for each step.
    """

    gamma: float = dataclasses.field(default=0.0, init=False)  # the inner agent's, as for any wrapper
    model_updates: int = 1

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        inner = type(self.inner).__name__
        require(
            not isinstance(self.inner, Wrapper),
            f"Dyna must be the innermost wrapper, or {inner} would take imagined steps for real ones. Name it first.",
        )
        require(not isinstance(self.inner, ModelBased), f"{inner} has a model of its own, so it needs no Dyna.")
        require(
            isinstance(self.inner, Replaying) and self.inner.online,
            f"Dyna fills a replay buffer with imagined steps, and {inner} has none. Use a method such as sac or dqn.",
        )


def _as_stored(experience: Experience) -> Experience:
    """With the environment's own units and rewards. Hindsight goals are kept, so that rollouts head for those too."""
    return dataclasses.replace(experience.plain(), rewritings=experience.rewritings)


def _except_from(
    imagined: Replay,
    rewrite: Callable[[Replay, Transitions, Array], Transitions],
    source: Replay,
    steps: Transitions,
    key: Array,
) -> Transitions:
    """Applies `rewrite` to all but the imagined buffer, which was made from rewritten transitions."""
    return steps if source is imagined else rewrite(source, steps, key)


def _ring_of(windows: Transitions) -> Replay:
    """The valid steps of windows [N, T] as one ring, in which no n-step target runs from one window into the next."""
    is_last = jnp.arange(windows.valid.shape[1]) == windows.valid.sum(1, keepdims=True) - 1
    windows = windows._replace(truncated=windows.truncated | (is_last & ~windows.terminated))
    steps = jax.tree.map(lambda array: array.reshape(-1, 1, *array.shape[2:]), windows)
    room = jax.tree.map(lambda array: jnp.zeros_like(array).swapaxes(0, 1), steps)
    return Replay(room, jnp.zeros(1, int), jnp.zeros(1, int)).adding(steps)
