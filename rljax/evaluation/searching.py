"""The searches and guided decoders that `config.search` names, for evaluation and for `rljax sample`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from ml_collections import ConfigDict

from rljax import rewards, sampling
from rljax.chat import Reply, Template
from rljax.chat.replies import ReplyText
from rljax.collection import fork_search
from rljax.collection.playing import Playing
from rljax.collection.reader import SUMMARIES, Reader
from rljax.collection.rollout import Rollout
from rljax.collection.solution_steps import as_samples
from rljax.config import Stage, bind
from rljax.data.sets import name_of
from rljax.data.tasks import Task
from rljax.data.values import Text
from rljax.errors import require, unknown
from rljax.evaluation import episode_search, scores
from rljax.evaluation.by_set import SetScores
from rljax.evaluation.episode_search import BEST_FIRST
from rljax.models import LanguageModel
from rljax.sampling import Boundaries, Brancher, Found, Guided, Sampler, Solution
from rljax.types import Batch, Metrics

log = logging.getLogger("rljax")

# The names of the other models that a search may need.
VERIFIER = "verifier"
BASE = "base"

DEFAULTS: dict[str, Any] = dict(
    methods="",
    budget=16,
    width=4,
    rounds=40,
    summary="",
    strength=1.0,
    top_k=20,
    answers=bind(rewards.math_classes),
    priority=None,
    until_solved=False,
    distinct_states=False,
)
# The methods that only sample, and choose nothing. Each has the name of the model that it needs, if any.
SAMPLED = {"single": "", "rlg": BASE, "vas": VERIFIER}
_GUIDED = ("rlg", "vas")
_VERIFIED = ("best_of_n", "weighted", "beam", "dvts", "mcts")
_NEEDS = SAMPLED | {"majority": "", BEST_FIRST: ""} | dict.fromkeys(_VERIFIED, VERIFIER)


def methods(settings: ConfigDict) -> list[str]:
    """Returns the methods that `settings`, a config's `search`, names."""
    return settings.methods.replace(",", " ").split()


def needed(settings: ConfigDict) -> set[str]:
    """Returns the names of the other models that the chosen methods need."""
    models = set()
    for method in methods(settings):
        if method not in _NEEDS:
            raise unknown("search", method, _NEEDS)
        if _NEEDS[method]:
            models.add(_NEEDS[method])
        if method == BEST_FIRST and settings.priority:
            models |= Stage.of(settings.priority).needs - fork_search.INPUTS
    return models


def check_env(settings: ConfigDict, has_env: bool) -> None:
    """Refuses a search over episodes without an environment, and one over the steps of a reply with one."""
    for method in methods(settings):
        require(has_env or method != BEST_FIRST, f"{method} forks episodes, so it needs an environment to play in.")
        require(
            not has_env or method in episode_search.METHODS,
            f"The search {method} takes single-turn tasks, and no environment. In an environment, use {BEST_FIRST} or "
            "single.",
        )


def check(settings: ConfigDict, models: Collection[str]) -> None:
    """Refuses bad settings, and methods that need another model than those named in `models`."""
    if BEST_FIRST in methods(settings) and settings.priority:
        Stage.of(settings.priority).check({*fork_search.INPUTS, VERIFIER, *models})
    for name in sorted(needed(settings)):
        require(name in models, f"The search {settings.methods!r} needs another model: give --{name}, or needs.{name}.")
    if {"beam", "dvts"} & set(methods(settings)):
        require(
            settings.width <= settings.budget,
            f"The search's width of {settings.width} exceeds its budget of {settings.budget}.",
        )
    for key in ("budget", "width", "rounds", "top_k"):
        require(settings[key] >= 1, f"search.{key} must be at least 1, not {settings[key]}.")
    require(math.isfinite(settings.strength), f"search.strength must be a finite number, not {settings.strength}.")
    if settings.summary and settings.summary not in SUMMARIES:
        raise unknown("search.summary", settings.summary, SUMMARIES)


def compare_steps(verifier: Reader, boundaries: Boundaries) -> None:
    """Warns if the verifier was trained on steps that end otherwise than those of this run."""
    trained_on = verifier.model.architecture.steps.get("separator", boundaries.separator)
    if boundaries.by_separator and trained_on != boundaries.separator:
        log.warning(
            f"The verifier's steps ended on {trained_on!r} in its training, but this run splits steps on "
            f"{boundaries.separator!r}. If the policy never writes this separator, each solution is one step. Set "
            "boundaries.separator (--separator)."
        )


@dataclasses.dataclass
class Search:
    """Runs one search after another on the same prompts. Those that choose among whole samples share them."""

    settings: ConfigDict
    sampler: Sampler
    model: LanguageModel
    prompts: Sequence[Text]
    tokens: Sequence[Sequence[int]]  # of each prompt
    key: jax.Array
    boundaries: Boundaries
    models: Mapping[str, Reader]
    templates: Sequence[Template]  # of each prompt
    rows: Sequence[Mapping[str, object]] = ()  # of each prompt, for a verifier whose template reads other columns
    samples: dict[Hashable, list[list[Solution]]] = dataclasses.field(default_factory=dict)  # kept for sharing

    def __call__(self, method: str) -> list[Found]:
        """Runs one search, and returns what it found for each prompt."""
        model = self.guided(method)
        brancher = Brancher(self.sampler, model, self.tokens, self.key, self.boundaries)
        starts = [Solution(i) for i in range(len(self.tokens))]
        at_once = max(brancher.room // self.settings.budget, 1)
        found = []
        for first in range(0, len(starts), at_once):
            found += self._search(method, brancher, starts[first : first + at_once])
        return found

    def _search(self, method: str, brancher: Brancher, starts: Sequence[Solution]) -> list[Found]:
        budget = self.settings.budget
        width = self.settings.width
        rounds = self.settings.rounds
        score = functools.partial(self._score, brancher)
        guide = method if method in _GUIDED else None

        def whole_samples(prefixes: Sequence[Solution], count: int, whole: bool) -> list[list[Solution]]:
            key = (guide, *prefixes)
            if key not in self.samples:
                self.samples[key] = brancher(prefixes, count, True)
            return self.samples[key]

        def answers(solutions: Sequence[Solution]) -> Sequence[Hashable]:
            return Stage.of(self.settings.answers)({"texts": self.texts(solutions)})

        match method:
            case "majority":
                return sampling.majority_vote(whole_samples, answers, starts, budget=budget)
            case "best_of_n":
                return sampling.best_of_n(whole_samples, score, starts, budget=budget)
            case "weighted":
                return sampling.weighted_vote(whole_samples, score, answers, starts, budget=budget)
            case "beam":
                return sampling.beam_search(brancher, score, starts, budget=budget, width=width, rounds=rounds)
            case "dvts":
                return sampling.dvts(brancher, score, starts, budget=budget, width=width, rounds=rounds)
            case "mcts":
                return sampling.mcts(brancher, score, starts, budget=budget, width=width)
            case _:  # one of `SAMPLED`, whose candidates all count alike
                return sampling.best_of_n(whole_samples, _no_preference, starts, budget=budget)

    def guided(self, method: str) -> LanguageModel | Guided:
        """Returns the model that a method samples from: the policy, or the policy steered by another model."""
        if method not in _GUIDED:
            return self.model
        guide = self.models[SAMPLED[method]]
        same_tokens = guide.tokenizer.get_vocab() == self.sampler.tokenizer.get_vocab()
        require(same_tokens, f"Under {method}, the {SAMPLED[method]} must have the policy's tokenizer.")
        strength = self.settings.strength
        if method == "rlg":
            return sampling.blended(self.model, guide.model, strength=strength)
        return sampling.value_augmented(self.model, guide.model, strength=strength, top_k=self.settings.top_k)

    def replies(self, solutions: Sequence[Solution]) -> list[Reply]:
        """Parses each solution as a reply to its prompt."""
        replies = []
        for solution in solutions:
            task = solution.task
            replies.append(self.templates[task].read_after(solution.tokens, self.tokens[task], self.prompts[task]))
        return replies

    def texts(self, solutions: Sequence[Solution]) -> list[str]:
        return [ReplyText.of(reply.text, reply) for reply in self.replies(solutions)]

    def _score(self, brancher: Brancher, solutions: Sequence[Solution]) -> np.ndarray:
        """Returns the verifier's probability that each solution is right."""
        verifier = self.models[VERIFIER]
        prompts = [self.prompts[solution.task] for solution in solutions]
        rows: list[dict[str, object]] = [
            {"tools": self.templates[solution.task].tools or None} for solution in solutions
        ]
        if self.rows and verifier.input_template:
            rows = [{**self.rows[solution.task], **row} for solution, row in zip(solutions, rows, strict=True)]
        if verifier.model.architecture.steps:
            steps = [brancher.texts(solution) for solution in solutions]
            return verifier.solution_scores(prompts, steps, self.settings.summary, rows)
        return scipy.special.expit(verifier.scores(prompts, self.texts(solutions), rows).astype(np.float64))


def _no_preference(solutions: Sequence[Solution]) -> list[float]:
    return [0.0] * len(solutions)


def evaluate(
    settings: ConfigDict, rollout: Rollout, tasks: Sequence[Task], models: Mapping[str, Reader], by_set: SetScores
) -> Batch:
    """Runs each search on the tasks, and only then scores its answers. No search sees a reward.

    The metrics have each method's mean score, and the tokens that it sampled for an answer. "score" is the last's.
    """
    if isinstance(rollout, Playing):
        return episode_search.evaluate(methods(settings), settings, rollout, tasks, models, by_set)
    search = Search(
        settings=settings,
        sampler=rollout.sampler,
        model=rollout.model,
        prompts=[task.row["prompt"] for task in tasks],
        tokens=[task.tokens for task in tasks],
        key=rollout.key,
        boundaries=rollout.boundaries,
        models=models,
        templates=[rollout.contexts.template_for(task.row) for task in tasks],
        rows=[task.row for task in tasks],
    )
    metrics: Metrics = {}
    for method in methods(settings):
        results = search(method)
        if method in SAMPLED:
            groups = [[candidate.solution for candidate in found.candidates] for found in results]
        else:
            groups = [[found.best] for found in results]
        rollout.transcripts.clear()
        rollout.logged.clear()
        batch = rollout.scored(tasks, as_samples(groups, rollout.sampler.max_new_tokens))
        scores.check_scored(batch)
        summary = by_set(functools.partial(scores.of_batch, batch), [name_of(task.row) for task in tasks])
        if method != "single":  # pass@k describes the policy's own samples
            summary = {name: value for name, value in summary.items() if not name.startswith("pass@")}
        metrics |= summary
        metrics[method] = summary["score"]
        metrics[f"tokens/{method}"] = float(np.mean([found.tokens for found in results])) / len(groups[0])
    return Batch(batch, metrics, rollout.transcripts)
