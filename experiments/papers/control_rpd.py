"""Refined Policy Distillation: From VLA Generalists to RL Experts, arXiv:2503.05833."""

import dataclasses

from rljax import runtime
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import control, demonstrated
from rljax.types import Metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Winding(demonstrated.Operator):
    """The script, in a maze with two bends. In PPO's many steps, chance alone soon gets round one."""

    layout = "S..../####./...../.####/....G"


MAZE = demonstrated.MAZE | {"env.args.layout": Winding.layout, "env.args.max_steps": 36, "model.activation": "tanh"}
TEACHER = Arm(
    "Teacher",
    demonstrated.config("bc", MAZE | control.OFFLINE),
    uses={"data.path": control.recording(Winding, None, 100, MAZE)},
)
SETTINGS = {
    **MAZE,
    **control.rollout(rounds=8, envs=32, length=36),
    **control.agent(gamma=0.95, epochs=4, minibatches=4),
    "steps": 5,
}


def teachers_score(trial: Trial) -> Metrics:
    _, scores = runtime.metrics(trial.paths["needs.base.path"])["eval/score"]
    return {"teacher/score": scores[-1]}


CLAIM = Claim(
    paper="RPD",
    statement=(
        "When it is pulled towards a mediocre teacher's actions, PPO learns from sparse rewards sooner than by itself."
    ),
    task="Go round two hairpin bends to a goal, in 46,080 steps. The teacher is cloned from a slow script.",
    arms=[
        Arm("RPD", demonstrated.config("rpd", SETTINGS), uses={"needs.base.path": TEACHER}, measure=teachers_score),
        Arm("PPO", demonstrated.config("ppo", SETTINGS)),
    ],
    figure="Steps spent at the goal, out of 36",
    rule=Beats(2.0),
    methods=["control:rpd"],
    versions=3,
    shows=["teacher/score"],
    note=(
        "A small cloned policy stands in for the vision-language-action model, and a point for the robot. All seeds "
        "have the same teacher, which scores 5. Two seeds of RPD score four times that, and no seed of PPO finds the "
        "goal. RPD's third seed never finds it either: with no reward, its whitened advantages are noise, which keeps "
        "it from matching the teacher. On the search seed, PPO alone does find the goal with one bend, or with twice "
        "the steps."
    ),
)
