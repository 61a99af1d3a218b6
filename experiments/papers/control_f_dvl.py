"""Dual RL: Unification and New Methods for Reinforcement and Imitation Learning, arXiv:2302.08560."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import control

CLAIM = Claim(
    paper="Dual RL",
    statement=(
        "A chi-square value loss trains more stably than the exponential loss of extreme Q-learning, and ends with a "
        "better policy."
    ),
    task=control.WANDERING_TASK,
    arms=[
        control.from_wandering("f-DVL", "f_dvl", divergence="chi_square", lam=0.8),
        control.from_wandering("XQL", "f_dvl", divergence="reverse_kl", temperature=0.5),
    ],
    figure=control.WANDERING_FIGURE,
    rule=Beats(1.0),
    methods=["control:f_dvl"],
    versions=2,
    note="XQL uses its authors' clipping and rescaling of the exponential. Both arms nearly always find the prize.",
)
