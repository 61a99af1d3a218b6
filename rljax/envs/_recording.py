"""An environment's tasks, and recorded episodes for the offline methods."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from rljax.chat import read_text
from rljax.data.json_rows import Row
from rljax.envs import protocol
from rljax.errors import require


def rows(split: str, kind: str, env: Any, max_turns: int, *, episodes: int = 1000) -> list[Row]:
    """The source of rows of an experiment with an environment: its tasks, or episodes that its `demonstrate` plays.

    Without a method `tasks(split)`, the tasks differ only by their seeds.
    """
    prompt = getattr(env, "prompt", [{"role": "user", "content": ""}])
    tasks = env.tasks(split) if hasattr(env, "tasks") else [{}] * (4096 if split == "train" else 256)
    tasks = [{"prompt": prompt} | task for task in tasks]
    if kind == "prompts":
        return tasks
    require(
        hasattr(env, "demonstrate"),
        "This method needs recorded episodes. Set data.path, or give the environment a method demonstrate(state, rng).",
    )
    return record(env, env.demonstrate, tasks, episodes, max_turns)


def record(
    env: Any,
    policy: Callable[[Any, random.Random], str],
    tasks: Sequence[Row],
    count: int,
    max_turns: int,
    *,
    seed: int = 0,
) -> list[Row]:
    """`count` episodes in which `policy(state, rng)` plays the tasks in turn, as rows of the kind "episodes"."""
    rng = random.Random(seed)
    episodes = []
    for i in range(count):
        task = tasks[i % len(tasks)]
        actions = list[str]()
        steps = [protocol.reset(env, task, rng.getrandbits(31))]
        try:
            while len(actions) < max_turns and not (steps[-1].done or steps[-1].truncated):
                actions.append(str(policy(steps[-1].state, rng)))
                reply = read_text(actions[-1], getattr(env, "tools", ()))
                steps.append(protocol.step(env, steps[-1].state, protocol.Action.of_reply(reply)))
        finally:
            protocol.close(env, steps[-1].state)
        turns = {"observations": [x.observation for x in steps], "turn_rewards": [x.reward for x in steps[1:]]}
        episodes.append(task | turns | {"actions": actions, "finished": steps[-1].done})
    return episodes
