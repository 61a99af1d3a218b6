"""Generative Adversarial Imitation Learning, arXiv:1606.03476."""

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control
from rljax.recipes.control.rewards import GAIL

DATA = {"data.path": control.recording(control.Walker, control.Rooms, 2, {})}
SETTINGS = control.rollout(rounds=10, envs=32, length=24) | control.agent(gamma=0.9, epochs=4, minibatches=2)
AS_PUBLISHED = rljax.bind(GAIL, penalty=0.0, absorbing=False)

CLAIM = Claim(
    paper="GAIL",
    statement="From very few expert episodes, GAIL imitates better than behaviour cloning.",
    task=(
        "Go to a goal in two rooms and stay there, with no rewards. The two expert episodes cover few starting "
        "positions."
    ),
    arms=[
        Arm("GAIL", control.config("ppo", SETTINGS, env=control.Rooms, wrappers={"gail": AS_PUBLISHED}), uses=DATA),
        Arm("Clone of the expert", control.config("bc", control.OFFLINE, env=control.Rooms), uses=DATA),
    ],
    figure=control.IN_ROOMS,
    rule=Beats(1.0),
    note=(
        "The expert is a script, and PPO stands in for TRPO. As in the paper, GAIL interacts with the environment, "
        "here for 77,000 steps, and the cloned policy does not."
    ),
)
