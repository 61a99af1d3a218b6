"""Sampling turn after turn, with each row's cache kept in between."""

import bisect
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rljax import mesh as meshes
from rljax.models.decoder import Decoder
from rljax.models.packed import bucket, coarse
from rljax.sampling import decode
from rljax.sampling.guided import Guided
from rljax.sampling.sampler import Sampler, Samples, laid_out, parts_of, rows_fitting

_CHUNK = 64  # tokens of each row that are read at a time


class Session:
    """Samples one reply for each of some numbered rows, again and again.

    A row's cache is kept for as long as its new prompt agrees with its last one, and only the rest is read. A row that
    a call leaves out is forgotten, and cannot come back. Rows that begin with the same prompt read it once. After
    `fork`, any rows may follow.

    Attributes:
      read: how many tokens have been read into the caches.
    """

    def __init__(self, sampler: Sampler, model: Decoder | Guided):
        self.sampler = sampler
        self.model = model
        self.mesh = sampler.mesh or meshes.single()
        self.small = (model if isinstance(model, Decoder) else model.model).architecture.small
        self.recurrent = any(part.architecture.recurrent for part in parts_of(model))
        self.lanes: list[list[int]] = []  # the rows in each lane, in the order of their caches
        self.held: dict[int, list[int]] = {}  # the tokens in each row's cache
        self.size = 0  # the places in a lane
        self.read = 0

    @functools.cached_property
    def unrolled(self) -> Any:
        return laid_out(self.model, self.mesh)

    @staticmethod
    def most_rows(sampler: Sampler, model: Decoder | Guided, tokens: int) -> int:
        """How many rows of so many tokens a session has room for."""
        mesh = sampler.mesh or meshes.single()
        fitting = max(int(0.25 * rows_fitting(model, mesh, tokens)), 1)
        return meshes.lanes(mesh) * (sampler.slots or min(fitting, 1024))

    def __call__(
        self, prompts: Mapping[int, Sequence[int]], keys: np.ndarray, choices: np.ndarray | None = None
    ) -> Samples:
        """The replies [N, ...] in the order of `prompts`. Row `r` has the random key whose data is `keys[r]`.

        With `keys` [rows, G, 2], each row gets G replies, which share its cache, and they are [N, G, ...].

        `choices` [N, C, max_new_tokens] are whole replies, as ids plus one and then zeros. Each token is then drawn
        from among those that keep the row within one of its choices, and scored so.
        """
        before = {row: list(prompt[:-1]) for row, prompt in prompts.items()}  # decoding reads the last token
        with jax.set_mesh(self.mesh):
            self._drop_others(before) if self.lanes else self._begin(before)
            self._catch_up(before)
            group = keys.shape[1:-1]
            counts = np.array(list(map(len, self.lanes)), np.int32) * math.prod(group)
            parts = [self._laid({row: len(ids) for row, ids in before.items()})]
            parts += [
                self._laid({row: ids[-1] for row, ids in prompts.items()}),
                keys[self._laid({r: r for r in before})].reshape(len(self.lanes), -1, 2),
            ]
            options = None if choices is None else self._laid(dict(zip(prompts, choices, strict=True)))
            held = decode.Prompts(self.caches, *self._put([*parts, counts, options]))
            written = self.sampler.decoded(self.unrolled, held, counts, self.size * math.prod(group), self.mesh)
        places = {row: (lane, slot) for lane, rows in enumerate(self.lanes) for slot, row in enumerate(rows)}
        index = tuple(np.transpose([places[row] for row in prompts]))
        return Samples.of(*(x.reshape(len(x), self.size, *group, *x.shape[2:])[index] for x in written))

    def clear(self) -> None:
        """Forgets every row, so that any may follow."""
        self.lanes = []

    def fork(self, prompts: Mapping[int, Sequence[int]]) -> None:
        """Replaces the rows with those of the next call. Each gets a copy of the cache that has most of its prompt."""
        old = sorted(
            (self.held[row], lane, slot) for lane, rows in enumerate(self.lanes) for slot, row in enumerate(rows)
        )
        self.lanes = [[] for _ in self.lanes]
        self.held = {}
        sources = {}
        for row, ids in ((row, list(prompt[:-1])) for row, prompt in prompts.items()):
            place = bisect.bisect(old, ids, key=lambda x: x[0])  # the longest match is a neighbour in sorted order
            near = old[max(place - 1, 0) : place + 1]
            self.held[row], lane, sources[row] = max(near, key=lambda x: self._usable(x[0], ids))
            self.lanes[lane].append(row)
        self.size = max(self.size, bucket(max(map(len, self.lanes)), 2))
        with jax.set_mesh(self.mesh):
            self._resize(sources, max(map(len, prompts.values())) - 1)

    def _begin(self, before: dict[int, list[int]]) -> None:
        self.lanes = [part.tolist() for part in np.array_split(list(before), meshes.lanes(self.mesh))]
        longest = max(map(len, before.values()))
        self.size, self.capacity, self.held = bucket(len(self.lanes[0]), 2), self._room(longest), before
        distinct = [{x: i for i, x in enumerate({tuple(before[r]): 0 for r in rows})} for rows in self.lanes]
        count = self.size if self.small else bucket(max(map(len, distinct)), 2)
        length = min(bucket(longest, 4, 16), self.capacity)
        tokens = np.zeros((len(self.lanes), count, length), np.int32)
        counts = np.zeros(tokens.shape[:2], np.int32)
        for lane, found in enumerate(distinct):
            for ids, i in found.items():
                tokens[lane, i, : len(ids)] = ids
                counts[lane, i] = len(ids)
        self.read += int(counts.sum())
        self.caches = decode.prefill(self.model, *self._put([tokens, counts]), self.capacity)
        self._regroup({r: x[tuple(before[r])] for rows, x in zip(self.lanes, distinct, strict=True) for r in rows})

    def _drop_others(self, before: dict[int, list[int]]) -> None:
        sources = {row: slot for rows in self.lanes for slot, row in enumerate(rows)}
        longest = max(map(len, before.values()))
        if len(before) < len(sources) or self._room(longest) > self.capacity:
            self.lanes = [[row for row in rows if row in before] for rows in self.lanes]
            self._resize(sources, longest)

    def _resize(self, sources: dict[int, int], longest: int) -> None:
        self.capacity = max(self.capacity, self._room(longest))
        while self.size >= (64 if self.small else 8) and max(map(len, self.lanes)) <= self.size // 4:
            self.size //= 4  # in large steps, since each size is compiled
        self._regroup(sources)

    def _catch_up(self, before: dict[int, list[int]]) -> None:
        kept = {row: self._usable(self.held[row], ids) for row, ids in before.items()}
        most = max(len(ids) - kept[row] for row, ids in before.items())
        size = min(bucket(most, 1 if self.small else 2, 4), _CHUNK)
        for start in range(0, most, size):
            tokens = {row: (ids[kept[row] + start :][:size] + [0] * size)[:size] for row, ids in before.items()}
            counts = self._laid({row: len(ids[kept[row] + start :][:size]) for row, ids in before.items()})
            parts = self._put([self._laid(kept) + start, self._laid(tokens), counts])
            self.caches = decode.extend(self.model, self.caches, *parts)
        self.read += sum(len(ids) - kept[row] for row, ids in before.items())
        self.held = before

    def _usable(self, held: list[int], wanted: list[int]) -> int:
        """How many tokens of a cache serve another prompt. A recurrent state serves whole or not at all."""
        shared = len(os.path.commonprefix([held, wanted]))  # type: ignore[type-var]
        return 0 if self.recurrent and shared < len(held) else shared

    def _regroup(self, sources: dict[int, int]) -> None:
        self.caches = decode.regroup(self.caches, self._put(self._laid(sources)), self.capacity)

    def _room(self, longest: int) -> int:
        return coarse(longest, 16) if self.small else bucket(longest, 1, 256)

    def _laid(self, values: Mapping[int, Any]) -> np.ndarray:
        """[lanes, size, ...]: each row's value in its place, and zeros where there is no row."""
        laid = np.zeros((len(self.lanes), self.size, *np.shape(next(iter(values.values())))), np.int32)
        for lane, rows in zip(laid, self.lanes, strict=True):
            if rows:
                lane[: len(rows)] = [values[row] for row in rows]
        return laid

    def _put(self, tree: Any) -> Any:
        return meshes.put(tree, self.mesh, meshes.LANES)
