"""A General Theoretical Paradigm to Understand Learning from Human Preferences, arXiv:2310.12036."""

from ml_collections import ConfigDict

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import small, traits
from rljax.types import Metrics

_KL_COST = 0.02  # of a nat, in true reward


def _on_few_pairs(method: str, settings: small.Settings) -> ConfigDict:
    shared = {"steps": 96, "eval.kl": True, "recipe.losses.policy.beta": 0.25}
    return traits.config(method, shared | settings, count=192)


def _regularised(metrics: Metrics) -> float:
    return metrics["eval/score"] - _KL_COST * metrics["eval/kl"]


CLAIM = Claim(
    paper="IPO",
    statement="When preferences are deterministic, DPO overfits them and ignores its KL penalty, and IPO does not.",
    task="`traits`: 16 epochs over 192 noise-free pairs. Both arms have the same beta, and sum log-ratios over tokens.",
    arms=[
        traits.arm("IPO", _on_few_pairs("ipo", {"recipe.losses.policy.per_token": False})),
        traits.arm("DPO", _on_few_pairs("dpo", {})),
    ],
    figure=f"True reward on held-out prompts, minus {_KL_COST} for each nat of KL from the starting model",
    metric=_regularised,
    rule=Beats(0.02),
    methods=["ipo"],
    versions=2,
    shows=["eval/score", "eval/kl"],
    note=(
        "A script ranks the responses, in place of people. IPO does stay closer to the starting model, at 0.6 nats "
        "against 2.0, but DPO's higher reward makes up for that."
    ),
)
