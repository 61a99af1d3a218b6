"""On-Policy Distillation (Thinking Machines, 2025)."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import ciphers

_SETTINGS = {"steps": 40, "optimizer.learning_rate": 3e-3, "data.source.letters": ciphers.LETTERS[:18]}

CLAIM = Claim(
    paper="On-policy distillation",
    statement=(
        "A teacher's score for every sampled token teaches more than a reward for the whole response does, from the "
        "same number of samples."
    ),
    task=(
        "`ciphers`, with 12 unknown letters among 18. A response is correct only if all four digits are, so its reward "
        "does not say which digit was wrong."
    ),
    arms=[
        Arm(
            "on-policy distillation",
            ciphers.config("opd", _SETTINGS),
            uses={"init_from": ciphers.START, "recipe.models.teacher.path": ciphers.EXPERT},
        ),
        Arm("GRPO", ciphers.config("grpo", _SETTINGS), uses={"init_from": ciphers.START}),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.1),
    methods=["opd"],
    note=(
        "The teacher is the starting model after SFT on correct responses. Its training does not count against the "
        "budget."
    ),
)
