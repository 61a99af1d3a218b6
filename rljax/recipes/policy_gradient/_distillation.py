"""On-policy distillation: a teacher scores every token that the policy samples, and rewards are only logged."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from rljax import losses
from rljax.config import override, use
from rljax.learners import Reader, Rollout, Task
from rljax.marks import adds, reads, shares_tokens
from rljax.models import LanguageModel
from rljax.recipes._online import grpo, online, policy_terms
from rljax.recipes.policy_gradient._guidance import hinted_task
from rljax.types import Rollouts


def opd() -> ConfigDict:
    """On-policy distillation: minimises KL(policy || teacher) on the policy's own samples.

    The teacher is a frozen model with the same tokenizer, from `recipe.models.teacher.path`. Without a path, GRPO first
    trains one on the same experiment.
    """
    return online(
        collect=with_teacher,
        derive={},
        losses=policy_terms(losses.reverse_kl, losses.token_mean),
        models=dict(teacher=by_grpo),
    )


def by_grpo(config: ConfigDict, *, path: str = "") -> ConfigDict:
    """The run that trains a teacher by GRPO, unless `path` names a workdir, or a Hugging Face model or folder."""
    teacher = override(config, {"staleness": 0})
    teacher.recipe = grpo()
    return teacher


@shares_tokens("teacher")
@adds(teacher_logprobs=3)
def with_teacher(rollout: Rollout, tasks: Sequence[Task], teacher: Reader) -> Rollouts:
    """Samples groups, and adds `teacher_logprobs` [P, G, T] of the sampled tokens."""
    batch = _keeping_unscored(rollout(tasks))
    return batch.adding(teacher_logprobs=rollout.logprobs(batch, teacher.model))


def sdft() -> ConfigDict:
    """SDFT: minimises KL(teacher || policy), where the teacher is a moving average of the policy, shown the solution.

    With the present weights as teacher, the two could come to agree by ignoring the solution. The authors take the KL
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
    delayed: LanguageModel,
    *,
    hint: str = "\n\nHere is one good response: {}\n\nNow give a response of your own.",
) -> Rollouts:
    """Samples groups, and adds `teacher_logprobs` [P, G, T] under the delayed copy, whose prompt has the solution."""
    batch = _keeping_unscored(rollout(tasks))
    teachers_tasks = [hinted_task(rollout, task, hint, 1.0) for task in tasks]
    return batch.adding(teacher_logprobs=rollout.logprobs(batch, delayed, teachers_tasks))


def _keeping_unscored(batch: Rollouts) -> Rollouts:
    """Makes every response with a token valid, since distillation needs no reward."""
    return batch.replace(valid=batch.mask.any(-1))
