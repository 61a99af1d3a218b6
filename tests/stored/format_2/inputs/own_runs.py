"""Runs that no shipped experiment makes. The variant is "pool", "sets", "episodes" or "phases", and then "smoke"."""

import itertools

import rljax
from rljax.learners import task_pool

SETTINGS = {"model.alphabet": "0123456789+=abc"}


def sums(split):
    return [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in (range(10, 16) if split == "train" else range(4))]


@rljax.data.endless
def endless_sums(split):
    numbers = itertools.count(100) if split == "train" else range(4, 8)
    return ({"prompt": f"{n}+2=", "completion": str(n + 2)} for n in numbers)


def other_sums(parents, rng):
    return [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in rng.integers(20, 100, len(parents))]


class Countdown:
    """Its episodes differ in length, so that some are unfinished at the end of a step."""

    def reset(self, task, seed):
        return 1 + seed % 3, "a"

    def step(self, turns, action):
        return turns - 1, str(turns - 1), float(len(action) % 2), turns == 1


def config(method="grpo", source=sums, **more):
    return rljax.text_config(
        f"{method},smoke", source=source, rewards=rljax.rewards.lower_case, settings=SETTINGS, **more
    )


def get_config(variant):
    if variant == "pool,smoke":
        return config(pool=dict(skip=True, streak=4, parents=task_pool.evenly, write=other_sums))
    if variant == "sets,smoke":
        return config(source={"few": sums, "endless": endless_sums})
    if variant == "episodes,smoke":
        return config(env=Countdown)
    return rljax.in_phases(sft=config("sft"), rl=config())
