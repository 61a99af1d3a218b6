"""Easy-to-Hard Generalization: Scalable Alignment Beyond Human Supervision, arXiv:2403.09472."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import graded_sums, staged, sums
from rljax.learners import Reader
from rljax.types import Metrics

_VOTES = 8


def worst_step(
    prompts: list[str], completions: list[str], finished: list[bool], models: Mapping[str, Reader]
) -> list[float]:
    """The verifier's score of a solution's worst step, or 0 if it gives no answer. It needs no label."""
    steps = [reply.split("\n") for reply in completions]
    scores = models["verifier"].solution_scores(prompts, steps, "min")
    rows = zip(scores.tolist(), steps, finished, strict=True)
    return [score if stopped and lines[-1].startswith("=") else 0.0 for score, lines, stopped in rows]


def _winner(replies: Sequence[str], weights: np.ndarray) -> str:
    votes: dict[str, float] = collections.defaultdict(float)
    for reply, weight in zip(replies, weights.tolist(), strict=True):
        votes[reply.split("\n")[-1]] += weight
    return max(votes, key=votes.__getitem__)


def by_voting(trial: Trial) -> Metrics:
    """The easy policy's accuracy on hard sums: by a majority of its samples, and by votes that the verifier weighs."""
    rows = graded_sums.problems("test", level="hard", validation=trial.searching)[: 8 if trial.smoke else None]
    prompts = [row["prompt"] for row in rows for _ in range(_VOTES)]
    replies = rljax.sample(
        f"{trial.paths['easy']}/easy", prompts, max_new_tokens=sums.MOST_TOKENS, temperature=1.0, seed=trial.seed
    )
    verifier = rljax.runtime.load_reader(f"{trial.paths['easy']}/verifier")
    scores = np.array(worst_step(prompts, replies, [True] * len(replies), {"verifier": verifier}))
    groups = [slice(first, first + _VOTES) for first in range(0, len(replies), _VOTES)]

    def accuracy(weights: np.ndarray) -> float:
        answers = [_winner(replies[group], weights[group]) for group in groups]
        return float(np.mean(sums.right_answer(answers, [row["terms"] for row in rows])))

    return {"eval/score": accuracy(np.ones(len(replies))), "weighted_vote": accuracy(scores)}


_REWARDS = {"right": staged.unpaid(sums.right_answer), "verifier": rljax.rewards.weighted(worst_step)}
RL = graded_sums.arm("RL against the easy verifier", "hard", _REWARDS)

CLAIM = Claim(
    paper="Easy-to-hard generalization",
    statement=(
        "A verifier trained only on easy problems can teach a policy hard, unlabelled problems, beyond what the "
        "easy-trained policy reaches by majority vote."
    ),
    task=(
        "Sums of five even digits. SFT and the verifier see only sums with at most one hard addition. RL and the test "
        "use sums with at least three."
    ),
    arms=[RL, Arm("Easy policy, majority of 8", uses={"easy": RL.shared}, measure=by_voting)],
    figure="Accuracy on held-out hard sums",
    rule=Beats(0.05),
    shows=["start/score", "weighted_vote"],
    note=(
        "A script labels the easy steps, in place of people, and the paper's maths tasks are not reproduced. A hard "
        "sum has more hard additions, but none of a new kind. RL is GRPO on the lowest step score; the authors' code "
        "uses PPO, and assigns each drop in that score to its step. The learning-rate search uses labels of other hard "
        "sums. With verifier-weighted voting, the easy policy reaches 0.25. A majority vote does worse than one "
        "sample, because it repeats the model's usual error."
    ),
)
