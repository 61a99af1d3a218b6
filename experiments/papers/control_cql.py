"""Conservative Q-Learning for Offline Reinforcement Learning, arXiv:2006.04779."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, routes

SETTINGS = {
    **routes.EASY,
    **control.rollout(rounds=150),
    **control.agent(gamma=0.9, batch=64, polyak=0.05, samples=4, reward_scale=10.0),
}

CLAIM = Claim(
    paper="CQL",
    statement=(
        "Penalising the values of actions that are not in the data lets an actor-critic learn from narrow "
        "demonstrations, where it otherwise fails."
    ),
    task="Reach the goal of a forked maze, offline, from 200 episodes of a script with little noise.",
    arms=[
        Arm("CQL", routes.config("cql", SETTINGS), uses=routes.GOOD),
        Arm("No penalty", routes.config("cql", SETTINGS | control.agent(penalty=0.0)), uses=routes.GOOD),
    ],
    figure=routes.SUCCESS,
    rule=Beats(0.2),
    methods=["control:cql"],
    shows=["train/q"],
    note="The baseline is offline SAC with no entropy in its targets. No true value is above 10.",
)
