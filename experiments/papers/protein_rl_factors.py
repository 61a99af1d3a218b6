"""From Supervision to Exploration: What Does Protein Language Model Learn During RL?, arXiv:2510.01571.

A prompt is a scaffold of four letters, and a reply is the next four. Each pair of neighbours from the scaffold's end on
adds a random amount to the fitness, so the landscape is rugged. Each last letter of a scaffold has its own landscape.
"""

import functools
import itertools
import random
import statistics

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small, staged
from rljax.types import Metrics

_LETTERS = "abcdef"
_LENGTH = 4


@functools.cache
def _bond(end: str, place: int, first: str, second: str) -> float:
    return random.Random(f"{end}{place}{first}{second}").random()


def _fitness(end: str, design: str) -> float:
    if len(design) != _LENGTH or set(design) - set(_LETTERS):
        return 0.0
    pairs = itertools.pairwise(end + design)
    return statistics.fmean(_bond(end, place, *pair) for place, pair in enumerate(pairs))


@functools.cache
def _fittest_first(end: str) -> list[str]:
    designs = map("".join, itertools.product(_LETTERS, repeat=_LENGTH))
    return sorted(designs, key=lambda design: -_fitness(end, design))


def scaffolds(split: str, kind: str = "prompts", *, top: float = 1.0, validation: bool = False) -> list[Row]:
    """Scaffolds; or, for imitation, designs for them that are drawn from the fittest share `top`."""
    rng = random.Random(split)
    every = map("".join, itertools.product(_LETTERS, repeat=_LENGTH))
    prompts = [scaffold for scaffold in every if small.belongs(scaffold, split, validation)]
    if kind == "prompts":
        return [{"prompt": f"{scaffold}="} for scaffold in prompts]
    rows = []
    for scaffold in prompts * 4:
        designs = _fittest_first(scaffold[-1])
        rows.append({"prompt": f"{scaffold}=", "completion": designs[int(rng.random() * top * len(designs))]})
    return rows


def fitness(prompts: list[str], completions: list[str]) -> list[float]:
    return [_fitness(prompt[-2], design) for prompt, design in zip(prompts, completions, strict=True)]


def predicted(prompts: list[str], completions: list[str], *, noise: float = 0.0) -> list[float]:
    """The fitness, with an error of deviation `noise` that is the same whenever a whole sequence recurs."""
    rows = zip(prompts, completions, fitness(prompts, completions), strict=True)
    return [true + random.Random(prompt + design).gauss(0, noise) for prompt, design, true in rows]


def _arm(name: str, *, noise: float = 0.0, top: float = 0.5, width: int = 32) -> Arm:
    size: small.Settings = {"model.scratch.hidden_size": width, "model.scratch.intermediate_size": 2 * width}
    rewards = {"fitness": staged.unpaid(fitness), "predicted": rljax.rewards.weighted(predicted, noise=noise)}
    designs = staged.sft(rljax.bind(scaffolds, top=top), 150, size)
    return staged.arm(name, designs=designs, rl=staged.rl("grpo", scaffolds, rewards, size))


def gain(metrics: Metrics) -> float:
    return metrics["eval/score"] - metrics["start/score"]


CLAIM = Claim(
    paper="Protein RL factors",
    statement=(
        "When the policy is large enough and the supervised starting model leaves room to improve, RL gains more with "
        "an accurate reward than with a noisy one."
    ),
    task=(
        "Strings of four letters with a rugged, computed fitness. The reward noise is about three times the standard "
        "deviation of the fitness."
    ),
    arms=[_arm("Accurate reward"), _arm("Noisy reward", noise=0.45)],
    beside=[_arm("Little room", top=0.01), _arm("Small policy", width=8)],
    figure="Gain in held-out fitness over the supervised starting model",
    metric=gain,
    rule=Beats(0.03),
    versions=2,
    shows=["start/score", "eval/score"],
    note=(
        "This says nothing about proteins. Each factor is changed alone, and only under GRPO, whereas the paper also "
        "has DPO and PPO. The search chose a high learning rate, at which the noisy arm varies widely. A starting "
        "model with little room to improve, and a policy a quarter as wide, both gain more than the first arm, so "
        "neither of those factors has the claimed effect."
    ),
)
