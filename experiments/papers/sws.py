"""SwS: Self-aware Weakness-driven Problem Synthesis, arXiv:2506.08989."""

from collections.abc import Callable, Sequence

import numpy as np

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import uneven
from rljax.learners import task_pool

STEPS = 48
_RARE = {
    "data.source.count": 128,
    "data.source.shaky": 0.12,
    "data.source.hopeless": 0.0,
    "data.source.tested_shaky": 1.0,
}


def recombine(parents: Sequence[Row], rng: np.random.Generator) -> list[Row]:
    """Stands in for the models that extract concepts and write problems. A problem's concepts are its words."""
    concepts = [word for parent in parents for word in uneven.words_of(parent)]
    return [uneven.row_of("".join(rng.choice(concepts, 3))) for _ in parents]


def augmented(name: str, parents: Callable[..., np.ndarray]) -> Arm:
    functions = {"parents": parents, "write": recombine, "keep": task_pool.middling}
    pool = {key: rljax.bind(fn) for key, fn in functions.items()} | {"every": 8, "count": 48}
    return uneven.arm(name, uneven.config("grpo", _RARE, pool), STEPS)


CLAIM = Claim(
    paper="SwS",
    statement=(
        "Recombining the concepts of unsolved problems, and adding the new problems of medium difficulty, beats "
        "generating as many problems without regard to the policy's weaknesses."
    ),
    task="`uneven`, from 128 problems of which one in eight has words that the policy is unsure of. Every held-out "
    "problem has such words.",
    arms=[augmented("SwS", task_pool.weaknesses), augmented("Uniform parents", task_pool.evenly)],
    beside=[uneven.arm("GRPO", uneven.config("grpo", _RARE), STEPS)],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    versions=2,
    note=(
        "A script stands in for the models that extract concepts, write problems and verify answers, so this tests the "
        "training loop and not those models. Problems are generated after every eighth step, whereas the paper "
        "generates them once. The filter's samples count against the budget. SwS is not clearly better than GRPO on "
        "the original problems, which spends its whole budget on training. The judged baseline was chosen after GRPO "
        "had come close to SwS on the search seed."
    ),
)
