"""One node of a tree of episodes."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from rljax.chat import Reply
from rljax.chat.messages import Message
from rljax.collection.player import Player
from rljax.data.tasks import Task
from rljax.envs import Step
from rljax.envs.positions import Position
from rljax.errors import require


@dataclasses.dataclass(eq=False, repr=False)
class Fork:
    """One node of a tree that `Forks` grows: an episode up to some turn. A root has had no turn yet."""

    tree: int  # the index of its root, and of its task
    parent: "Fork | None"
    player: Player  # internal
    position: Position  # internal
    prompt: list[int] | None  # internal: the tokens that the next reply follows, unless it is over
    share: float = 1.0  # of the replies that were sampled with it, those that it stands for
    children: list["Fork"] = dataclasses.field(default_factory=list)
    cached: tuple[int, ...] = ()  # internal: the longest context on its path that the sampler has read

    def __repr__(self) -> str:
        return f"Fork(tree={self.tree}, actions={[fork.action for fork in self.path]}, over={self.over})"

    @property
    def task(self) -> Task:
        """The task that the fork's tree was started from."""
        return self.player.episode.task

    @property
    def depth(self) -> int:
        """The number of turns that the episode has had."""
        return len(self.player.episode.replies)

    @property
    def path(self) -> list["Fork"]:
        """The forks from the first turn to this one, without the root."""
        forks = []
        fork = self
        while fork.parent:
            forks.append(fork)
            fork = fork.parent
        return forks[::-1]

    @property
    def reply(self) -> Reply:
        """The model's last reply, parsed."""
        require(self.parent, "The root of a tree has no reply.")
        return self.player.episode.replies[-1]

    @property
    def action(self) -> str:
        """The last reply's answer, without its reasoning or surrounding white space."""
        return self.reply.answer.strip()

    @property
    def logprobs(self) -> np.ndarray:
        """The log-probability of each token of the last reply, before any filters. A written reply has none."""
        scores = self.player.episode.turns[-1].scores if self.parent else None
        return np.zeros(0, np.float32) if scores is None else scores[1]

    @property
    def step(self) -> Step:
        """The environment's last `Step`, with `observation`, `reward` and `legal`. Its `state` is None."""
        return self.player.episode.steps[-1]

    @property
    def over(self) -> bool:
        """Whether no turn can follow: the episode has terminated or been truncated, or the environment has failed."""
        return self.prompt is None

    @property
    def finished(self) -> bool:
        """Whether the environment has ended the episode."""
        return self.player.episode.finished

    def transcript(self) -> list[Message]:
        """Returns all that follows the task's prompt, as messages."""
        return self.player.episode.transcript()

    def walk(self) -> Iterator["Fork"]:
        """Yields this fork and all below it, level by level."""
        forks = [self]
        for fork in forks:
            yield fork
            forks += fork.children
