"""Selftok: Discrete Visual Tokens of Autoregression, by Diffusion, and for Reasoning, arXiv:2505.07538."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import digit_tokens

SETTINGS: digit_tokens.Settings = {"steps": 60}

CLAIM = Claim(
    paper="Selftok",
    statement="After equal training by policy gradients, a model draws better with tokens that are ordered by a "
    "flow's time than with patches.",
    task="Drawing the digit that is asked for, as eight tokens. It takes several tokens that agree to show a digit.",
    arms=[digit_tokens.arm("Selftok", True, SETTINGS), digit_tokens.arm("Patches", False, SETTINGS)],
    figure="The share of held-out pictures that show their digit, to a judge that gave no reward",
    rule=Beats(0.03),
    shows=["start/score", "eval/rewards/likeness"],
    versions=3,
    note="The tokenizers are small MLPs that round their codes, where the paper's is a transformer with a learned "
    "codebook. The flow decodes, with no one-step renderer. The judge knew 95% of real digits after decoding from "
    "ordered tokens, and 97% from patches. GRPO raised both arms by about 0.5, and the patches had started 0.04 ahead.",
)
