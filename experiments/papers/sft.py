"""Training language models to follow instructions with human feedback, arXiv:2203.02155."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

CLAIM = Claim(
    paper="InstructGPT",
    statement="Fine-tuning on demonstrations makes a pretrained model follow instructions better.",
    task=(
        "`traits`: the starting model seldom follows the principle. The baseline continues training on text like its "
        "pretraining data."
    ),
    arms=[traits.BEST_OF_FOUR, traits.arm("more pretraining", traits.pretraining({}, count=1024))],
    figure=traits.REWARD,
    rule=Beats(0.05),
    methods=["sft"],
    versions=2,
    shows=["start/score"],
    note="A demonstration is the best of four random responses, as a script ranks them.",
)
