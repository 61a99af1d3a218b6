"""Sampling how solutions go on, from the caches of their first steps."""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from rljax.errors import require
from rljax.models.decoder import Decoder
from rljax.models.packed import bucket
from rljax.sampling.guided import Guided
from rljax.sampling.sampler import Sampler, Samples
from rljax.sampling.search._solutions import Boundaries, Solution, pieces
from rljax.sampling.session import Session


class Brancher:
    """The `generate` of a search, for a model. A solution's `task` is its place in `prompts`.

    The branches of a prefix share one cache. It is copied from the prefix of the last call that has most in common with
    it, and only the rest is read. A branch's random key comes from its task and its number among that task's.

    Args:
      sampler: with a tokenizer. Its `max_new_tokens` limits a whole solution.
      model: the policy.
      prompts: token ids.
      key: a random key.
      boundaries: where steps end.
    """

    def __init__(
        self,
        sampler: Sampler,
        model: Decoder | Guided,
        prompts: Sequence[Sequence[int]],
        key: jax.Array,
        boundaries: Boundaries | None = None,
    ):
        require(sampler.tokenizer is not None, "Finding steps needs a sampler with a tokenizer.")
        sampler.check(model, prompts)
        self.sampler = sampler
        self.prompts = prompts
        self.key = key
        self.boundaries = boundaries or Boundaries()
        self.session = Session(sampler, model)
        self.stop_ids = sampler.choice(model).stop_ids
        self.room = Session.most_rows(sampler, model, max(map(len, prompts)) + 2 * sampler.max_new_tokens)
        self.drawn = collections.Counter[int]()
        self.tasks = set[int]()
        self.sampled = 0  # tokens

    def __call__(self, prefixes: Sequence[Solution], count: int, whole: bool = False) -> list[list[Solution]]:
        """`count` ways for each prefix to go on: by one step, or until it is `whole`."""
        require(not any(prefix.done for prefix in prefixes), "A solution that is done cannot go on.")
        size = max(self.room // count, 1)
        found = []
        for wave in (prefixes[i : i + size] for i in range(0, len(prefixes), size)):
            rows = {i: [*self.prompts[prefix.task], *prefix.tokens] for i, prefix in enumerate(wave)}
            self.session.sampler = self._sampler(wave, whole)
            last = self.tasks
            self.tasks = {prefix.task for prefix in wave}
            self.session.fork(rows) if last & self.tasks else self.session.clear()
            samples = self.session(rows, self._keys(wave, count))
            self.sampled += int(samples.lengths.sum())
            found += [[self._longer(x, samples, (i, g)) for g in range(count)] for i, x in enumerate(wave)]
        return found

    def texts(self, solution: Solution) -> list[str]:
        """The text of each of its steps."""
        return self.boundaries.texts(self.sampler.tokenizer, solution, self.stop_ids)

    def extended(self, prefix: Solution, new: Sequence[int], measures: np.ndarray) -> Solution:
        """The prefix with the steps of some `new` tokens. A stop token just after a separator is no step of its own."""
        tokenizer = self.sampler.tokenizer
        before = len(prefix.tokens)
        tokens = (*prefix.tokens, *new)
        found = self.boundaries(tokenizer, new, measures[:, 1])
        ends = [*prefix.ends, *(before + end for end in found if end < len(new))]
        may_join = ends and self.boundaries.by_separator and new[-1] in self.stop_ids
        if may_join and not "".join(pieces(tokenizer, tokens[ends[-1] : -1])).strip():
            ends.pop()
        stopped = new[-1] in self.stop_ids or self.sampler.has_stop_string(tokens)
        done = stopped or len(tokens) >= self.sampler.max_new_tokens
        measures = np.vstack([prefix.measures, measures])
        return Solution(prefix.task, tokens, (*ends, len(tokens)), done, stopped, measures)

    def _sampler(self, prefixes: Sequence[Solution], whole: bool) -> Sampler:
        """One that stops where the step does."""
        limit = self.sampler.max_new_tokens
        rule = self.boundaries
        left = limit - min(len(prefix.tokens) for prefix in prefixes)
        most = rule.length if rule.length and not whole else bucket(left, 1, 32)
        return dataclasses.replace(self.sampler, max_new_tokens=min(most, limit), one_step=None if whole else rule)

    def _keys(self, prefixes: Sequence[Solution], count: int) -> np.ndarray:
        numbers = np.zeros((bucket(len(prefixes), 1, 64), 2), np.uint32)
        for row, prefix in zip(numbers, prefixes, strict=False):
            row[:] = prefix.task, self.drawn[prefix.task]
            self.drawn[prefix.task] += 1
        return np.asarray(_branch_keys(self.key, numbers, count))

    def _longer(self, prefix: Solution, samples: Samples, at: tuple[int, int]) -> Solution:
        length = min(samples.lengths[at], self.sampler.max_new_tokens - len(prefix.tokens))
        measures = np.stack([x[at] for x in (samples.logprobs, samples.unfiltered_logprobs, samples.entropy)], -1)
        new = samples.tokens[at][:length].tolist()
        if self.sampler.stop:  # one may have begun in the prefix
            stops = self.sampler.has_stop_string
            length = bisect.bisect_left(range(length), True, key=lambda n: stops([*prefix.tokens, *new[:n]]))
        return self.extended(prefix, new[:length], measures[:length])


@functools.partial(jax.jit, static_argnums=2)
def _branch_keys(key: jax.Array, numbers: jax.Array, count: int) -> jax.Array:
    def keys(task: jax.Array, draw: jax.Array) -> jax.Array:
        own = jax.random.fold_in(jax.random.fold_in(key, task), draw)
        return jax.vmap(jax.random.fold_in, (None, 0))(own, np.arange(count))

    return jax.random.key_data(jax.vmap(keys)(*numbers.T))
