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
    """`tools` are among calculator, search and python. `search` reads the folder `documents`."""
    makers = {
        "calculator": lambda: envs.calculator,
        "search": lambda: envs.searcher(documents),
        "python": lambda: envs.python_runner(unsafe=unsafe),
    }
    names = [name.strip() for given in tools for name in given.split(",") if name.strip()]
    if unknown := set(names) - set(makers):
        raise rljax.UsageError(f"There is no tool {', '.join(unknown)}. There are: {', '.join(makers)}.")
    return envs.Tools(functions=[makers[name]() for name in names], call_reward=call_reward)


def products(split: str, kind: str, env: Any, *, episodes: int = 200, calling: float = 0.4) -> list[dict[str, Any]]:
    """Products of three-digit numbers. A held-out pair is trained on in neither order."""
    rng = random.Random(0)
    pairs = list({frozenset(pair): pair for pair in (rng.sample(range(100, 1000), 2) for _ in range(4096))}.values())
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {a} * {b}?"}],
            "answer": str(a * b),
            "calls": [{"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}],
        }
        for a, b in (pairs[:256] if split == "test" else pairs[256:])
    ]
    return rows if kind == "prompts" else [_shown(env, row, rng.random() < calling) for row in rows[:episodes]]


def _shown(env: Any, row: dict[str, Any], calls: bool) -> dict[str, Any]:
    actions = iter([f"<tool_call>{json.dumps(row['calls'][0])}</tool_call>"] * calls + [row["answer"]])
    return envs.record(env, lambda *_: next(actions), [row], count=1, max_turns=2)[0]


def right_answer(completions: list[Any], answer: list[Any], finished: list[bool], **_: Any) -> list[float]:
    """1 for an episode whose last reply ends on the answer. What a tool said does not count."""
    replies = [re.sub(r"(?<=\d),(?=\d{3})", "", rljax.rewards.answer_text(x)).lower() for x in completions]
    ends = [rf"(?<![\w.-]){re.escape(str(x).strip().lower())}\W*$" for x in answer]
    return [float(done and bool(re.search(end, x))) for x, end, done in zip(replies, ends, finished, strict=True)]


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
