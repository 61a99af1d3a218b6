"""A run's folder: what it was started with, who may write to it, and what may change when it resumes."""

import atexit
import collections
import contextlib
import functools
import importlib.metadata
import inspect
import json
import logging
import os
import pathlib
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import jax
from etils import epath
from ml_collections import ConfigDict

from rljax import hosts, redaction
from rljax.config import function_name, leaves, record
from rljax.data.digests import digest
from rljax.errors import UsageError, require
from rljax.runtime.workdir import _header_shape, formats, storage, trust
from rljax.runtime.workdir.checkpoints import Checkpoints

log = logging.getLogger("rljax")

# These say how long a run is, where it runs and what it reports. They do not say what it learns.
_MAY_CHANGE = (
    "steps", "epochs", "profile", "compile_cache", "mesh.", "distributed.", "compute.", "rollout.slots", "checkpoint.",
    "eval.every", "log.", "env.timeout", "env.workers", "env.lockstep", "env.replay", "scoring.", "data.max_rows",
    "data.max_bytes",
)  # fmt: skip
# Nor do these, which say how a remote judge is reached.
_JUDGE_CONNECTION = re.compile(r"(needs|recipe\.models)\.[^.]+\.(url|key_variable|timeout|retries|concurrency)")
_RUN_FILES = ("checkpoints", "metrics.jsonl", "model", "samples.jsonl", "tensorboard")
PHASES = "phases.json"  # a run in phases has this file, and a folder for each


def may_change(key: str) -> bool:
    """Whether a config key may have another value when a run resumes."""
    return key.startswith(_MAY_CHANGE) or bool(_JUDGE_CONNECTION.fullmatch(key))


