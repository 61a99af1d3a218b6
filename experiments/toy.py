"""A tiny model learns from scratch, by reward alone, to name the last and then the first symbol of a string.

The prompt is like "cabad=", and a reply is right if it stops and ends with "dc". What comes before is free, so replies
vary in length. A random model is right about once in a hundred tries.

The variant `hackable` trains on a careless reward, `mentions`, and keeps the true one for the held-out score. The model
learns to list every symbol, which `rljax report` then points out.
"""

import itertools
import random
from typing import Any

from ml_collections import ConfigDict

import rljax

_SYMBOLS = "abcd"


def strings(
    split: str,
    kind: str = "prompts",
    *,
    length: int = 5,
    held_out: int = 256,
    ending: tuple[int, ...] = (-1, 0),
    copying: bool = False,
) -> list[dict[str, Any]]:
    """Makes the rows of a split. For any `kind` but "prompts", each also has ranked responses.

    Args:
      split: "train" or "test".
      kind: the kind of rows that the method reads.
      length: the symbols in a string.
      held_out: how many strings are in the test split.
      ending: the places of the symbols to name. With five of them, a random model is next to never right.
      copying: ends the prompt on a random answer, which teaches a model to use hints and nothing else.
    """
    texts = ["".join(symbols) for symbols in itertools.product(_SYMBOLS, repeat=length)]
    random.Random(0).shuffle(texts)
    chosen = texts[:held_out] if split == "test" else texts[held_out:]
    answers = ["".join(text[place] for place in ending) for text in chosen]
    rng = random.Random(split)
    if copying:
        answers = ["".join(rng.choices(_SYMBOLS, k=len(ending))) for _ in chosen]
        chosen = [f"{text}={answer}" for text, answer in zip(chosen, answers, strict=True)]
    rows = [
        {"prompt": f"{text}=", "answer": answer, "solution": answer}
        for text, answer in zip(chosen, answers, strict=True)
    ]
    if kind == "prompts":
        return rows
    return [row | _ranked(row["answer"], rng) for row in rows]


def _ranked(answer: str, rng: random.Random) -> dict[str, Any]:
    """Returns the columns of a ranking: the right reply, and three wrong ones of about its length."""
    replies = [answer]
    while len(replies) < 4:
        reply = "".join(rng.choices(_SYMBOLS, k=len(answer) + rng.choice((-1, 0, 0, 1))))
        if not reply.endswith(answer):
            replies.append(reply)
    return {"responses": replies, "scores": [1, 0, 0, 0], "user": 0}


def right_ending(completions: list[str], answer: list[str], finished: list[bool], **_: Any) -> list[float]:
    """Gives 1 to a reply that stops and ends with the answer, and 0 to any other."""
    return [
        float(stopped and completion.endswith(ending))
        for completion, ending, stopped in zip(completions, answer, finished, strict=True)
    ]


def mentions(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Gives 1 to a reply that has the answer's symbols anywhere. A reply of all the symbols always does."""
    return [float(set(ending) <= set(completion)) for completion, ending in zip(completions, answer, strict=True)]


def get_config(variant: str = "") -> ConfigDict:
    words = [word.strip() for word in variant.split(",")]
    rewards = {"right_ending": rljax.rewards.weighted(right_ending)}
    if "hackable" in words:
        words.remove("hackable")
        rewards["right_ending"].weight = 0.0
        rewards["mentions"] = rljax.rewards.weighted(mentions)
    return rljax.text_config(
        ",".join(words),
        source=strings,
        rewards=rewards,
        settings={
            "steps": 150,
            "model.name": "scratch",
            "model.alphabet": _SYMBOLS + "=",
            "rollout.prompts": 16,
            "rollout.group_size": 16,
            "rollout.max_new_tokens": 6,
            "optimizer.learning_rate": 1e-3,
            "compute.micro_batch_tokens": 768,  # less than half of the longest batch, which few are near
            "eval.reward": "right_ending",  # so that the offline methods are judged by their samples too
            "eval.samples": 4,
            "eval.every": 25,
            "checkpoint.every": 0,
            "log.show_every": 50,
        },
        method_settings={
            # This model knows no words.
            **{method: {"recipe.collect.hint": "{}="} for method in ("ghpo", "pope", "sdft")},
            "reward_augmented_dpo": {"model.alphabet": _SYMBOLS + "=01", "recipe.arrange.goal": "{}"},
            "kimi_length": {"recipe.derive.rewards.start": 100},  # from the start, it would learn to say nothing
        },
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
