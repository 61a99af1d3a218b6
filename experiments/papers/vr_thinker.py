"""VR-Thinker: Boosting Video Reward Models through Thinking-with-Image Reasoning, arXiv:2510.10518."""

import functools
import math
import random
import statistics
from typing import NamedTuple

import numpy as np
import PIL.Image
from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments import clips, screens
from rljax.experiments.papers.tasks import small
from rljax.runtime import in_phases
from rljax.types import Metrics

_QUESTION = "Which clip is better?"
_VERDICTS = (" Left.", " Right.")
_SPANS = {f" Select {first}-{first + 3}.": range(first, first + 4) for first in range(0, clips.FRAMES, 4)}
_TURNS = 3
_SKILL = 0.3  # how often the written traces select the frames that matter


class Pair(NamedTuple):
    """Two clips, side by side. In one frame a shape passes through both, and in one of them it is broken up."""

    frame: int
    broken: int  # the side
    shade: int


class Viewing(NamedTuple):
    pair: Pair
    selected: range = range(0)


@functools.cache
def sheet(pair: Pair, frames: range) -> str:
    """Some frames as one image, which is always as large. The flaw averages out when all 16 are shown."""
    side = clips.SIDE
    across = math.isqrt(len(frames))
    pixels = np.full((len(frames), side, side, 3), 20)
    if pair.frame in frames:
        shape = pixels[frames.index(pair.frame), 2:]
        shape[:] = (pair.shade, 120, 260 - pair.shade)
        checks = 55 - 110 * (np.indices((side - 2, side // 2)).sum(0) % 2)
        shape[:, pair.broken * side // 2 :][:, : side // 2] += checks[..., None]
    grid = pixels.reshape(across, across, side, side, 3).swapaxes(1, 2).reshape(across * side, across * side, 3)
    return rljax.images.as_text(PIL.Image.fromarray(grid.astype(np.uint8)).reduce(across // 2))


class Judging:
    """A reply selects four frames, which are then shown at full size, or names the better clip."""

    def reset(self, task: Row, seed: int) -> tuple[Viewing, str]:
        pair = Pair(*task["pair"])
        return Viewing(pair), sheet(pair, range(clips.FRAMES))

    def step(self, state: Viewing, action: str) -> Step:
        reply = f" {action.strip()}"
        if reply in _SPANS:
            return Step(state._replace(selected=_SPANS[reply]), sheet(state.pair, _SPANS[reply]), solved=False)
        right = reply == _VERDICTS[1 - state.pair.broken]
        return Step(state, "", float(right), done=True, legal=reply in _VERDICTS, solved=right)

    def last_reward(self, state: Viewing) -> float:
        return 0.0

    def demonstrate(self, state: Viewing, rng: random.Random) -> str:
        """Selects frames, often at random. If the flaw is not in them, it mostly guesses, and else selects again."""
        if state.pair.frame in state.selected:
            return _VERDICTS[1 - state.pair.broken]
        if state.selected and rng.random() < 0.8:
            return rng.choice(_VERDICTS)
        looks = rng.random() < _SKILL
        return rng.choice([span for span, frames in _SPANS.items() if state.pair.frame in frames or not looks])


def pairs(split: str, kind: str = "prompts", *, validation: bool = False) -> list[Row]:
    every = [
        Pair(frame, side, shade) for frame in range(clips.FRAMES) for side in (0, 1) for shade in range(60, 200, 5)
    ]
    rows = [{"prompt": _QUESTION, "pair": list(pair)} for pair in every if small.belongs(pair, split, validation)]
    if kind == "prompts":
        return rows
    return rljax.envs.record(Judging(), Judging().demonstrate, rows, 2048, _TURNS)


def config(steps: int) -> ConfigDict:
    settings = {
        "steps": steps,
        "model.words": (_QUESTION, *_VERDICTS, *_SPANS),
        "env.max_turns": _TURNS,
        "env.history": 1,  # the window of visual memory: only the last two images stay in view
        "eval.samples": 2,
    }
    return rljax.text_config(env=Judging, source=pairs, settings=clips.SETTINGS | small.SMALL | settings)


def _on_right_traces() -> ConfigDict:
    """Rejection sampling: imitates those of its own episodes whose verdict is right."""
    result = config(10)
    result.recipe = rljax.recipes.expert_iteration()
    result.recipe.derive.valid = rljax.bind(rljax.advantages.filter_outcome, right=True)
    return result


def fixed_frames(trial: Trial) -> Metrics:
    """The expected accuracy of a perfect judge who is shown two images of evenly spaced frames at full size."""
    held_out = [Pair(*row["pair"]) for row in pairs("test", validation=trial.searching)]
    return {"eval/pass@1": statistics.fmean(0.5 if pair.frame % 2 else 1.0 for pair in held_out)}


_COLD_START = Arm("judging clips", screens.imitation(config(0), steps=400, learning_rate=5e-3))

CLAIM = Claim(
    paper="VR-Thinker",
    statement=(
        "A video judge that learns to select frames ranks pairs better than a judge that is shown fixed frames, with "
        "the same number of image tokens."
    ),
    task=(
        "Pairs of 16-frame clips. One clip has a flaw in one frame, which is visible only at full size. The judge is a "
        "small model, trained on a script's careless traces, then on its own correct traces, and then by GRPO."
    ),
    arms=[
        Arm("VR-Thinker", in_phases(rejection=_on_right_traces(), grpo=config(20)), uses={"init_from": _COLD_START}),
        Arm("fixed frames", measure=fixed_frames),
    ],
    figure="Fraction of held-out pairs in which the better clip is identified",
    metric="eval/pass@1",
    rule=Beats(0.03),
    shows=["start/score", "eval/length/turns"],
    note=(
        "A program that makes no mistakes reads the fixed frames. There is one criterion and no written reasoning. "
        "GRPO's only reward is the verdict, whereas the paper adds rewards for format and exploration. Rejection "
        "sampling draws new samples for each batch. At the learning rate that the search chose, VR-Thinker's seeds "
        "range from 0.48 to 0.92."
    ),
)
