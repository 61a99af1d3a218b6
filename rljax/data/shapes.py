"""Bringing rows of any layout into the standard shape of their kind, such as prompts or pairs."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rljax.data import _kinds, fields, layouts, sets, values
from rljax.data._cells import Cells
from rljax.data._tables import plain_name
from rljax.data.json_rows import Row
from rljax.errors import require, unknown

KINDS = tuple(_kinds.CONVERTERS)
_NAMES = fields.NAMES | layouts.NAMES | {sets.COLUMN}


def _unchanged(encoder: object, encode: Callable[..., Any]) -> Callable[..., Any]:
    return encode


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How rows are read.

    Users do not set these. They differ from the defaults only for a run that an earlier release began, and for the
    evaluation of a file that was named for it.
    """

    cleaned: Callable[[Row], Row] = layouts.without_nan  # is applied to each row as it comes from its file
    layout: Callable[[Row, layouts.Purpose], Row] = layouts.standard  # rearranges a data set's own layout
    names: frozenset[str] = _NAMES  # of the columns whose case and spaces do not matter
    solution: Callable[[values.Text], str] = values.last_reply  # takes the worked solution from a completion
    # Each is given a run's `Encoder` and its function for encoding prompts or examples, and returns the one to use.
    prompt_encoder: Callable[..., Callable[..., Any]] = _unchanged
    example_encoder: Callable[..., Callable[..., Any]] = _unchanged
    questions_as_chats: bool = True  # a question becomes a user's message, if the model has a chat template
    unread_cells_yield: bool = True  # an unread cell, such as a null, does not replace what was read from other columns
    separates: bool = True  # no row may be both trained on and held out
    by_set: bool = (
        True  # each set has its own share, held-out rows and part in the score; otherwise all rows are pooled
    )
    lazy: bool = True  # a large set is tokenised as it is needed
    checks_rows: bool = True  # rewards and environments may refuse rows before the run begins
    reads_images: bool = True  # otherwise a column of images is a column like any other

    @classmethod
    def of(cls, data: ConfigDict) -> "Conventions":
        return data.get("conventions") or cls()


class _Renaming(NamedTuple):
    """What to do with a row that has certain columns."""

    names: dict[str, str]  # each column's new name; empty if all keep theirs
    paths: list[str]  # the dotted paths of `data.columns` that lead into a column


class Shaper:
    """Turns the rows of a file or a source into rows of one kind.

    Args:
      kind: one of `KINDS`.
      columns: like "prompt=Ask,chosen=Good".
      chat: whether all plain text becomes messages.
      for_environment: whether the rows are an environment's tasks.
      conventions: by default, today's.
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
        self.mapping = {}  # from the data's names to ours
        for part in columns.split(","):
            if part.strip():
                ours, _, theirs = part.partition("=")
                self.mapping[plain_name(theirs)] = ours.strip()
        require(all(self.mapping) and all(self.mapping.values()), "data.columns must be like 'prompt=Ask,chosen=Good'.")
        self.kind = kind
        self.chat = chat
        self.conventions = conventions or Conventions()
        self.questions_as_chats = False  # is set for a model that has a chat template
        self.plain_questions = False  # whether any question has been left as plain text
        self.maps_where_present = False  # is set for several sets, each of which has only some of the mapped columns
        self._unseen = set(self.mapping)  # the mapped columns that no row has had yet
        self.purpose = layouts.Purpose(kind, set(self.mapping.values()), for_environment)
        self.known = {*_NAMES, *self.mapping}
        self._renaming = functools.lru_cache(256)(self._new_names)

    def renamed(self, row: Row) -> Row:
        """Returns the row with its columns under the names that are read."""
        renaming = self._renaming(tuple(row))
        result = row
        if renaming.names:
            result = {new: row[old] for old, new in renaming.names.items()}
        if renaming.paths:
            result = result | {self.mapping[path]: _nested(row, path) for path in renaming.paths}
        return result

    def __call__(self, row: Row) -> list[Row]:
        """Returns the rows of this kind that a `renamed` row holds.

        Raises KeyError for a column that is missing, and ValueError for a bad value.
        """
        row = self.conventions.layout(row, self.purpose)
        columns = fields.columns_of(tuple(row))
        is_question = columns.get("prompt") in fields.QUESTIONS
        chat = self.chat or (is_question and self.questions_as_chats)
        if is_question and not chat:
            self.plain_questions = True
        # The commonest shapes come out as they would from their converters, in far less time.
        if self.kind == "prompts" and _kinds.is_lone_prompt(row, columns):
            return [_kinds.lone_prompt(row, columns["prompt"], chat)]
        if self.kind in ("pairs", "rankings") and not chat and _kinds.is_plain_pair(row):
            if self.kind == "pairs":
                return [row]
            row = dict(row)
            row["responses"] = [row.pop("chosen"), row.pop("rejected")]
            row["scores"] = [1.0, 0.0]
            return [row]
        return _kinds.CONVERTERS[self.kind](
            Cells(row, chat, self.conventions.solution, self.conventions.unread_cells_yield)
        )

    def for_prompts(self) -> "Shaper":
        """Returns a shaper with the same settings, which reads rows as an online method does."""
        shaper = copy.copy(self)
        shaper.kind = "prompts"
        shaper.purpose = layouts.Purpose("prompts", set(self.mapping.values()), self.purpose.for_environment)
        return shaper

    def check_all_mapped(self) -> None:
        """Refuses a column of `data.columns` that none of the rows so far has had."""
        if self.maps_where_present:
            require(not self._unseen, f"data.columns names {min(self._unseen, default='')!r}, which no set has.")

    def _new_names(self, keys: tuple[str, ...]) -> _Renaming:
        plain = {key: plain_name(str(key)) for key in keys}
        mapping = self.mapping
        if self.maps_where_present:
            present = set(plain.values())
            mapping = {name: ours for name, ours in mapping.items() if {name, name.partition(".")[0]} & present}
            self._unseen -= mapping.keys()
        paths = [name for name in mapping if name not in plain.values()]
        names = {}
        for key, name in plain.items():
            if name in mapping:
                names[key] = mapping[name]
            elif name in self.conventions.names and name not in keys:  # a known column, but for its case or spaces
                names[key] = name
            else:
                names[key] = key
        # A column that a mapping displaces is kept, under another name.
        for key, name in plain.items():
            if name not in mapping and names[key] in mapping.values():
                names[key] = f"original_{key}"
        changed = any(old != new for old, new in names.items())
        return _Renaming(names if changed else {}, paths)


def _nested(row: Row, path: str) -> Any:
    """Returns the value at a dotted path into a row's nested dicts."""
    value: Any = row
    for name in path.split("."):
        inside = {plain_name(str(key)): item for key, item in value.items()} if isinstance(value, dict) else {}
        if name not in inside:
            raise KeyError(path)
        value = inside[name]
    return value
