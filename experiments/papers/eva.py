"""eva: Evolving Alignment via Asymmetric Self-Play, arXiv:2411.00062."""

from collections.abc import Callable, Sequence

import numpy as np

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import uneven
from rljax.learners import task_pool

STEPS = 32
_FEW_AND_EASY = {
    "data.source.count": 48,
    "data.source.shaky": 0.1,
    "data.source.hopeless": 0.0,
    "data.source.tested_shaky": 1.0,
}


def mutate(parents: Sequence[Row], rng: np.random.Generator) -> list[Row]:
    """Stands in for the creator. It puts another word in one place of each parent."""
    rows = []
    for parent in parents:
        words = list(uneven.words_of(parent))
        words[rng.integers(3)] = str(rng.choice(list(uneven.KNOWN + uneven.SHAKY)))
        rows.append(uneven.row_of("".join(words)))
    return rows


def evolving(name: str, parents: Callable[..., np.ndarray]) -> Arm:
    pool = {"parents": rljax.bind(parents), "write": rljax.bind(mutate), "every": 4, "count": 32}
    return uneven.arm(name, uneven.config("rloo", _FEW_AND_EASY, pool), STEPS)


CLAIM = Claim(
    paper="eva",
    statement=(
        "Mutating the prompts whose rewards vary most, and training on both old and new prompts, beats a fixed set of "
        "prompts."
    ),
    task="`uneven`, from 48 prompts of which only five have a word that the policy is unsure of. Every held-out "
    "problem has such words.",
    arms=[evolving("eva", task_pool.by_spread), uneven.arm("RLOO", uneven.config("rloo", _FEW_AND_EASY), STEPS)],
    beside=[evolving("Uniform parents", task_pool.evenly)],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    versions=2,
    note=(
        "A script stands in for the model that rewrites prompts, so this tests the training loop and not that model. "
        "The reward is a checker, and not a reward model. The solver trains with RLOO. Prompts from earlier rounds "
        "stay in the pool. Mutating uniformly drawn prompts does nearly as well as eva's selection, and the verdict "
        "leaves that arm out."
    ),
)
