"""Kills training runs at random moments, resumes them, and compares each final workdir with an unbroken run's.

Each case of kill_cases.py first runs unbroken, which gives the list of its stages and their lengths. A second run is
then killed several times along that list, each time after a random part of a random stage. It needs Linux or macOS.
"""

import collections
import dataclasses
import importlib.metadata
import multiprocessing
import os
import pathlib
import random
import shutil
import signal
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from absl import app, flags

FLAGS = flags.FLAGS
_HERE = pathlib.Path(__file__).absolute().parent
# How often each stage is aimed at. "deleting" is mostly the removal of an old checkpoint.
STAGES = {
    "start-up": 2,
    "resume": 3,
    "step": 4,
    "evaluation": 2,
    "logging": 2,
    "checkpoint": 5,
    "deleting": 2,
    "end": 0,
}
_SIGTERM_SHARE = 0.2
_SILENCE_SECONDS = 600  # after which a process counts as hung


class Stage(NamedTuple):
    name: str
    folder: str
    step: int


class Moment(NamedTuple):
    """When to kill a process."""

    place: int  # in the unbroken run's list of stages. The first stage that is at least this far is hit.
    share: float  # of that stage's usual length, to wait
    signal: signal.Signals
    on_resume: bool = False  # hits the resume that comes before `place`


class Kill(NamedTuple):
    stage: str  # the innermost that the process was in
    signal: signal.Signals
    running: bool  # if not, the stage ended before the delay did, and the process was killed at that point


class Failed(Exception):
    """A process ended with an error of its own, or hung."""


@dataclasses.dataclass
class Case:
    """The processes of one case. All use the workdir "run" in `folder`, since a workdir records some of its paths."""

    name: str
    folder: pathlib.Path
    seed: int
    stages: list[Stage] = dataclasses.field(default_factory=list)  # of the unbroken run
    seconds: dict[str, list[float]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    kills: list[Kill] = dataclasses.field(default_factory=list)

    def run_unbroken(self, fresh: bool) -> None:
        """A `fresh` interpreter has another hash seed than the fork server, and so another order in its sets."""
        if self.name == "branch":
            self._live("forkserver", variant="parent", workdir="parent")
        self.stages = self._live("spawn" if fresh else "forkserver")
        (self.folder / "run").rename(self.folder / "unbroken")

    def run_killed(self, count: int) -> None:
        for moment in self._moments(count):
            before = len(self.kills)
            self._live("forkserver", moment)
            if len(self.kills) == before:  # the run finished before it saw SIGTERM
                self._live("forkserver", moment._replace(signal=signal.SIGKILL))
        self._live("forkserver")

    def _moments(self, count: int) -> list[Moment]:
        """Draws moments along the run. The last is at its end: in its last checkpoint, or after that."""
        rng = random.Random(f"{self.seed} {self.name}")
        places = collections.defaultdict(list)
        for place, stage in enumerate(self.stages):
            places[stage.name].append(place)
        moments = []
        for name in rng.choices(list(STAGES), list(STAGES.values()), k=count - 1):
            place = rng.choice(places[name] or range(places["checkpoint"][0] + 1, len(self.stages)))
            moments.append(Moment(place, rng.random(), _signal(rng), on_resume=name == "resume"))
        last = rng.randrange(places["checkpoint"][-1], len(self.stages))
        return sorted([*moments, Moment(last, rng.random(), _signal(rng))])

    def _is_at(self, moment: Moment, stage: Stage) -> bool:
        if stage.name == "resume":
            return moment.on_resume
        if stage.name == "end" and stage.folder == self.stages[-1].folder:
            return True
        return stage in self.stages and self.stages.index(stage) >= moment.place

    def _usual_seconds(self, name: str) -> float:
        """The first of each stage includes compilation, so it counts only if there is no other."""
        seen = self.seconds[name] or self.seconds["start-up"]
        return statistics.median(seen[1:] or seen)

    def _live(self, start: str, moment: Moment | None = None, variant: str = "", workdir: str = "run") -> list[Stage]:
        """Runs one process, to its end or to the `moment`. Returns the stages that it entered."""
        arguments = [f"--config={_HERE}/kill_cases.py:{variant or self.name}", f"--workdir={workdir}"]
        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context(start)
        process = context.Process(  # type: ignore[attr-defined]
            target=_train, args=(theirs, str(self.folder), [*arguments, f"--config.seed={self.seed}"])
        )
        process.start()
        theirs.close()
        try:
            entered, kill = self._follow(ours, process.pid, moment)
            process.join(_SILENCE_SECONDS)
        finally:
            process.kill()
            ours.close()
        if kill and process.exitcode in (-kill.signal, 128 + signal.SIGTERM):
            self.kills.append(kill)
        elif process.exitcode != 0:
            raise Failed(f"status {process.exitcode}; see {self.folder / 'output.txt'}")
        return entered

    def _follow(self, connection: Connection, pid: int, moment: Moment | None) -> tuple[list[Stage], Kill | None]:
        """Answers a process's reports until it ends, and sends it the signal when its time has come."""
        entered = []
        inside: list[tuple[Stage, float]] = []  # the stages that it is in, with their starts
        kill = None
        aimed_depth = 0
        deadline = None
        while True:
            wait = _SILENCE_SECONDS if deadline is None else max(deadline - time.monotonic(), 0)
            try:
                is_silent = not connection.poll(wait)
                if is_silent and deadline is None:
                    raise Failed(f"it hung; see {self.folder / 'output.txt'}")
                stage = None if is_silent else connection.recv()
                has_ended = not is_silent and stage is None and len(inside) == aimed_depth
                if moment and deadline is not None and (is_silent or has_ended):
                    os.kill(pid, moment.signal)
                    kill = Kill(inside[-1][0].name, moment.signal, running=is_silent)
                    deadline = None
                if is_silent:
                    continue
                if stage is None:
                    left, began = inside.pop()
                    self.seconds[left.name].append(time.monotonic() - began)
                else:
                    entered.append(Stage(*stage))
                    inside.append((entered[-1], time.monotonic()))
                    if moment and not aimed_depth and self._is_at(moment, entered[-1]):
                        aimed_depth = len(inside)
                        deadline = time.monotonic() + moment.share * self._usual_seconds(entered[-1].name)
                connection.send(None)
            except (EOFError, ConnectionError):
                return entered, kill


def _signal(rng: random.Random) -> signal.Signals:
    return signal.SIGTERM if rng.random() < _SIGTERM_SHARE else signal.SIGKILL


def _train(connection: Connection, folder: str, arguments: list[str]) -> None:
    import kill_process  # the fork server has imported it already

    kill_process.train(connection, folder, arguments)


def _prepare_processes(workdir: pathlib.Path) -> None:
    """Makes starts cheap. Tiny models spend their time in imports and in the compiler."""
    xla_flags = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA dies on a flag that it no longer has
        xla_flags += " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
    defaults = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": xla_flags,
        "JAX_COMPILATION_CACHE_DIR": str(workdir / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore:resource_tracker",  # it would announce that it frees the killed processes' locks
        "TOKENIZERS_PARALLELISM": "false",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HERE), os.environ.get("PYTHONPATH")]))
    multiprocessing.set_forkserver_preload(["kill_process"])


