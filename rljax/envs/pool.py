"""Running many episodes of an environment at once, so that one which fails or hangs costs only itself."""

import base64
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

from ml_collections import ConfigDict

from rljax import hosts, images, watchdog
from rljax.config import Stage, at_least
from rljax.data.json_rows import Row
from rljax.envs import protocol
from rljax.envs._workers import Call, Workers
from rljax.envs.protocol import Environment, Step
from rljax.errors import require
from rljax.rewards.failures import Failure

log = logging.getLogger("rljax")

_GRACE_SECONDS = 5.0  # that running calls get to finish after an interrupt
_LOOK_SECONDS = 0.01  # between two looks for outcomes, while there are none
_KINDS = {Step: "step", Failure: "failure"}


@dataclasses.dataclass(frozen=True)
class EnvConfig:
    """An environment, with the settings for running it."""

    env: Environment
    settings: ConfigDict  # `config.env`
    timeout: float  # for the calls that nothing can go on without: `config.scoring.timeout`
    workers: Workers  # shared by all its episodes; with a limit of 0, calls are made without threads

    @classmethod
    def of(cls, config: ConfigDict) -> "EnvConfig | None":
        """Makes a run's environment. It is None for a run without one."""
        if not config.env.make:
            require(not config.env.name, "env.name is set, but this experiment has no environment.")
            return None
        at_least(config, 1, "env.max_turns", "env.max_tokens")
        at_least(config, 0, "env.workers", "env.timeout")
        at_least(config, -1, "env.history")
        make = Stage.of(config.env.make)
        require(not config.env.name or "name" in make.needs, "env.name is set, but this environment takes no name.")
        env = make({"name": config.env.name})
        require(callable(getattr(env, "reset", None)), "An environment needs a method reset(task, seed).")
        require(callable(getattr(env, "step", None)), "An environment needs a method step(state, action).")
        require(
            not config.rollout.carry_over or getattr(env, "sessions", 2) > 1,
            "rollout.carry_over needs several episodes open at once, but this environment has only one session. "
            "Raise its `sessions`, or set rollout.carry_over to 0.",
        )
        workers = Workers(min(config.env.workers, getattr(env, "workers", config.env.workers)))
        return cls(env, config.env, config.scoring.timeout, workers)

    @property
    def lockstep(self) -> bool:
        """Whether episodes take each turn together. Without threads there is nothing to gain by not waiting."""
        return self.settings.lockstep or not self.workers.limit

    @property
    def sessions(self) -> int:
        """The most episodes that may be open at once."""
        return getattr(self.env, "sessions", sys.maxsize)

    @property
    def inputs(self) -> dict[str, object]:
        """The arguments that a source of rows can ask for."""
        return {"env": self.env, "max_turns": self.settings.max_turns}


class _Game:
    """One episode's state. It never leaves its process."""

    def __init__(self, env: Environment):
        self.env = env
        self.state: object = None
        self.lock = threading.Lock()
        self.copying = threading.Lock()  # so that `fork` is never given one state twice at once
        self.opened = False
        self.closed = False
        self.shown: set[images.Image] = set()  # held, so that none is forgotten while the episode is open

    def reset(self, task: Row, seed: int) -> Step:
        step = protocol.reset(self.env, task, seed)
        self._open(step.state)
        return self._outcome(step)

    def fork(self, source: "_Game") -> str | None:
        """Opens with a copy of another's state. Returns the cause if the environment cannot make one."""
        try:
            with source.copying:
                state = protocol.fork(self.env, source.state)
        except Exception as error:
            failure = Failure.of(error)
            if not failure.of_reply:  # an outage, which may pass
                raise
            return failure.cause
        self.shown = set(source.shown)
        self._open(state)
        return None

    def _open(self, state: object) -> None:
        with self.lock:
            self.state = state
            self.opened = True
            missed_close = self.closed  # this call timed out, and its episode has been closed since
        if missed_close:
            protocol.close(self.env, state)

    def step(self, action: str) -> Step:
        step = protocol.step(self.env, self.state, action)
        self.state = step.state
        return self._outcome(step)

    def _outcome(self, step: Step) -> Step:
        self.shown.update(_images_of(step))
        return step._replace(state=None)

    def last_reward(self) -> float | None:
        return protocol.last_reward(self.env, self.state)

    def close(self) -> None:
        with self.lock:
            is_open = self.opened and not self.closed
            self.closed = True
        if is_open:
            protocol.close(self.env, self.state)


