"""Squeeze the Soaked Sponge: Efficient Off-policy Reinforcement Finetuning."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_SWITCH = {"recipe.collect.until": 18, "recipe.reset_reference": 18}  # to on-policy, three quarters of the way

CLAIM = Claim(
    paper="ReMix",
    statement="Replaying recent batches reaches a higher accuracy from few samples than on-policy GRPO.",
    task="`programs`, with so few samples that GRPO is still far from its best.",
    arms=[
        programs.arm("remix", _SWITCH),
        programs.arm("grpo", {"recipe.minibatches": 2}),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["remix"],
    versions=3,
    note="Both arms take two updates a step.",
)
