"""Choosing which of a step's responses go into samples.jsonl."""

import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Sequence

import numpy as np

from rljax import images
from rljax.collection import roles, transcripts
from rljax.collection.transcripts import Credit, Speller
from rljax.data import sets
from rljax.data.json_rows import Row
from rljax.hosts import jsonable

_ADDED_BY_THE_LOOP = len('"step": 1000000, "split": "train", ')
# About what the small copy of an image takes in the workdir.
_PIXELS_TO_A_BYTE = 8
_MOST_IMAGE_BYTES = 25_000

Group = list[int]  # places among the transcripts


@dataclasses.dataclass(frozen=True)
class SampleSaver:
    """Saves whole groups, with the best and the worst response among them.

    Attributes:
      least: the responses that are saved whatever their size. With 0, none is.
      most_bytes: what a step's training responses may take with all further ones, and so may its evaluation's.
      speller: of the policy's tokenizer; None for a denoiser, whose steps are not saved.
      followed: the tasks of each set that every evaluation saves.
    """

    least: int
    most_bytes: int
    speller: Speller | None
    followed: int = 8

    def of_training(self, rows: Sequence[Row], credits: Sequence[Credit]) -> list[Row]:
        """The groups of the best and the worst response, of a failure, and the first of each set."""
        rows = [{name: value for name, value in row.items() if name != "score"} for row in rows]
        trained = _regroup(rows, credits)
        groups = sorted(_groups(rows), key=lambda group: ("origin" in rows[group[0]], trained.isdisjoint(group)))
        typical = [of_set[0] for of_set in _by_set(rows, groups)]
        return self._saved(rows, groups, typical, credits)

    def of_evaluation(self, rows: Sequence[Row]) -> list[Row]:
        """The same, and some tasks of each set that never change, so that they can be followed through the run."""
        groups = _groups(rows)
        by_set = _by_set(rows, sorted(groups, key=lambda group: rows[group[0]].get("task", 0)))
        in_turn = itertools.zip_longest(*(of_set[: self.followed] for of_set in by_set))
        followed = [group for one_of_each in in_turn for group in one_of_each if group]
        return self._saved(rows, groups, followed, (), extremes_first=self.speller is not None)

    def _saved(
        self,
        rows: Sequence[Row],
        groups: list[Group],
        wanted: list[Group],
        credits: Sequence[Credit],
        extremes_first: bool = True,
    ) -> list[Row]:
        if not self.least or not rows:
            return []
        extremes = _extremes(rows, groups)
        failed = [place for place, row in enumerate(rows) if "failure" in row]
        group_of = {place: group for group in groups for place in group}
        of_extremes = [group_of[place] for place in extremes]
        # A few large images fill the room, and a denoiser's report needs the tasks that it follows.
        wanted = [*of_extremes, *wanted] if extremes_first else [*wanted, *of_extremes]
        wanted += [group_of[place] for place in failed[:1]]
        in_order = dict.fromkeys(itertools.chain(extremes, *wanted, *groups))
        certain = list(in_order)[: self.least]
        wanted += [group_of[place] for place in certain]

        chosen = _Chosen(rows, credits, extremes, self.speller, room=self.most_bytes)
        chosen.add(certain, must=True)
        for place in extremes:
            chosen.add([place])
            chosen.add_tokens([place])
        for group in wanted:
            chosen.add(group)
        for group in wanted:
            chosen.add_tokens(group)
        return [chosen.saved[place] for place in sorted(chosen.saved)]


@dataclasses.dataclass
class _Chosen:
    """The rows that will be saved. Each method adds all that it is asked to, or nothing if there is no `room`."""

    rows: Sequence[Row]
    credits: Sequence[Credit]
    extremes: dict[int, str]
    speller: Speller | None
    room: int  # in bytes
    saved: dict[int, Row] = dataclasses.field(default_factory=dict)
    advantages: dict[int, np.ndarray | None] = dataclasses.field(default_factory=dict)
    shown: set[images.Image] = dataclasses.field(default_factory=set)  # the images of the saved rows

    def add(self, places: Sequence[int], must: bool = False) -> None:
        new = {place: self._summary(place) for place in places if place not in self.saved}
        size = sum(_size(row) + _ADDED_BY_THE_LOOP for row in new.values())
        new_images = set(images.within(new)) - self.shown
        size += sum(min(image.width * image.height // _PIXELS_TO_A_BYTE, _MOST_IMAGE_BYTES) for image in new_images)
        if must or size <= self.room:
            self.saved |= new
            self.shown |= new_images
            self.room -= size

    def add_tokens(self, places: Sequence[int]) -> None:
        if self.speller is None:
            return
        columns = {
            place: transcripts.by_token(self.rows[place], self.advantages[place], self.speller)
            for place in places
            if place in self.saved and "tokens" not in self.saved[place] and transcripts.TOKENS in self.rows[place]
        }
        size = sum(map(_size, columns.values()))
        if size <= self.room:
            self.saved |= {place: self.saved[place] | more for place, more in columns.items()}
            self.room -= size

    def _summary(self, place: int) -> Row:
        transcript = self.rows[place]
        self.advantages[place] = self._first_advantages(transcript)
        row = transcripts.summary(transcript, self.advantages[place])
        if place in self.extremes:
            row["extreme"] = self.extremes[place]
        return row

    def _first_advantages(self, transcript: Row) -> np.ndarray | None:
        """Those of the first update that trained on a response."""
        if transcripts.TOKENS not in transcript:  # it was waiting in a checkpoint of format 1
            return None
        found = (credit.of(transcript) for credit in self.credits)
        return next((advantages for advantages in found if advantages is not None), None)


def _size(row: Row) -> int:
    return len(json.dumps(row, default=jsonable)) + 1


def _regroup(rows: Sequence[Row], credits: Sequence[Credit]) -> set[int]:
    """Gives one `group` to rows that were sampled apart and trained on together. Returns all that were trained on."""
    places = {
        (row["task"], row[transcripts.TOKENS]["sample_id"]): place
        for place, row in enumerate(rows)
        if transcripts.TOKENS in row
    }
    trained: set[int] = set()
    for credit in credits:
        for task, sample_ids in credit.groups():
            together = [places[task, sample_id] for sample_id in sample_ids if (task, sample_id) in places]
            for place in together:
                rows[place]["group"] = rows[together[0]]["group"]
            trained.update(together)
    return trained


def _groups(rows: Sequence[Row]) -> list[Group]:
    groups = collections.defaultdict(list)
    for place, row in enumerate(rows):
        groups[row.get("group", place)].append(place)
    return list(groups.values())


def _by_set(rows: Sequence[Row], groups: Sequence[Group]) -> list[list[Group]]:
    """The groups of each set, and within it of each role."""
    by_name = collections.defaultdict(list)
    for group in groups:
        by_name[sets.name_of(rows[group[0]]), str(rows[group[0]].get(roles.COLUMN))].append(group)
    return list(by_name.values())


def _extremes(rows: Sequence[Row], groups: Sequence[Group]) -> dict[int, str]:
    """The places of the "best" and the "worst" response. Of equals, they are the first two in `groups`."""
    scored = [place for group in groups for place in group if rows[place]["reward"] is not None]
    scored = [place for place in scored if math.isfinite(rows[place]["reward"])]
    places = [place for place in scored if "origin" not in rows[place]] or scored  # the policy's own, if there are any
    if not places:
        return {}
    extremes = {max(places, key=lambda place: rows[place]["reward"]): "best"}
    others = [place for place in places if place not in extremes]
    if others:
        extremes[min(others, key=lambda place: rows[place]["reward"])] = "worst"
    return extremes