class Games:
    """Open episodes, each in a numbered seat. Each process runs a share of the seats, and all learn every outcome.

    `reset`, `fork`, `step`, `last_reward` and `vacate` begin a call, of which a seat has one at a time. `wait` and
    `wait_for_any` put the results of finished calls in `outcomes`. Every process must do all this in the same order.

    Attributes:
      outcomes: by seat, a `Failure` or else the call's result. A `Step` comes without its state. The reader pops it.
    """

    def __init__(self, env_config: EnvConfig):
        self.config = env_config
        self.outcomes: dict[int, Any] = {}
        self._games: dict[int, _Game] = {}  # by seat, of this process
        self._calls: dict[int, Call] = {}  # by seat, of this process: those that are not yet in `outcomes`

    @classmethod
    @contextlib.contextmanager
    def open(cls, env_config: EnvConfig) -> Iterator["Games"]:
        """Yields empty seats, and closes all their episodes on leaving."""
        with exiting_on_signals(), contextlib.closing(cls(env_config)) as games:
            yield games

    def reset(self, seat: int, task: Row, seed: int) -> None:
        """Starts an episode in an empty seat. The outcome is a `Step`."""
        if seat % hosts.count() == hosts.index():
            self._games[seat] = _Game(self.config.env)
        self._begin(seat, _Game.reset, task, seed)

    def fork(self, seat: int, source: int) -> None:
        """Gives an empty seat a copy of another's episode, by the environment's `fork`. Both must be one process's.

        The outcome is None, or a text that says why the environment cannot be forked.
        """
        if source in self._games:
            self._games[seat] = _Game(self.config.env)
            self._begin(seat, _Game.fork, self._games[source])

    def step(self, seat: int, action: str) -> None:
        """Plays a turn. The outcome is a `Step`."""
        self._begin(seat, _Game.step, action)

    def last_reward(self, seat: int) -> None:
        """Asks for the final reward of an episode that a limit has cut off. The outcome is a number or None."""
        self._begin(seat, _Game.last_reward)

    def vacate(self, seat: int) -> None:
        """Closes an episode, so that another can have its seat. The outcome is None."""
        self._begin(seat, _Game.close)

    def wait(self, seats: Collection[int], seconds: float = math.inf) -> list[int]:
        """Waits for the calls of these seats, but at most so long. Returns all the seats that have new outcomes."""

        def finished() -> list[tuple[int, str, Any]]:
            with watchdog.watching("The environment", self.config.timeout):
                return self._finished(seats, seconds)

        return self._shared(finished)

    def wait_for_any(self, seats: Collection[int]) -> list[int]:
        """As `wait`, until there is an outcome. Those that come at about the same time are returned together."""
        watch = watchdog.Watch("The environment", self.config.timeout, heeds_sigterm=True)

        def finished() -> list[tuple[int, str, Any]]:
            if watch.is_overdue():
                raise watchdog.Stuck(watch.message)
            return self._finished(seats, _LOOK_SECONDS)

        while True:
            answered = self._shared(finished)
            if answered:
                return answered

    def close(self, keep: Collection[int] = ()) -> None:
        """Closes this process's episodes, but for the seats to `keep`. A failure to close one is only logged."""
        seats = [seat for seat in self._games if seat not in keep]
        unfinished = [self._calls.pop(seat) for seat in seats if seat in self._calls]
        self.config.workers.cancel(unfinished, _GRACE_SECONDS)  # which waits, so that what they open is closed
        self.outcomes = {seat: outcome for seat, outcome in self.outcomes.items() if seat in keep}
        if hasattr(self.config.env, "close"):
            for seat in seats:
                self.vacate(seat)
            closing = [self._calls.pop(seat) for seat in seats]
            self._run(closing, math.inf)
            warn_unclosed([call.result for call in closing])
        for seat in seats:
            del self._games[seat]

    def _begin(self, seat: int, method: Callable[..., object], *arguments: object) -> None:
        if seat not in self._games:  # it is another process's
            return
        call = Call(functools.partial(_attempt, method, self._games[seat], *arguments), self.config.settings.timeout)
        self._calls[seat] = call
        if self.config.workers.limit:
            self.config.workers.submit(call)

    def _finished(self, seats: Collection[int], seconds: float) -> list[tuple[int, str, Any]]:
        """Waits as `wait` does. Returns this process's finished calls, each as its seat, a kind and its result."""
        self._run([self._calls[seat] for seat in seats if seat in self._calls], seconds)
        finished = []
        for seat, call in list(self._calls.items()):
            if call.done:
                del self._calls[seat]
                if call.error:
                    raise call.error
                finished.append((seat, _KINDS.get(type(call.result), "plain"), call.result))
        return finished

    def _run(self, calls: list[Call], seconds: float) -> None:
        if self.config.workers.limit:
            self.config.workers.wait(calls, seconds)
            return
        for call in calls:
            call.result = call.fn()
            call.done = True

    def _shared(self, finished: Callable[[], list[tuple[int, str, Any]]]) -> list[int]:
        """Puts every process's `finished` calls in `outcomes`. They travel as JSON, so a tuple arrives as a list."""

        def with_images() -> list[tuple[int, str, Any, dict[str, str]]]:
            return [(seat, kind, result, _files_to_send(result)) for seat, kind, result in finished()]

        seats = []
        for seat, kind, result, files in itertools.chain.from_iterable(hosts.gather_results(with_images)):
            images.restore({digest: base64.b64decode(file) for digest, file in files.items()})
            if kind == "step" and not isinstance(result, Step):
                result = Step(*result)
                result = result._replace(choices=tuple(result.choices))
            elif kind == "failure":
                result = Failure(*result)
            self.outcomes[seat] = result
            seats.append(seat)
        return seats


