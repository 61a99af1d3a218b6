"""Checkpoints. Orbax writes the arrays; `progress.json`, written after them, is what makes a checkpoint count."""

import contextlib
import errno
import functools
import hashlib
import json
import logging
import os
import sys
import time
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from rljax import hosts
from rljax import mesh as meshes
from rljax.errors import UsageError, require
from rljax.runtime._cluster import was_lost
from rljax.runtime.workdir import _damage, formats, host_data
from rljax.runtime.workdir.best import Scored, highest, logged_scores
from rljax.runtime.workdir.storage import is_remote, write_whole
from rljax.types import Memory, Stored

log = logging.getLogger("rljax")

Step = int | str | None  # as users name a checkpoint: its step, "best", or None for the latest
Shapes = dict[str, tuple[int, ...]]

ONLY_AS_BEST = "only_as_best"  # the note of a checkpoint that was not due, and was written for its score
_MARK = "progress.json"
_FROZEN = "frozen"  # the part of the state that never changes is written once, into a folder of this name


class Checkpoints:
    """The checkpoints of one workdir. Each is a folder that is named for its step."""

    def __init__(self, workdir: epath.Path):
        self.folder = workdir / "checkpoints"
        self._note = workdir / "saved_step"  # outside that folder, so that its loss can be told from a fresh start
        self._branch_note = workdir / "branched_at"

    def steps(self) -> list[int]:
        """Returns the steps of the checkpoints that were written to the end, in order."""
        names = [mark.parent.name for mark in self.folder.glob(f"*/{_MARK}")]
        return sorted(int(name) for name in names if name.isdigit())

    def latest(self) -> int:
        """Returns the step of the last checkpoint that is undamaged."""
        return hosts.on_leader(self._latest)

    def chosen(self, step: Step) -> int:
        """Returns the step that a user has asked for, having checked that its checkpoint is there and undamaged."""
        if step is None or step == "latest":
            return self.latest()
        is_number = str(step).isascii() and str(step).isdigit()
        require(is_number or step == "best", f"A step is a whole number, `best` or `latest`, not {step!r}.")
        return hosts.on_leader(lambda: self._checked(int(step) if is_number else self._best()))

    def best(self) -> Scored | None:
        """Returns the kept checkpoint with the highest eval/score, if any has been evaluated.

        Only steps that the run has trained count. So step 0 does not, even if a stop has saved it. Nor do the steps
        that a branch has inherited, whose scores may be those of other rewards.
        """
        return self._best_of(logged_scores(self.folder.parent))

    def _best_of(self, scores: list[Scored]) -> Scored | None:
        started_at = int(self._branch_note.read_text()) if self._branch_note.exists() else 0
        steps = [step for step in self.steps() if step > started_at]
        return highest([scored for scored in scores if scored.step in steps])

    def note_branch(self, step: int) -> None:
        """Notes that the run's log up to `step` is another run's."""
        write_whole(self._branch_note, b"%d\n" % step)

    def _best(self) -> int:
        run = self.folder.parent
        scores = logged_scores(run)
        kept = self._best_of(scores)
        if kept is None:
            raise UsageError(
                f"No checkpoint that {run} has trained has an eval/score, so none is the best. {self._listing()}"
            )
        of_all = highest(scores)
        if of_all and of_all.score > kept.score:
            when = f"at step {of_all.step}" if of_all.step else "before any training"
            _warn_once(
                f"Step {kept.step} is the best that {run} has trained and kept, with eval/score {kept.score:.4g}. "
                f"It had {of_all.score:.4g} {when}."
            )
        return kept.step

    def _checked(self, step: int) -> int:
        require(step in self.steps(), f"{self.folder.parent} has no checkpoint of step {step}. {self._listing()}")
        for folder in (self.folder / _FROZEN, self.folder / str(step)):
            fault = _fault(folder)
            require(not fault, f"The checkpoint {folder} is damaged: {fault}.")
        return step

    def _listing(self) -> str:
        return f"Its kept steps: {', '.join(map(str, self.steps())) or 'none yet'}."

    def _latest(self) -> int:
        steps = self.steps()
        require(steps, f"{self.folder.parent} has no checkpoint yet.")
        fault = _fault(self.folder / _FROZEN)
        if fault:
            raise UsageError(f"{self.folder / _FROZEN}, which every checkpoint needs, is damaged: {fault}.")
        faults: list[str] = []
        for step in reversed(steps):
            fault = _fault(self.folder / str(step))
            if not fault:
                if faults:
                    _warn_once(f"In {self.folder}, {'; '.join(faults)}. That of step {step} is used in its place.")
                return step
            faults.append(f"the checkpoint of step {step} is damaged ({fault})")
        raise UsageError(f"In {self.folder}, {'; '.join(faults)}. There is no earlier one.")

    def progress(self, step: int) -> formats.Progress:
        """Returns what was noted with a checkpoint."""
        return _progress(self.folder / str(step))

    def digest(self, step: int) -> str:
        """Returns a digest that only a copy of this checkpoint shares, since Orbax names its files at random."""

        def of_manifests() -> str:
            fault = _fault(self.folder / str(step))
            require(not fault, f"The checkpoint {self.folder / str(step)} is damaged: {fault}.")
            return hashlib.sha256((self.folder / str(step) / "arrays/manifest.ocdbt").read_bytes()).hexdigest()

        return hosts.on_leader(of_manifests)

    def were_saved(self) -> bool:
        """Whether there has been a checkpoint, even if it is gone."""
        return self._note.exists()

    def forget(self) -> None:
        """Removes the notes of earlier checkpoints, so that the run may start afresh."""
        self._note.unlink(missing_ok=True)
        self._branch_note.unlink(missing_ok=True)

    def set_aside_after(self, step: int) -> None:
        """Makes the damaged checkpoints after `step` stop counting. On a disk they are kept under another name."""
        folders = [self.folder / str(saved) for saved in self.steps() if saved > step]
        for later in folders:
            if is_remote(later):
                (later / _MARK).unlink()
            else:
                later.rename(self.folder / f"{later.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")

    def save(self, step: int, state: Stored, notes: dict[str, Any], keep: int, best: int | None = None) -> None:
        """Writes a checkpoint, and once it is whole removes all but the last `keep` and the `best`.

        `notes` go into its progress.json. If this step has a checkpoint already, only its notes are updated. One whose
        notes have `ONLY_AS_BEST` does not count among the last, so that it never takes the place of a regular one.
        """
        before = hosts.on_leader(self.steps)
        if step in before:
            hosts.on_leader(lambda: _write_mark(self.folder / str(step), self.progress(step) | notes))
            hosts.on_leader(lambda: self._prune(step, keep, best))
            return
        hosts.on_leader(lambda: self._remove_all_but(before))
        try:
            if not before:
                _write(self.folder / _FROZEN, state[_FROZEN], {})
            _write(self.folder / str(step), {key: value for key, value in state.items() if key != _FROZEN}, notes)
        except Exception as error:
            if was_lost(error):
                raise
            if jax.process_count() == 1:  # among several, the next save clears up, once nobody is writing
                with contextlib.suppress(OSError):
                    self._remove_all_but(before)
            last = f"That of step {before[-1]} is whole" if before else "There is no earlier one"
            raise UsageError(
                f"The checkpoint of step {step} could not be written to {self.folder}: {_cause(error)}. "
                f"{last}. Mend that, and run the same command again."
            ) from error
        hosts.on_leader(lambda: self._prune(step, keep, best))

    def finish_saving(self, keep: int, keep_best: bool) -> None:
        """Removes the old checkpoints, if a kill stopped the latest `save` before it had done so.

        A run that has taken its last step needs this, since it will not save again.
        """

        def finish() -> None:
            step = self.steps()[-1]
            if not self._note.exists() or self._note.read_bytes() != b"%d\n" % step:
                best = self.best() if keep_best else None
                self._prune(step, keep, best.step if best else None)

        hosts.on_leader(finish)

    def _prune(self, step: int, keep: int, best: int | None) -> None:
        self._remove_all_but({*self._regular_steps()[-keep:], step, best})
        write_whole(self._note, b"%d\n" % step)  # last, so that it also tells that the pruning is done

    def shapes(self, step: int) -> Shapes:
        """Returns the shape of each array of a checkpoint, as `shapes_of` would for the state that was saved."""
        frozen = {f"{_FROZEN}.{name}": shape for name, shape in _stored_shapes(self.folder / _FROZEN).items()}
        return _stored_shapes(self.folder / str(step)) | frozen

    def restore(self, step: int, like: Stored) -> Stored:
        """Reads the entries of the state that `like` has, onto its shardings."""
        changing = {key: value for key, value in like.items() if key != _FROZEN}
        return _read(self.folder / str(step), changing) | {_FROZEN: _read(self.folder / _FROZEN, like[_FROZEN])}

    def _regular_steps(self) -> list[int]:
        steps = []
        for step in self.steps():
            with contextlib.suppress(ValueError, TypeError):  # its notes are damaged, so it is of no use
                if not self.progress(step).get(ONLY_AS_BEST):
                    steps.append(step)
        return steps

    def _remove_all_but(self, steps: Collection[int | None]) -> None:
        """Removes every other checkpoint, whole or not. The frozen part goes only if no step is kept."""
        if not self.folder.exists():
            return
        kept = {*map(str, steps), _FROZEN} if steps else set()
        for folder in self.folder.iterdir():
            if folder.name not in kept and (folder.name.isdigit() or folder.name == _FROZEN):
                (folder / _MARK).unlink(missing_ok=True)  # first, so that a half-removed one does not count
                folder.rmtree(missing_ok=True)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _cause(error: Exception) -> str:
    """Says in a few words why a write failed. Orbax wraps the system's error, so only its text tells of a full disk."""
    text = _one_line(error)
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code) in text:
            return f"the disk is full ({os.strerror(code)})"
    return text[:300]


