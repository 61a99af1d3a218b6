"""EditScore: Unlocking Online RL for Image Editing via High-Fidelity Reward Modeling, arXiv:2509.23909."""

import re
import statistics
from collections.abc import Sequence

import numpy as np
import PIL.Image

from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import edits
from rljax.rewards import weighted
from rljax.rewards.scorer import TrainerState

_BEST = 9
_DISAGREEMENT = 1.0  # the deviation of the grades that the judge learns from


def questions(edit: str, picture: str) -> tuple[str, str]:
    """One asks whether the edit was followed and the rest kept. The other asks about the new picture alone."""
    return edits.source_of(edit) + picture + edit[4:], picture + "Q"


def graded(split: str) -> list[Row]:
    """Each question, with its two grades as digits."""
    rng = np.random.default_rng(len(split))
    rows = []
    for row in edits.attempts(split):
        grades = rng.normal(_BEST * np.array(edits.grades_of(row["prompt"], row["image"])), _DISAGREEMENT)
        digits = "".join(map(str, grades.round().clip(0, _BEST).astype(int)))
        of_edit, of_picture = questions(row["prompt"], edits.tag_of(row["image"]))
        rows += [{"prompt": of_edit, "completion": digits[:2]}, {"prompt": of_picture, "completion": digits[2:]}]
    return rows


def _overall(of_edit: str | Exception, of_picture: str | Exception) -> float | None:
    if not all(isinstance(reply, str) and re.fullmatch(r"\d\d", reply) for reply in (of_edit, of_picture)):
        return None
    return edits.Grades(*(int(digit) / _BEST for digit in f"{of_edit}{of_picture}")).overall


def edit_score(
    prompts: Sequence[str],
    completions: Sequence[PIL.Image.Image],
    trainer_state: TrainerState,
    *,
    path: str = "",
    passes: int = 1,
) -> list[float | Exception]:
    """The mean over `passes` of the geometric mean of each question's lower grade, as in the authors' code."""
    pairs = zip(prompts, completions, strict=True)
    asked = [question for edit, picture in pairs for question in questions(edit, edits.tag_of(picture))]
    replies = edits.reader(path).write(
        asked, samples=passes, max_new_tokens=3, temperature=0.7, seed=trainer_state.global_step
    )
    results: list[float | Exception] = []
    for of_edit, of_picture in zip(replies[::2], replies[1::2], strict=True):
        scores = [score for score in map(_overall, of_edit, of_picture) if score is not None]
        results.append(statistics.fmean(scores) if scores else ValueError("No pass of the judge is readable."))
    return results


_JUDGE = edits.judge("grader of edits", "sft", graded)


def arm(name: str, passes: int) -> Arm:
    return edits.arm(name, weighted(edit_score, passes=passes), _JUDGE)


CLAIM = Claim(
    paper="EditScore",
    statement=(
        "Averaging four sampled grades from a vision-language judge gives a reward with which RL makes better image "
        "edits than with one grade."
    ),
    task=(
        "`edits`: Flow-GRPO teaches a small flow model to repaint a quarter of a 4 by 4 image. The judge is a small "
        "model, trained on a script's noisy grades."
    ),
    arms=[arm("four gradings", 4), arm("one grading", 1)],
    figure=edits.FIGURE,
    rule=Beats(0.02),
    shows=["start/score"],
    note=(
        "Editing photographs by instruction, the paper's domain, is not reproduced. The flow model is conditioned on "
        "the labels of twelve edits, and the judge was trained on those same edits. The judge writes grades from 0 to "
        "9 with no reasoning, and its tokens are not counted. In 16 steps, neither arm rises much above its starting "
        "score of 0.64."
    ),
)
