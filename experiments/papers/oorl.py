"""On-Policy Optimization with Group Equivalent Preference for Multi-Programming Language Understanding.

arXiv:2505.12723. OORL is REINFORCE++ on translating programs, plus GEPO: a preference between a group of equivalent
intermediate forms of a program and a group of corrupted ones. It follows the paper's text.
"""

import random
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import advantages, losses, recipes
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import programs, small
from rljax.learners import Rollout, Task
from rljax.types import Rollouts

_NO_OPS = ("", "!!", "~~")  # each leaves the stack as it was
_SETTINGS: small.Settings = programs.STEADY | {"rollout.max_new_tokens": 6, "steps": 4 * programs.STEPS}


def gepo(
    logprobs: Array, ref_logprobs: Array, mask: Array, correct: Array, *, beta: float = 0.1, lam: float = 1.0
) -> Array:
    """GEPO's loss of each group [...]: DPO's on the two sides' mean rewards, plus `lam` times the winners' variance.

    The first three arguments are [..., G, T]. `correct` [..., G] marks the equivalent forms.
    """
    rewards = beta * losses.sequence_log_ratio(logprobs, ref_logprobs, mask)
    winners = mask.any(-1) & correct
    losers = mask.any(-1) & ~correct
    winners_mean = advantages.masked_mean(rewards, winners, -1)
    variance = advantages.masked_mean(jnp.square(rewards - winners_mean[..., None]), winners, -1)
    return jax.nn.softplus(advantages.masked_mean(rewards, losers, -1) - winners_mean) + lam * variance


def forms(solution: str) -> list[str]:
    """Three equivalent forms of a program, and then each of them with one instruction changed for the worse."""
    rng = random.Random(solution)
    corrupted: list[str] = []
    while len(corrupted) < len(_NO_OPS):
        place = rng.randrange(len(solution))
        changed = solution[:place] + rng.choice(list(programs.INSTRUCTIONS)) + solution[place + 1 :]
        if programs.outputs(changed) != programs.outputs(solution):
            corrupted.append(changed + _NO_OPS[len(corrupted)])
    return [solution + no_op for no_op in _NO_OPS] + corrupted


def with_forms(
    rollout: Rollout, tasks: Sequence[Task], next_tasks: Callable[[int], list[Task]], *, count: int = 16
) -> Rollouts:
    """Samples translations, and adds the groups of forms of further programs, under a prompt of their own."""
    further = [rollout.reworded(task, "=") for task in next_tasks(count)]
    by_place = zip(*(forms(task.row["solution"]) for task in further), strict=True)
    written = Rollouts.join([rollout.written(further, texts) for texts in by_place], axis=1)
    equivalent = np.arange(2 * len(_NO_OPS)) < len(_NO_OPS)
    return Rollouts.join([rollout(tasks), written.replace(correct=np.tile(equivalent, (count, 1)))])


def oorl() -> ConfigDict:
    return recipes.online(
        collect=with_forms,
        derive=dict(recipes.reinforce_pp().derive.items()) | dict(mask=advantages.include_given),
        losses=dict(
            policy=rljax.term(losses.ppo_clip, weights=losses.sampled_sequence_mean, rowwise=True),
            gepo=rljax.term(gepo, weights=losses.given_sequence_mean, coef=10.0),
        ),
    )


def _arm() -> Arm:
    arm = programs.arm("reinforce_pp", _SETTINGS, name="OORL")
    assert arm.config
    arm.config.recipe = oorl()
    return arm


CLAIM = Claim(
    paper="OORL (GEPO)",
    statement=(
        "Adding to RL on code translation a preference for groups of equivalent intermediate representations beats RL "
        "alone."
    ),
    task=(
        "`programs`. An intermediate representation is the solution with or without instructions that cancel out, and "
        "has its own prompt."
    ),
    arms=[_arm(), programs.arm("reinforce_pp", _SETTINGS)],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    versions=2,
    note=(
        "The intermediate representations are extra data, as in the paper, and a script writes them in the same "
        "notation as the translations. The weight of the preference loss (GEPO) is 10, and the paper's is 0.01, "
        "because these responses have only a few tokens. The paper's other baseline, DPO on the same data, is not run, "
        "so this does not test whether the groups or the variance term matter. OORL trails on every seed, at the high "
        "learning rate that its search chose."
    ),
)
