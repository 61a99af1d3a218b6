"""ToolRL: Reward is All Tool Learning Needs, arXiv:2504.13958."""

import itertools
import random

from ml_collections import ConfigDict

import rljax
from rljax.chat import read_text
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small

FIELDS = ("name", "day", "hour", "room", "guests")  # the tool, and its parameters
CHOICES = range(4)
SKILL = 0.2  # how often the first model's examples copy a field from the request, and do not guess it
# The token for each field of a call, around its value.
PIECES = (
    '<tool_call>{"name": "tool%d"',
    ', "arguments": {"day": %d',
    ', "hour": %d',
    ', "room": %d',
    ', "guests": %d}}</tool_call>',
)
WORDS = [piece % value for piece in (*PIECES, *(f" {field}=%d" for field in FIELDS)) for value in CHOICES]


def requests(split: str, kind: str, *, validation: bool = False) -> list[Row]:
    """Requests like " name=1 day=3 hour=0 room=2 guests=2". For SFT, each has careless calls as its solutions."""
    rng = random.Random(0)
    rows = []
    for values in itertools.product(CHOICES, repeat=len(FIELDS)):
        if not small.belongs(values, split, validation):
            continue
        prompt = "".join(f" {field}={value}" for field, value in zip(FIELDS, values, strict=True))
        call = {"name": f"tool{values[0]}", "arguments": dict(zip(FIELDS[1:], values[1:], strict=True))}
        for _ in range(16 if split == "train" and kind != "prompts" else 1):
            written = [value if rng.random() < SKILL else rng.choice(CHOICES) for value in values]
            rows.append({"prompt": prompt, "calls": [call], "solution": "".join(PIECES) % tuple(written)})
    return rows


def exact(completions: list[str], calls: list[list[Row]], **_: object) -> list[float]:
    """1 for a reply that makes just the expected calls."""
    expected = [[(call["name"], call["arguments"]) for call in each] for each in calls]
    return [float(list(read_text(text).calls) == each) for text, each in zip(completions, expected, strict=True)]


def config(method: str, settings: small.Settings) -> ConfigDict:
    shared = {
        "steps": 40,
        "model.alphabet": " ",
        "model.words": tuple(WORDS),
        "rollout.max_new_tokens": len(PIECES) + 1,
        "optimizer.learning_rate": 3e-3,
        "eval.samples": 4,
    }
    return rljax.text_config(method, source=requests, rewards=exact, settings=small.SMALL | shared | settings)


CLONING = {"steps": 600, "rollout.prompts": 64, "optimizer.learning_rate": 1e-2, "optimizer.schedule": "linear"}
USES = {"init_from": Arm("careless caller", config("sft", CLONING))}

CLAIM = Claim(
    paper="ToolRL",
    statement="Partial credit for a call's name, parameters and values teaches tool use better than a reward for "
    "matching the whole call.",
    task=(
        "Call one of four tools with four arguments. The starting model knows the format, but is seldom entirely "
        "correct."
    ),
    arms=[
        Arm("partial credit", config("toolrl", {"recipe.collect.think": False}), uses=USES),
        Arm("exact match", config("grpo", {}), uses=USES),
    ],
    figure="Fraction of held-out requests whose call is exactly right",
    rule=Beats(0.1),
    methods=["toolrl"],
    note=(
        "This is the paper's comparison of fine-grained and coarse rewards, and not its comparison with SFT. Responses "
        "contain no reasoning. The starting model is correct once in 100 tries, which is enough for the exact-match "
        "reward to learn from."
    ),
)
