"""A tiny model learns from scratch, by reward alone, to name the last and then the first symbol of a string.

The prompt is like "cabad=", and a reply is right if it stops and ends with "dc". What comes before is free, so replies
vary in length. A random model is right about once in a hundred tries.
"""

import itertools
import random
from typing import Any

from ml_collections import ConfigDict

import rljax

_SYMBOLS = "abcd"


def strings(split: str, *, length: int = 5, held_out: int = 256) -> list[dict[str, Any]]:
    texts = ["".join(symbols) for symbols in itertools.product(_SYMBOLS, repeat=length)]
    random.Random(0).shuffle(texts)
    chosen = texts[:held_out] if split == "test" else texts[held_out:]
    return [{"prompt": f"{text}=", "answer": text[-1] + text[0]} for text in chosen]


def right_ending(completions: list[str], answer: list[str], finished: list[bool], **_: Any) -> list[float]:
    return [float(f and c.endswith(a)) for c, a, f in zip(completions, answer, finished, strict=True)]


def get_config(variant: str = "") -> ConfigDict:
    return rljax.online_config(
        variant,
        source=strings,
        rewards={"right_ending": right_ending},
        settings={
            "steps": 150,
            "model.name": "scratch",
            "model.alphabet": _SYMBOLS + "=",
            "rollout.prompts": 16,
            "rollout.group_size": 16,
            "rollout.max_new_tokens": 6,
            "optimizer.learning_rate": 1e-3,
            "eval.samples": 4,
            "checkpoint.every": 0,
            "log.show_every": 50,
        },
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
