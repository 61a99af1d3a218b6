"""On-policy distillation: a teacher scores every token that the policy samples, and rewards are only logged."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import override, use
from rljax.learners import Reader, Rollout, Task
from rljax.losses.ratio import log_ratio
from rljax.marks import adds, reads, shares_tokens
from rljax.models import Decoder
from rljax.recipes._online import grpo, online, policy_terms
from rljax.recipes.policy_gradient._guidance import hinted
from rljax.types import Rollouts


def opd() -> ConfigDict:
    """The teacher is a frozen model with the same tokenizer, from `recipe.models.teacher.path`.

    Without one, GRPO first trains a teacher on the same experiment.
    """
    return online(
        collect=with_teacher,
        derive={},
        losses=policy_terms(reverse_kl, losses.token_mean),
        models=dict(teacher=by_grpo),
    )


def by_grpo(config: ConfigDict, *, path: str = "") -> ConfigDict:
    """`path` is a workdir, or a Hugging Face name or folder."""
    teacher = override(config, {"staleness": 0})
    teacher.recipe = grpo()
    return teacher


@shares_tokens("teacher")
@adds(teacher_logprobs=3)
def with_teacher(rollout: Rollout, tasks: Sequence[Task], teacher: Reader) -> Rollouts:
    batch = _whether_scored_or_not(rollout(tasks))
    return batch.adding(teacher_logprobs=rollout.logprobs(batch, teacher.model))


def sdft() -> ConfigDict:
    """The teacher is a moving average of the policy, shown the solution, and the loss is KL(teacher || policy).

    With the present weights as teacher, the two can come to agree by ignoring the solution. The authors take the KL
    over the whole vocabulary. Here it is estimated from the sampled token, which has the same gradient on average and
    far more noise.
    """
    terms = policy_terms(losses.kl, losses.token_mean, ref_logprobs=use("teacher_logprobs"))
    return online(collect=with_solution_shown, derive={}, losses=terms, delay=1, delay_mix=0.01)


@reads("solution")
@adds(teacher_logprobs=3)
def with_solution_shown(
    rollout: Rollout,
    tasks: Sequence[Task],
    delayed: Decoder,
    *,
    hint: str = "\n\nHere is one good response: {}\n\nNow give a response of your own.",
) -> Rollouts:
    batch = _whether_scored_or_not(rollout(tasks))
    shown = [hinted(rollout, task, hint, 1.0) for task in tasks]
    return batch.adding(teacher_logprobs=rollout.logprobs(batch, delayed, shown))


def _whether_scored_or_not(batch: Rollouts) -> Rollouts:
    return batch.replace(valid=batch.mask.any(-1))


def reverse_kl(logprobs: Array, sampler_logprobs: Array, teacher_logprobs: Array) -> Array:
    """Its expected gradient is that of KL(policy || teacher) at each visited prefix."""
    return jax.lax.stop_gradient(logprobs - teacher_logprobs) * jnp.exp(log_ratio(logprobs, sampler_logprobs))
