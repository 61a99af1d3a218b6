"""Pseudo-Convolutional Policy Gradient for Sequence-to-Sequence Lip-Reading, arXiv:2003.03983.

It follows the abstract, and the formulas are our own choices. A token earns the fall in edit distance that it causes.
REINFORCE's losses on the discounted returns are averaged over a sliding window, and added to the cross-entropy of the
true transcript. Each return has the mean of its group's returns at that position as its baseline.
"""

import random
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import advantages, losses, recipes
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.learners import Rollout, Task
from rljax.types import Rollouts

LETTERS = "abcdefgh"
FRAMES = "ABCDEFGH"  # how each letter looks
LENGTH = 5
_NOISE = 0.1  # the chance that a letter has no frame, that it has two, and that a frame shows a random letter


def clips(split: str, *, validation: bool = False) -> list[Row]:
    """Rows like "AACHB=", whose transcript is "acdhb"."""
    rng = random.Random(split)
    rows: list[Row] = []
    while len(rows) < (8000 if split == "train" else 512):
        transcript = "".join(rng.choices(LETTERS, k=LENGTH))
        if not small.belongs(transcript, split, validation):
            continue
        counts = rng.choices((0, 1, 2), (_NOISE, 1 - 2 * _NOISE, _NOISE), k=LENGTH)
        shown = "".join(letter.upper() * count for letter, count in zip(transcript, counts, strict=True))
        frames = "".join(rng.choice(FRAMES) if rng.random() < _NOISE else frame for frame in shown)
        rows.append({"prompt": f"{frames}=", "solution": transcript})
    return rows


def prefix_distances(reply: Sequence[object], transcript: Sequence[object]) -> list[int]:
    """The edit distance from the transcript to each prefix of the reply, beginning with the empty one."""
    row = list(range(len(transcript) + 1))
    distances = [row[-1]]
    for symbol in reply:
        above = row
        row = [above[0] + 1]
        for j, wanted in enumerate(transcript):
            row.append(min(above[j] + (symbol != wanted), above[j + 1] + 1, row[j] + 1))
        distances.append(row[-1])
    return distances


def accuracy(completions: list[str], solution: list[str], **_: object) -> list[float]:
    """1 less the character error rate."""
    pairs = zip(completions, solution, strict=True)
    return [1 - prefix_distances(reply, transcript)[-1] / len(transcript) for reply, transcript in pairs]


@rljax.marks.adds(gains=3)
def with_gains(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Samples groups, adds each token's reward as `gains`, and joins the true transcripts to them."""
    batch = rollout(tasks)
    gains = np.zeros(batch.mask.shape, np.float32)
    for p, (task, replies) in enumerate(zip(tasks, rollout.texts(batch), strict=True)):
        for g, reply in enumerate(replies):  # each character is a token
            gains[p, g, : len(reply)] = -np.diff(prefix_distances(reply, task.row["solution"]))
    truth = rollout.written(tasks, [task.row["solution"] for task in tasks])
    return Rollouts.join([batch.adding(gains=gains), truth.adding(gains=np.zeros(truth.mask.shape, np.float32))], 1)


def centred_returns(gains: Array, mask: Array) -> Array:
    returns = advantages.discounted_returns(gains, mask)
    return returns - advantages.masked_mean(returns, mask, -2, keepdims=True)


def windowed_reinforce(logprobs: Array, advantages: Array, *, window: int = 5) -> Array:
    """At each token [..., T], the mean of REINFORCE's loss over the `window` around it, which is odd, and padded."""
    positions = jnp.arange(logprobs.shape[-1])
    kernel = (jnp.abs(positions[:, None] - positions) <= window // 2) / window
    return losses.reinforce(logprobs, advantages) @ kernel


def pcpg() -> ConfigDict:
    return recipes.online(
        collect=with_gains,
        derive=dict(advantages=centred_returns, mask=advantages.include_given),
        losses=dict(
            policy=rljax.term(windowed_reinforce, weights=losses.sampled_sequence_mean, rowwise=True),
            imitation=rljax.term(losses.negative_log_likelihood, weights=losses.given_sequence_mean, rowwise=True),
        ),
    )


def _config(method: str, settings: small.Settings) -> ConfigDict:
    usual = {
        "steps": 60,
        "model.alphabet": LETTERS + FRAMES + "=",
        "optimizer.schedule": "linear",
        "rollout.prompts": 32,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": LENGTH + 2,
        "eval.reward": "accuracy",
        "eval.tasks": 512,
        "eval.temperature": 0.0,
    }
    return rljax.text_config(method, source=clips, rewards=accuracy, settings=small.SMALL | usual | settings)


def _arms() -> list[Arm]:
    uses = {"init_from": Arm("transcriber", _config("sft", {"steps": 600, "optimizer.learning_rate": 1e-2}))}
    method = _config("grpo", {})
    method.recipe = pcpg()
    return [Arm("PCPG", method, uses=uses), Arm("cross-entropy", _config("sft", {}), uses=uses)]


CLAIM = Claim(
    paper="PCPG",
    statement="A policy gradient on the character error rate, smoothed over a window, transcribes better than "
    "cross-entropy alone.",
    task=(
        "Transcribe five letters from frames, some of which are missing, doubled or wrong. Both arms continue from one "
        "trained model, with equally many transcripts."
    ),
    arms=_arms(),
    figure="1 minus the held-out character error rate, with greedy decoding",
    rule=Beats(0.01),
    shows=["start/score"],
    note="A frame is a symbol, and lip-reading is not reproduced. A window of one token is not run.",
)
