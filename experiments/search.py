"""The whole chain on Countdown, from scratch: a policy, a process reward model, and search with it.

The prompt "2,3,5,7:17" asks for 17 from four numbers, each used once. A solution has a line for each step, such as
"7-3=4". A step is sound if the solution so far keeps the rules and can still reach the target. The policy imitates a
careless solver. Search sees only the learned model. docs/search.md has the figures.
"""

import functools
import itertools
import random
import re
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

import rljax

Numbers = tuple[int, ...]
MOST = 24  # the largest result
IDLE = "ok"  # a step that changes nothing, like "Let me think."


@functools.cache
def moves(numbers: Numbers) -> dict[str, Numbers]:
    """Maps each legal step from some sorted numbers, such as "7-3=4", to the numbers that it leaves."""
    found = {}
    for i, j in itertools.combinations(range(len(numbers)), 2):
        small = numbers[i]
        large = numbers[j]
        rest = numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :]
        for sign, result in (("+", large + small), ("-", large - small), ("*", large * small)):
            if 0 < result <= MOST:
                found[f"{large}{sign}{small}={result}"] = tuple(sorted((*rest, result)))
    return found


@functools.cache
def reachable(numbers: Numbers) -> frozenset[int]:
    """Returns the targets that these numbers can be combined into."""
    if len(numbers) == 1:
        return frozenset(numbers)
    return frozenset(target for left in moves(numbers).values() for target in reachable(left))


def states(numbers: Sequence[int], steps: Sequence[str]) -> list[Numbers]:
    """Returns the numbers that are left after each step. Once a rule is broken, there are none."""
    left = tuple(numbers)
    result = []
    for step in steps:
        if step != IDLE:
            left = moves(left).get(step, ())
        result.append(left)
    return result


def truth(numbers: Sequence[int], target: int, steps: Sequence[str]) -> list[bool]:
    """Returns the true label of each step: whether the target can still be reached after it."""
    return [target in reachable(left) for left in states(numbers, steps)]


def solved(completions: list[str], numbers: list[Numbers], target: list[int], **_: Any) -> list[float]:
    """1 for a solution whose steps are all legal and leave just the target."""
    rows = zip(completions, numbers, target, strict=True)
    return [float(states(start, text.split("\n"))[-1] == (goal,)) for text, start, goal in rows]


def last_results(texts: Sequence[str]) -> list[str | None]:
    """The value that each solution ends with. Voting on that does far better than voting on whole solutions."""
    return [text.rpartition("=")[2] if "=" in text else None for text in texts]


def attempt(numbers: Numbers, target: int, rng: random.Random, care: float) -> list[str]:
    """The careless solver. Its steps are legal, and with probability `care` sound, if any step is."""
    steps = []
    while legal := moves(numbers):
        sound = [step for step, left in legal.items() if target in reachable(left)]
        steps.append(rng.choice(sound if sound and rng.random() < care else list(legal)))
        numbers = legal[steps[-1]]
    return steps


def spoilt(steps: list[str], target: int, rng: random.Random, slips: float, idle: float) -> list[str]:
    """Adds flaws to a solution: with probability `slips` a wrong number, and twice with probability `idle` an "ok"."""
    steps = list(steps)
    if rng.random() < slips:
        i = rng.randrange(len(steps))
        parts = re.split(r"(\D)", steps[i])  # "7-3=4" gives its numbers at 0, 2 and 4
        wrong_number = rng.randint(1, MOST if rng.random() < 0.5 else 9)
        parts[rng.choice((0, 2, 4))] = str(wrong_number)
        if rng.random() < 0.7:
            steps[i] = "".join(parts)
        else:  # wishful thinking: the last step claims the target
            steps[-1] = f"{steps[-1].partition('=')[0]}={target}"
    for _ in range(2):
        if rng.random() < idle:
            steps.insert(rng.randrange(len(steps)), IDLE)
    return steps


