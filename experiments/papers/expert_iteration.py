"""RAFT: Reward rAnked FineTuning for Generative Foundation Model Alignment, arXiv:2304.06767."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import sums

SETTINGS = sums.EVEN | {"steps": 20, "recipe.epochs": 4}  # PPO also makes four updates of a batch

CLAIM = Claim(
    paper="RAFT",
    statement="Imitating the best of each prompt's samples does as well as PPO, with no critic and no reference model.",
    task="Sums of five even digits, from a policy that gets about a fifth of them right.",
    arms=[sums.arm("Expert iteration", sums.config("expert_iteration", SETTINGS)), sums.PPO],
    figure="Held-out accuracy",
    rule=Matches(0.05, learns=0.4),
    methods=["expert_iteration"],
    versions=2,
    shows=["start/score"],
    note="A check of the answer stands in for the paper's reward model.",
)
