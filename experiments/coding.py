"""Writing Python functions, rewarded by unit tests that run in a sandbox. The defaults are for one GPU.

`data.path` has HumanEval's columns: `prompt`, which is the code so far, `test` and `entry_point`. Or it has MBPP's:
`text` or `prompt`, which is the task in words, and `test_list`. The default is HumanEval itself, with a tenth held out,
so do not report the result as a score on it.
"""

import re
from typing import Any

from ml_collections import ConfigDict

import rljax
from rljax.rewards.code_tests import is_stub, parts, tests_of


def as_request(row: dict[str, Any]) -> dict[str, Any]:
    """Turns a row's code so far, or its task in words, into a user's request."""
    task = row["text"] if row.get("text") and not row.get("prompt") else row["prompt"]
    if not isinstance(task, str):
        raise ValueError(f"the prompt must be text, not {task!r:.80}")
    if is_stub(task):
        request = f"Write this function, whole, in one block of Python.\n\n```python\n{task.strip()}\n```"
        return row | {"prompt": [{"role": "user", "content": request}], "stub": task}
    return row | {"prompt": [{"role": "user", "content": _from_words(task, row)}]}


def _from_words(task: str, row: dict[str, Any]) -> str:
    """Words alone do not say what a function is called or takes, so the request adds a test or the name."""
    request = f"{task.strip()}\n\nWrite it in one block of Python."
    asserts = parts(row, "test_list") or parts(row, "test")
    example = ""
    if len(asserts) > 1:  # A reply that has seen every test could pass by repeating the answers.
        example = "\n".join([*parts(row, "test_setup_code"), asserts[0]])
    if not example or not _called("\n".join(asserts)) <= _called(example):
        request += f" Define {' and '.join(tests_of(row).own)}."
    if example:
        request += f" One of its tests is:\n\n```python\n{example}\n```"
    return request


def _called(code: str) -> set[str]:
    return set(re.findall(r"(\w+) *\(", code))


def human_eval(split: str) -> list[dict[str, Any]]:
    """HumanEval has only a test split. Every tenth problem of it is held out, and the rest are trained on."""
    rows = rljax.data.from_hub("test", name="openai/openai_humaneval", subset="openai_humaneval")
    return [row for i, row in enumerate(rows) if (i % 10 == 0) == (split == "test")]


def made_up_functions(split: str) -> list[dict[str, Any]]:
    return [
        {"prompt": f"def add{n}(x):\n", "entry_point": f"add{n}", "test": f"assert add{n}(1) == {n + 1}"}
        for n in (range(2) if split == "test" else range(2, 8))
    ]


def get_config(variant: str = "") -> ConfigDict:
    return rljax.text_config(
        variant,
        source=human_eval,
        smoke_source=made_up_functions,
        format=as_request,
        rewards={"unit_tests": rljax.rewards.unit_tests},
        settings={"rollout.max_new_tokens": 512, "optimizer.learning_rate": 5e-6, "eval.samples": 4},
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
