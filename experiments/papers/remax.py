"""ReMax, arXiv:2310.10505."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="ReMax",
    statement="The reward of a greedy response is a baseline that does as well as PPO's critic.",
    task="`programs`, where the success rate varies widely between prompts, so a baseline must depend on the prompt.",
    arms=[
        programs.arm("remax", tokens=2 * programs.TOKENS),
        programs.arm("ppo", programs.ONE_UPDATE, tokens=2 * programs.TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Matches(0.03, learns=0.35),
    methods=["remax"],
    versions=4,
    note=(
        "Both arms take one update a batch, and the greedy responses count against the budget. Both arms learn, and "
        "vary by more than the margin from seed to seed."
    ),
)
