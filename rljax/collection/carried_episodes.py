"""Carrying episodes from step to step, so that no seat is idle while a step waits for its longest one.

When a seat's episodes of this step have ended, it goes on to those that later steps have for it. It takes as many turns
as the seat whose own episodes take the most, and no more, so how far it gets never depends on the clock. Its
environment then stays open, and its last action is carried out during the update.

A checkpoint holds each episode's draws and outcomes. An environment that is not open, as after resuming, is rebuilt
from those. `carrying` has the rest of the design.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rljax.collection.carrying import Carrier, Sampling, alike
from rljax.collection.player import Draw, Player
from rljax.collection.rollout import Rollout
from rljax.collection.scheduler import Routine, Scheduler
from rljax.data.values import brief
from rljax.envs.pool import EnvConfig, Games
from rljax.envs.protocol import Action, Step
from rljax.hosts import jsonable
from rljax.rewards.failures import Failure
from rljax.types import HostData

log = logging.getLogger("rljax")


@dataclasses.dataclass(frozen=True)
class EpisodeRequest(Sampling):
    """A collector's call for episodes."""

    players: list[Player]  # before their first turns


class OpenEpisodes:
    """The environments that stay open from one step to the next. They are no part of a run's state.

    Attributes:
      most: how many seats may hold one. That leaves half of the environment's `sessions` to other calls.
      held: by seat, the `_Carried.progress` of the episode whose last action the environment has been given.
    """

    def __init__(self, env_config: EnvConfig):
        self.config = env_config
        self.most = env_config.sessions // 2
        self.held: dict[int, str] = {}
        self._games: Games | None = None
        self._stack = contextlib.ExitStack()

    @property
    def games(self) -> Games:
        if self._games is None:
            self._games = self._stack.enter_context(Games.open(self.config))
        return self._games

    def close(self) -> None:
        self.held = {}
        self._games = None
        self._stack.close()


@dataclasses.dataclass
class _Carried:
    """An episode of this step or a later one, with what earlier steps have played of it."""

    player: Player
    step: int
    asked: str  # a digest of all that the collector asked for
    actions: list[Action] = dataclasses.field(default_factory=list)  # those of earlier steps

    @property
    def progress(self) -> str:
        """A digest of the episode so far, by which an open environment is known to be its own."""
        return _digest([self.asked, [draw.tokens for draw in self.player.draws]])

    def stored(self) -> HostData:
        draws = self.player.draws
        return {
            "asked": self.asked,
            "outcomes": [[type(outcome).__name__, _plain(outcome)] for outcome in self.player.outcomes],
            "draws": [[draw.tokens, draw.finished, draw.version] for draw in draws],
            "scores": np.concatenate([np.zeros((3, 0), np.float32), *(draw.scores for draw in draws)], 1),
            "over": self.player.over,
        }

    def restore(self, stored: HostData) -> None:
        """Goes through the stored turns again, without the sampler or the environment."""
        player = self.player
        outcomes = iter(_outcome(*kind_and_value) for kind_and_value in stored["outcomes"])
        start = 0
        for tokens, finished, version in stored["draws"]:
            player.see(next(outcomes))
            scores = stored["scores"][:, start : start + len(tokens)]
            self.actions.append(player.act(Draw(tokens, scores, finished, version), {}))
            start += len(tokens)
        if stored["over"]:
            player.see(next(outcomes))
            player.end(next(outcomes, None))


def play(rollout: Rollout, carrier: Carrier, request: EpisodeRequest, open_episodes: OpenEpisodes, seats: int) -> None:
    """Plays a step's first request to its end, and begins those of later steps. `carrier.begun` gets the rest."""
    requests = {carrier.step: request}
    for step, asked in carrier.later():
        if isinstance(asked, EpisodeRequest) and alike(asked, request):
            requests[step] = asked

    seats = min(seats, len(request.players))
    queues: list[list[_Carried]] = [[] for _ in range(seats)]
    left_over: dict[int, dict[int, HostData]] = {}  # by step, and then by row
    going_on = []
    for step, asked in requests.items():
        earlier = carrier.begun.get(step, {}).get("episodes", {})
        left_over[step] = {}
        for row, player in enumerate(asked.players):
            carried = _Carried(player, step, _digest([carrier.sampled_by(asked), _asked_of(player)]))
            # One begins anew if the collector now asks for something else than it did when run ahead.
            stored = earlier[row] if row in earlier and earlier[row]["asked"] == carried.asked else None
            if step > carrier.step and (row % seats >= open_episodes.most or (stored and stored["over"])):
                if stored:
                    left_over[step][row] = stored
                continue
            if stored:
                carried.restore(stored)
            if not player.over:
                queues[row % seats].append(carried)
                going_on.append((row, carried))

    scheduler = _Carrying(rollout, open_episodes, request, carrier)
    try:
        scheduler.play_queues(queues)
    except BaseException:
        open_episodes.close()
        raise
    for row, carried in going_on:
        if carried.step > carrier.step and carried.player.outcomes:
            left_over[carried.step][row] = carried.stored()
    carrier.begun |= {step: {"episodes": episodes} for step, episodes in left_over.items()}


