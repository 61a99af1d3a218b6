"""Revisiting Plasticity in Visual Reinforcement Learning: the comparison with the low fixed ratio."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import plasticity

CLAIM = Claim(
    paper="Adaptive RR",
    statement=(
        "Raising the replay ratio to 2 once the critic's fraction of active units has settled learns more from the "
        "same steps than a ratio of 0.5 throughout."
    ),
    task=plasticity.TASK,
    arms=[plasticity.ADAPTIVE, plasticity.arm("Ratio 0.5", 0.5, 0.5)],
    figure=plasticity.FIGURE,
    rule=Beats(0.1),
    shows=plasticity.SHOWS,
    note=(
        "DQN on Catch stands in for DrQ-v2 on the DeepMind Control Suite. The adaptive arm makes about three times as "
        "many updates. A ratio of 2 throughout does equally well, so this does not show that the timing of the change "
        "matters."
    ),
)
