"""Improving Language Models with Advantage-based Offline Policy Gradients, arXiv:2305.14718."""

import rljax
from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import traits


def one_by_one(rows: list[Row], split: str) -> list[Row]:
    """Makes a training row of every reply, with its reward where A-LoL has an advantage."""
    if split != "train":
        return rows
    return [
        row | {"responses": [response], "scores": [score]}
        for row in rows
        for response, score in zip(row["responses"], row["scores"], strict=True)
    ]


# With a clip of 0, the ratio is always 1.
_CLONING = traits.config("a_lol", {"recipe.losses.policy.clip": 0.0, "data.max_tokens": 16}, responses=4)
_CLONING.recipe.arrange = rljax.bind(one_by_one)

CLAIM = Claim(
    paper="A-LoL",
    statement=(
        "On low-quality data, training only on responses with a positive advantage beats weighting every response by "
        "its reward."
    ),
    task="`traits`: four random responses to each of 1,024 prompts, with their rewards. A step trains on 32 responses.",
    arms=[traits.arm("A-LoL", traits.config("a_lol", responses=4)), traits.arm("weighted cloning", _CLONING)],
    figure=traits.REWARD,
    rule=Beats(0.03),
    methods=["a_lol"],
    versions=2,
    note=(
        "A script gives the rewards. A prompt's value is the mean reward of its responses, whereas the paper fits a "
        "value model."
    ),
)
