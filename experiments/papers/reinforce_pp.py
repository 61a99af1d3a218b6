"""REINFORCE++, arXiv:2501.03262."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import programs

_NO_GROUPS = {"rollout.prompts": 128, "rollout.group_size": 1, "recipe.minibatches": 4}

CLAIM = Claim(
    paper="REINFORCE++",
    statement="Returns that are normalised over the whole batch do as well as PPO, with neither a critic nor groups.",
    task="`programs`, with one response to each prompt, so that no group can give a baseline.",
    arms=[
        programs.arm("reinforce_pp", _NO_GROUPS),
        programs.arm("ppo", _NO_GROUPS),
    ],
    figure="Held-out problems solved",
    rule=Matches(0.03, learns=0.35),
    methods=["reinforce_pp"],
    versions=3,
)