class _Carrying(Scheduler):
    """Lets the episodes of later steps have the turns that each seat would otherwise sit out."""

    def __init__(self, rollout: Rollout, open_episodes: OpenEpisodes, request: EpisodeRequest, carrier: Carrier):
        super().__init__(rollout, open_episodes.games, request.sampler, request.model)
        self.held = open_episodes.held
        self.carrier = carrier
        self.version = carrier.version_of(request.model)
        self.taken: list[int] = []  # by seat, the turns that it has begun in this step
        self.allowed = 0  # the most turns that a seat has begun for this step's own episodes
        self.paused: set[int] = set()  # the seats that have had as many
        self.ahead: dict[int, _Carried] = {}  # by seat, the episode of a later step that it has reached
        self.restarted: list[str] = []  # what differed, for each episode that could not be rebuilt

    def play_queues(self, queues: Sequence[Sequence[_Carried]]) -> None:
        self.taken = [0] * len(queues)
        routines = [self._queue(seat, queue) for seat, queue in enumerate(queues)]
        self.run(routines, [queue[0].player.expected if queue else [] for queue in queues])

        unfinished = {each.progress for queue in queues for each in queue if not each.player.over}
        for seat in [seat for seat, progress in self.held.items() if progress not in unfinished]:
            del self.held[seat]
        self.games.close(keep=self.held)
        self.carrier.unit = "turns"
        self.carrier.drawn += sum(self.taken)
        self.carrier.room += self.allowed * len(queues)
        self.rollout.counts["env/restarted"] += len(self.restarted)
        if self.restarted:
            log.warning(
                f"{len(self.restarted)} unfinished episodes begin again, because the environment gave a different "
                f"outcome when their actions were replayed. The first: {self.restarted[0]}"
            )

    def _queue(self, seat: int, queue: Sequence[_Carried]) -> Routine[None]:
        is_open = False
        for carried in queue:
            if carried.step > self.carrier.step:
                self.ahead[seat] = carried
                yield from self._pause(seat)
            held = self.held.pop(seat, None)
            if held != carried.progress:
                if held:
                    yield from self._outcome(seat)
                if held or is_open:
                    yield from self._vacate(seat)
                yield from self._rebuild(seat, carried)
            yield from self._turns(seat, carried.player)
            is_open = True

    def _rebuild(self, seat: int, carried: _Carried) -> Routine[None]:
        """Opens an episode, and gives it the actions that it has had. If an outcome differs, it begins again.

        The earlier turns are then discarded, since the environment that they were played with no longer exists.
        """
        player = carried.player
        self._reset(seat, player)
        for turn, (recorded, action) in enumerate(zip(player.outcomes, carried.actions, strict=True)):
            outcome = yield from self._outcome(seat)
            if _digest(outcome) != _digest(recorded):
                self.restarted.append(f"after {turn} turns, {_difference(recorded, outcome)}")
                yield from self._vacate(seat)
                player.restart()
                self._reset(seat, player)
                return
            self.games.step(seat, action)

    def _turn(self, seat: int, player: Player, prompt: list[int]) -> Routine[None]:
        self.taken[seat] += 1
        if seat not in self.ahead:
            self.allowed = max(self.allowed, self.taken[seat])
        yield from super()._turn(seat, player, prompt)
        if seat in self.ahead:
            # It does not look at the outcome before it may take another turn. Whether that has come is up to the clock.
            self.held[seat] = self.ahead[seat].progress
            yield from self._pause(seat)
            del self.held[seat]

    def _pause(self, seat: int) -> Routine[None]:
        """Waits until the seat may take another turn. The step may end first."""
        if self.taken[seat] >= self.allowed:
            self.paused.add(seat)
            yield

    def _resume(self, seats: Iterable[int]) -> None:
        allowed = self.allowed
        super()._resume(seats)
        if self.allowed > allowed:
            released = sorted(seat for seat in self.paused if self.taken[seat] < self.allowed)
            self.paused.difference_update(released)
            super()._resume(released)


def _asked_of(player: Player) -> list[object]:
    task = player.episode.task
    return [task.row, task.tokens, player.seed, player.key_at(0), player.prefix, player.max_turns]


def _digest(value: object) -> str:
    """It is the same for a value that has travelled as JSON."""
    return hashlib.sha256(json.dumps(value, default=jsonable).encode()).hexdigest()


def _plain(outcome: object) -> object:
    return tuple(outcome) if isinstance(outcome, tuple) else outcome


def _outcome(kind: str, value: Any) -> Any:
    """The inverse of `_plain`, given the name of the outcome's type."""
    if kind == Step.__name__:
        return Step(*value)
    return Failure(*value) if kind == Failure.__name__ else value


def _difference(recorded: Step, outcome: Step | Failure) -> str:
    if isinstance(outcome, Failure):
        return f"it failed with {outcome.cause}"
    name = next(name for name in Step._fields if _digest(getattr(recorded, name)) != _digest(getattr(outcome, name)))
    return f"its {name} was {brief(getattr(outcome, name))}, and not {brief(getattr(recorded, name))}"
