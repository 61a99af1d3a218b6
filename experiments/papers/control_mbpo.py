"""When to Trust Your Model: Model-Based Policy Optimization, arXiv:1906.08253."""

from rljax.claims import Arm, Beats, Claim
from rljax.config import override
from rljax.experiments import control

SHORT = {"steps": 4, "eval.every": 0, "checkpoint.best": False, "log.samples": 0}
# With only real transitions, MBPO is SAC with as many updates.
ONLY_REAL = control.agent(real_share=1.0, rollouts=10_000, rollout_length=1, model_updates=1)

CLAIM = Claim(
    paper="MBPO",
    statement="Short rollouts in a learned model let SAC learn from fewer real steps, and more updates alone do not.",
    task="Pendulum-v1, from 400 steps, which are two episodes.",
    arms=[
        Arm("MBPO", override(control.get_config("mbpo"), SHORT)),
        Arm("SAC", override(control.get_config("mbpo"), SHORT | ONLY_REAL)),
    ],
    figure="The return, which is about -1,250 for random actions and -150 at best",
    rule=Beats(100.0),
    methods=["control:mbpo"],
    versions=2,
    note=(
        "Both arms make 20 updates for each step, as in the paper's model-free comparison. All settings but the "
        "learning rate were tuned for MBPO. SAC nearly solves the task too, at three times MBPO's learning rate. On a "
        "task this small, the many updates are what saves steps, and three seeds show no gain from the model."
    ),
)
