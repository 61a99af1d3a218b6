"""Revisiting Plasticity in Visual Reinforcement Learning: Data, Modules and Training Stages."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import plasticity

CLAIM = Claim(
    paper="Adaptive RR",
    statement=(
        "Keeping the replay ratio at 0.5 until the critic's fraction of active units has settled learns better than a "
        "ratio of 2 throughout."
    ),
    task=plasticity.TASK,
    arms=[plasticity.ADAPTIVE, plasticity.arm("Ratio 2", 2, 2)],
    figure=plasticity.FIGURE,
    rule=Beats(0.1),
    shows=plasticity.SHOWS,
    note=(
        "DQN on Catch stands in for DrQ-v2 on the DeepMind Control Suite. Both arms end by catching every ball, and "
        "the ratio of 2 gets there sooner. So 8,000 updates cause no loss of plasticity for the adaptive ratio to "
        "prevent."
    ),
)
