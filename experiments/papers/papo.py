"""Perception-Aware Policy Optimization for Multimodal Reasoning, arXiv:2507.06448."""

import random

from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import quartets

_SHORTCUT = 0.7  # the share of training questions whose words suggest the right colour


def leading_questions(split: str, *, validation: bool = False) -> list[Row]:
    """Questions that suggest a colour. Those that are held out suggest the right one only by chance."""
    rng = random.Random(split)
    rows = []
    for tag, colours in quartets.scenes(split, validation):
        question = quartets.question_of("C", colours, rng)
        right = quartets.answer_to(question, colours)
        is_helpful = rng.random() < (_SHORTCUT if split == "train" else 0.25)
        suggested = right if is_helpful else rng.choice(quartets.COLOURS.replace(right, ""))
        rows.append(quartets.row_of(tag, question + suggested, colours))
    return rows


_SETTINGS = {
    "steps": 80,
    "optimizer.learning_rate": 3e-3,
    "optimizer.schedule": "linear",
    "rollout.prompts": 48,
    "rollout.group_size": 5,
    "rollout.max_new_tokens": 4,
    "recipe.losses.kl.coef": 0.01,
}

CLAIM = Claim(
    paper="PAPO",
    statement=(
        "A bonus for responses whose probability changes when the image is masked makes a model use the image, and "
        "beats GRPO."
    ),
    task=(
        "`quartets`, where the question's text alone gives the answer for 70% of training examples, and no information "
        "for held-out ones."
    ),
    arms=[quartets.arm(method, quartets.config(method, _SETTINGS, leading_questions)) for method in ("papo", "grpo")],
    figure="Held-out accuracy",
    rule=Beats(0.03),
    methods=["papo"],
    versions=5,
    shows=["start/score"],
    note=(
        "The image encoder is frozen, whereas the authors train it. On the search seed, coefficients of 0.2 and 1, in "
        "place of the authors' 0.02, also stay within 0.03 of GRPO."
    ),
)
