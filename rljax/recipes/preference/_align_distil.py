"""AlignDistil, which distils two DPO models into the policy."""

from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind
from rljax.data.json_rows import Row
from rljax.data.rankings import comparisons
from rljax.learners import term
from rljax.recipes._offline import dpo, run_of
from rljax.recipes._online import online


def align_distil() -> ConfigDict:
    """AlignDistil: on-policy distillation of a DPO model, pushed away from one trained on swapped preferences.

    Both are trained first on the experiment's pairs, unless they have a path. Rewards are only logged.
    """
    return online(
        derive={},
        losses=dict(policy=term(as_loss, weights=losses.sequence_mean, rowwise=True)),
        readouts=dict(divergence=losses.align_distil),
        models=dict(dpo=by_dpo, reverse_dpo=bind(by_dpo, swapped=True)),
    )


def as_loss(divergence: Array) -> Array:
    """The readout `divergence` is itself the loss."""
    return divergence


def by_dpo(
    config: ConfigDict,
    *,
    swapped: bool = False,
    path: str = "",
    steps: int = 0,
    learning_rate: float = 0.0,
    prompts: int = 0,
) -> ConfigDict:
    """The run that trains a DPO model, on `swapped` preferences if so asked, unless `path` names one.

    A size of 0 is that of the main run.
    """
    recipe = dpo()
    recipe.arrange = bind(turned_round) if swapped else None
    return run_of(config, recipe, steps, learning_rate, prompts)


def turned_round(rows: list[Row]) -> list[Row]:
    """Swaps the winner and the loser of every comparison."""
    return [row | {"comparisons": [pair[::-1] for pair in comparisons(row)]} for row in rows]
