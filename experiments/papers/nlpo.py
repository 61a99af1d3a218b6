"""Is Reinforcement Learning (Not) for Natural Language Processing, arXiv:2210.01241."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_GREEDY = {"eval.temperature": 0.0}  # which no mask would change
_MASK = {"recipe.readouts.masked_logprobs.least": 1}

CLAIM = Claim(
    paper="NLPO",
    statement="Restricting the policy to the tokens that an earlier copy finds likely learns better than PPO.",
    task="`programs`, with a top-p mask of 90%, which rules out about half of the instructions at each position.",
    arms=[
        programs.arm("nlpo", _GREEDY | _MASK),
        programs.arm("ppo", _GREEDY),
    ],
    figure="Held-out problems solved by greedy decoding",
    rule=Beats(0.03),
    methods=["nlpo"],
    versions=3,
)
