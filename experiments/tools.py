"""Teaches SmolLM2-135M-Instruct to use a calculator on products that it cannot do alone.

A short run of SFT shows it the form of a call in some replies, and a bare answer in the rest. RL finds which pays.
For your own questions, give data.path with the columns `prompt` and `answer`, and choose env.make.tools.
"""

import json
import random
import re
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

import rljax
from rljax import envs


def toolbox(
    *, tools: Sequence[str] = ("calculator",), documents: str = "", unsafe: bool = False, call_reward: float = 0.0
) -> envs.Tools:
    """An environment with `tools`, among calculator, search and python. `search` reads the folder `documents`."""
    makers = {
        "calculator": lambda: envs.calculator,
        "search": lambda: envs.searcher(documents),
        "python": lambda: envs.python_runner(unsafe=unsafe),
    }
    names = [name.strip() for given in tools for name in given.split(",") if name.strip()]
    unknown = set(names) - set(makers)
    if unknown:
        raise rljax.UsageError(f"There is no tool {', '.join(unknown)}. There are: {', '.join(makers)}.")
    return envs.Tools(functions=[makers[name]() for name in names], call_reward=call_reward)


def products(
    split: str, kind: str, env: envs.Tools, *, episodes: int = 200, calling: float = 0.4
) -> list[dict[str, Any]]:
    """Products of three-digit numbers. A held-out pair is trained on in neither order.

    For SFT, it gives `episodes` demonstrations, of which the share `calling` use the calculator.
    """
    rng = random.Random(0)
    drawn = [rng.sample(range(100, 1000), 2) for _ in range(4096)]
    pairs = list({frozenset(pair): pair for pair in drawn}.values())  # each in one order only
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {a} * {b}?"}],
            "answer": str(a * b),
            "calls": [{"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}],
        }
        for a, b in (pairs[:256] if split == "test" else pairs[256:])
    ]
    if kind == "prompts":
        return rows
    return [_demonstration(env, row, calls=rng.random() < calling) for row in rows[:episodes]]


def _demonstration(env: envs.Tools, row: dict[str, Any], calls: bool) -> dict[str, Any]:
    """Records an episode that gives the right answer: after using the calculator if it `calls`, and else at once."""
    replies = [row["answer"]]
    if calls:
        replies.insert(0, f"<tool_call>{json.dumps(row['calls'][0])}</tool_call>")
    script = iter(replies)
    return envs.record(env, lambda *_: next(script), [row], count=1, max_turns=2)[0]


def right_answer(completions: list[Any], answer: list[Any], finished: list[bool], **_: Any) -> list[float]:
    """1 for an episode whose last reply ends on the answer. What a tool said does not count."""
    scores = []
    for completion, gold, done in zip(completions, answer, finished, strict=True):
        reply = rljax.rewards.answer_text(completion).lower()
        reply = re.sub(r"(?<=\d),(?=\d{3})", "", reply)  # 1,234 is 1234
        ends_on_answer = re.search(rf"(?<![\w.-]){re.escape(str(gold).strip().lower())}\W*$", reply)
        scores.append(float(done and bool(ends_on_answer)))
    return scores


def get_config(variant: str = "") -> ConfigDict:
    return rljax.text_config(
        variant,
        env=toolbox,
        source=products,
        rewards={"right_answer": right_answer},
        needs={"start": rljax.bind(rljax.recipes.cloned, steps=12, learning_rate=1e-4, prompts=4)},
        settings={
            "steps": 8,
            "data.chat": True,
            "env.max_turns": 2,
            "rollout.prompts": 4,
            "rollout.group_size": 4,
            "rollout.max_new_tokens": 48,
            "optimizer.learning_rate": 2e-5,
            "optimizer.schedule": "linear",
            "eval.tasks": 64,
            "log.show_every": 4,
        },
        method_settings={
            "toolrl": {"recipe.collect.think": False},
            "g_ra": {"env.make.call_reward": 0.1},
        },
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
