"""Multi-Objective Decision Transformers for Offline Reinforcement Learning, arXiv:2308.16379."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

MIXED = control.recording(control.Walker, control.Rooms, 400, control.agent(on_task=0.4, leg=12))
SETTINGS = {
    "eval.episodes": 128,
    **control.rollout(rounds=80),
    **control.agent(batch=32, context=3, width=24, layers=1, horizon=24),
}


def arm(name: str, coef: float) -> Arm:
    settings = SETTINGS | control.agent(state_coef=coef, return_coef=coef)
    return Arm(name, control.config("decision_transformer", settings, env=control.Rooms), uses={"data.path": MIXED})


CLAIM = Claim(
    paper="Multi-objective Decision Transformer",
    statement="A decision transformer that also predicts states and returns acts better than one that predicts only "
    "actions.",
    task=(
        "Go to a goal in two rooms and stay there, from 400 episodes of a script that heads for the goal 40% of the "
        "time."
    ),
    arms=[arm("Three objectives", 0.1), arm("Actions only", 0.0)],
    figure=control.IN_ROOMS,
    rule=Beats(1.0),
    methods=["control:decision_transformer"],
    note="The paper's tokens for regions of the action space are not implemented.",
)
