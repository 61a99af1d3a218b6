"""Stabilizing Transformers for Reinforcement Learning, arXiv:1910.06764."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

GTRXL = control.config("gtrxl", control.RECALL | control.agent(layers=1, heads=1, window=96))

CLAIM = Claim(
    paper="GTrXL",
    statement="On a task that needs long memory, a gated transformer learns better than an LSTM.",
    task=control.RECALL_TASK,
    arms=[Arm("GTrXL", GTRXL), control.RECALLING_LSTM],
    figure=control.RECALL_FIGURE,
    metric="train/reward/mean",
    rule=Beats(0.1),
    methods=["control:gtrxl"],
    versions=2,
    shows=["eval/score"],
    note=(
        "Both have one layer of the same width, and train with PPO, whereas the paper uses V-MPO. GTrXL learns early "
        "on one of three seeds, and the LSTM on none."
    ),
)
