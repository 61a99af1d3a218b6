"""Structured State Space Models for In-Context Reinforcement Learning, arXiv:2303.03982."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

S5 = control.config("s5", control.RECALL | control.agent(layers=1, states=16))

CLAIM = Claim(
    paper="Resettable S5",
    statement="State-space layers that reset between episodes learn a memory task better than a gated RNN.",
    task=control.RECALL_TASK,
    arms=[Arm("S5", S5), control.RECALLING_LSTM],
    figure=control.RECALL_FIGURE,
    metric="train/reward/mean",
    rule=Beats(0.1),
    methods=["control:s5"],
    versions=2,
    shows=["eval/score"],
    note="Both have one layer of the same width. An LSTM stands in for the paper's GRU. Speed is not compared.",
)
