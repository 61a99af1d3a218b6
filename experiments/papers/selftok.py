"""Selftok: Discrete Visual Tokens of Autoregression, by Diffusion, and for Reasoning, arXiv:2505.07538."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import digit_tokens

SETTINGS: digit_tokens.Settings = {"steps": 60}

CLAIM = Claim(
    paper="Selftok",
    statement=(
        "After equal policy-gradient training, a model generates better images with tokens ordered by a flow's time "
        "steps than with patch tokens."
    ),
    task="Draw the requested digit as eight tokens. A digit appears only if several tokens agree.",
    arms=[digit_tokens.arm("Selftok", True, SETTINGS), digit_tokens.arm("Patches", False, SETTINGS)],
    figure=(
        "Fraction of held-out images that show the requested digit, according to a classifier that was not the reward"
    ),
    rule=Beats(0.03),
    shows=["start/score", "eval/rewards/likeness"],
    versions=3,
    note=(
        "The tokenizers are small MLPs that round their codes, whereas the paper's is a transformer with a learned "
        "codebook. The flow decodes, with no one-step renderer. The classifier recognises 95% of real digits after "
        "decoding from ordered tokens, and 97% from patches. GRPO raises both arms by about 0.5, and the patches start "
        "0.04 ahead."
    ),
)
