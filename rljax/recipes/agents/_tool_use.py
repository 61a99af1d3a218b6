"""ToolRL, which grades the calls themselves."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax.chat import Call, read_text
from rljax.chat.calls import BARE, as_call
from rljax.collection.playing import Playing
from rljax.data.values import brief
from rljax.errors import UsageError
from rljax.learners import Rollout, Task
from rljax.marks import reads
from rljax.recipes._online import like_grpo
from rljax.rewards.tool_calls import call_match
from rljax.types import Rollouts


def toolrl() -> ConfigDict:
    """GRPO on the first reply: 1 for its form, and from -3 to 3 for how its calls match those of the column `calls`.

    A reply without calls needs no <response> tags. Evaluation plays whole episodes, with the experiment's rewards.
    """
    return like_grpo(collect=with_call_rewards)


@reads("calls", text=False)
def with_call_rewards(
    rollout: Rollout, tasks: Sequence[Task], *, think: bool = True, task_weight: float = 0.0
) -> Rollouts:
    """With `think`, a reply must begin with a <think> block. `task_weight` adds the experiment's own rewards."""
    expected = [_expected(task.row["calls"]) for task in tasks]
    batch = (rollout.limited(1) if isinstance(rollout, Playing) else rollout)(tasks)
    rewards = [
        [reward(text, calls, think) for text in row] for row, calls in zip(rollout.texts(batch), expected, strict=True)
    ]
    return batch.replace(rewards=np.array(rewards, np.float32) + task_weight * batch.rewards)


def reward(reply: str, expected: Sequence[Call], think: bool) -> float:
    text = r"(?:(?!</?(?:think|tool_call)>).)++"
    form = rf"<think>{text}</think>\s*" * think + (rf"(<tool_call>{text}</tool_call>\s*)+" if expected else text)
    parts = read_text(reply)
    calls = parts.calls or BARE(parts.answer, ())[0]  # the tools may be only in the prompt's own words
    return bool(re.fullmatch(form, parts.text.strip(), re.DOTALL)) + call_match(expected, calls)


def _expected(value: Any) -> list[Call]:
    try:
        calls = json.loads(value) if isinstance(value, str) else value
        return list(map(as_call, [calls] if isinstance(calls, dict) else calls))
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"'calls' must be a list of objects with 'name' and 'arguments', not {brief(value)}."
        ) from error
