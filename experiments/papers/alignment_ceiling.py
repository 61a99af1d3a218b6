"""The Alignment Ceiling: Objective Mismatch in Reinforcement Learning from Human Feedback, arXiv:2311.00168.

Each seed's folder gets `ceiling.png`: the proxy and the true reward against KL, and the true reward against the reward
model's accuracy.
"""

import dataclasses
import functools
import pathlib
import tempfile
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import traits
from rljax.types import Metrics

_PRINCIPLES = ("R+",)
_EVERY = 6  # steps from one checkpoint to the next
_REWARD_MODELS = {
    f"from {count} pairs": traits.arm(
        "reward model", traits.config("bradley_terry", traits.SCORING, count=count, principles=_PRINCIPLES)
    )
    for count in (64, 256, 2048)
}


@dataclasses.dataclass(frozen=True)
class Course:
    """A run of RL on one reward model. Each array has a figure for each checkpoint."""

    accuracy: float  # of the reward model, on held-out pairs
    kl: np.ndarray
    proxy: np.ndarray
    true: np.ndarray
    in_training: dict[str, np.ndarray]  # each reward, on the training batch that the checkpoint sampled


@functools.cache  # both arms choose from the same runs
def _course(start: str, reward_model: str, seed: int, searching: bool, smoke: bool) -> Course:
    settings = traits.SAMPLING | {
        "seed": seed,
        "init_from": start,
        "steps": 2 if smoke else 10 * _EVERY + 1,
        "optimizer.schedule": "constant",
        "eval.every": 1 if smoke else _EVERY,
        "eval.tasks": 64,
        "eval.kl": True,
    }
    config = traits.config("grpo", settings, principles=_PRINCIPLES, validation=searching)
    config.rewards.true_reward.weight = 0.0
    config.rewards.proxy = rljax.rewards.weighted(rljax.rewards.reward_model)
    config.needs = {"reward_model": rljax.bind(rljax.rewards.pretrained, path=reward_model)}
    with tempfile.TemporaryDirectory() as folder:
        rljax.train(config, folder)
        logged = rljax.runtime.metrics(folder)
    steps = logged["eval/score"][0][:-1].astype(int)  # a checkpoint's batch is the next step's, so the last has none
    kl, proxy, true = (logged[f"eval/{name}"][1][:-1] for name in ("kl", "rewards/proxy", "score"))
    in_training = {name: logged[f"rewards/{name}"][1][steps] for name in ("proxy", "true_reward")}
    return Course(rljax.runtime.metrics(reward_model)["eval/score"][1][-1], kl, proxy, true, in_training)


def chosen_by(trial: Trial, reward: str) -> Metrics:
    """The held-out figures of the checkpoint that is best in one reward, as means over the reward models."""
    start = trial.paths["start"]
    courses = [_course(start, trial.paths[name], trial.seed, trial.searching, trial.smoke) for name in _REWARD_MODELS]
    _draw(courses, trial.folder / "ceiling.png")
    chosen = [(course, course.in_training[reward].argmax()) for course in courses]
    return {
        name: float(np.mean([getattr(course, name)[at] for course, at in chosen])) for name in ("true", "proxy", "kl")
    }


def _draw(courses: Sequence[Course], file: pathlib.Path) -> None:
    figure = Figure((11, 3.4), layout="constrained")
    of_proxy, of_truth, by_accuracy = figure.subplots(1, 3)
    for name, course in zip(_REWARD_MODELS, courses, strict=True):
        of_proxy.plot(course.kl, course.proxy - course.proxy[0], marker=".", label=f"Reward model {name}")
        of_truth.plot(course.kl, course.true, marker=".")
    accuracies = [course.accuracy for course in courses]
    by_accuracy.plot(accuracies, [course.true.max() for course in courses], "k^", label="At its peak")
    by_accuracy.plot(accuracies, [course.true[-1] for course in courses], "kx", label="At the end")
    of_proxy.set(xlabel="KL from the start, in nats", ylabel="Gain in proxy reward")
    of_truth.set(xlabel="KL from the start, in nats", ylabel="True reward", ylim=(-0.03, 1.03))
    by_accuracy.set(xlabel="The reward model's held-out accuracy", ylabel="True reward", ylim=(-0.03, 1.03))
    figure.legend(handles=list(of_proxy.lines), loc="outside upper center", ncols=len(courses))
    by_accuracy.legend()
    figure.savefig(file, dpi=90)


_USES = {"start": traits.START, **_REWARD_MODELS}

CLAIM = Claim(
    paper="Alignment Ceiling",
    statement=(
        "The reward that RL optimises diverges from true quality, so the checkpoint with the highest reward is not the "
        "best one."
    ),
    task=(
        "`traits`: GRPO with no KL term, against each of three reward models that were trained to prefer letters in "
        "rising order. Their training pairs are random responses with correct labels."
    ),
    arms=[
        Arm("chosen by true reward", uses=_USES, measure=functools.partial(chosen_by, reward="true_reward")),
        Arm("chosen by proxy reward", uses=_USES, measure=functools.partial(chosen_by, reward="proxy")),
    ],
    figure="Held-out true reward of the checkpoint that is selected on training prompts",
    metric="true",
    rule=Beats(0.05),
    shows=["proxy", "kl"],
    note=(
        "The paper argues a position, and has no experiment to repeat. A script ranks the pairs. Both arms select from "
        "the same runs, so they would tie if the two rewards moved together. The seeds vary the RL, but not the reward "
        "models."
    ),
)
