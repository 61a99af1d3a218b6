"""What one role has written, and giving it rewards."""

import contextlib
import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from rljax.collection import assembly
from rljax.errors import require
from rljax.rewards.judge_forms import FormLike, form_of
from rljax.types import Rollouts


@dataclasses.dataclass(frozen=True)
class Replies:
    """What one role has written: G replies, or episodes, for each of P tasks.

    A task that was None still has a group, so that indices agree between roles. That group's texts are empty, and its
    rewards are NaN.
    """

    role: str
    texts: list[list[str]]  # [P][G], without any reasoning. Of an episode, its last reply.
    observations: list[list[list[str]]]  # [P][G]: what an environment answered at each turn
    batch: Rollouts  # internal
    has_rewards: bool  # internal

    @property
    def rewards(self) -> np.ndarray:
        """[P, G]: NaN where a reply is left out of training."""
        require(
            self.has_rewards,
            f"The replies of the role {self.role!r} have no rewards yet. Use the result of "
            "`replies.rewarded(rewards)`.",
        )
        return np.where(self.batch.valid, self.batch.rewards, np.nan)

    @property
    def valid(self) -> np.ndarray:
        """[P, G]: false where a reply is left out of training."""
        return self.batch.valid

    @property
    def correct(self) -> np.ndarray:
        """[P, G]: whether the experiment's rewards count the task as solved. It is false if they were not called."""
        return self.batch.correct

    @property
    def finished(self) -> np.ndarray:
        """[P, G]: false where a limit cut a reply off."""
        return self.batch.finished

    def verdicts(self, form: FormLike, count: int = 1) -> np.ndarray:
        """Parses each reply as a judge's scores of `count` texts, [P, G, count]. NaN if truncated or unreadable."""
        form = form_of(form)
        scores = np.full((*self.valid.shape, count), np.nan)
        for p, g in np.argwhere(self.finished).tolist():
            with contextlib.suppress(ValueError):
                scores[p, g] = form.read(self.texts[p][g], [""] * count)
        return scores

    def rewarded(self, rewards: ArrayLike) -> "Replies":
        """Returns the replies with these rewards, [P, G] or flat. NaN or None leaves a reply out of training."""
        shape = self.valid.shape
        given = np.array(rewards, np.float32)
        require(
            given.shape in (shape, (self.valid.size,)),
            f"The role {self.role!r} has {shape} replies, but their rewards have the shape {given.shape}.",
        )
        require(not np.isinf(given).any(), f"A reward of the role {self.role!r} is infinite.")
        valid = self.valid & ~np.isnan(given.reshape(shape))
        batch = assembly.with_rewards(self.batch, np.where(valid, given.reshape(shape), np.float32(0)))
        return dataclasses.replace(self, batch=batch.replace(valid=valid), has_rewards=True)
