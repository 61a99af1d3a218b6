"""Direct Preference Optimization: Your Language Model is Secretly a Reward Model, arXiv:2305.18290."""

import random

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Claim, Matches
from rljax.data.json_rows import Row
from rljax.experiments import sentiment
from rljax.experiments.papers.tasks import small


def clear_pairs(split: str, data: ConfigDict, *, validation: bool = False, least: float = 1.5) -> list[Row]:
    """Pairs of a positive and a negative sentence, each rated at `least` so far from 0 on a scale of -4 to 4."""
    rated = sentiment.read_ratings(data.path, data)
    rated = [(text, rating) for text, rating in rated if small.belongs(text, split, validation)]
    random.Random(0).shuffle(rated)
    positive = [text for text, rating in rated if rating >= least]
    negative = [text for text, rating in rated if rating <= -least]
    pairs = zip(positive, negative, strict=False)
    return [{"prompt": "Movie review:", "chosen": f" {good}", "rejected": f" {bad}"} for good, bad in pairs]


def _config(method: str) -> ConfigDict:
    settings = {
        "steps": 16,
        "model.name": "distilbert/distilgpt2",
        "rollout.prompts": 12,
        "optimizer.learning_rate": 1e-4,
        "optimizer.schedule": "linear",
        "eval.tasks": 128,
        "checkpoint.best": False,
    }
    return rljax.text_config(method, source=clear_pairs, settings=settings)


CLAIM = Claim(
    paper="DPO",
    statement="The log-ratio of a DPO-trained model ranks new pairs about as well as a reward model does.",
    task="Human ratings of sentences from movie reviews. distilgpt2 trains on 192 pairs with a clear margin.",
    arms=[Arm("implicit reward", _config("dpo")), Arm("reward model", _config("bradley_terry"))],
    figure="Fraction of held-out pairs that are ranked as the human raters ranked them",
    rule=Matches(0.05, learns=0.7),
    versions=2,
    shows=["eval/longer_wins"],
    data="movieReviewSnippets_GroundTruth.txt of the vaderSentiment repository",
    note="Chance is 0.5, so both arms must be well above it for the claim to hold.",
)