def _progress(folder: epath.Path) -> formats.Progress:
    return formats.progress_of(json.loads((folder / _MARK).read_bytes()), folder)


def _write_mark(folder: epath.Path, progress: formats.Progress) -> None:
    write_whole(folder / _MARK, json.dumps(progress, default=hosts.jsonable).encode())


def _fault(folder: epath.Path) -> str:
    """Returns why a checkpoint cannot be used, or "" if it can."""
    try:
        progress = _progress(folder)
    except UsageError:  # it is whole, and of a later release
        raise
    except (FileNotFoundError, ValueError, TypeError):
        return f"{_MARK} cannot be read"
    if "values" not in progress:
        return f"{_MARK} is not whole"
    if progress["files"] is not None:
        return _damage.difference(folder, progress["files"])
    try:
        formats.read_through(folder)
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        return _one_line(error)[:200]
    return ""


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _named(tree: object) -> dict[str, Any]:
    """Returns the leaves of a tree by their dotted paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _orbax_name(name: str) -> str:
    return name.replace("/", ".")


def _on_device(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _arrays(leaves: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a tree's named leaves that Orbax stores, under its names for them."""
    return {_orbax_name(name): leaf for name, leaf in leaves.items() if _on_device(leaf) and leaf.size}


@contextlib.contextmanager
def _no_echoes() -> Iterator[None]:
    """Silences Orbax's background writes. When one fails, each of the others under way prints a traceback.

    Some do so only later, so after a failure the silence is not lifted.
    """
    hook = sys.unraisablehook
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels = {logger: logger.level for logger in loggers}
    sys.unraisablehook = lambda raised: None if "Event loop is closed" in str(raised.exc_value) else hook(raised)
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    yield
    sys.unraisablehook = hook
    for logger, level in levels.items():
        logger.setLevel(level)


