"""Taking the turns of many episodes: each waits only for its own environment, and those that are ready share a call.

An episode is played in a seat, which is a row of the sampler's session and a place among the open environments. Each
seat's episodes are fixed in advance. The clock decides only which seats share a call, and `SteadySession` makes that
change nothing. Every decision rests on outcomes that all processes have heard, so all launch the same programs.
"""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from rljax.collection.player import Draw, Memo, Player, as_draws
from rljax.collection.rollout import Rollout
from rljax.envs.pool import Games, warn_unclosed
from rljax.models import LanguageModel
from rljax.sampling import Guided, Sampler
from rljax.sampling.session import Session
from rljax.sampling.steady import SteadySession

_PATIENCE = 0.5  # of the time that a call of the sampler takes: how long ready episodes wait for others to join them
_LEAST_PATIENCE_SECONDS = 0.02  # in which a quick environment answers all

_Result = TypeVar("_Result")
Routine = Generator[None, None, _Result]  # yields whenever it must wait, after noting what for


class Scheduler:
    """Plays the episodes of each seat, one after the other. Under `env.lockstep`, the seats take each turn together.

    Args:
      rollout: gets the counts and the times.
      games: whose seats are empty. Each seat's last episode is left open.
    """

    def __init__(self, rollout: Rollout, games: Games, sampler: Sampler, model: LanguageModel | Guided):
        self.rollout = rollout
        self.games = games
        self.sampler = sampler
        self.model = model
        self.version = -1  # that is recorded for the replies
        self.memo: Memo = {}
        self.routines: list[Routine[None]] = []  # by seat
        self.calling: set[int] = set()  # the seats that wait for their environments
        self.ready: dict[int, tuple[Player, list[int]]] = {}  # those that wait for a reply, with its prompt
        self.draws: dict[int, Draw] = {}  # the replies that seats have yet to take

    def play(self, seats: Sequence[Sequence[Player]]) -> None:
        """Plays each seat's episodes to their ends."""
        routines = [self._seat(seat, players) for seat, players in enumerate(seats)]
        self.run(routines, [players[0].expected for players in seats])

    def run(self, routines: list[Routine[None]], starts: list[list[int]]) -> None:
        """Runs each seat's routine until none waits for an outcome or a reply. `starts` are `SteadySession`'s."""
        self.routines = routines
        self._resume(range(len(routines)))
        self._hear(set(range(len(routines))), _LEAST_PATIENCE_SECONDS)
        with (
            self.rollout.timed("time/sample"),
            self.rollout.device_lock(),
        ):  # in any case, since an update may wait for that
            session = self._session(starts)
        while self.ready:
            started = time.perf_counter()
            sampled = self._sample(session)
            patience = max(_PATIENCE * (time.perf_counter() - started), _LEAST_PATIENCE_SECONDS)
            self._resume(sampled)
            self._hear(set(sampled), patience)
        self.rollout.counts["read_tokens"] += session.read

    def _session(self, starts: list[list[int]]) -> Session | SteadySession:
        if self.games.config.lockstep or not self.ready:  # this kind reads nothing before its first call
            return Session(self.sampler, self.model)
        player, _ = next(iter(self.ready.values()))
        return SteadySession(self.sampler, self.model, starts, player.max_tokens)

    def _seat(self, seat: int, players: Sequence[Player]) -> Routine[None]:
        for index, player in enumerate(players):
            if index:
                yield from self._vacate(seat)
            self._reset(seat, player)
            yield from self._turns(seat, player)

    def _reset(self, seat: int, player: Player) -> None:
        self.games.reset(seat, player.episode.task.row, player.seed)

    def _turns(self, seat: int, player: Player) -> Routine[None]:
        """Plays an episode to its end, from the call that its environment has been given."""
        while prompt := player.see((yield from self._outcome(seat))):
            yield from self._turn(seat, player, prompt)
        last_reward = None
        if player.episode.cut_off and hasattr(self.games.config.env, "last_reward"):
            self.games.last_reward(seat)
            last_reward = yield from self._outcome(seat)
        player.end(last_reward)

    def _turn(self, seat: int, player: Player, prompt: list[int]) -> Routine[None]:
        """Waits for the reply to a prompt, and gives it to the environment."""
        self.ready[seat] = (player, prompt)
        yield
        self.games.step(seat, player.act(self.draws.pop(seat), self.memo))

    def _vacate(self, seat: int) -> Routine[None]:
        self.games.vacate(seat)
        warn_unclosed([(yield from self._outcome(seat))])

    def _outcome(self, seat: int) -> Routine[Any]:
        """Waits for the call that the seat has begun."""
        if seat not in self.games.outcomes:
            self.calling.add(seat)
            yield
            self.calling.remove(seat)
        return self.games.outcomes.pop(seat)

    def _resume(self, seats: Iterable[int]) -> None:
        for seat in seats:
            next(self.routines[seat], None)

    def _hear(self, latest: set[int], patience: float) -> None:
        """Takes in outcomes until it is time to sample, or until nothing is left to do.

        Once a seat is ready, it waits `patience` seconds for the `latest` seats to have been sampled, so that a quick
        environment takes no more calls of the sampler than in lockstep. One that has missed a call is not waited for.
        """
        games = self.games
        while self.calling and games.config.lockstep:
            self._take_in(games.wait, self.calling)
        while self.calling and not self.ready:
            self._take_in(games.wait_for_any, self.calling)
        deadline = time.perf_counter() + patience
        while self.calling & latest:
            if not self._take_in(games.wait, self.calling & latest, deadline - time.perf_counter()):
                break

    def _take_in(self, wait: Callable[..., list[int]], *arguments: object) -> bool:
        """Waits for outcomes, and lets their seats go on. Returns whether there were any."""
        with self.rollout.timed("time/env"):
            answered = wait(*arguments)
        self._resume(sorted(self.calling.intersection(answered)))
        return bool(answered)

    def _sample(self, session: Session | SteadySession) -> list[int]:
        """Draws replies for the ready seats, or for as many as can share a call, and returns those seats."""
        choices = {seat: player.choices(self.memo) for seat, (player, _) in sorted(self.ready.items())}
        counts = {seat: 0 if array is None else len(array) for seat, array in choices.items()}
        seats = list(choices)
        width = max(counts.values())
        if isinstance(session, SteadySession):
            shapes = {seat: session.shape_of(seat, self.ready[seat][1], counts[seat]) for seat in seats}
            shape = min(shapes.values())  # short contexts first, since they may catch up with the long ones
            seats = [seat for seat in seats if shapes[seat] == shape]
            width = shape.choices
        padded = np.zeros((len(seats), width, self.sampler.max_new_tokens), np.int32)
        keys = np.zeros((len(self.routines), 2), np.uint32)
        prompts = {}
        with self.rollout.timed("time/sample"), self.rollout.device_lock(), jax.profiler.TraceAnnotation("sample"):
            for index, seat in enumerate(seats):
                player, prompts[seat] = self.ready.pop(seat)
                keys[seat] = player.key_at(len(player.draws))
                own = choices[seat]
                if own is not None:
                    padded[index, : len(own)] = own
            samples = session(prompts, keys, padded if width else None)
        self.draws |= dict(zip(seats, as_draws(samples, self.version), strict=True))
        return seats
