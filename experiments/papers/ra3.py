"""RA3: Learning to Reason as Action Abstractions with Scalable Mid-Training RL, arXiv:2509.25810.

It follows the abstract, and the formulas are our own choices. Before each line of a program the model writes a latent:
either ";", which keeps to its last thought, or a comment. Two phases alternate on a corpus without comments. In RL, a
latent earns the log-probability of the corpus's next line, less a cost if it is a comment. In fine-tuning, the model
imitates the corpus with its own latents put in.

The task: "ak=" names two words, each of one of six kinds. The sum of the kinds chooses an idiom of two lines, so that
the program is like ";+;*". With a comment that names the kinds, it is like "#04;+;*".
"""

import dataclasses
import itertools
import random
import re
import string
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax import advantages, losses, recipes
from rljax.claims import Arm, Beats, Claim
from rljax.collection import assembly
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.learners import Rollout, Task
from rljax.sampling import Samples
from rljax.types import Rollouts

WORDS = string.ascii_lowercase[:24]
IDIOMS = ("+*", "*!", "!&", "&%", "%~", "~+")  # a character is a line
ACT = ";"
_LONGEST_LATENT = len("#04;")


def _comment(words: str) -> str:
    return "#" + "".join(str(WORDS.index(word) % len(IDIOMS)) for word in words)


def _program(idiom: str) -> str:
    return "".join(ACT + line for line in idiom)


def problems(split: str, *, pretraining: bool = False, validation: bool = False) -> list[Row]:
    """The corpus; or for `pretraining`, code in which only a line that follows a comment is sure to be right."""
    rng = random.Random(0)
    rows = []
    for words in map("".join, itertools.product(WORDS, repeat=2)):
        if not small.belongs(words, split, validation):
            continue
        idiom = IDIOMS[sum(map(WORDS.index, words)) % len(IDIOMS)]
        if not pretraining:
            rows.append({"prompt": f"{words}=", "solution": _program(idiom)})
            continue
        for _ in range(20):
            code = _comment(words) + _program(idiom) if rng.random() < 0.3 else _program(rng.choice(IDIOMS))
            rows.append({"prompt": f"{words}=", "solution": code})
    return rows


def right(completions: list[str], solution: list[str], **_: object) -> list[float]:
    """1 for the right lines, whatever their comments."""
    return [float(re.sub(r"#\d*", "", reply) == code) for reply, code in zip(completions, solution, strict=True)]


def latent_rewards(line_logprobs: np.ndarray, latent_lengths: np.ndarray, cost: float) -> np.ndarray:
    """The log-probability of each next line, less the `cost` where the latent is more than ";"."""
    return line_logprobs - cost * (latent_lengths > 1)


def _latents(rollout: Rollout, tasks: Sequence[Task], group_size: int) -> Samples:
    """A group of latents after each task's tokens: a sample, up to its first ";"."""
    samples = rollout.sample([task.tokens for task in tasks], group_size)
    (act,) = rollout.encode(ACT)
    ends = samples.tokens[..., :_LONGEST_LATENT] == act
    ends[..., -1] = True
    return dataclasses.replace(samples, lengths=np.minimum(ends.argmax(-1) + 1, samples.lengths))


def _batch(rollout: Rollout, tasks: Sequence[Task], samples: Samples) -> Rollouts:
    zeros = np.zeros(samples.lengths.shape, np.float32)
    names = rollout.scorer.stages
    return assembly.assemble(tasks, samples, rewards=zeros, correct=zeros > 0, valid=zeros == 0, unscored_by=names)


def _rewarded(rollout: Rollout, tasks: Sequence[Task], latents: Samples, lines: np.ndarray, cost: float) -> Rollouts:
    """The batch of some latents, whose groups come before the `lines` [P]."""
    after = latents.lengths[..., None]
    tokens = latents.tokens.copy()
    np.put_along_axis(tokens, after, lines[:, None, None], -1)
    followed = _batch(rollout, tasks, dataclasses.replace(latents, tokens=tokens, lengths=latents.lengths + 1))
    logprobs = np.take_along_axis(rollout.logprobs(followed), after, -1)[..., 0]
    return _batch(rollout, tasks, latents).replace(rewards=latent_rewards(logprobs, latents.lengths, cost))


def in_two_phases(
    rollout: Rollout, tasks: Sequence[Task], step: int, *, phase_steps: int = 12, cost: float = 0.05
) -> Rollouts:
    """In a step of RL, a group of latents before each line. In a step of fine-tuning, the programs with latents."""
    discovering = (step - 1) // phase_steps % 2 == 0
    programs = np.array([rollout.encode(task.row["solution"].replace(ACT, "")) for task in tasks])
    written = list(tasks)  # each with the latents and the lines so far after its prompt
    groups = []
    for lines in programs.T:
        latents = _latents(rollout, written, rollout.group_size)
        if discovering:
            groups.append(_rewarded(rollout, written, latents, lines, cost))
        firsts = latents.rows()[:: rollout.group_size]
        written = [
            dataclasses.replace(task, tokens=[*task.tokens, *latent, line])
            for task, latent, line in zip(written, firsts, lines.tolist(), strict=True)
        ]
    if discovering:
        return Rollouts.join(groups)
    decode = rollout.contexts.template.vocabulary.decode
    texts = [decode(whole.tokens[len(task.tokens) :]) for task, whole in zip(tasks, written, strict=True)]
    return rollout.written(tasks, texts)


def ra3() -> ConfigDict:
    return recipes.online(
        collect=in_two_phases,
        derive=dict(advantages=rljax.bind(advantages.group_relative, scale=False), mask=advantages.include_given),
        losses=dict(
            policy=rljax.term(losses.reinforce, weights=losses.sampled_sequence_mean, rowwise=True),
            imitation=rljax.term(losses.negative_log_likelihood, weights=losses.given_sequence_mean, rowwise=True),
        ),
    )


def _config(method: str, settings: small.Settings) -> ConfigDict:
    usual = {
        "steps": 48,
        "model.alphabet": WORDS + "".join(IDIOMS) + string.digits[: len(IDIOMS)] + ACT + "#=",
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule": "linear",
        "rollout.prompts": 16,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 12,
        "eval.reward": "right",
        "eval.samples": 4,
    }
    return rljax.text_config(method, source=problems, rewards=right, settings=small.SMALL | usual | settings)


def _arms() -> list[Arm]:
    pretraining = {
        "steps": 1000,
        "rollout.prompts": 64,
        "optimizer.learning_rate": 1e-2,
        "data.source.pretraining": True,
    }
    uses = {"init_from": Arm("commenter", _config("sft", pretraining))}
    method = _config("grpo", {})
    method.recipe = ra3()
    return [Arm("RA3", method, uses=uses), Arm("next-token prediction", _config("sft", {}), uses=uses)]


CLAIM = Claim(
    paper="RA3",
    statement="Mid-training that finds latent thoughts by RL, and then imitates them, beats next-token prediction on "
    "the same corpus.",
    task=(
        "Write a code idiom that takes two reasoning steps to choose. The starting model can do those steps in a "
        "comment, which it writes 30% of the time. The corpus has no comments."
    ),
    arms=_arms(),
    figure="Held-out programs that are right",
    rule=Beats(0.05),
    shows=["start/score", "eval/length/mean"],
    note=(
        "The task is designed so that a comment helps. The arms read equally many programs in equally many updates, "
        "and RA3 also samples latents. The paper's later RL on unit tests is not run."
    ),
)
