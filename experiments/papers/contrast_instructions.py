"""The Trickle-down Impact of Reward (In-)consistency on RLHF, arXiv:2309.16155.

ConvexDA and RewardFusion follow the authors' scripts. Counts of tokens stand in for SimCSE's embeddings.
"""

import functools
import random
from collections.abc import Sequence

import numpy as np
import scipy.spatial

import rljax
from rljax.claims import Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import traits
from rljax.types import Metrics

_PRINCIPLES = ("E+", "E-", "O+", "O-")
_COPIES = 5
_NEIGHBOURS = 5
_LEAST_COSINE = 0.9

Asked = tuple[str, str]  # a prompt and a reply


def embeddings(texts: Sequence[Asked]) -> np.ndarray:
    """Unit vectors that count the letters of a reply, and say which principle its prompt has."""
    letters = np.array([[reply.count(letter) for letter in traits.LETTERS] for _, reply in texts], float)
    principles = np.array([[prompt.endswith(principle) for principle in _PRINCIPLES] for prompt, _ in texts], float)
    return np.hstack([letters / np.linalg.norm(letters, axis=-1, keepdims=True), principles]) / np.sqrt(2)


def convex_da(rows: list[Row], split: str, rng: np.random.Generator) -> list[Row]:
    """Adds to each training pair those of five misspelt copies of its better reply that lie on their convex hull.

    The hull is that of the first two principal components of the copies' embeddings.
    """
    if split != "train":
        return rows
    result = list(rows)
    for row in rows:
        better, worse = (row["responses"][i] for i in np.argsort(row["scores"])[::-1])
        places = rng.integers(len(better), size=_COPIES)
        copies = [better[:at] + traits.LETTERS[rng.integers(len(traits.LETTERS))] + better[at + 1 :] for at in places]
        vectors = embeddings([(row["prompt"], copy) for copy in copies])
        components, sizes, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
        if sizes[1] > 1e-6:  # copies that lie on a line have no hull
            outermost = scipy.spatial.ConvexHull(components[:, :2]).vertices
            result += [row | {"responses": [copies[i], worse], "scores": [1.0, 0.0]} for i in sorted(outermost)]
    return result


def reward_fusion(
    texts: Sequence[Asked], scores: np.ndarray, corpus: Sequence[Asked], theirs: np.ndarray
) -> np.ndarray:
    """Averages each score with those of the most similar texts of the `corpus`, with their cosines as weights."""
    cosines = embeddings(texts) @ embeddings(corpus).T
    nearest = np.argsort(-cosines, kind="stable")[:, :_NEIGHBOURS]
    weights = np.take_along_axis(cosines, nearest, 1)
    weights[weights < _LEAST_COSINE] = 0
    return (scores + (weights * theirs[nearest]).sum(-1)) / (1 + weights.sum(-1))


def _contrasts(trial: Trial) -> list[Asked]:
    """Triples: a prompt with its right reply, that prompt with a wrong one, and its opposite with the first."""
    rng = random.Random(f"contrasts {trial.searching}")
    texts = []
    for row in traits.rankings("test", "prompts", validation=trial.searching, principles=_PRINCIPLES):
        opposite = row["prompt"][:-1] + ("-" if row["prompt"].endswith("+") else "+")
        drafts = [traits.random_reply(rng) for _ in range(4)]
        wrong, *_, right = sorted(drafts, key=functools.partial(traits.merit, principle=row["principle"]))
        texts += [(row["prompt"], right), (row["prompt"], wrong), (opposite, right)]
    return texts


def consistency(trial: Trial, fuses: bool) -> Metrics:
    """How often a prompt with its own reply outscores the other reply, and the other prompt."""
    reader = rljax.runtime.load_reader(trial.folder)

    def scores_of(texts: Sequence[Asked]) -> np.ndarray:
        return reader.scores([prompt for prompt, _ in texts], [reply for _, reply in texts])

    texts = _contrasts(trial)
    scores = scores_of(texts)
    if fuses:
        rows = traits.rankings("train", principles=_PRINCIPLES)
        corpus = [(row["prompt"], row["responses"][np.argmax(row["scores"])]) for row in rows]
        scores = reward_fusion(texts, scores, corpus, scores_of(corpus))
    own, other_reply, other_prompt = scores.reshape(-1, 3).T
    of_replies = float(np.mean(own > other_reply))
    of_prompts = float(np.mean(own > other_prompt))
    return {"consistency": (of_replies + of_prompts) / 2, "of_replies": of_replies, "of_prompts": of_prompts}


_PLAIN = traits.config("bradley_terry", traits.SCORING, principles=_PRINCIPLES)
_AUGMENTED = rljax.config.override(_PLAIN, {})
_AUGMENTED.recipe.arrange = rljax.bind(convex_da)

CLAIM = Claim(
    paper="Contrast Instructions",
    statement=(
        "ConvexDA and RewardFusion make a reward model match responses to near-identical prompts more often, with no "
        "further training."
    ),
    task="`traits`: prompts that differ in one token, and so ask for opposite responses.",
    arms=[
        traits.arm("with both", _AUGMENTED, measure=functools.partial(consistency, fuses=True)),
        traits.arm("Bradley-Terry", _PLAIN, measure=functools.partial(consistency, fuses=False)),
    ],
    figure="Mean of response consistency and prompt consistency, on held-out contrast pairs",
    metric="consistency",
    rule=Beats(0.02),
    shows=["of_replies", "of_prompts", "eval/score"],
    note=(
        "A script ranks the pairs, and token counts stand in for a sentence embedder. The effect on RL is not "
        "reproduced. The seeds differ far more than the arms do. The two techniques are not tested separately."
    ),
)