def puzzles(
    split: str,
    kind: str = "prompts",
    *,
    largest: int = 9,
    held_out: int = 512,
    fold: int = 0,
    copies: int = 12,
    care: float = 0.8,
    slips: float = 0.3,
    idle: float = 0.05,
) -> list[dict[str, Any]]:
    """Every puzzle of numbers up to `largest` that has a solution. `fold` says which `held_out` of them are the test.

    Where written solutions are wanted, each training puzzle has `copies` of the solver's attempts.
    """
    starts = itertools.combinations_with_replacement(range(1, largest + 1), 4)
    solvable = [(numbers, target) for numbers in starts for target in sorted(reachable(numbers))]
    random.Random(0).shuffle(solvable)
    test = solvable[fold * held_out :][:held_out]
    chosen = test if split == "test" else sorted({*solvable} - {*test})
    if split == "train" and kind != "prompts":
        chosen = chosen * copies
    rng = random.Random(split + kind)
    rows = []
    for numbers, target in chosen:
        row: dict[str, Any] = {
            "prompt": f"{','.join(map(str, numbers))}:{target}\n",
            "numbers": numbers,
            "target": target,
        }
        steps = attempt(numbers, target, rng, 1.0 if kind == "prompts" else care)
        if kind == "steps":
            steps = spoilt(steps, target, rng, slips, idle)
            labels = truth(numbers, target, steps)
            rows.append(row | {"completions": steps, "labels": labels})
        else:
            rows.append(row | {"solution": "\n".join(steps)})
    return rows


def imitation(
    config: ConfigDict, *, path: str = "", steps: int = 0, learning_rate: float = 0.0, prompts: int = 0
) -> ConfigDict:
    """The policy at `path`, or else one that imitates the solver."""
    return rljax.recipes.run_of(config, rljax.recipes.sft(), steps, learning_rate, prompts)


def get_config(variant: str = "") -> ConfigDict:
    imitating = {"steps": 3000, "rollout.prompts": 54, "optimizer.learning_rate": 4e-3}
    searching = {"search.methods": "single,majority,weighted,beam,best_of_n", "optimizer.learning_rate": 2e-3}
    reusing_labels = {"rollout.group_size": 2, "recipe.minibatches": 4}  # labels are dear, and updates cheap
    verifier = {"recipe.models.verifier.steps": 150, "recipe.models.verifier.learning_rate": 2e-3}
    labelled = {  # a verifier that learns from the true labels
        "recipe.models.verifier.method": "prm",
        "recipe.models.verifier.steps": 2500,
        "recipe.models.verifier.prompts": 48,
    }
    config = rljax.text_config(
        variant,
        method="prm",
        source=puzzles,
        smoke_source=rljax.bind(puzzles, largest=2, held_out=8, copies=1),
        rewards={"solved": solved},
        needs={"start": rljax.bind(imitation, steps=3000, learning_rate=4e-3, prompts=54)},
        settings={
            "model.name": "scratch",
            "model.alphabet": "0123456789,:\n+-*=",
            "model.words": (*map(str, range(10, MOST + 1)), IDLE),
            "model.scratch.num_hidden_layers": 3,
            "boundaries.separator": "\n",
            "rollout.max_new_tokens": 22,
            "optimizer.schedule": "linear",
            "optimizer.warmup_steps": 20,
            "optimizer.b2": 0.98,
            "eval.reward": "solved",
            "eval.tasks": 0,
            "checkpoint.every": 0,
            "log.show_every": 0,
        },
        method_settings={
            "online": {"steps": 100, "rollout.prompts": 32, "optimizer.learning_rate": 3e-4, "eval.samples": 4},
            "sft": imitating | {"eval.samples": 4},
            "prm": searching | {"steps": 2500, "rollout.prompts": 48},
            "implicit_prm": searching | {"steps": 2500, "rollout.prompts": 48},
            "math_shepherd": searching | {"steps": 800, "rollout.prompts": 64} | reusing_labels,
            "vas": {"steps": 1000, "optimizer.learning_rate": 2e-3, "search.methods": "single,vas"},
            **{method: verifier | labelled for method in ("pure", "clip_delta", "prof")},
            **{method: verifier for method in ("pav", "rest_mcts")},
        },
    )
    config.search.answers = rljax.bind(last_results)
    if "lower_case" in config.rewards:  # smoke, which needs letters
        config.model.alphabet = ""
    return config


if __name__ == "__main__":
    rljax.run_experiment(get_config)
