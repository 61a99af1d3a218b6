"""An environment's tasks, and recorded episodes for the offline methods."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from rljax import images
from rljax.chat import read_text
from rljax.data.json_rows import Row
from rljax.envs import protocol
from rljax.envs.protocol import Action, Environment
from rljax.errors import UsageError

_State = TypeVar("_State")


def rows(split: str, kind: str, env: Environment, max_turns: int, *, episodes: int = 1000) -> list[Row]:
    """The default data source of an experiment with an environment.

    An online method gets the rows of the environment's `tasks(split)`. If the environment has no such method, all tasks
    are the same except for their seeds. An offline method gets `episodes` episodes, which the environment's
    `demonstrate` plays.
    """
    prompt = getattr(env, "prompt", [{"role": "user", "content": ""}])
    tasks = env.tasks(split) if hasattr(env, "tasks") else [{}] * (4096 if split == "train" else 256)
    tasks = [{"prompt": prompt} | task for task in tasks]
    if kind == "prompts":
        return tasks
    if not hasattr(env, "demonstrate"):
        raise UsageError(
            "This method needs recorded episodes. Set data.path, or give the environment a method "
            "demonstrate(state, rng)."
        )
    return record(env, env.demonstrate, tasks, episodes, max_turns)


def record(
    env: Environment,
    policy: Callable[[_State, random.Random], str],
    tasks: Sequence[Row],
    count: int,
    max_turns: int,
    *,
    seed: int = 0,
) -> list[Row]:
    """Plays `count` episodes with `policy(state, rng)`, taking the tasks in turn. Returns a row for each."""
    rng = random.Random(seed)
    return [_play(env, policy, tasks[i % len(tasks)], max_turns, rng) for i in range(count)]


def _play(env: Environment, policy: Callable[..., str], task: Row, max_turns: int, rng: random.Random) -> Row:
    step = protocol.reset(env, task, rng.getrandbits(31))
    observations = [step.observation]
    actions: list[str] = []
    rewards = []
    try:
        while len(actions) < max_turns and not (step.done or step.truncated):
            action = str(policy(step.state, rng))
            reply = read_text(action, getattr(env, "tools", ()))
            step = protocol.step(env, step.state, Action.of_reply(reply))
            actions.append(action)
            observations.append(step.observation)
            rewards.append(step.reward)
    finally:
        protocol.close(env, step.state)
    for image in images.within(observations):  # they are data now, which a run reads again at any step
        images.as_text(image, lasting=True)
    return task | {"observations": observations, "turn_rewards": rewards, "actions": actions, "finished": step.done}
