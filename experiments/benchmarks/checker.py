"""Measures how often `math_answer` accepts reference solutions, against their own answer and another problem's."""

import json
import random
import re
import time
from collections import Counter
from pathlib import Path

from absl import app, flags

from rljax.rewards.math_checker import math_answer

_GSM8K = flags.DEFINE_list("gsm8k", [], "GSM8K JSON Lines files, with the solution in `answer`.")
_MATH500 = flags.DEFINE_list("math500", [], "MATH-500 JSON Lines files, with `solution` and `answer`.")


def load(paths: list[str]) -> list[dict[str, str]]:
    """Reads the rows of JSON Lines files."""
    return [json.loads(line) for path in paths for line in Path(path).read_bytes().splitlines()]


def report(name: str, solutions: list[str], answers: list[str]) -> None:
    """Prints the accept and false-accept rates, and the pairs of different answers that were accepted."""
    counts: Counter[str] = Counter()

    def log_metric(key: str, value: float) -> None:
        counts[key] += int(value)

    rng = random.Random(0)
    others = []  # for each problem, the different answer of another
    for answer in answers:
        candidates = rng.sample(answers, min(50, len(answers)))
        others.append(rng.choice([candidate for candidate in candidates if candidate != answer]))
    start = time.perf_counter()
    right = math_answer(None, solutions, answers, log_metric=log_metric).count(1.0)
    scores = math_answer(None, solutions, others, log_metric=log_metric)
    seconds = time.perf_counter() - start
    wrong = scores.count(1.0)
    total = len(answers)
    print(f"{name}: accepts {right}/{total} ({right / total:.2%}), false accepts {wrong}/{total} ({wrong / total:.2%})")
    print(f"  {1000 * seconds / (2 * total):.2f} ms a reply, {dict(counts)}")
    for answer, other, score in zip(answers, others, scores, strict=True):
        if score:
            print(f"  a solution for {answer!r} was accepted as {other!r}")


def main(_: list[str]) -> None:
    """Reports on each dataset given."""
    if not _GSM8K.value and not _MATH500.value:
        raise app.UsageError("Pass --gsm8k, --math500 or both.")
    if rows := load(_GSM8K.value):
        parts = [row["answer"].rsplit("####", 1) for row in rows]
        solutions = [solution for solution, _ in parts]
        golds = [answer.strip().replace(",", "") for _, answer in parts]
        report("GSM8K", [row["answer"] for row in rows], golds)
        report("GSM8K without the #### line", [re.sub(r"<<.*?>>", "", text) for text in solutions], golds)
    if rows := load(_MATH500.value):
        report("MATH-500", [row["solution"] for row in rows], [row["answer"] for row in rows])


if __name__ == "__main__":
    app.run(main)
