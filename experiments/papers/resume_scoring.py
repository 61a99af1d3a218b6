"""A Mathematical Framework for Custom Reward Functions in Job Application Evaluation, arXiv:2511.16073.

This is a lesson in the design of rewards, on generated records. It is not a tool for judging people.

A record such as "Chov=" has four marks, each one of six letters, and it passes if they add up to enough. A reply is a
verdict and a score, as in "Y7" or "N2".
"""

import itertools
import random
import re

from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small, staged
from rljax.rewards import weighted

_MARKS = ("ABCDEF", "ghijkl", "mnopqr", "stuvwx")
_PASS = 5  # the lowest score that passes
_REPLY = re.compile(r"([YN])(\d)")


def records(split: str, kind: str = "prompts", *, validation: bool = False) -> list[Row]:
    """Records with their true `score`; or, for imitation, a careless rater's replies, whose two parts often clash."""
    rng = random.Random(split)
    rows = []
    for marks in itertools.product(*_MARKS):
        if not small.belongs(marks, split, validation):
            continue
        total = sum(letters.index(mark) for letters, mark in zip(_MARKS, marks, strict=True))
        row: Row = {"prompt": "".join(marks) + "=", "score": min(max(total - 6, 0), 9)}
        if kind == "prompts":
            rows.append(row)
            continue
        for _ in range(4):
            accepts = (row["score"] >= _PASS) == (rng.random() < 0.7)
            guess = min(max(row["score"] + rng.randint(-5, 3), 0), 9)
            rows.append({"prompt": row["prompt"], "completion": f"{'Y' if accepts else 'N'}{guess}"})
    return rows


def well_formed(completions: list[str]) -> list[float]:
    return [float(bool(_REPLY.fullmatch(reply))) for reply in completions]


def accepted(completions: list[str]) -> list[float]:
    return [float(reply.startswith("Y")) for reply in completions]


def right_verdict(completions: list[str], score: list[int]) -> list[float]:
    rows = zip(completions, score, strict=True)
    return [float(reply.startswith("Y" if true >= _PASS else "N")) for reply, true in rows]


def verdict(completions: list[str], score: list[int], *, penalty: float = 1.0) -> list[float]:
    """1 for the right verdict and -1 for any other, but for a wrong acceptance, which costs `penalty`."""
    rows = zip(right_verdict(completions, score), accepted(completions), strict=True)
    return [1.0 if right else -(penalty if accepts else 1.0) for right, accepts in rows]


def agreement(completions: list[str], *, penalty: float = 1.0) -> list[float]:
    """1 if the score backs the verdict and -1 if not, but for an acceptance, which then costs `penalty`."""
    rewards = []
    for reply in completions:
        parts = _REPLY.fullmatch(reply)
        if parts and (parts[1] == "Y") == (int(parts[2]) >= _PASS):
            rewards.append(1.0)
        else:
            rewards.append(-penalty if reply.startswith("Y") else -1.0)
    return rewards


def in_range(completions: list[str], score: list[int]) -> list[float]:
    """1 for a score within 2 of the true one."""
    rows = zip(map(_REPLY.fullmatch, completions), score, strict=True)
    return [float(parts is not None and abs(int(parts[2]) - true) <= 2) for parts, true in rows]


def _arm(name: str, penalty: float) -> Arm:
    rewards = {
        "right": staged.unpaid(right_verdict),
        "accepted": staged.unpaid(accepted),
        "verdict": weighted(verdict, penalty=penalty),
        "agreement": weighted(agreement, 0.5, penalty=penalty),
        "range": weighted(in_range, 0.25),
        "format": weighted(well_formed, 0.25),
    }
    rl = staged.rl("grpo", records, rewards, {"rollout.prompts": 64, "eval.tasks": 0})
    return staged.arm(name, rater=staged.sft(records, 150), rl=rl)


CLAIM = Claim(
    paper="Resume scoring reward",
    statement=(
        "After SFT, GRPO with mild penalties gives more correct verdicts than with harsh penalties, which push the "
        "model towards rejecting everything."
    ),
    task=(
        "Generated records, 44% of which pass by a known rule. Four rewards check the verdict, its agreement with the "
        "score, the score's range, and the format. The harsh penalties are 20 times as large for a wrong acceptance."
    ),
    arms=[_arm("Mild penalties", 1.0), _arm("Harsh penalties", 20.0)],
    figure="Right verdicts on held-out records",
    rule=Beats(0.05),
    versions=2,
    shows=["start/score", "eval/rewards/accepted"],
    note=(
        "This illustrates reward design, and is not a tool for hiring: the paper's résumés are not reproduced. The "
        "abstract gives no penalty sizes, so all are our choice. GRPO divides by a group's standard deviation, so a "
        "harsher penalty for a wrong verdict alone would change little. The second penalty makes it risky to accept "
        "even a record that passes. The harsh penalties do little harm here."
    ),
)
