"""DeepSeekMath, arXiv:2402.03300."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="GRPO",
    statement="A group's mean reward can replace PPO's critic, at no cost in accuracy.",
    task="`programs`, where the success rate varies widely between prompts, so a baseline must depend on the prompt.",
    arms=[
        programs.arm("grpo", programs.STEADY | programs.FOUR_UPDATES),
        programs.arm("ppo", programs.STEADY),
    ],
    figure="Held-out problems solved",
    rule=Matches(0.03, learns=0.35),
    methods=["grpo"],
    versions=4,
    note="Both arms take four updates a batch. Both arms learn, and vary by more than the margin from seed to seed.",
)
