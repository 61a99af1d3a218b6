"""Deep Reinforcement Learning in a Handful of Trials using Probabilistic Dynamics Models, arXiv:1805.12114."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, modelled

THREE_EPISODES = modelled.PENDULUM | control.rollout(rounds=2, length=25) | {"steps": 3}
SEARCH = control.agent(members=3, particles=3, lookahead=10, candidates=40, elites=4, iterations=3, deviation=1.0)
PLANNING = SEARCH | control.agent(warmup=100, capacity=2000, model_updates=200)

CLAIM = Claim(
    paper="PETS",
    statement="Planning with a probabilistic ensemble learns a task from a handful of episodes, too few for SAC.",
    task=(
        "Swing a pendulum up and hold it, from three episodes. The environment is Pendulum-v1 with 50 steps of twice "
        "the usual duration."
    ),
    arms=[
        Arm("PETS", control.config("pets", THREE_EPISODES | PLANNING)),
        Arm("SAC", control.config("mbpo", THREE_EPISODES | modelled.SAC | modelled.IMAGINING | modelled.WITHOUT_MODEL)),
    ],
    figure="The return, which is about -310 for random actions and -75 at best",
    rule=Beats(15.0),
    methods=["control:pets"],
    versions=2,
    note=(
        "PETS also learns the reward here, whereas the paper gives it. SAC makes 10 updates for each step. Both arms "
        "act at random in the first two episodes. With ten episodes, both solve the task."
    ),
)
