"""SFT or RL? An Early Investigation into Training R1-Like Reasoning Large Vision-Language Models, arXiv:2504.11468."""

import random
import re
from typing import Any

from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import quartets
from rljax.runtime import in_phases

_SLIPS = 0.25  # the chance that a caption gives a shape a random colour


def _cells(box: str) -> set[tuple[int, int]]:
    left, top, right, bottom = map(int, box)
    return {(x, y) for x in range(left, right + 1) for y in range(top, bottom + 1)}


def _score(kind: str, given: str, right: str) -> float:
    if kind == "B" and re.fullmatch("[01]{4}", given):
        return len(_cells(given) & _cells(right)) / len(_cells(given) | _cells(right))
    if kind == "F" and re.fullmatch(r"\d(\+\d)*", given):
        return float(sum(map(int, given.split("+"))) == sum(map(int, right.split("+"))))
    return float(given == right)


def by_kind(
    completions: list[str], question: list[str], answer: list[str], finished: list[bool], **_: Any
) -> list[float]:
    """A box earns its IoU, a formula 1 if it is equal in value, and a number or a choice 1 if it is the same."""
    rows = zip(completions, finished, question, answer, strict=True)
    return [_score(asked[0], quartets.given_answer(reply, stopped), right) for reply, stopped, asked, right in rows]


def instructions(split: str, *, validation: bool = False) -> list[Row]:
    """Right answers with no reasoning, which make the instruction model."""
    rng = random.Random(f"{split} instructions")
    rows = []
    for tag, colours in quartets.scenes(split, validation) * (2 if split == "train" else 1):
        for letter in quartets.MIXED:
            question = quartets.question_of(letter, colours, rng)
            rows.append({"prompt": tag + question, "completion": f"={quartets.answer_to(question, colours)}"})
    return rows


def distilled(split: str, kind: str = "chats", *, validation: bool = False) -> list[Row]:
    """Replies that repeat a caption of the picture and answer from it. Only those with the right answer are kept."""
    if kind == "prompts":  # SFT is evaluated on the same questions as GRPO
        return quartets.questions(split, kinds=quartets.MIXED, validation=validation)
    rng = random.Random(f"{split} captions")
    rows = []
    for tag, colours in quartets.scenes(split, validation) * 2:
        for letter in quartets.MIXED:
            question = quartets.question_of(letter, colours, rng)
            caption = quartets.glanced(colours, _SLIPS, rng)
            answer = quartets.answer_to(question, caption)
            if answer == quartets.answer_to(question, colours):
                rows.append({"prompt": tag + question, "completion": f"{caption}={answer}"})
    return rows


_INSTRUCTED = quartets.arm("instructed", quartets.imitation(instructions, 800, {"optimizer.learning_rate": 5e-3}))
_REPLIES = {"rollout.max_new_tokens": 12}
_GRPO = quartets.config("grpo", _REPLIES | {"steps": 60, "data.source.kinds": quartets.MIXED}, reward=by_kind)
# SFT reads as many replies as GRPO samples.
_SFT = quartets.imitation(
    distilled, 240, _REPLIES | {"optimizer.learning_rate": 1e-2, "eval.reward": "by_kind"}, by_kind
)

CLAIM = Claim(
    paper="VLAA-Thinker",
    statement=(
        "GRPO directly on the instruction-tuned model beats GRPO after SFT on distilled reasoning, which beats that "
        "SFT alone."
    ),
    task="`quartets`, with questions that ask for a number, a choice, a formula or a box, each with its own reward.",
    arms=[
        quartets.arm("grpo", _GRPO, _INSTRUCTED),
        quartets.arm("sft, then grpo", in_phases(sft=_SFT, grpo=_GRPO), _INSTRUCTED),
        quartets.arm("sft", _SFT, _INSTRUCTED),
    ],
    figure="The reward on held-out questions",
    rule=Beats(0.03),
    versions=3,
    shows=["start/score"],
    note=(
        "Scripts stand in for the models that caption and reason. The paper's open-ended questions, which a reward "
        "model scores, are left out. The SFT is short, and much of its harm comes from only half learning the new "
        "response format. On the search seed, SFT lowers the score from 0.60 to 0.40 with its 240 steps, and to 0.53 "
        "with 600. GRPO itself gains little: from 0.58 to 0.59 on the reported seeds."
    ),
)
