"""An index of a run's samples.jsonl, which may be far too large to hold in memory."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import pathlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from rljax.runtime.workdir import storage

Row = dict[str, Any]  # a line of samples.jsonl

_ERROR_CHARACTERS = 200  # of each failure, in the index


@dataclasses.dataclass(frozen=True)
class View:
    """Some of a run's replies, as the page's controls choose them. An empty value chooses all."""

    step: int | None
    split: str = ""
    data_set: str = ""
    only: str = ""  # "wrong", "cut_off" or "failed"
    sort: str = "reward"  # or "step", or "rewards/NAME"
    descending: bool = True
    tab: str = "list"  # or "group"


@dataclasses.dataclass(eq=False)
class Group:
    """The saved replies to one task at one step: where they are in the file, and what is needed to choose them."""

    step: int
    split: str
    data_set: str
    task: int | None  # its place in its split; release 0.1.0 did not save that
    text: str  # a digest of the set's name and the prompt
    offsets: list[int] = dataclasses.field(default_factory=list)
    size: int = 0  # bytes in the file
    has: set[str] = dataclasses.field(default_factory=set)  # the values of `View.only` that choose one of its replies
    failures: list[str] = dataclasses.field(default_factory=list)

    def is_in(self, view: View) -> bool:
        """Whether a view shows one of its replies."""
        return (
            view.step in (None, self.step)
            and view.split in ("", self.split)
            and view.data_set in ("", self.data_set)
            and view.only in ("", *self.has)
        )


class Samples:
    """The groups of a samples.jsonl on the local disk. Making this reads the file once, a line at a time."""

    def __init__(self, file: pathlib.Path):
        self._file = file
        self.damaged_lines = 0
        self.groups = self._index() if file.exists() else []
        held_out = collections.defaultdict(set)
        for group in self.groups:
            if group.split == "eval":
                held_out[group.text].add(group.task)
        self._shared_texts = {text for text, tasks in held_out.items() if len(tasks) > 1}

    @classmethod
    @contextlib.contextmanager
    def of(cls, workdir: str) -> Iterator["Samples"]:
        """Yields a workdir's samples. Those in a bucket are copied to the disk first, since they are read twice."""
        if not storage.is_remote(workdir):
            yield cls(pathlib.Path(workdir, "samples.jsonl"))
            return
        remote = storage.resolve(workdir) / "samples.jsonl"
        with tempfile.TemporaryDirectory(prefix="rljax-") as folder:
            copy = pathlib.Path(folder, remote.name)
            if remote.exists():
                with remote.open("rb") as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
            yield cls(copy)

    def rows(self, group: Group) -> list[Row]:
        """Reads a group's rows from the file."""
        rows = []
        with self._file.open("rb") as file:
            for offset in group.offsets:
                file.seek(offset)
                rows.append(_parsed(file.readline()))
        # A run that has resumed since the index was made has written other lines there.
        return [row for row in rows if row and row["step"] == group.step]

    def task_key(self, group: Group) -> str:
        """Returns what a held-out task is known by at every step, and in every run that has it.

        That is its set and its prompt, and also its place if others have those too, as in a game with a hidden word.
        """
        return f"{group.text}-{group.task}" if group.text in self._shared_texts else group.text

    def nearest(self, view: View) -> View | None:
        """Returns the view at the nearest step where it has replies. If there is none, it chooses more widely."""
        any_reply = dataclasses.replace(view, only="")
        any_split = dataclasses.replace(any_reply, split="")
        for wider in (view, any_reply, any_split, dataclasses.replace(any_split, data_set="")):
            any_step = dataclasses.replace(wider, step=None)
            steps = [group.step for group in self.groups if group.is_in(any_step)]
            if not steps:
                continue
            if view.step is None:
                return wider
            wanted = view.step
            return dataclasses.replace(wider, step=min(steps, key=lambda step: abs(step - wanted)))
        return None

    def _index(self) -> list[Group]:
        groups: dict[tuple[object, ...], Group] = {}
        offset = 0
        with self._file.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):  # a live run is in the middle of it
                    break
                row = _parsed(line)
                if row:
                    new = _group_of(row)
                    # Rows of release 0.1.0 have no `group`, so their prompt tells their group.
                    group = groups.setdefault((new.step, new.split, row.get("group", new.text)), new)
                    group.offsets.append(offset)
                    group.size += len(line)
                    _note(group, row)
                else:
                    self.damaged_lines += 1
                offset += len(line)
        return list(groups.values())


def _parsed(line: bytes) -> Row | None:
    """Returns a line's row, or None if the line is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _group_of(row: Row) -> Group:
    data_set = str(row.get("data_source") or "")
    identity = [data_set, row.get("prompt")]
    if "task" not in row and row.get("prompt") is not None:  # episodes with one prompt may begin differently
        identity += row.get("observations", [])[:1]
    text = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    return Group(row["step"], row.get("split", "train"), data_set, row.get("task"), text)


def _note(group: Group, row: Row) -> None:
    if row.get("correct") is False:
        group.has.add("wrong")
    if row.get("finished") is False:
        group.has.add("cut_off")
    if row.get("failure"):
        group.has.add("failed")
        group.failures.append(str(row["failure"])[:_ERROR_CHARACTERS])
