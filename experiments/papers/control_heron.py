"""Deep Reinforcement Learning from Hierarchical Weak Preference Feedback, arXiv:2309.02632."""

import rljax
from rljax.claims import Arm, Claim, Matches
from rljax.experiments.papers.tasks import control, pendulum
from rljax.recipes.control.rewards import HERON

RANKED = rljax.bind(HERON, signals=("-angle", "-speed", "-effort"), budget=8000, every=2000, updates=100)

CLAIM = Claim(
    paper="HERON",
    statement=(
        "From only a ranking of the reward's signals, HERON trains as good an agent as tuned weights on those signals "
        "do."
    ),
    task="Swing a pendulum up in 16,000 steps. The angle ranks above the speed, and the speed above the effort.",
    arms=[
        Arm("HERON", control.config("sac", pendulum.SETTINGS, env=pendulum.WithSignals, wrappers={"heron": RANKED})),
        Arm("The true weights", control.config("sac", pendulum.SETTINGS, env=pendulum.WithSignals)),
    ],
    figure=pendulum.FIGURE,
    rule=Matches(30.0, learns=-250.0),
    note=(
        "The baseline trains on exactly the sum that is scored, so it is the best case for a weighted sum. The paper's "
        "lead over sums with guessed weights is not tested. SAC stands in for DDPG."
    ),
)
