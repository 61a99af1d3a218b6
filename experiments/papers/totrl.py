"""ToTRL: Unlock LLM Tree-of-Thoughts Reasoning Potential through Puzzles Solving, arXiv:2505.12717."""

import random
import re

from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import locks, staged

SHUT = ">"  # ends a prompt whose thinking block is shut, and which asks for every branch
OPEN = "<"
_GOES_ON = {SHUT: 0.4, OPEN: 0.05}  # the chance that the demonstrator looks further once it has found a key


def demonstrations(split: str, *, validation: bool = False) -> list[Row]:
    """Replies that try the keys in order. In its own way of thinking, the demonstrator stops at the first that fits."""
    rng = random.Random(split)
    rows = []
    for ending, goes_on in _GOES_ON.items():
        for row in locks.locks(split, loose=True, ending=ending, validation=validation) * 2:
            reply = ""
            for key in locks.KEYS:
                reply += locks.tried(row["prompt"], key)
                if key in row["keys"] and rng.random() >= goes_on:
                    break
            rows.append({"prompt": row["prompt"], "completion": reply})
    return rows


def complete(completions: list[str], keys: list[str], finished: list[bool]) -> list[float]:
    """1 for a reply that stops, having marked every key that fits and no other."""
    rows = zip(completions, keys, finished, strict=True)
    return [float(stopped and set(re.findall(r"(\d)\d\dY", reply)) == set(right)) for reply, right, stopped in rows]


def _puzzles(ending: str) -> ConfigDict:
    source = rljax.bind(locks.locks, loose=True, ending=ending)
    return staged.rl("grpo", source, {"complete": complete}, locks.SIZES | {"steps": 10})


TOTRL = staged.arm("ToTRL", sequential=staged.sft(demonstrations, 400), shut=_puzzles(SHUT), open=_puzzles(OPEN))

CLAIM = Claim(
    paper="ToTRL",
    statement=(
        "RL on puzzles that reward only the complete set of solutions, first with the thinking block closed and then "
        "with it open, teaches a model that stops at its first solution to explore every branch."
    ),
    task="`locks`, where one or two of the three keys open each lock.",
    arms=[TOTRL, staged.as_it_is("The start", TOTRL.shared, TOTRL)],
    figure="Held-out locks for which exactly the fitting keys are given, with the thinking block open",
    rule=Beats(0.1),
    shows=["eval/length/mean"],
    note=(
        "A script writes the starting model's demonstrations. The prompt's last token represents the thinking block "
        "and the request for branches, and the tree has one level. The two stages are not in the paper's abstract, and "
        "were not checked against code. This shows that the recipe learns. It does not show that the first stage is "
        "needed, or the paper's transfer to other reasoning tasks."
    ),
)
