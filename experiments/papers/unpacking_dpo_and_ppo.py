"""Unpacking DPO and PPO: Disentangling Best Practices for Learning from Preference Feedback, arXiv:2406.09279."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

CLAIM = Claim(
    paper="Unpacking DPO and PPO",
    statement="On the same preferences, PPO does better than DPO, and the quality of the preferences also matters.",
    task=(
        "`traits`: 1,024 pairs, of which the poor set has 30% flipped. All arms have equally many updates and "
        "responses."
    ),
    arms=[traits.PPO, traits.DPO, traits.arm("DPO on poor pairs", traits.config("dpo", noise=0.3))],
    figure=traits.REWARD,
    rule=Beats(0.02),
    versions=2,
    note=(
        "A script ranks the pairs. The paper's larger reward models and extra prompts are not tested. PPO leads, but "
        "DPO varies so much between seeds that its two arms cannot be told apart."
    ),
)
