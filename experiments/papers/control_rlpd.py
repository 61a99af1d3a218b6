"""Efficient Online Reinforcement Learning with Offline Data, arXiv:2302.02948."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, demonstrated

SETTINGS = demonstrated.OFF_POLICY | demonstrated.SPARSE | control.rollout(rounds=40, envs=2)
RLPD = demonstrated.config("rlpd", SETTINGS | control.agent(updates=10, critics=4))
SAC = demonstrated.config("rlpd", SETTINGS | control.agent(updates=1, critics=2, layer_norm=False))

CLAIM = Claim(
    paper="RLPD",
    statement=(
        "With layer norm, an ensemble of critics and many updates for each step, SAC learns sooner from prior data and "
        "online experience."
    ),
    task=f"{demonstrated.TASK}, from 20 episodes of a slow script and 800 online steps.",
    arms=[Arm("RLPD", RLPD, uses=demonstrated.FEW), Arm("SAC with the data", SAC, uses=demonstrated.FEW)],
    figure=demonstrated.FIGURE,
    rule=Beats(2.0),
    methods=["control:rlpd"],
    note=(
        "Both arms take half of each batch from the prior data, and leave the entropy out of their targets. RLPD has 4 "
        "critics and 5 updates for each step, whereas the paper has 10 and 20."
    ),
)
