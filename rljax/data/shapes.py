"""Giving a row's columns the names that are read, and handing it to the reader of its kind."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from rljax.data import fields, layouts, values
from rljax.data._tables import plain_name
from rljax.data.fields import Fields, is_plain_pair
from rljax.data.json_rows import Row
from rljax.errors import require, unknown

KINDS = ("prompts", "chats", "pairs", "labels", "rankings", "steps", "episodes")
_NAMES = fields.NAMES | layouts.NAMES


def _own_way(encoder: object, encode: Any) -> Any:
    return encode


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How rows are read. These are no settings: only a stored run, or an evaluation of a named file, has others."""

    cleaned: Callable[[Row], Row] = layouts.without_nan
    layout: Callable[[Row, layouts.Purpose], Row] = layouts.standard
    names: frozenset[str] = _NAMES  # of the columns whose case and spaces do not matter
    solution: Callable[[values.Text], str] = values.last_reply
    # Each takes a run's `Encoder` and its way of encoding prompts or examples, and gives the way to use.
    prompt_encoder: Callable[[Any, Any], Any] = _own_way
    example_encoder: Callable[[Any, Any], Any] = _own_way
    questions_as_chats: bool = True
    separates: bool = True  # training rows from held-out ones that equal them
    lazy: bool = True  # a large set is tokenised as it is needed
    checks_rows: bool = True  # rewards and environments may refuse rows before the run begins

    @classmethod
    def of(cls, data: ConfigDict) -> "Conventions":
        return data.get("conventions") or cls()


class Shaper:
    """Turns the rows of a file or a source into rows of one kind.

    Args:
      kind: one of `KINDS`.
      columns: like "prompt=Ask,chosen=Good".
      chat: whether all plain text becomes messages.
      for_environment: whether the rows are an environment's tasks.
    """

    def __init__(
        self,
        kind: str,
        columns: str = "",
        chat: bool = False,
        for_environment: bool = False,
        conventions: Conventions | None = None,
    ):
        if kind not in KINDS:
            raise unknown("kind of rows", kind, KINDS)
        pairs = (part.partition("=") for part in columns.split(",") if part.strip())
        self.mapping = {plain_name(theirs): ours.strip() for ours, _, theirs in pairs}
        require(all(self.mapping) and all(self.mapping.values()), "data.columns must be like 'prompt=Ask,chosen=Good'.")
        self.kind = kind
        self.chat = chat
        self.conventions = conventions or Conventions()
        self.questions_as_chats = False  # for a model that has a chat template
        self.plain_questions = False  # whether it has left one as plain text
        self.purpose = layouts.Purpose(kind, set(self.mapping.values()), for_environment)
        self.known = {*_NAMES, *self.mapping}
        self._renaming = functools.lru_cache(256)(self._new_names)

    def renamed(self, row: Row) -> Row:
        names, nested = self._renaming(tuple(row))
        found = {self.mapping[path]: _nested(row, path) for path in nested} if nested else None
        if names:
            row = {new: row[old] for old, new in names.items()}
        return row | found if found else row

    def __call__(self, row: Row) -> list[Row]:
        """Raises KeyError for a column that is missing, and ValueError for a bad value."""
        row = self.conventions.layout(row, self.purpose)
        found = fields.columns_of(tuple(row))
        asked = found.get("prompt") in fields.QUESTIONS
        chat = self.chat or (asked and self.questions_as_chats)
        if asked and not chat:
            self.plain_questions = True
        # The commonest shapes come out as they would from `Fields`, in far less time.
        if self.kind == "prompts" and fields.is_lone_prompt(row, found):
            return [fields.lone_prompt(row, found["prompt"], chat)]
        if self.kind in ("pairs", "rankings") and not chat and is_plain_pair(row):
            if self.kind == "pairs":
                return [row]
            row = dict(row)
            row["responses"] = [row.pop("chosen"), row.pop("rejected")]
            row["scores"] = [1.0, 0.0]
            return [row]
        return getattr(Fields(row, chat, self.conventions.solution), self.kind)()

    def _new_names(self, keys: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
        """Each column's new name, or nothing if all keep theirs; and the dotted paths that lead into columns."""
        plain = {key: plain_name(str(key)) for key in keys}
        nested = [name for name in self.mapping if name not in plain.values()]
        names = {}
        for key, name in plain.items():
            usual = name in self.conventions.names and name not in keys
            names[key] = self.mapping.get(name, name if usual else key)
        # A column that a mapping displaces is kept, under another name.
        for key, name in plain.items():
            if name not in self.mapping and names[key] in self.mapping.values():
                names[key] = f"original_{key}"
        changed = any(old != new for old, new in names.items())
        return names if changed else {}, nested


def _nested(row: Row, path: str) -> Any:
    value: Any = row
    for name in path.split("."):
        inside = {plain_name(str(key)): x for key, x in value.items()} if isinstance(value, dict) else {}
        if name not in inside:
            raise KeyError(path)
        value = inside[name]
    return value
