"""The searches and guided decoders that `config.search` names, for evaluation and for `rljax sample`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from ml_collections import ConfigDict

from rljax import rewards, sampling
from rljax.chat import Reply, Template
from rljax.chat.replies import ReplyText
from rljax.collection.reader import SUMMARIES, Reader
from rljax.collection.rollout import Rollout
from rljax.collection.solution_steps import as_samples
from rljax.config import Stage, bind
from rljax.data.values import Text
from rljax.errors import require, unknown
from rljax.evaluation import scores
from rljax.models import LanguageModel
from rljax.sampling import Boundaries, Brancher, Found, Guided, Sampler, Solution
from rljax.types import Batch, Metrics

log = logging.getLogger("rljax")

VERIFIER = "verifier"
BASE = "base"
DEFAULTS: dict[str, Any] = dict(
    methods="", budget=16, width=4, rounds=40, summary="", strength=1.0, top_k=20, answers=bind(rewards.math_classes)
)
SAMPLED = {"single": "", "rlg": BASE, "vas": VERIFIER}  # these choose among nothing; each with the model that it needs
_NEEDS = SAMPLED | {"majority": ""} | dict.fromkeys(("best_of_n", "weighted", "beam", "dvts", "mcts"), VERIFIER)


def methods(settings: ConfigDict) -> list[str]:
    return settings.methods.replace(",", " ").split()


def needed(settings: ConfigDict) -> set[str]:
    for method in (x for x in methods(settings) if x not in _NEEDS):
        raise unknown("search", method, _NEEDS)
    return {_NEEDS[method] for method in methods(settings)} - {""}


def check(settings: ConfigDict, models: Collection[str]) -> None:
    for name in sorted(needed(settings)):
        require(name in models, f"The search {settings.methods!r} needs another model: give --{name}, or needs.{name}.")
    fits = settings.width <= settings.budget or not {"beam", "dvts"} & set(methods(settings))
    require(fits, f"The search's width of {settings.width} exceeds its budget of {settings.budget}.")
    for key in ("budget", "width", "rounds", "top_k"):
        require(settings[key] >= 1, f"search.{key} must be at least 1, not {settings[key]}.")
    require(math.isfinite(settings.strength), f"search.strength must be a finite number, not {settings.strength}.")
    if settings.summary and settings.summary not in SUMMARIES:
        raise unknown("search.summary", settings.summary, SUMMARIES)


def compare_steps(verifier: Reader, boundaries: Boundaries) -> None:
    theirs = verifier.model.architecture.steps.get("separator", boundaries.separator)
    if boundaries.by_separator and theirs != boundaries.separator:
        log.warning(
            f"The verifier's steps ended on {theirs!r}, and here they end on {boundaries.separator!r}. If the policy "
            "does not write that, each solution is one step. Set boundaries.separator (--separator)."
        )


@dataclasses.dataclass
class Search:
    """Runs one search after another on the same prompts. Those that choose among whole samples share them."""

    settings: ConfigDict
    sampler: Sampler
    model: LanguageModel
    prompts: Sequence[Text]
    tokens: Sequence[Sequence[int]]
    key: jax.Array
    boundaries: Boundaries
    models: Mapping[str, Reader]
    templates: Sequence[Template]  # of each prompt
    samples: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, method: str) -> list[Found]:
        s = self.settings
        model = self.guided(method)
        brancher = Brancher(self.sampler, model, self.tokens, self.key, self.boundaries)
        score = functools.partial(self._score, brancher)
        size = max(brancher.room // s.budget, 1)

        def whole(starts: Sequence[Solution], count: int, _: bool) -> list[list[Solution]]:
            if (key := (model is self.model or method, *starts)) not in self.samples:
                self.samples[key] = brancher(starts, count, True)
            return self.samples[key]

        def answers(solutions: Sequence[Solution]) -> Any:
            return Stage.of(s.answers)({"texts": self.texts(solutions)})

        searches: dict[str, Any] = {
            "majority": functools.partial(sampling.majority_vote, whole, answers),
            "best_of_n": functools.partial(sampling.best_of_n, whole, score),
            "weighted": functools.partial(sampling.weighted_vote, whole, score, answers),
            "beam": functools.partial(sampling.beam_search, brancher, score, width=s.width, rounds=s.rounds),
            "dvts": functools.partial(sampling.dvts, brancher, score, width=s.width, rounds=s.rounds),
            "mcts": functools.partial(sampling.mcts, brancher, score, width=s.width),
        }
        search = searches.get(method, functools.partial(sampling.best_of_n, whole, lambda x: [0.0] * len(x)))
        starts = [Solution(i) for i in range(len(self.tokens))]
        return [found for i in range(0, len(starts), size) for found in search(starts[i : i + size], budget=s.budget)]

    def guided(self, method: str) -> LanguageModel | Guided:
        s = self.settings
        if method not in ("rlg", "vas"):
            return self.model
        other = self.models[SAMPLED[method]]
        same = other.tokenizer.get_vocab() == self.sampler.tokenizer.get_vocab()
        require(same, f"Under {method}, the {SAMPLED[method]} must have the policy's tokenizer.")
        if method == "rlg":
            return sampling.blended(self.model, other.model, strength=s.strength)
        return sampling.value_augmented(self.model, other.model, strength=s.strength, top_k=s.top_k)

    def replies(self, solutions: Sequence[Solution]) -> list[Reply]:
        return [
            self.templates[x.task].read_after(x.tokens, self.tokens[x.task], self.prompts[x.task]) for x in solutions
        ]

    def texts(self, solutions: Sequence[Solution]) -> list[str]:
        return [ReplyText.of(reply.text, reply) for reply in self.replies(solutions)]

    def _score(self, brancher: Brancher, solutions: Sequence[Solution]) -> np.ndarray:
        verifier = self.models[VERIFIER]
        prompts = [self.prompts[x.task] for x in solutions]
        rows = [{"tools": self.templates[x.task].tools or None} for x in solutions]
        if verifier.model.architecture.steps:
            return verifier.solution_scores(prompts, list(map(brancher.texts, solutions)), self.settings.summary, rows)
        return scipy.special.expit(verifier.scores(prompts, self.texts(solutions), rows).astype(np.float64))


def evaluate(settings: ConfigDict, rollout: Rollout, tasks: Sequence[Any], models: Mapping[str, Reader]) -> Batch:
    """Each method's mean reward and tokens for a task. The last gives the score. No search sees a reward."""
    prompts = [task.row["prompt"] for task in tasks]
    tokens = [task.tokens for task in tasks]
    templates = [rollout.contexts.template_for(task.row) for task in tasks]
    search = Search(
        settings, rollout.sampler, rollout.model, prompts, tokens, rollout.key, rollout.boundaries, models, templates
    )
    metrics: Metrics = {}
    for method in methods(settings):
        found = search(method)
        groups = [[x.solution for x in own.candidates] if method in SAMPLED else [own.best] for own in found]
        rollout.transcripts.clear()
        batch = rollout.scored(tasks, as_samples(groups, rollout.sampler.max_new_tokens), [0] * len(tasks))
        summary = scores.of_batch(batch)
        metrics |= {name: x for name, x in summary.items() if method == "single" or not name.startswith("pass@")}
        spent = float(np.mean([own.tokens for own in found])) / len(groups[0])
        metrics |= {method: summary["score"], f"tokens/{method}": spent}
    return Batch(batch, metrics, rollout.transcripts)
