"""POPE: Learning to Reason on Hard Problems via Privileged On-Policy Exploration."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_HINT = {"recipe.collect.hint": "{}="}  # the form that the policy has learned to copy
_RETURNING = programs.HARD | {"data.source.count": 48}  # so that finding the hints is a small part of the budget

CLAIM = Claim(
    paper="POPE",
    statement=(
        "What a policy learns on hard problems when given the start of a solution transfers to the same problems "
        "without that hint."
    ),
    task="`programs`, on 48 problems of three hard words, where the policy alone is right about once in 4,000 tries.",
    arms=[
        programs.arm("pope", _RETURNING | _HINT, tokens=programs.HARD_TOKENS),
        programs.arm("grpo", _RETURNING, tokens=programs.HARD_TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.1),
    methods=["pope"],
    versions=4,
    note=(
        "Evaluation gives no hints. The samples that find each problem's hint count against the budget. Both arms are "
        "only beginning to learn when the budget ends."
    ),
)
