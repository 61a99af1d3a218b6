"""The process that kills.py kills: `rljax train`, which reports each stage that it enters and leaves.

Importing this file does the slow imports, so that a fork server can do them once for all the processes.
"""

import functools
import gc
import importlib
import os
import shutil
import threading
from collections.abc import Callable
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection
from typing import Any

_PRELOADED = (
    "rljax.cli", "rljax.runtime", "rljax.recipes", "orbax.checkpoint", "tensorboardX", "gymnasium",
    "transformers.models.auto.tokenization_auto", "transformers.models.llama.configuration_llama",
)  # fmt: skip


def _preload() -> None:
    """Hides torch, which rljax does not need, and which other packages take seconds to import if they find it."""
    find = PathFinder.find_spec
    PathFinder.find_spec = lambda name, *more: None if name == "torch" else find(name, *more)  # type: ignore[method-assign,assignment]
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)  # tracing makes many objects
    gc.enable()


class _Reporter:
    """Sends (stage, folder, step) on entering a stage, and None on leaving it. It waits for an answer to each."""

    def __init__(self, connection: Connection):
        self.connection = connection
        self.folder = ""  # of the run, the phase or the needed run that is at work
        self.step = 0

    def watch(self, owner: object, name: str, stage_of: str | Callable[..., str]) -> None:
        """Makes each call of a function a stage. `stage_of` is its name, or finds that from the call's arguments."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def watched(*arguments: Any, **named: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return function(*arguments, **named)
            stage = stage_of if isinstance(stage_of, str) else stage_of(*arguments)
            self._tell((stage, self.folder, self.step))
            try:
                return function(*arguments, **named)
            finally:
                self._tell(None)

        setattr(owner, name, watched)

    def opening(self, _: object, phase: Any, *__: object) -> str:
        self.folder = os.fspath(phase.run.path)
        self.step = 0
        return "resume" if any(phase.run.path.glob("checkpoints/[0-9]*/progress.json")) else "start-up"

    def stepping(self, loop: Any) -> str:
        self.folder = os.fspath(loop.phase.run.path)
        self.step = loop.step + 1
        return "step"

    def _tell(self, message: object) -> None:
        self.connection.send(message)
        self.connection.recv()


def train(connection: Connection, folder: str, arguments: list[str]) -> None:
    """Runs `rljax train` in `folder`, and appends its output to a file there."""
    from rljax import cli, runtime
    from rljax.runtime import pipeline
    from rljax.runtime.logs.records import Records
    from rljax.runtime.workdir.checkpoints import Checkpoints

    os.chdir(folder)
    output = os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    loop = runtime._loop.Loop
    reporter = _Reporter(connection)
    reporter.watch(runtime.Run, "_new_loop", reporter.opening)
    reporter.watch(loop, "_take_step", reporter.stepping)
    reporter.watch(pipeline.Together, "evaluate", "evaluation")
    reporter.watch(Records, "write", "logging")
    reporter.watch(Checkpoints, "save", "checkpoint")
    reporter.watch(shutil, "rmtree", "deleting")
    reporter.watch(runtime.Run, "__exit__", "end")
    cli.main(["train", *arguments])


_preload()
