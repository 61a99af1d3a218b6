"""Carrying replies from step to step, so that no slot is idle while a step waits for its longest one.

Each step keeps its own tasks and random keys, and is trained on whole and in order. So no reply is dropped, or put off,
for being long. The free slots work on what the collectors of later steps will ask for in their first call.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import jax
import numpy as np

from rljax.models import LanguageModel
from rljax.sampling import Guided, Sampler, Samples
from rljax.sampling.continuing import Continuation, Group, as_samples
from rljax.sampling.guided import parts_of
from rljax.sampling.sampler import row_keys
from rljax.types import HostData, Metrics


@dataclasses.dataclass(frozen=True)
class Sampling:
    """What a collector's call samples with."""

    sampler: Sampler
    model: LanguageModel | Guided


@dataclasses.dataclass(frozen=True)
class Request(Sampling):
    """The arguments of a collector's call for single replies."""

    prompts: Sequence[Sequence[int]]
    key: jax.Array
    group_size: int


class _Asked(BaseException):
    """Ends a collector that is run ahead. It is no `Exception`, so that the collector does not catch it."""

    def __init__(self, request: object):
        self.request = request


class Lookout:
    """Stands in for the `Carrier` of a later step, to learn what its collector will ask for first."""

    def stop(self, request: object = None) -> NoReturn:
        """Ends the collector, which has made this request; or none that can be begun early."""
        raise _Asked(request)

    def first_request(self, collect: Callable[[], object]) -> object:
        """Runs a collector that samples through this lookout, as far as its first call."""
        try:
            collect()
        except _Asked as asked:
            return asked.request
        return None


class Carrier:
    """One step's part in carrying over. It serves the collector's first call, and any others sample as usual.

    Args:
      step: counted from 1.
      version: of the policy's weights: how many steps have trained them.
      policy: the model with those weights.
      begun: what has been sampled for this step and later ones, by step. It is not changed.
      later: gives each later step in turn, with its collector's first request.

    Attributes:
      begun: as it is after the call. Once the collector has returned, `left_over` is what the next step needs of it.
    """

    def __init__(
        self,
        step: int,
        version: int,
        policy: LanguageModel,
        begun: dict[int, HostData],
        later: Callable[[], Iterator[tuple[int, object]]],
    ):
        self.step = step
        self.version = version
        self.policy = policy
        self.begun = dict(begun)
        self.later = later
        self.unit = "tokens"  # or the turns of episodes
        self.drawn = 0  # how many of those were sampled in this step, for any step
        self.room = 0  # and how many the slots had room for

    @property
    def left_over(self) -> dict[int, HostData]:
        return {step: work for step, work in self.begun.items() if step > self.step}

    def version_of(self, model: LanguageModel | Guided) -> int:
        """What is recorded for a model's tokens. Only the policy's can be stale, and others get -1."""
        return self.version if parts_of(model)[0] is self.policy else -1

    def sample(self, request: Request, device_lock: Callable[[], contextlib.AbstractContextManager[None]]) -> Samples:
        """Finishes the groups of this step's request. `device_lock` is held while the devices sample."""
        limit = request.sampler.max_new_tokens
        own = self._groups(self.step, request)
        if not any(group.going(limit).any() for group in own):
            with device_lock():  # an update that waits for sampling to begin may then go ahead
                return as_samples(own, limit)
        later = {step: asked for step, asked in self.later() if isinstance(asked, Request) and alike(asked, request)}
        of_later = {step: self._groups(step, asked) for step, asked in later.items()}
        groups = own + [group for groups in of_later.values() for group in groups]
        continuation = Continuation(request.sampler, request.model, groups, len(own), self.version_of(request.model))
        with device_lock():
            continuation.run()
        self.drawn += continuation.drawn
        self.room += continuation.room
        advanced = iter(continuation.groups[len(own) :])
        for step, asked in later.items():
            stored = [vars(next(advanced)) for _ in of_later[step]]
            self.begun[step] = {"sampled_by": self.sampled_by(asked), "groups": stored}
        return as_samples(continuation.groups[: len(own)], limit)

    def sampled_by(self, request: Sampling) -> list[object]:
        """What must stay the same of a request's sampler and model, for its work to be taken up in a later step."""
        return [request.sampler.temperature, self.version_of(request.model) >= 0, isinstance(request.model, Guided)]

    def _groups(self, step: int, request: Request) -> list[Group]:
        """A request's groups. One begins anew if the collector now asks for something else than it did when run ahead.

        That can follow from what it has remembered since, but not from these replies, which it has not seen.
        """
        keys = np.asarray(row_keys(request.key, len(request.prompts), request.group_size))
        groups = list(map(Group.new, request.prompts, keys))
        begun = self.begun.get(step, {})
        if begun.get("sampled_by") != self.sampled_by(request):
            return groups
        for index, (group, stored) in enumerate(zip(groups, begun["groups"], strict=False)):
            if np.array_equal(stored["prompt"], group.prompt) and np.array_equal(stored["keys"], group.keys):
                groups[index] = Group(**stored)
        return groups

    def metrics(self, versions: np.ndarray) -> Metrics:
        """Of the step, whose batch has these `versions` on the tokens that the policy chose."""
        lags = self.step - 1 - versions
        return {
            "carry_over/lag": float(lags.mean()) if lags.size else 0.0,
            f"carry_over/drawn_{self.unit}": self.drawn,
            f"carry_over/slot_{self.unit}": self.room,
        }


def alike(first: Sampling, second: Sampling) -> bool:
    """Whether one program, with the same weights, can decode the rows of both."""
    first_weights, first_structure = jax.tree.flatten(first.model)
    second_weights, second_structure = jax.tree.flatten(second.model)
    if first.sampler != second.sampler or first_structure != second_structure:  # type: ignore[operator]
        return False
    return all(map(operator.is_, first_weights, second_weights))
