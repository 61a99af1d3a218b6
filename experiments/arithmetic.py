"""Teaches SmolLM2-135M-Instruct to answer "What is 37 + 48?" briefly and rightly.

On 2 CPU cores, eval/score goes from under 0.15 to over 0.60. docs/experiments.md has the figures.
"""

import random
import re
from typing import Any

from ml_collections import ConfigDict

import rljax

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")


def sums(split: str, *, held_out: int = 256) -> list[dict[str, Any]]:
    """Sums of two-digit numbers. A held-out pair is trained on in neither order."""
    pairs = [(a, b) for a in range(10, 100) for b in range(a, 100)]
    rng = random.Random(0)
    rng.shuffle(pairs)
    pairs = [pair if rng.random() < 0.5 else pair[::-1] for pair in pairs]
    chosen = pairs[:held_out] if split == "test" else pairs[held_out:]
    return [
        {
            "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
            "answer": a + b,
            "solution": f"{a} + {b} = {a + b}",
        }
        for a, b in chosen
    ]


def right_sum(completions: list[Any], answer: list[int | str], finished: list[bool], **_: Any) -> list[float]:
    """1 for a reply that stops by itself and whose last number is the sum."""
    scores = []
    for completion, total, stopped in zip(completions, answer, finished, strict=True):
        numbers = _NUMBER.findall(rljax.rewards.answer_text(completion))
        is_right = stopped and bool(numbers) and float(numbers[-1].replace(",", "")) == float(total)
        scores.append(float(is_right))
    return scores


def get_config(variant: str = "") -> ConfigDict:
    return rljax.text_config(
        variant,
        source=sums,
        rewards={"right_sum": right_sum},
        settings={
            "steps": 28,
            "rollout.prompts": 16,
            "rollout.group_size": 4,
            "rollout.max_new_tokens": 14,
            "optimizer.learning_rate": 2e-5,
            "optimizer.schedule": "linear",
            "checkpoint.every": 14,
            "log.show_every": 4,
        },
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
