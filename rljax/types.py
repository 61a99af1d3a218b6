"""The batches of text and of control, and the protocol that the loop runs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from rljax import libtpu  # noqa: F401
from rljax.errors import require

__all__ = ["Rollouts", "Transitions"]

State = dict[str, Any]
Metrics = dict[str, float]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollouts:
    """P prompts of up to S tokens, each with G responses of up to T tokens. Padding is on the right."""

    prompt_tokens: np.ndarray  # [P, S]
    prompt_mask: np.ndarray  # [P, S]
    tokens: np.ndarray  # [P, G, T]
    mask: np.ndarray  # [P, G, T] tokens that the policy chose, the stop token too
    turn_ids: np.ndarray  # [P, G, T] -1 on padding
    sampler_logprobs: np.ndarray  # [P, G, T] under the distribution that was really sampled
    rewards: np.ndarray  # [P, G]
    correct: np.ndarray  # [P, G] the task was solved; never shaped
    finished: np.ndarray  # [P, G] false where a limit on length or turns cut the response off
    valid: np.ndarray  # [P, G] false for rows that statistics and weights must leave out
    extras: dict[str, np.ndarray]  # further arrays, each [P], [P, G] or [P, G, ...]

    def replace(self, **changes: Any) -> "Rollouts":
        return dataclasses.replace(self, **changes)

    def named(self) -> dict[str, np.ndarray]:
        """Every array, under the name by which a stage asks for it."""
        return {name: value for name, value in vars(self).items() if name != "extras"} | self.extras

    def adding(self, **extras: np.ndarray) -> "Rollouts":
        return self.replace(extras=self.extras | extras)

    def take(self, prompts: Any) -> "Rollouts":
        """The groups of some prompts, chosen as NumPy would."""
        return Rollouts.of({name: x[prompts] for name, x in self.named().items()})

    def padded(self, prompts: int) -> "Rollouts":
        """With empty groups up to that many, since every new shape is compiled anew."""
        return Rollouts.of({name: _pad(name, x, (prompts, *x.shape[1:])) for name, x in self.named().items()})

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> "Rollouts":
        """The inverse of `named`."""
        extras = dict(arrays)
        return cls(**{name: extras.pop(name) for name in cls.__annotations__ if name != "extras"}, extras=extras)

    @classmethod
    def join(cls, batches: Sequence["Rollouts"], axis: int = 0) -> "Rollouts":
        """The prompts of all, padded to one size. With `axis=1`, more responses to the same prompts."""
        if any("allowed" in batch.extras for batch in batches):  # only some need have met an environment's choices
            none = [np.zeros((*batch.tokens.shape, 0), np.int32) for batch in batches]
            batches = [x.adding(allowed=x.extras.get("allowed", empty)) for x, empty in zip(batches, none, strict=True)]
        for name in ("task_scores", "grade_status"):  # only some need have been scored by the rewards
            if known := [batch.extras[name] for batch in batches if name in batch.extras]:
                blanks = [np.zeros(batch.valid.shape, known[0].dtype) for batch in batches]
                batches = [x.adding(**{name: x.extras.get(name, y)}) for x, y in zip(batches, blanks, strict=True)]
        joined = {}
        for name, first in batches[0].named().items():
            parts = [batch.named()[name] for batch in batches]
            if axis and (first.ndim == 1 or name.startswith("prompt_")):
                same = not name.startswith("prompt_") or all(np.array_equal(x, first) for x in parts)
                require(same, "This method needs all the responses to a task to follow the very same prompt.")
                joined[name] = first
                continue
            most = np.max([x.shape for x in parts], 0)
            sizes = [np.where(np.arange(x.ndim) == axis, x.shape, most) for x in parts]
            joined[name] = np.concatenate([_pad(name, x, size) for x, size in zip(parts, sizes, strict=True)], axis)
        return cls.of(joined)


def _pad(name: str, x: np.ndarray, shape: Any) -> np.ndarray:
    value = -1 if name == "turn_ids" else np.nan if name.startswith("reward_") else 0
    return np.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)], constant_values=value)


def one_turn(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that only a batch of episodes holds, for one of single responses. It works on NumPy and JAX arrays."""
    never = arrays["mask"] & False
    rewards = arrays["rewards"][..., None]
    last = never[..., :1].astype(np.int32)
    places = np.arange(never.shape[1], dtype=np.int32)[:, None]
    by_turn = dict(turn_rewards=rewards, legal=last == 0, state_ids=last, action_ids=last + places + 1)
    return by_turn | dict(context_ids=never.astype(np.int32), bootstrap=never)


class Transitions(NamedTuple):
    """Steps of gym environments, as arrays [T, E, ...] over time and environments."""

    obs: Any
    action: Any  # an index, or numbers that the environment clips to [-1, 1]
    reward: Any
    next_obs: Any  # where an episode ends, its true last observation
    terminated: Any  # nothing follows
    truncated: Any  # a limit cut the episode off, so `next_obs` still has a value
    valid: Any  # false for a step that only resets the environment
    extras: dict[str, Any]

    @property
    def ended(self) -> Any:
        return self.terminated | self.truncated


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A finished control run, for another to build on."""

    path: Any
    assets: Any  # the folder that its learner saved them in
    config: dict[str, Any]  # as recorded
    restore: Callable[[State], State]  # gives the parts of its last state that are asked for, by their shapes


@dataclasses.dataclass(frozen=True)
class Memory:
    """A part of the state that stays on the host, and may change its size: numbers, text, arrays and batches."""

    value: dict[Any, Any]


@dataclasses.dataclass(frozen=True)
class Batch:
    """What `collect` hands to `update`, with what the loop logs about it."""

    data: Any
    metrics: Metrics
    samples: list[dict[str, Any]]


class Learner(Protocol):
    """What the loop runs. All that a resumed run needs is in the state; `state["frozen"]` never changes."""

    def init(self) -> State: ...

    def abstract_state(self) -> State:
        """The state's shapes, types and shardings, for restoring it without loading any weights first."""

    def uses(self, name: str) -> bool:
        """Whether it may need the model that `config.needs` or `recipe.models` has under this name."""

    def lend(self, name: str, source: Any) -> None:
        """Takes one of the models that the run needs: a function from a mesh to it and its tokenizer, or a stand-in."""

    def collect(self, state: State, step: int) -> tuple[State, Batch]: ...

    def for_collecting(self, state: State) -> State:
        """A copy of the state for one `collect` that runs, in another thread, during an `update` of the original."""

    def update(self, state: State, data: Any, step: int) -> tuple[State, Metrics]: ...

    def evaluate(self, state: State, step: int) -> Batch: ...

    def fingerprint(self) -> str:
        """A digest of the inputs that the config does not hold, such as the rows of a data file."""

    def save_assets(self, folder: Any) -> None:
        """Writes what is needed to use a checkpoint without the experiment's code."""
