"""Your Efficient RL Framework Secretly Brings You Off-Policy RL Training (Yao et al. 2025)."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="TIS",
    statement=(
        "When the sampler differs from the trainer, a truncated importance weight recovers what plain GRPO loses."
    ),
    task="`programs`, with samples that are 16 steps old in a run of 64 steps.",
    arms=[
        programs.arm("tis", programs.STALE),
        programs.arm("grpo", programs.STALE),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["tis"],
    versions=4,
    note=(
        "Stale weights stand in for a sampler with different numerics. TIS is stable across seeds. Plain GRPO does "
        "nearly as well on two seeds, and collapses on the third."
    ),
)
