"""Vision-R1: Incentivizing Reasoning Capability in Multimodal Large Language Models, arXiv:2503.06749."""

import random

from ml_collections import ConfigDict

from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import quartets
from rljax.runtime import in_phases

_SLIPS = 0.4  # the chance that the reasoner takes a random colour for a shape's
_DOUBT = 0.6  # the chance that it starts over
_MOST_PASSES = 4
_TOKENS = 120_000
_SPARE_STEPS = 1000


def traces(split: str, *, validation: bool = False) -> list[Row]:
    """A wordy reasoner's replies, such as "rgby2wrgry3=O". Only those with the right answer are kept."""
    rng = random.Random(split)
    rows = []
    for tag, colours in quartets.scenes(split, validation) * (8 if split == "train" else 1):
        passes = [quartets.glanced(colours, _SLIPS, rng)]
        while len(passes) < _MOST_PASSES and rng.random() < _DOUBT:
            passes.append(quartets.glanced(colours, _SLIPS, rng))
        answer = quartets.answer_to(quartets.PARITY, passes[-1])
        if answer == quartets.answer_to(quartets.PARITY, colours):
            thought = quartets.AGAIN.join(f"{seen}{quartets.warm(seen)}" for seen in passes)
            rows.append({"prompt": tag + quartets.PARITY, "completion": f"{thought}={answer}"})
    return rows


def _grpo(limit: int, group_size: int, steps: int = _SPARE_STEPS) -> ConfigDict:
    sizes = {"rollout.prompts": 48, "rollout.max_new_tokens": limit, "rollout.group_size": group_size}
    return quartets.config("grpo", {"steps": steps} | sizes)


_COLD_START = quartets.arm("cold start", quartets.imitation(traces, 400, {"optimizer.learning_rate": 5e-3}))

CLAIM = Claim(
    paper="Vision-R1",
    statement=(
        "After SFT on verbose reasoning, GRPO with a length limit that starts short and grows beats GRPO with a long "
        "limit, which beats GRPO without the SFT."
    ),
    task=(
        "`quartets`: is the number of warm-coloured shapes even? The SFT reasoning lists and counts the colours up to "
        "four times, with some errors."
    ),
    arms=[
        quartets.arm("in stages", in_phases(short=_grpo(8, 16, steps=10), longer=_grpo(16, 8)), _COLD_START, _TOKENS),
        quartets.arm("long from the start", _grpo(32, 4), _COLD_START, _TOKENS),
        quartets.arm("no cold start", _grpo(8, 16), tokens=_TOKENS),
    ],
    figure="Held-out responses with the correct format and answer",
    rule=Beats(0.03),
    versions=2,
    shows=["eval/length/mean"],
    note=(
        "A script stands in for the models that describe and reason. The limits are 8, 16 and 32 tokens, in place of "
        "the paper's 4K, 8K and 16K, with its group sizes of 16, 8 and 4. The first arm's seeds range from 0.47 to "
        "0.98. The last arm's 0 understates it, because its search chose a learning rate that collapses on all three "
        "seeds. With a lower rate and a third of the batch, that arm stays at chance, which is 0.5."
    ),
)
