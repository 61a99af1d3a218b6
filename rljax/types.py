"""The vocabulary: the batches of text and of control, and the protocol that the loop runs."""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from rljax import libtpu  # noqa: F401
from rljax.errors import require, unknown

if TYPE_CHECKING:
    from ml_collections import ConfigDict

__all__ = ["STEP_FIELDS", "Field", "Learner", "Metrics", "Rollouts", "RunState", "Transitions", "one_turn"]

HostData = dict[Any, Any]  # numbers, text, NumPy arrays and batches, nested in lists and dicts
Stored = dict[str, Any]  # a checkpoint: a tree of device arrays, numbers and `Memory`s
Metrics = dict[str, float]  # numbers for the log, by name
Sample = dict[str, Any]  # a row of samples.jsonl

_AXES = ("P", "PS", "PG", "PGT", "PGK", "PGG")


@dataclasses.dataclass(frozen=True)
class Field:
    """The axes of one array of a batch. rljax uses them to join, pad, split and check batches.

    Attributes:
      axes: the leading axes. P counts prompts, S a prompt's tokens, G the responses to a prompt, T a response's tokens,
        and K its turns.
      tail: the sizes of any further axes, with None for a size that varies. A goal of three numbers for each prompt is
        `Field("P", (3,))`.
      padding: the value that the array is padded with.
      optional: whether batches may be joined when only some of them have the array. The others then get `padding`.
    """

    axes: Literal["P", "PS", "PG", "PGT", "PGK", "PGG"]
    tail: tuple[int | None, ...] = ()
    padding: float = 0
    optional: bool = False

    def __post_init__(self) -> None:
        if self.axes not in _AXES:
            raise unknown("axes of a Field", self.axes, _AXES)
        object.__setattr__(self, "tail", tuple(self.tail))

    @property
    def per_response(self) -> bool:
        """Whether the array has an item for each response, and not only for each prompt."""
        return self.axes.startswith("PG")

    @classmethod
    def of_rank(cls, rank: int) -> "Field":
        """Returns the field that rljax assumes for an undeclared array of this rank: [P], [P, G] or [P, G, T, ...]."""
        if rank <= 1:
            return cls("P")
        if rank == 2:
            return cls("PG")
        return cls("PGT", (None,) * (rank - 3))

    def fits(self, shape: Sequence[int], sizes: Mapping[str, int]) -> bool:
        """Whether an array of this `shape` matches the field, in a batch whose axes have these `sizes`."""
        wanted = [*(sizes.get(axis) for axis in self.axes), *self.tail]
        if len(shape) != len(wanted):
            return False
        return all(size in (None, length) for size, length in zip(wanted, shape, strict=True))

    def pad(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Pads the end of each axis of an array, up to `shape`."""
        widths = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
        return np.pad(array, widths, constant_values=self.padding)


# The arrays that rljax itself puts into batches, by where they come from. docs/architecture.md says what each means.
PROMPT_FIELDS = {"prompt_tokens": Field("PS"), "prompt_mask": Field("PS")}
RESPONSE_FIELDS = {
    "tokens": Field("PGT"),
    "mask": Field("PGT"),
    "given": Field("PGT"),
    "turn_ids": Field("PGT", padding=-1),
    "sampler_logprobs": Field("PGT"),
    "rewards": Field("PG"),
    "correct": Field("PG"),
    "finished": Field("PG"),
    "valid": Field("PG"),
    "task_ids": Field("P"),
}
SAMPLER_FIELDS = {
    "unfiltered_logprobs": Field("PGT"),
    "sampler_entropy": Field("PGT"),
    "versions": Field("PGT", padding=-1, optional=True),
}
EPISODE_FIELDS = {
    "context_ids": Field("PGT"),
    "bootstrap": Field("PGT"),
    "turn_rewards": Field("PGK"),
    "legal": Field("PGK"),
    "state_ids": Field("PGK"),
    "action_ids": Field("PGK"),
}
PREFERENCE_FIELDS = {"beats": Field("PGG"), "margin": Field("P")}
# Of solutions that are split into steps: the last token of each step, its label, and whether it has one.
STEP_FIELDS = {"step_ends": Field("PGT"), "step_labels": Field("PGT"), "has_label": Field("PGT")}
# Of a denoiser, whose tokens are steps. Those with a sample's shape have it after these axes.
PATH_FIELDS = {
    "prompt_ids": Field("P"),
    "samples": Field("PG"),
    **dict.fromkeys(("states", "next_states", "times", "next_times", "deviations", "number_weights"), Field("PGT")),
}
REWARD_FIELD = Field("PG", padding=np.nan)  # of `reward_NAME`, one reward function's own score
_KNOWN_FIELDS = {
    **PROMPT_FIELDS,
    **RESPONSE_FIELDS,
    **SAMPLER_FIELDS,
    **EPISODE_FIELDS,
    **PREFERENCE_FIELDS,
    **STEP_FIELDS,
    "allowed": Field("PGT", (None,), optional=True),  # an environment's choices
    "task_scores": Field("PG", optional=True),
    "grade_status": Field("PG", optional=True),
    "sample_ids": Field("PG", padding=-1, optional=True),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollouts:
    """A batch: P prompts of up to S tokens, each with G responses of up to T tokens. Padding is on the right."""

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
    extras: dict[str, np.ndarray]  # further arrays
    declared: tuple[tuple[str, Field], ...] = dataclasses.field(default=(), metadata={"static": True})  # of extras

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "Rollouts":
        """Makes a batch from a dict of arrays. This is the inverse of `named`."""
        extras = dict(arrays)
        own = {name: extras.pop(name) for name in _OWN_ARRAYS}
        return cls(**own, extras=extras)  # type: ignore[arg-type]

    def named(self) -> dict[str, np.ndarray]:
        """Returns every array of the batch, under the parameter name by which a stage or a loss takes it."""
        return {name: getattr(self, name) for name in _OWN_ARRAYS} | self.extras

    def field(self, name: str) -> Field:
        """Returns the axes of one of the batch's arrays: as declared, or else as the array's rank suggests."""
        known = _KNOWN_FIELDS | dict(self.declared)
        if name in known:
            return known[name]
        if name.startswith("reward_") and self.extras[name].ndim == 2:
            return REWARD_FIELD
        return Field.of_rank(np.ndim(self.extras[name]))

    def replace(self, **changes: object) -> "Rollouts":
        """A copy with other values for some attributes, such as `rewards`."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def adding(self, **extras: np.ndarray) -> "Rollouts":
        """Returns a copy with further arrays in `extras`. Stages and losses can take them by these names."""
        return self.replace(extras=self.extras | extras)

    def declaring(self, **fields: Field) -> "Rollouts":
        """Returns a copy that records the axes of some `extras`, after checking their shapes.

        An array needs this only if `Field.of_rank` would guess its axes wrongly.
        """
        sizes = dict(zip("PGT", self.tokens.shape, strict=True)) | {"S": self.prompt_tokens.shape[1]}
        for name, field in fields.items():
            require(name in self.extras, f"The batch has no array {name!r}, though one is declared.")
            shape = np.shape(self.extras[name])
            require(
                field.fits(shape, sizes),
                f"{name!r} has the shape {shape}, but is declared as {field.axes} and then {field.tail}, in a batch "
                f"with {', '.join(f'{axis}={size}' for axis, size in sizes.items())}.",
            )
        return dataclasses.replace(self, declared=tuple((dict(self.declared) | fields).items()))

    def take(self, prompts: np.ndarray | slice | Sequence[int]) -> "Rollouts":
        """Returns the groups of the chosen prompts. `prompts` is any NumPy index into the first axis."""
        return self._holding({name: array[prompts] for name, array in self.named().items()})  # type: ignore[index]

    def padded(self, prompts: int) -> "Rollouts":
        """Returns the batch padded to `prompts` groups with invalid ones. A fixed shape avoids recompilation."""
        arrays = self.named()
        return self._holding({name: self.field(name).pad(x, (prompts, *x.shape[1:])) for name, x in arrays.items()})

    @classmethod
    def join(cls, batches: Sequence["Rollouts"], axis: int = 0) -> "Rollouts":
        """Concatenates batches along the prompts, and pads their other axes to one size.

        With `axis=1`, the batches must have the same prompts, and their responses are joined into larger groups.
        """
        batches = _with_optional_arrays(batches)
        declared = dict(pair for batch in batches for pair in batch.declared)
        first = dataclasses.replace(batches[0], declared=tuple(declared.items()))
        joined = {}
        for name, array in first.named().items():
            field = first.field(name)
            parts = [batch.named()[name] for batch in batches]
            if axis and not field.per_response:
                same = field.axes != "PS" or all(np.array_equal(part, array) for part in parts)
                require(
                    same,
                    "This method needs all the responses to a task to follow the very same prompt, but the batches "
                    "that it joins have different prompt tokens.",
                )
                joined[name] = array
            else:
                joined[name] = _concatenated(field, parts, axis)
        return first._holding(joined)

    def _holding(self, arrays: Mapping[str, np.ndarray]) -> "Rollouts":
        return dataclasses.replace(Rollouts.of(arrays), declared=self.declared)


_OWN_ARRAYS = tuple(field.name for field in dataclasses.fields(Rollouts) if field.name not in ("extras", "declared"))


def _with_optional_arrays(batches: Sequence[Rollouts]) -> list[Rollouts]:
    """Each batch with padding for any optional array that only others have."""
    optional = {
        name: (batch.field(name), array.dtype)
        for batch in batches
        for name, array in batch.extras.items()
        if batch.field(name).optional
    }
    completed = []
    for batch in batches:
        sizes = dict(zip("PGT", batch.tokens.shape, strict=True))
        for name, (field, dtype) in optional.items():
            if name not in batch.extras:
                shape = [*(sizes.get(axis, 0) for axis in field.axes), *(size or 0 for size in field.tail)]
                batch = batch.adding(**{name: np.full(shape, field.padding, dtype)})
        completed.append(batch)
    return completed


def _concatenated(field: Field, parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Every other axis is padded to the longest. Under PGG, a part's rows go on referring to its own responses."""
    longest = np.max([part.shape for part in parts], 0)
    padded = []
    before = 0
    for part in parts:
        shape = longest.copy()
        shape[axis] = part.shape[axis]
        if axis and field.axes == "PGG":
            shape[2] = sum(other.shape[1] for other in parts)
            padded.append(np.roll(field.pad(part, shape), before, 2))
            before += part.shape[1]
        else:
            padded.append(field.pad(part, shape))
    return np.concatenate(padded, axis)


def one_turn(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the per-turn arrays (`EPISODE_FIELDS`) of a single-turn batch, treating each response as one turn.

    It takes NumPy or JAX arrays.
    """
    never = arrays["mask"] & False
    zeros = never[..., :1].astype(np.int32)
    responses = np.arange(never.shape[1], dtype=np.int32)[:, None]
    return dict(
        turn_rewards=arrays["rewards"][..., None],
        legal=zeros == 0,
        state_ids=zeros,
        action_ids=zeros + responses + 1,
        context_ids=never.astype(np.int32),
        bootstrap=never,
    )


Tree = jax.Array | Mapping[str, "Tree"] | tuple["Tree", ...]  # a pytree of arrays, such as an observation


class Transitions(NamedTuple):
    """Steps of gym environments. Every array has the same leading axes, such as [T, E] over time and environments."""

    obs: Tree
    action: Tree  # as `control.ActionSpec` describes it
    reward: jax.Array
    next_obs: Tree  # where an episode ends, its true last observation
    terminated: jax.Array  # nothing follows
    truncated: jax.Array  # a limit cut the episode off, so `next_obs` still has a value
    valid: jax.Array  # false for a step that only resets the environment
    extras: dict[str, jax.Array]  # what the agent's `act` added, and what the source of these steps says of them
    info: Mapping[str, jax.Array] = {}  # numbers that the environment reported; NaN on a step where it did not

    @property
    def ended(self) -> jax.Array:
        """Whether an episode ended at this step, for either reason."""
        return self.terminated | self.truncated


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A finished control run, for another to build on."""

    path: os.PathLike[str]
    assets: pathlib.Path  # the folder that its learner saved them in
    config: dict[str, Any]  # as recorded
    restore: Callable[[Stored], Stored]  # gives the parts of its last checkpoint that are asked for, by their shapes


@dataclasses.dataclass(frozen=True)
class Memory:
    """Marks a part of a checkpoint that stays on the host, and may change its size."""

    value: HostData


@dataclasses.dataclass(frozen=True)
class Batch:
    """What `collect` hands to `update`, with what the loop logs about it. An evaluation gives one too."""

    data: Rollouts | None
    metrics: Metrics
    samples: list[Sample]  # of every response or episode. `Learner.logged` chooses among them.


@dataclasses.dataclass(frozen=True)
class Queued:
    """A batch that waits for its step."""

    batch: Batch
    updates: int  # the steps that its policy had been trained for


Train = TypeVar("Train")  # a learner's state, as far as updates change it
Actor = TypeVar("Actor")  # and as far as collecting does
Weights = TypeVar("Weights")  # what collecting needs of the first
Start = TypeVar("Start", contravariant=True)  # what a run can begin from


@dataclasses.dataclass(frozen=True)
class RunState(Generic[Train, Actor]):
    """The state that a checkpoint saves. Updates change `train` and collecting changes `actor`, so both can overlap."""

    train: Train
    actor: Actor
    queue: tuple[Queued, ...] = ()  # under `staleness`

    def replace(self, **changes: object) -> "RunState[Train, Actor]":
        """A copy with other values for some attributes."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


class Learner(Protocol[Train, Actor, Weights, Start]):
    """The interface between the training loop and what it trains.

    No method changes its arguments, except that `update` overwrites the arrays that it trains. The constructor checks
    the config and the data. The loop hands over the other models (`lend`) only afterwards, since those may first have
    to be trained.
    """

    config: "ConfigDict"  # with the run's length as `steps`, even if that was given in epochs

    def uses(self, name: str) -> bool:
        """Whether the learner may need the model of this name in `config.needs` or `recipe.models`."""

    def lend(self, name: str, source: object) -> None:
        """Gives the learner such a model: a function that loads it onto a mesh, a `SavedRun`, or a stand-in."""

    def init(self, start: Start | None = None) -> RunState[Train, Actor]:
        """The state before the first step, with the weights of `start` if there is one."""

    def abstract_state(self) -> RunState[Train, Actor]:
        """The state's shapes, types and shardings, for restoring it without loading any weights first."""

    def snapshot(self, train: Train, copied: bool = False) -> Weights:
        """Returns the weights for one `collect`. If they are `copied`, another thread may update `train` meanwhile."""

    def collect(self, weights: Weights, actor: Actor, step: int) -> tuple[Actor, Batch]:
        """Makes the batch of a step. Steps are counted from 1."""

    def update(self, train: Train, data: Rollouts | None, step: int) -> tuple[Train, Metrics]:
        """Trains on the `data` of that batch."""

    def evaluate(self, state: RunState[Train, Actor], step: int) -> Batch:
        """Scores the weights on held-out tasks. The result's metrics include "score", for which higher is better."""

    def logged(self, batch: Batch, train: Train | None) -> list[Sample]:
        """Chooses a batch's samples for the log. `train` is the state after its update, or None for an evaluation."""

    def stored(self, state: RunState[Train, Actor]) -> Stored:
        """Returns the state as a checkpoint holds it. The part "frozen" never changes, and is written once."""

    def restored(self, tree: Stored) -> RunState[Train, Actor]:
        """The inverse of `stored`. For an evaluation, the tree lacks what only training needs."""

    def fingerprint(self) -> str:
        """A digest of the inputs that the config does not hold, such as the rows of a data file."""

    def save_assets(self, folder: pathlib.Path) -> None:
        """Writes what is needed to use a checkpoint without the experiment's code."""