def _images_of(step: Step) -> list[images.Image]:
    return images.within([step.observation, step.request])


def _files_to_send(outcome: object) -> dict[str, str]:
    """An outcome's images in base64, by their digests. A tag alone would mean nothing to the other processes."""
    if hosts.count() == 1 or not isinstance(outcome, Step):
        return {}
    return {digest: base64.b64encode(file).decode() for digest, file in images.stored(_images_of(outcome)).items()}


def warn_unclosed(outcomes: Collection[object]) -> None:
    """Logs the failures among the outcomes of closing episodes."""
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if failures:
        log.warning(f"{len(failures)} episodes could not be closed. The first: {failures[0].cause}")


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """In the block, a signal that would kill the process at once raises SystemExit, so that episodes are closed."""
    fatal_signals = []
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                fatal_signals.append(number)
                signal.signal(number, _exit_on_signal)
    try:
        yield
    finally:
        for number in fatal_signals:
            signal.signal(number, signal.SIG_DFL)


class _SignalExit(SystemExit):
    """An exit that a signal caused. Unlike an environment's own call of `exit`, it ends more than one episode."""


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    raise _SignalExit(128 + number)


def _attempt(fn: Callable[..., object], *arguments: object) -> object:
    """Returns the call's result, or its `Failure`."""
    try:
        return fn(*arguments)
    except _SignalExit:
        raise
    except (Exception, SystemExit) as error:
        return Failure.of(error)