def _for_orbax(array: jax.Array) -> jax.Array | np.ndarray:
    """Among several processes, Orbax refuses an array that lies in only one, as it does where only the first trains.

    It takes a NumPy array, and writes the first process's. So the others give it a token in its place.
    """
    devices: Collection[jax.Device] = array.sharding.device_set
    if jax.process_count() == 1 or any(device.process_index for device in devices):
        return array
    return np.asarray(array) if array.is_fully_addressable else np.zeros(1, array.dtype)


def _write(folder: epath.Path, tree: Any, notes: dict[str, Any]) -> None:
    """Writes a tree: its device arrays with Orbax, each `Memory` as an .npz file, and the rest in progress.json."""
    import orbax.checkpoint as ocp  # slow to import, and a new run does not need it to start

    leaves = _named(tree)
    folder.mkdir(parents=True, exist_ok=True)
    arrays = _arrays(leaves)
    if arrays:
        with _no_echoes(), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            checkpointer.save(folder / "arrays", jax.tree.map(_for_orbax, arrays))

    def finish() -> None:
        values = {}
        for name, leaf in leaves.items():
            if isinstance(leaf, Memory):
                write_whole(folder / f"{name}.npz", host_data.to_bytes(leaf))
            elif not _on_device(leaf):
                values[name] = leaf
        _write_mark(folder, notes | {"format": formats.FORMAT, "values": values, "files": _damage.files_in(folder)})

    hosts.on_leader(finish)


def shapes_of(state: Stored) -> Shapes:
    """Returns the shape of each of a state's device arrays, by its stored name."""
    return {name: leaf.shape for name, leaf in _arrays(_named(state)).items()}


def _stored_shapes(folder: epath.Path) -> Shapes:
    import orbax.checkpoint as ocp

    if not (folder / "arrays").exists():
        return {}
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        described = checkpointer.metadata(folder / "arrays").item_metadata
    return {name: tuple(array.shape) for name, array in described.items()}


def _read(folder: epath.Path, like: Any) -> Any:
    """Reads a tree with the structure, shapes and shardings of `like`."""
    import orbax.checkpoint as ocp

    leaves = _named(like)
    arrays = _arrays(leaves)
    try:
        progress = _progress(folder)
        values = progress["values"]
        for name, leaf in leaves.items():
            if isinstance(leaf, Memory):
                stand_in = formats.added_memory(name, progress["format"])
                values[name] = stand_in or host_data.from_bytes((folder / f"{name}.npz").read_bytes())
        if arrays:
            restore_args = ocp.checkpoint_utils.construct_restore_args(arrays)
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
                arrays = checkpointer.restore(
                    folder / "arrays", ocp.args.PyTreeRestore(arrays, restore_args=restore_args, partial_restore=True)
                )
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UsageError(f"The checkpoint {folder} cannot be read: {_one_line(error)[:300]}") from error
    for name, leaf in leaves.items():
        if _on_device(leaf) and not leaf.size:  # Orbax cannot store an empty array
            arrays[_orbax_name(name)] = meshes.zeros(leaf)
    found = [arrays[_orbax_name(name)] if _on_device(leaf) else values[name] for name, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(like), found)
