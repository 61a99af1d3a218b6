"""Shaping Explanations: Semantic Reward Modeling with Encoder-Only Transformers for GRPO, arXiv:2509.13081."""

import itertools
import random
import string

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import small
from rljax.rewards import embedding_similarity, weighted

_FACTS = "0123456"
_WORDS = string.ascii_letters[:21]  # three synonyms for each fact, of one letter each


def _synonyms(fact: str) -> str:
    return _WORDS[int(fact) :: len(_FACTS)]


def questions(split: str, kind: str = "prompts", *, validation: bool = False) -> list[dict[str, str]]:
    """Four facts to explain, and a reference that has a word for each. In SFT's replies, half the words are random."""
    rng = random.Random(split)
    prompts = ["".join(facts) + "=" for facts in itertools.permutations(_FACTS, 4)]
    prompts = [prompt for prompt in prompts if small.belongs(prompt, split, validation)]

    def explanation(prompt: str, care: float) -> str:
        return "".join(rng.choice(_synonyms(fact) if rng.random() < care else _WORDS) for fact in prompt[:-1])

    if kind == "prompts":
        return [{"prompt": prompt, "solution": explanation(prompt, 1.0)} for prompt in prompts]
    return [{"prompt": prompt, "completion": explanation(prompt, 0.5)} for prompt in prompts * 10]


def embed(texts: list[str]) -> np.ndarray:
    """The sum of random vectors of a text's words. Those of synonyms have a cosine of about 0.7."""
    rng = np.random.default_rng(0)
    meanings = np.tile(rng.normal(size=(len(_FACTS), 32)), (3, 1))
    vectors = meanings + 0.65 * rng.normal(size=meanings.shape)
    return np.array([[text.count(word) for word in _WORDS] for text in texts]) @ vectors


def semantic(completions: list[str], solution: list[str], **_: object) -> list[float | None]:
    return embedding_similarity(completions, solution, embed=embed, background=(_WORDS,))


def rouge_l(completions: list[str], solution: list[str], **_: object) -> list[float]:
    """The F1 score of the longest subsequence that a reply has in common with its reference."""
    scores = []
    for reply, reference in zip(completions, solution, strict=True):
        common = np.zeros((len(reply) + 1, len(reference) + 1))
        for i, j in np.ndindex(len(reply), len(reference)):
            common[i + 1, j + 1] = max(common[i, j] + (reply[i] == reference[j]), common[i, j + 1], common[i + 1, j])
        scores.append(2 * common[-1, -1] / (len(reply) + len(reference)))
    return scores


def faithful(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """The share of the facts that a reply states, in any words. Words beyond four count against it."""
    return [
        sum(not set(reply).isdisjoint(_synonyms(fact)) for fact in prompt[:-1]) / max(len(reply), 4)
        for prompt, reply in zip(prompts, completions, strict=True)
    ]


def _config(method: str, rewards: dict[str, ConfigDict], settings: small.Settings) -> ConfigDict:
    usual = {
        "model.alphabet": _FACTS + _WORDS + "=",
        "rollout.prompts": 16,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 9,
        "eval.tasks": 128,
        "eval.samples": 4,
        "data.max_tokens": 32,
    }
    rewards = {"faithful": weighted(faithful, 0.0)} | rewards
    return rljax.text_config(method, source=questions, rewards=rewards, settings=small.SMALL | usual | settings)


_IMITATING = {"steps": 300, "rollout.prompts": 32, "optimizer.learning_rate": 5e-3, "optimizer.schedule": "linear"}
_START = Arm("explanations' start", _config("sft", {}, _IMITATING))
_TRAINING = {"steps": 120, "optimizer.schedule": "linear"}

CLAIM = Claim(
    paper="Semantic similarity reward",
    statement=(
        "Rewarding the cosine similarity between the embeddings of an explanation and its reference gives more "
        "faithful explanations than rewarding word overlap."
    ),
    task=(
        "State four facts, each of which has three synonyms. The reference uses one synonym, so most correct words "
        "differ from it."
    ),
    arms=[
        Arm(name, _config("grpo", {"trained_on": weighted(reward)}, _TRAINING), uses={"init_from": _START})
        for name, reward in (("embedding similarity", semantic), ("ROUGE-L", rouge_l))
    ],
    figure="Fraction of held-out facts that are stated",
    rule=Beats(0.05),
    versions=3,
    shows=["start/score"],
    note=(
        "A scripted encoder, which gives synonyms similar vectors, stands in for a pretrained one. An exact count "
        "stands in for the paper's judges. The metric `start/score` is the score of the SFT model, the paper's other "
        "baseline."
    ),
)