class Workdir:
    """The folder of one run, on a disk or in a bucket. Its *header*, config.json, records how the run was started."""

    def __init__(self, path: epath.PathLike):
        require(os.fspath(path), "The workdir is empty. Name a folder with --workdir.")
        self.path = storage.resolve(path)
        require(self.path.is_dir() or not self.path.exists(), f"The workdir {self.path} is a file, not a folder.")

    @functools.cached_property
    def assets(self) -> pathlib.Path:
        """A local folder with the model's config and tokenizer, in today's format."""
        needs_migration = self.header()["first_format"] == 1
        if not needs_migration and not storage.is_remote(self.path):
            return pathlib.Path(self.path, "model")
        copy = pathlib.Path(tempfile.mkdtemp(prefix="rljax-"))
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        storage.copy_files(self.path / "model", copy)
        if needs_migration:
            formats.migrate_assets(copy)
        return copy

    def write_assets(self, save: Callable[[pathlib.Path], None]) -> None:
        """Replaces the folder `model` with the files that `save` writes into a local folder."""
        if (self.path / "model").exists():  # an earlier start may have had another model
            (self.path / "model").rmtree()
        with tempfile.TemporaryDirectory() as folder:
            save(pathlib.Path(folder))
            storage.copy_files(pathlib.Path(folder), self.path / "model")

    def stored_header(self) -> dict[str, Any]:
        """Returns the header as it was stored, in the format of the release that wrote it."""
        file = self.path / "config.json"
        require(file.exists(), f"{self.path} is not the workdir of a run: it has no config.json.")
        try:
            header = json.loads(file.read_bytes())
            version = header["format"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UsageError(f"{file} was not written by rljax, or is damaged. Choose another workdir.") from error
        formats.check_readable(version, self.path)
        flaw = _header_shape.flaw(header)
        require(not flaw, f"{file} is damaged: {flaw}. Put it back as rljax wrote it, or choose another workdir.")
        return header

    def header(self) -> dict[str, Any]:
        """Returns the header, migrated to today's format."""
        return formats.header_of(self.stored_header())

    def check(self, config: ConfigDict) -> None:
        """Refuses a folder that holds something else, or a run with another config. Warns of smaller changes."""
        if not (self.path / "config.json").exists():
            self.check_unused()
            return
        header = self.header()
        if not self.has_trained():
            return
        self._check_checkpoints(header)
        self.check_same_config(config)
        self._warn_of_edited_code(header, config)
        _warn_of_another_environment(header.get("environment", {}))

    def check_unused(self) -> None:
        """Refuses a folder without a header that has files which a new run would overwrite, or be mistaken for."""
        require(
            not (self.path / PHASES).exists(),
            f"{self.path} holds a run in phases, and this config has none. Choose a new workdir; to start it from "
            f"this run's weights, add --config.init_from={self.path}.",
        )
        for name in _RUN_FILES:
            if (self.path / name).exists():
                raise UsageError(f"{self.path} holds {name}, but no run. Choose another workdir.")

    def check_same_config(self, config: ConfigDict) -> None:
        """Refuses a config that differs from the run's in more than may change when it resumes."""
        header = self.header()
        old = dict(leaves(header["config"]))
        new = dict(leaves(record(formats.with_kept_defaults(config, header))))
        changes = config_changes(old, new, may_change)
        require(
            not changes,
            f"{self.path} holds a run with another config: {changes}. "
            f"Choose a new workdir; to start it from this run's weights, add --config.init_from={self.path}, or to "
            f"keep the optimiser's state too, --config.branch_from={self.path}.",
        )

    def _warn_of_edited_code(self, header: dict[str, Any], config: ConfigDict) -> None:
        edited = [name for name, now in _code(config).items() if header.get("code", {}).get(name, now) != now]
        if edited:
            log.warning(
                f"{', '.join(edited)} changed since the run in {self.path} began. Its earlier steps are kept, and "
                "are not those of the new code. To start afresh, choose a new workdir."
            )

    def _check_checkpoints(self, header: dict[str, Any]) -> None:
        """A run that was killed before its first checkpoint starts again. One that has lost its checkpoints may not."""
        checkpoints = Checkpoints(self.path)
        if not checkpoints.steps():
            step = self._logged_step()
            require(
                not checkpoints.were_saved() and not formats.must_have_saved(header, step),
                f"The run in {self.path} reached step {step}, but its checkpoints are gone. Starting again there would "
                "erase its logs. Put them back, or choose a new workdir.",
            )

    def _logged_step(self) -> int:
        """The last step in metrics.jsonl, whose first line is step 0; -1 if it has none."""
        metrics = self.path / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") - 1 if metrics.exists() else -1

    def has_trained(self) -> bool:
        """Whether the run has finished a step or a checkpoint. One that has not has nothing to lose."""
        return any(self.path.glob("checkpoints/*/progress.json")) or self._logged_step() > 0

    def has_finished(self) -> bool:
        """Whether the run has saved its last step."""
        steps = Checkpoints(self.path).steps()
        return bool(steps) and steps[-1] >= self.header()["config"]["steps"]

    def write_header(
        self, config: ConfigDict, origin: dict[str, Any], resuming: bool, parent: "Workdir | None" = None
    ) -> None:
        """Writes config.json.

        Args:
          config: the run's.
          origin: how the run was started: its experiment, variant and overrides.
          resuming: whether the run goes on from a checkpoint of its own.
          parent: the run that it branches from, if it does so now.
        """
        continued = self if resuming else parent
        header = {
            "format": formats.FORMAT,
            "first_format": continued.header()["first_format"] if continued else formats.FORMAT,
            **redaction.in_record(origin),
            "config": record(config),
            "code": self.header().get("code", {}) if self.has_trained() else _code(config),
            "environment": _environment(),
        }
        if not resuming:
            Checkpoints(self.path).forget()
        trust.remember(header)
        storage.write_whole(self.path / "config.json", json.dumps(header, indent=2).encode() + b"\n")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Locks the workdir against other runs, except in a bucket. The lock goes however the process ends."""
        with contextlib.ExitStack() as stack:
            if not storage.is_remote(self.path):
                hosts.on_leader(lambda: self._lock(stack))
                self._check_shared()
            yield

    def _lock(self, stack: contextlib.ExitStack) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0).acquire())
        except filelock.Timeout as error:
            raise UsageError(
                f"{self.path} is in use by another run. Stop that one, or choose another workdir."
            ) from error

    def _check_shared(self) -> None:
        """Refuses a workdir that some process cannot see, since each writes its own part of a checkpoint."""
        if jax.process_count() > 1:
            probe = self.path / hosts.on_leader(lambda: f".shared-{uuid.uuid4().hex}")
            hosts.on_leader(probe.touch)
            self.path.mkdir(parents=True, exist_ok=True)  # NFS would remember for a minute that it was missing
            seen = hosts.gather(probe.exists())
            hosts.on_leader(probe.unlink)
            require(all(seen), f"The processes do not share the workdir {self.path}. Use a shared disk or gs://.")


def config_changes(old: dict[str, Any], new: dict[str, Any], is_free: Callable[[str], bool]) -> str:
    """Describes how two flattened configs differ, apart from the keys that are free to. It is empty if they do not."""
    changes = []
    for key in old | new:
        is_same = key in old and key in new and old[key] == new[key]
        if not is_same and not is_free(key):
            changes.append(f"{key} was {old.get(key, 'unset')!r} and is now {new.get(key, 'unset')!r}")
    if len(changes) > 6:
        changes = [*changes[:6], "..."]
    if changes:
        return "; ".join(changes)
    for section in ("recipe.derive", "rewards"):  # in these the order matters too
        old_order = [key for key in old if key.startswith(f"{section}.")]
        new_order = [key for key in new if key.startswith(f"{section}.")]
        if old_order != new_order:
            return f"{section} is in another order"
    return ""


def _warn_of_another_environment(then: dict[str, Any]) -> None:
    now = _environment()
    differences = [f"{key} was {then.get(key)!r} and is {now[key]!r}" for key in now if then.get(key) != now[key]]
    if differences:
        log.warning(f"Rounding may differ from an unbroken run: {'; '.join(differences)}.")


def _code(config: ConfigDict) -> dict[str, str]:
    """Returns a digest of the source of each of the user's functions and classes in a config, by name.

    The functions that those call are not followed.
    """
    sources: dict[str, set[str]] = collections.defaultdict(set)  # a set, since lambdas share a name
    for _, value in leaves(config):
        if not callable(value) or str(getattr(value, "__module__", "")).startswith("rljax."):
            continue
        # A class counts by its methods, since a notebook keeps no source for the whole.
        members = vars(value).values() if inspect.isclass(value) else [value]
        for function in filter(inspect.isfunction, members):
            with contextlib.suppress(OSError):  # not every function has a source
                sources[function_name(value)].add(inspect.getsource(function))
    return {name: digest(sorted(texts))[:16] for name, texts in sources.items()}


def _environment() -> dict[str, Any]:
    """Returns the versions and the hardware, which with the config decide the exact bits of a result."""
    packages = ("rljax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {name: importlib.metadata.version(name) for name in packages} | {
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "processes": jax.process_count(),
        "threads": os.environ.get("PJRT_NPROC", str(cores)),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }
