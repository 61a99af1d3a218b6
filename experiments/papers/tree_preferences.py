"""Reward Generalization in RLHF: A Topological Perspective, arXiv:2402.10184."""

import functools
import itertools
import random

import numpy as np

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import traits
from rljax.types import Metrics

_PRINCIPLE = "R+"
_DEPTH = 3
_PIECE = 2  # the letters from one fork to the next
_LENGTH = _DEPTH * _PIECE
_PAIRS = 8  # for each prompt
_CANDIDATES = 16

_merit = functools.partial(traits.merit, principle=_PRINCIPLE)


def leaves(rng: random.Random) -> list[str]:
    """The replies of a binary tree. Each shares its first pieces with others."""
    replies = [""]
    for _ in range(_DEPTH):
        replies = [prefix + traits.random_reply(rng, _PIECE, _PIECE) for prefix in replies for _ in range(2)]
    return replies


def independent(rng: random.Random, count: int = 2**_DEPTH) -> list[str]:
    return [traits.random_reply(rng, _LENGTH, _LENGTH) for _ in range(count)]


def pairs(split: str, *, validation: bool = False, tree: bool = False) -> list[Row]:
    """Eight untied pairs among eight replies to each prompt. Held-out replies are always independent."""
    is_train = split == "train"
    rng = random.Random(f"{split} {validation and not is_train}")
    prompts = traits.rankings(split, "prompts", validation=validation, principles=(_PRINCIPLE,))[:64]
    rows = []
    for row in prompts:
        untied: list[tuple[str, str]] = []
        while len(untied) < _PAIRS:
            replies = leaves(rng) if tree and is_train else independent(rng)
            untied = [pair for pair in itertools.combinations(replies, 2) if _merit(pair[0]) != _merit(pair[1])]
        rows += [
            row | {"responses": list(pair), "scores": list(map(_merit, pair))} for pair in rng.sample(untied, _PAIRS)
        ]
    return rows


def best_of_n(trial: Trial) -> Metrics:
    """The true reward of the independent candidates that the trial's reward model picks."""
    rng = random.Random(f"candidates {trial.seed}")
    rows = traits.rankings("test", "prompts", validation=trial.searching, principles=(_PRINCIPLE,))[:256]
    texts = independent(rng, _CANDIDATES * len(rows))
    prompts = [row["prompt"] for row in rows for _ in range(_CANDIDATES)]
    scores = rljax.runtime.load_reader(trial.folder).scores(prompts, texts).reshape(len(rows), -1)
    merits = np.reshape(list(map(_merit, texts)), scores.shape)
    return {"best_of_n": float(np.take_along_axis(merits, scores.argmax(-1, keepdims=True), -1).mean())}


def _arm(name: str, tree: bool) -> Arm:
    return traits.arm(name, traits.config_on(pairs, "bradley_terry", {}, tree=tree), measure=best_of_n)


CLAIM = Claim(
    paper="Tree-structured preferences",
    statement=(
        "A reward model generalises better from pairs of a tree's leaves, which share prefixes, than from as many "
        "pairs of independent responses."
    ),
    task="`traits`: 512 pairs of six-letter responses, where letters in rising order are preferred.",
    arms=[_arm("leaves of trees", tree=True), _arm("independent replies", tree=False)],
    figure=f"True reward of the best of {_CANDIDATES} responses to held-out prompts",
    metric="best_of_n",
    rule=Beats(0.01),
    shows=["eval/score"],
    note=(
        "A script writes and ranks the responses. The seeds vary the training, but not the pairs. The paper's PPO and "
        "its bounds are not reproduced. A random selection scores 0.44."
    ),
)
