"""CalibRL: Controllable Exploration in Hybrid-Policy RLVR for Multi-Modal Reasoning."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_SETTINGS = programs.TWO_GUESSES | {"eval.samples": 32}  # for a steadier estimate of pass@8

CLAIM = Claim(
    paper="CalibRL",
    statement=(
        "Comparing each sample's likelihood with an expert solution's keeps the policy exploring, and beats GRPO."
    ),
    task="`programs`, on ambiguous problems. A policy that collapses to one guess fails a third of them.",
    arms=[programs.arm("calibrl", _SETTINGS), programs.arm("grpo", _SETTINGS)],
    figure="Held-out pass@k, averaged over k = 1, 2, 4 and 8",
    metric=programs.mean_pass_at_k,
    rule=Beats(0.02),
    methods=["calibrl"],
    shows=["eval/pass@1", "eval/pass@8", "train/entropy"],
    note=(
        "CalibRL also gets worked solutions. The paper's tasks with images are not reproduced. With the authors' "
        "settings, the hinge changes a token's policy gradient by only 5% or 10%."
    ),
)
