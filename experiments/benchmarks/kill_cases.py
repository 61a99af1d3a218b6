"""The runs that kills.py kills: tiny ones, for each kind of policy and each kind of state that a checkpoint holds.

This is an experiment file, whose variant is a case: `rljax train --config=kill_cases.py:lora --workdir=...`.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax import experiment_files
from rljax.learners import task_pool
from rljax.runtime import phases

Row = dict[str, Any]
Settings = dict[str, Any]

# With one checkpoint kept, a kill that spoils it cannot be hidden by an earlier one. Step 3 may be saved as the best.
_SCHEDULE = {"steps": 8, "checkpoint.every": 2, "checkpoint.keep": 1, "eval.every": 3}
_TINY = {"model.scratch.num_hidden_layers": 1, "model.scratch.hidden_size": 16, "model.scratch.intermediate_size": 16}
# A fifteenth of the tokens end a completion, so that some are unfinished at the end of a step.
_UNEVEN = {"rollout.stop_ids": tuple(range(0, 257, 15)), "rollout.max_new_tokens": 24, "rollout.prompts": 2}


def sums(split: str) -> list[Row]:
    return [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in (range(10, 20) if split == "train" else range(4))]


@rljax.data.endless
def endless_sums(split: str) -> Iterable[Row]:
    numbers = itertools.count(100) if split == "train" else range(4, 8)
    return ({"prompt": f"{n}+2=", "answer": str(n + 2)} for n in numbers)


def other_sums(parents: Sequence[Row], rng: np.random.Generator) -> list[Row]:
    return [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in rng.integers(20, 100, len(parents))]


class Countdown:
    """Its episodes take from one turn to five, so that some are unfinished at the end of a step."""

    def reset(self, task: Row, seed: int) -> tuple[int, str]:
        turns = 1 + seed % 5
        return turns, f"{turns} left"

    def step(self, turns: int, action: str) -> tuple[int, str, float, bool]:
        return turns - 1, f"{turns - 1} left", float(len(action) % 2), turns == 1


def _shipped(name: str, settings: Settings | None = None) -> Callable[[], ConfigDict]:
    """The smoke run of a shipped experiment, named like "toy:grpo"."""
    experiment, method = name.split(":")
    return lambda: phases.override(experiment_files.load(experiment)(f"{method},smoke"), settings or {})


def _text(name: str, settings: Settings | None = None) -> Callable[[], ConfigDict]:
    return _shipped(name, _TINY | (settings or {}))


def _on_sums(settings: Settings, **arguments: Any) -> ConfigDict:
    config = rljax.text_config("smoke", **({"source": sums, "rewards": rljax.rewards.lower_case} | arguments))
    return rljax.config.override(config, _TINY | settings)


def _pool() -> ConfigDict:
    return _on_sums({}, pool=dict(skip=True, streak=4, parents=task_pool.evenly, write=other_sums))


def _phases() -> ConfigDict:
    return rljax.in_phases(sft=_text("toy:sft")(), rl=_text("toy:grpo")())


CASES: dict[str, Callable[[], ConfigDict]] = {
    "sampled": _text("toy:ppo"),
    "control_ppo": _shipped("control:ppo"),
    "phases": _phases,
    "denoiser": _shipped("points:flow_grpo"),
    "staleness": _text("toy:tis", {"staleness": 2}),
    "host_ppo": _shipped("control:ppo", {"env.name": "gymnasium:CartPole-v1", "rollout.overlap": True}),
    "vision": _shipped("shapes:grpo", {"staleness": 1}),
    "task_pool": _pool,
    "branch": _text("toy:grpo", {"branch_from": "parent", "optimizer.learning_rate": 3e-3}),
    "own_module": _shipped("recurrent:grpo", {"model.make.width": 8}),
    "lora": _text("toy:hapo", {"model.lora_rank": 2, "recipe.losses.kl.coef": 0.1}),
    "written": _text("preference:dpo"),
    "episodes": _text("maze:gigpo"),
    "recorded_episodes": _text("maze:ilql"),
    "roles": _text("tic_tac_toe:"),
    "forks": _text("maze:best_first_iteration"),
    "carry_over": lambda: _on_sums(_UNEVEN | {"rollout.carry_over": 2}),
    "several_sets": lambda: _on_sums({"data.shares.few": 0.5}, source={"few": sums, "endless": endless_sums}),
    "second_model": _text("toy:cooper", {"recipe.reward_model.warmup": 1}),
    "replay": _text("toy:remix"),
    "control_sac": _shipped("control:sac"),
    "host_dqn": _shipped("control:dqn", {"env.name": "gymnasium:CartPole-v1"}),
    "control_wrappers": _shipped("safe_goals:", {"env.max_steps": 3, "recipe.wrappers.cost_limit.episodes": 2}),
    "carried_episodes": lambda: _on_sums({"rollout.carry_over": 2, "env.max_turns": 5}, env=Countdown),
    "needed_run": _text("preference:grpo"),
    "denoiser_pairs": _shipped("digits:seppo"),
    "rated": _text("ratings:multi_attribute"),
    "written_steps": _text("process_reward:prm"),
    "labelled_samples": _text("search:math_shepherd"),
    "control_offline": _shipped("control:iql"),
}
PARENT = "parent"  # the variant, and the folder, of the run that the case "branch" branches from


def get_config(variant: str = "") -> ConfigDict:
    if variant == PARENT:
        return rljax.config.override(_text("toy:grpo")(), _SCHEDULE | {"steps": 2})
    config = CASES[variant]()
    config = phases.override(config, _SCHEDULE)
    return phases.override(config, {"steps": 4}) if phases.has_phases(config) else config
