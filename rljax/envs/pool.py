"""Running many episodes of an environment at once, so that one which fails or hangs costs only itself."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from rljax import hosts, watchdog
from rljax.config import Stage, at_least
from rljax.data.json_rows import Row
from rljax.envs import protocol
from rljax.envs.protocol import Step
from rljax.errors import require
from rljax.rewards.failures import Failure

log = logging.getLogger("rljax")

_GRACE = 5.0  # seconds
Outcomes = dict[int, Step | Failure]  # by episode: what happened, without the state; or why it failed


@dataclasses.dataclass(frozen=True)
class EnvConfig:
    """An environment, and `config.env`, which says how it is run."""

    env: Any
    settings: ConfigDict
    timeout: float = 0.0  # of all the calls of one turn, as `scoring.timeout`

    @classmethod
    def of(cls, config: ConfigDict) -> "EnvConfig | None":
        if not config.env.make:
            require(not config.env.name, "env.name is set, but this experiment has no environment.")
            return None
        at_least(config, 1, "env.max_turns", "env.max_tokens")
        at_least(config, 0, "env.workers", "env.timeout")
        at_least(config, -1, "env.history")
        make = Stage.of(config.env.make)
        require(not config.env.name or "name" in make.needs, "env.name is set, but this environment takes no name.")
        env = make({"name": config.env.name})
        for method in ("reset(task, seed)", "step(state, action)"):
            require(callable(getattr(env, method.split("(")[0], None)), f"An environment needs a method {method}.")
        return cls(env, config.env, config.scoring.timeout)

    @property
    def inputs(self) -> dict[str, Any]:
        """What a source of rows can ask for."""
        return {"env": self.env, "max_turns": self.settings.max_turns}


class Games:
    """Numbered episodes. Each process runs a share of them, and all learn every outcome."""

    def __init__(self, world: EnvConfig):
        self.env = world.env
        self.settings = world.settings
        self.timeout = world.timeout
        self.states: dict[int, Any] = {}
        self.lock = threading.Lock()
        self.closed = False

    @classmethod
    @contextlib.contextmanager
    def open(cls, world: EnvConfig) -> Iterator["Games"]:
        """They are closed afterwards, for which a signal that would end the process at once raises SystemExit."""
        games = cls(world)
        main = threading.current_thread() is threading.main_thread()
        fatal = [x for x in (signal.SIGTERM, signal.SIGHUP) if main and signal.getsignal(x) == signal.SIG_DFL]
        for number in fatal:
            signal.signal(number, _end)
        try:
            yield games
        finally:
            games.close()
            for number in fatal:
                signal.signal(number, signal.SIG_DFL)

    def reset(self, starts: Mapping[int, tuple[Row, int]]) -> Outcomes:
        mine = [i for i in starts if i % jax.process_count() == jax.process_index()]
        return self._outcomes({i: functools.partial(self._reset, i, *starts[i]) for i in mine})

    def step(self, actions: Mapping[int, str]) -> Outcomes:
        mine = [i for i in actions if i in self.states]
        return self._outcomes({i: functools.partial(self._step, i, actions[i]) for i in mine})

    def last_rewards(self, cut_off: Sequence[int]) -> dict[int, float | Failure | None]:
        """What episodes that a limit has cut off earn at their end, where the environment says."""
        if not hasattr(self.env, "last_reward") or not cut_off:
            return {}
        mine = {
            i: functools.partial(protocol.last_reward, self.env, self.states[i]) for i in cut_off if i in self.states
        }
        return self._gathered(mine)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            states = dict(self.states)
        if hasattr(self.env, "close"):
            results = self._run({i: functools.partial(protocol.close, self.env, x) for i, x in states.items()})
            if failures := [x for x in results.values() if x]:
                log.warning(f"{len(failures)} episodes could not be closed. The first: {failures[0].cause}")

    def _reset(self, i: int, task: Row, seed: int) -> Step:
        step = protocol.reset(self.env, task, seed)
        with self.lock:
            self.states[i] = step.state
            late = self.closed
        if late:
            protocol.close(self.env, step.state)
        return step

    def _step(self, i: int, action: str) -> Step:
        step = protocol.step(self.env, self.states[i], action)
        self.states[i] = step.state
        return step

    def _outcomes(self, calls: Mapping[int, Callable[[], Step]]) -> Outcomes:
        without_state = {i: lambda call=call: call()[1:] for i, call in calls.items()}
        return {i: x if isinstance(x, Failure) else Step(None, *x) for i, x in self._gathered(without_state).items()}

    def _gathered(self, calls: Mapping[int, Callable[[], Any]]) -> dict[int, Any]:
        """The result or the `Failure` of every process's calls."""

        def run() -> list[tuple[int, bool, Any]]:
            with watchdog.watching("The environment", self.timeout):
                return [(i, isinstance(x, Failure), x) for i, x in self._run(calls).items()]

        shares = hosts.gather_results(run)
        return {i: Failure(*x) if failed else x for share in shares for i, failed, x in share}

    def _run(self, calls: Mapping[int, Callable[[], Any]]) -> dict[int, Any]:
        if not self.settings.workers:
            return {i: _attempt(call) for i, call in calls.items()}
        waiting = collections.deque(calls.items())
        results = {}
        limit = self.settings.timeout or threading.TIMEOUT_MAX
        running: dict[concurrent.futures.Future[Any], tuple[int, float]] = {}
        awaited: dict[int, list[concurrent.futures.Future[Any]]] = {i: [] for i in calls}
        try:
            while waiting or running:
                while waiting and len(running) < min(self.settings.workers, getattr(self.env, "workers", math.inf)):
                    i, call = waiting.popleft()
                    running[protocol.in_a_thread(functools.partial(_attempt, call, awaited[i]))] = i, time.monotonic()
                left = next(iter(running.values()))[1] - time.monotonic() + limit
                concurrent.futures.wait(running, left, concurrent.futures.FIRST_COMPLETED)
                for future, (i, started) in list(running.items()):
                    if future.done() or time.monotonic() - started >= limit:
                        late = Failure(f"no answer in {limit:g} s (env.timeout)")
                        results[i] = future.result() if future.done() else late
                        del running[future]
        finally:
            concurrent.futures.wait(running, _GRACE)  # after an interrupt, so that what they open is closed
            for future in itertools.chain(*awaited.values()):
                future.cancel()
        return results


class _Ended(SystemExit):
    """By a signal, and not by an environment's own call of exit."""


def _end(number: int, _: Any) -> None:
    raise _Ended(128 + number)


def _attempt(call: Callable[[], Any], awaited: list[Any] | None = None) -> Any:
    if awaited is not None:
        protocol.AWAITED.set(awaited)
    try:
        return call()
    except _Ended:
        raise
    except (Exception, SystemExit) as error:
        return Failure.of(error)
