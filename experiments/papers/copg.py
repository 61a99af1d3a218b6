"""Contrastive Policy Gradient, arXiv:2406.19185."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs
from rljax.types import Metrics

_BETA = 0.05
_OFFLINE = {"steps": 60, "staleness": 60, "eval.kl": True}


def regularised_reward(metrics: Metrics) -> float:
    return metrics["eval/score"] - _BETA * metrics["eval/kl"]


CLAIM = Claim(
    paper="CoPG",
    statement=(
        "From off-policy samples and with no importance weights, a contrastive loss optimises the KL-regularised "
        "reward, which the policy gradient does not."
    ),
    task="`programs`, with every sample drawn by the starting policy.",
    arms=[
        programs.arm("copg", _OFFLINE | {"recipe.losses.policy.beta": _BETA}),
        programs.arm("dr_grpo", _OFFLINE, name="policy gradient"),
    ],
    figure="Held-out reward, minus 0.05 times the KL",
    metric=regularised_reward,
    rule=Beats(0.03),
    methods=["copg"],
    versions=3,
    shows=["eval/score", "eval/kl"],
)
