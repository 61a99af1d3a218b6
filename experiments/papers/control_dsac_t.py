"""Distributional Soft Actor-Critic with Three Refinements, arXiv:2310.05858."""

from rljax.claims import Arm, Claim, Matches
from rljax.experiments.papers.tasks import control

# Its critics are updated once for each step, as SAC's are. Its actor is updated half as often, as in the paper.
SETTINGS = {
    **control.NOISY,
    **control.OFF_POLICY,
    **control.rollout(rounds=200, length=2),
    "optimizer.learning_rate": 1e-3,
    "model.activation": "relu",
}

CLAIM = Claim(
    paper="DSAC-T",
    statement="With critics that learn the return's variance as well as its mean, DSAC-T does at least as well as SAC.",
    task=control.NOISY_TASK,
    arms=[Arm("DSAC-T", control.config("dsac_t", SETTINGS, env=control.Reach)), control.SAC],
    figure="Return: minus the distance summed over 20 steps",
    rule=Matches(1.0, learns=-15.0),
    methods=["control:dsac_t"],
    note="A point that stays still gets about -26.",
)
