"""Dual RL: Unification and New Methods for Reinforcement and Imitation Learning, arXiv:2302.08560."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

EXPERT = control.recording(control.Walker, control.Rooms, 2, {})
WANDERING = control.recording(control.Walker, control.Rooms, 400, control.agent(on_task=0.0))
RECOIL = control.config("recoil", control.WITH_CRITICS | control.agent(beta=1.0, temperature=2.0), env=control.Rooms)
CLONE = control.config("bc", control.OFFLINE, env=control.Rooms)

CLAIM = Claim(
    paper="Dual RL",
    statement="Given a few expert episodes and many unrelated ones, ReCOIL imitates better than behaviour cloning.",
    task=(
        "Go to a goal in two rooms and stay there, with no rewards. The two expert episodes cover few starting "
        "positions, and 400 other episodes wander everywhere."
    ),
    arms=[
        Arm("ReCOIL", RECOIL, uses={"data.path": WANDERING, "data.expert_path": EXPERT}),
        Arm("Clone of the expert", CLONE, uses={"data.path": EXPERT}),
    ],
    figure=control.IN_ROOMS,
    rule=Beats(1.0),
    methods=["control:recoil"],
    note="The expert is a script. The paper's comparison with offline methods that train a discriminator is not run.",
)
