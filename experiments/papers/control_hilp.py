"""Foundation Policies with Hilbert Representations, arXiv:2402.15567."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import control, goals, routes

CLAIM = Claim(
    paper="HILP",
    statement=(
        "A policy that has only learned to move along directions in an embedding reaches more goals than "
        "goal-conditioned IQL, which is trained to reach them."
    ),
    task=goals.LONG_TASK,
    arms=[goals.LONG.arm("HILP", "hilp", goals.VALUES | control.agent(embedding_size=8)), goals.FLAT],
    figure=routes.SUCCESS,
    rule=Beats(0.1),
    methods=["control:hilp"],
    note="Only goal reaching is tested, and not the paper's other rewards.",
)