def _result(case: Case, count: int) -> str:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or tensorboardX takes seconds to import it
    import kill_comparison

    shutil.rmtree(case.folder, ignore_errors=True)
    case.folder.mkdir(parents=True)
    try:
        case.run_unbroken(FLAGS.fresh)
        case.run_killed(count)
    except Failed as error:
        return f"FAILED: {error}"
    names = kill_comparison.differences(case.folder / "run", case.folder / "unbroken")
    return f"FAILED: {len(names)} differ: {', '.join(names[:6])}" if names else "The same"


def _print_spread(kills: list[Kill]) -> None:
    print("\n| Stage | SIGKILL | SIGTERM | Of those, as the stage ended |\n|---|---|---|---|")
    for name in [*STAGES, "all"]:
        here = [kill for kill in kills if name in (kill.stage, "all")]
        hard = sum(kill.signal == signal.SIGKILL for kill in here)
        print(f"| {name} | {hard} | {len(here) - hard} | {sum(not kill.running for kill in here)} |")


def _all_cases() -> list[str]:
    import kill_cases  # slow, since it imports JAX

    return list(kill_cases.CASES)


def main(_: list[str]) -> None:
    workdir = pathlib.Path(FLAGS.workdir).absolute()
    _prepare_processes(workdir)
    names = (FLAGS.cases or _all_cases())[: FLAGS.kills]
    kills = []
    failed = False
    print("| Case | Kills | Beside the unbroken run |\n|---|---|---|")
    for index, name in enumerate(names):
        case = Case(name, workdir / name, FLAGS.seed)
        result = _result(case, len(range(index, FLAGS.kills, len(names))))
        print(f"| `{name}` | {len(case.kills)} | {result} |", flush=True)
        kills += case.kills
        if result.startswith("FAILED"):
            failed = True
    _print_spread(kills)
    if failed:
        raise SystemExit("Some runs failed, or differ from the unbroken ones.")


if __name__ == "__main__":
    flags.DEFINE_integer("kills", 300, "In all, shared evenly among the cases.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Of the runs, and of the moments.")
    flags.DEFINE_list("cases", None, "Names from kill_cases.py. By default all.")
    flags.DEFINE_bool("fresh", True, "Whether each unbroken run has a new interpreter. A fork saves seconds.")
    flags.DEFINE_string("workdir", None, "A folder for the runs. Each case's folder is replaced.", required=True)
    app.run(main)
