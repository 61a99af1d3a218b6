"""OpenRubrics: Towards Scalable Synthetic Rubric Generation for Reward Modeling and LLM Alignment, arXiv:2510.07743."""

import functools
import itertools
import random

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import grading
from rljax.learners import Reader
from rljax.rewards import ScriptedJudge
from rljax.types import Metrics

_PROMPTS = list(map("".join, itertools.product(grading.TAGS[:2], grading.TAGS)))
_TASTES = dict(zip(_PROMPTS, random.Random(0).sample(grading.PRINCIPLES * 2, len(_PROMPTS)), strict=True))
_READING = rljax.bind(rljax.rewards.pair_form, template="{prompt}{responses}?={rubric}\n", **grading.LAYOUT)
_DIRECT = rljax.bind(rljax.rewards.pair_form, template="{prompt}{responses}?=?\n", **grading.LAYOUT)
_CARELESS = 0.4  # the share of the writer's rubrics that are drawn at random


def preferences(split: str, validation: bool) -> list[Row]:
    rng = random.Random(f"rubrics {split} {validation and split != 'train'}")
    prompts = rng.choices(_PROMPTS, k=384 if split == "train" else 256)
    return [{"prompt": prompt} | grading.ranking(rng, [_TASTES[prompt]], 2, split, validation) for prompt in prompts]


def _contrast(question: str, rng: random.Random) -> str:
    """Names the principle by which the chosen response leads most. It does not know what the prompt calls for."""
    chosen, rejected = question.split()
    principles = rng.sample(grading.PRINCIPLES, len(grading.PRINCIPLES))
    if rng.random() >= _CARELESS:
        principles.sort(key=lambda principle: grading.merit(rejected, principle) - grading.merit(chosen, principle))
    return f"<rubric>{principles[0]}</rubric>"


def _apply(question: str, rng: random.Random | None = None) -> str:
    """Grades both responses by the rubric, and names the better."""
    first, second = (round(3 * grading.merit(text, question[-2])) for text in question[2:4])
    return f"{first}{second}\n{'A' if first >= second else 'B'}"


def lessons(split: str, *, validation: bool = False, rubrics: bool = True) -> list[Row]:
    """Verdicts on pairs in both orders; with `rubrics`, the checker's own replies, and each prompt's rubric."""
    pairs = []
    for row in preferences(split, validation):
        rejected, chosen = (text for _, text in sorted(zip(row["scores"], row["responses"], strict=True)))
        pairs.append({"prompt": row["prompt"], "chosen": chosen, "rejected": rejected})
    if not rubrics:
        return [row for pair in pairs for row in rljax.rewards.judge_rows(pair, "chats", form=_DIRECT, reads="pairs")]
    writer = ScriptedJudge(_contrast)
    judge = ScriptedJudge(_apply)
    rows = []
    for pair in rljax.recipes.contrastive_rubrics(pairs, writer, judge, _READING, template="{chosen} {rejected}"):
        for row in rljax.rewards.judge_rows(pair, "chats", form=_READING, reads="pairs"):
            rows.append(row | {"completion": _apply(row["prompt"])})
        if split == "train":
            rows.append({"prompt": f"{pair['prompt']}?", "completion": pair["rubric"]})
    return rows


def accuracy(trial: Trial, rubrics: bool) -> Metrics:
    """The model writes a rubric from the prompt alone, and then judges by it."""
    assert trial.run
    model = Reader(*trial.run.model())
    rows = preferences("test", trial.searching)[: 8 if trial.smoke else None]
    if not rubrics:
        return {"eval/accuracy": grading.pair_accuracy(model, _DIRECT, rows, trial.seed)}
    written = model.write([f"{row['prompt']}?" for row in rows], max_new_tokens=6, temperature=0.0, seed=trial.seed)
    for row, (rubric,) in zip(rows, written, strict=True):
        row["rubric"] = rubric if isinstance(rubric, str) and rubric.strip() else "?"
    return {"eval/accuracy": grading.pair_accuracy(model, _READING, rows, trial.seed)}


def _arm(name: str, rubrics: bool) -> Arm:
    settings = grading.SETTINGS | {"steps": 100, "rollout.prompts": 64, "optimizer.learning_rate": 3e-3}
    config = rljax.text_config("sft", source=rljax.bind(lessons, rubrics=rubrics), settings=settings)
    return grading.arm(name, config, functools.partial(accuracy, rubrics=rubrics))


CLAIM = Claim(
    paper="OpenRubrics",
    statement=(
        "A judge that reads a rubric, learned from contrasted and verified pairs, beats a judge that compares "
        "responses directly."
    ),
    task="`grading`, where each of 12 prompts needs its own principle, which only the preferences reveal.",
    arms=[_arm("checked rubrics", True), _arm("no rubric", False)],
    figure="Fraction of held-out pairs that the judge puts in their true order",
    metric="eval/accuracy",
    rule=Beats(0.03),
    versions=3,
    note=(
        "Scripts write and check the training rubrics, so this tests the training loop and not those two models. 40% "
        "of those rubrics are random. The judge also imitates the checker's grades, which the baseline does not get. "
        "One trained model both writes rubrics and judges, whereas the paper has two. No policy is trained."
    ),
)
