"""Sampling the next steps of solutions, from the caches of their earlier steps."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from rljax.errors import require
from rljax.models import LanguageModel
from rljax.models.packed import bucket
from rljax.sampling.guided import Guided
from rljax.sampling.sampler import Sampler, Samples
from rljax.sampling.search._solutions import Boundaries, Solution, pieces
from rljax.sampling.session import Session


class Brancher:
    """Samples how solutions go on, as the `generate` of a search. A solution's `task` is its place in `prompts`.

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
        model: LanguageModel | Guided,
        prompts: Sequence[Sequence[int]],
        key: jax.Array,
        boundaries: Boundaries | None = None,
    ):
        require(sampler.tokenizer is not None, "Finding steps needs a sampler with a tokenizer.")
        sampler.check(model, prompts)
        self.sampler = sampler
        self.tokenizer = sampler.tokenizer
        self.prompts = prompts
        self.key = key
        self.boundaries = boundaries or Boundaries()
        self.session = Session(sampler, model)
        self.stop_ids = sampler.choice(model).stop_ids
        self.room = Session.most_rows(sampler, model, max(map(len, prompts)) + 2 * sampler.max_new_tokens)
        self.drawn = collections.Counter[int]()  # how many prefixes of each task have been branched
        self.tasks = set[int]()  # those whose prefixes the session holds
        self.sampled = 0  # tokens

    def __call__(self, prefixes: Sequence[Solution], count: int, whole: bool = False) -> list[list[Solution]]:
        """Samples `count` ways for each prefix to go on: by one step, or until it is `whole`."""
        require(not any(prefix.done for prefix in prefixes), "A solution that is done cannot go on.")
        wave_size = max(self.room // count, 1)
        branches = []
        for start in range(0, len(prefixes), wave_size):
            wave = prefixes[start : start + wave_size]
            rows = {row: [*self.prompts[prefix.task], *prefix.tokens] for row, prefix in enumerate(wave)}
            tasks = {prefix.task for prefix in wave}
            if tasks & self.tasks:
                self.session.fork(rows)
            else:
                self.session.clear()
            self.tasks = tasks
            self.session.sampler = self._sampler(wave, whole)
            samples = self.session(rows, self._keys(wave, count))
            self.sampled += int(samples.lengths.sum())
            for row, prefix in enumerate(wave):
                branches.append([self._longer(prefix, samples, (row, branch)) for branch in range(count)])
        return branches

    def texts(self, solution: Solution) -> list[str]:
        """The text of each step of a solution."""
        return self.boundaries.texts(self.tokenizer, solution, self.stop_ids)

    def extended(self, prefix: Solution, new: Sequence[int], measures: np.ndarray) -> Solution:
        """Internal: the prefix and then some `new` tokens, cut into steps. `measures` are theirs, as in `Solution`."""
        tokens = (*prefix.tokens, *new)
        new_ends = self.boundaries(self.tokenizer, new, measures[:, 1])
        ends = [*prefix.ends, *(len(prefix.tokens) + end for end in new_ends if end < len(new))]
        has_stop_token = new[-1] in self.stop_ids
        if ends and has_stop_token and self.boundaries.by_separator:
            last_step = "".join(pieces(self.tokenizer, tokens[ends[-1] : -1]))
            if not last_step.strip():  # a stop token just after a separator is no step of its own
                ends.pop()
        stopped = has_stop_token or self.sampler.has_stop_string(tokens)
        done = stopped or len(tokens) >= self.sampler.max_new_tokens
        measures = np.vstack([prefix.measures, measures])
        return Solution(prefix.task, tokens, (*ends, len(tokens)), done, stopped, measures)

    def _sampler(self, prefixes: Sequence[Solution], whole: bool) -> Sampler:
        """A sampler that stops at the end of a step, or with `whole` at the end of the solution."""
        limit = self.sampler.max_new_tokens
        if self.boundaries.length and not whole:
            most = self.boundaries.length
        else:
            most = bucket(limit - min(len(prefix.tokens) for prefix in prefixes), 1, 32)
        one_step = None if whole else self.boundaries
        return dataclasses.replace(self.sampler, max_new_tokens=min(most, limit), one_step=one_step)

    def _keys(self, prefixes: Sequence[Solution], count: int) -> np.ndarray:
        """The data of `count` new random keys for each prefix. Further rows only keep the number of shapes small."""
        tasks_and_draws = np.zeros((bucket(len(prefixes), 1, 64), 2), np.uint32)
        for row, prefix in enumerate(prefixes):
            tasks_and_draws[row] = prefix.task, self.drawn[prefix.task]
            self.drawn[prefix.task] += 1
        return np.asarray(_branch_keys(self.key, tasks_and_draws, count))

    def _longer(self, prefix: Solution, samples: Samples, index: tuple[int, int]) -> Solution:
        """The prefix followed by the sample at `index`, as far as the limit and any stop string allow."""
        length = min(samples.lengths[index], self.sampler.max_new_tokens - len(prefix.tokens))
        new = samples.tokens[index][:length].tolist()
        if self.sampler.stop:  # one may have begun in the prefix
            length = self.sampler.length_to_stop_string(prefix.tokens, new)
        measures = np.stack([samples.logprobs[index], samples.unfiltered_logprobs[index], samples.entropy[index]], -1)
        return self.extended(prefix, new[:length], measures[:length])


@functools.partial(jax.jit, static_argnums=2)
def _branch_keys(key: jax.Array, tasks_and_draws: jax.Array, count: int) -> jax.Array:
    def keys(task: jax.Array, draw: jax.Array) -> jax.Array:
        prefix_key = jax.random.fold_in(jax.random.fold_in(key, task), draw)
        return jax.vmap(jax.random.fold_in, (None, 0))(prefix_key, np.arange(count))

    return jax.random.key_data(jax.vmap(keys)(*tasks_and_draws.T))
