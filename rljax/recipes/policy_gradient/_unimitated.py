"""Methods that use an expert's `solution` without imitating it: as a yardstick, or as a plan for the policy."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind
from rljax.data import remembers_tasks
from rljax.errors import require
from rljax.learners import Rollout, Task, term
from rljax.marks import adds, reads, reads_correct, single_turn
from rljax.models import LanguageModel
from rljax.recipes._online import grpo_with, online, policy_terms
from rljax.recipes.policy_gradient._guidance import hinted_task
from rljax.types import Rollouts


def calibrl() -> ConfigDict:
    """CalibRL: GRPO without its division by the spread, plus a leaky hinge against the likelihood of a solution.

    Huang et al. 2026, "Controllable Exploration in Hybrid-Policy RLVR for Multi-Modal Reasoning". As in the authors'
    code, each token is compared with the solution's token at the same position, and with 0 beyond the solution's end.
    With their settings, the hinge adds 5% or 10% to a token's policy gradient. Departures: there is no dual clip, and
    a batch has one update until `recipe.minibatches` is set (they have 4).
    """
    terms = policy_terms(losses.ppo_clip, losses.token_mean)
    terms["exploration"] = term(losses.calibrl, coef=0.1, rowwise=True)
    return online(
        collect=with_solution_logprobs,
        derive=dict(advantages=bind(advantages.group_relative, scale=False)),
        losses=terms,
    )


@single_turn
@reads("solution")
@adds(solution_logprobs=3)
def with_solution_logprobs(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Samples groups, and adds `solution_logprobs` [P, G, T]: the policy's, of the tokens of each task's solution."""
    batch = rollout(tasks)
    solutions = rollout.written(tasks, [task.row["solution"] for task in tasks])
    logprobs = np.where(solutions.extras["given"], rollout.logprobs(solutions), np.float32(0))
    return batch.adding(solution_logprobs=np.repeat(logprobs, batch.valid.shape[1], axis=1))


def bepa() -> ConfigDict:
    """BEPA: GRPO in which a group with no success gets, in place of one failure, a stored success at the same task.

    Wang et al. 2026, "From Off-Policy to On-Policy", arXiv:2601.05787, from the authors' description only. A task's
    first stored success is the untrained model's, when it is shown the column `solution` as a plan. It is trained on
    without the plan. Each success of the policy's own then takes its place.

    Our own choices: the plan is tried once, with one group, when a task first needs it; and the stored response's ratio
    is to the policy before the update. No model rewrites the solution as a plan. `reward/mean` leaves out the failures
    that were replaced, and `rewards/NAME` does not. A response for every task is kept in memory and in checkpoints.
    """
    return grpo_with(
        collect=with_stored_successes,
        derive=dict(advantages=advantages.group_relative, mask=advantages.include_given),
    )


@reads("solution")
@reads_correct
@remembers_tasks
def with_stored_successes(
    rollout: Rollout,
    tasks: Sequence[Task],
    reference: LanguageModel,
    memory: dict[int, Rollouts | None],
    rng: np.random.Generator,
    *,
    hint: str = "\n\nHere is how an expert does it: {}\n\nNow do it yourself, in your own way.",
    share: float = 1.0,
) -> Rollouts:
    """Samples groups, and puts a stored success into each that has none.

    `memory` has each task's latest success, or None once the plan has failed. The plan is `hint`, with the first
    `share` of the solution in place of `{}`.
    """
    require(0 < share <= 1, f"The share of the solution must be above 0 and at most 1, not {share}.")
    batch = rollout(tasks)
    _require_whole_prompts(batch, tasks)
    _store_successes(batch, tasks, memory, rng)
    # A group that could not be graded has not failed.
    failed = np.flatnonzero(batch.valid.any(1) & ~(batch.valid & batch.correct).any(1)).tolist()

    new = {tasks[p].id: tasks[p] for p in failed if tasks[p].id not in memory}
    if new:
        planned = [hinted_task(rollout, task, hint, share) for task in new.values()]
        guided = rollout(planned, model=reference)
        _require_whole_prompts(guided, planned)
        memory.update({task.id: None for task, valid in zip(planned, guided.valid, strict=True) if valid.any()})
        _store_successes(guided, planned, memory, rng)

    stored = {p: success for p in failed if (success := memory.get(tasks[p].id)) is not None}
    rollout.counts["groups/given_success"] += len(stored)
    return _with_replaced_failures(batch, stored)


def _require_whole_prompts(batch: Rollouts, tasks: Sequence[Task]) -> None:
    require(
        batch.prompt_mask.sum(-1).tolist() == [len(task.tokens) for task in tasks],
        "This method trains on a stored episode under another prompt. That is impossible here, because the chat "
        "template joins the prompt to an observation, or the environment writes the whole chat.",
    )


def _store_successes(
    batch: Rollouts, tasks: Sequence[Task], memory: dict[int, Rollouts | None], rng: np.random.Generator
) -> None:
    """Keeps one success, at random, of each group that has any."""
    for p, task in enumerate(tasks):
        successes = np.flatnonzero(batch.valid[p] & batch.correct[p])
        if len(successes):
            memory[task.id] = _as_given(batch, p, int(rng.choice(successes)))


def _as_given(batch: Rollouts, p: int, g: int) -> Rollouts:
    """One response as a batch of its own, with neither prompt nor padding. Its tokens are `given`, and not sampled."""
    length = int((batch.turn_ids[p, g] >= 0).sum())
    arrays = {}
    for name, array in batch.named().items():
        field = batch.field(name)
        part = array[p : p + 1, g : g + 1] if field.per_response else array[p : p + 1]
        if field.axes == "PGT":
            part = part[:, :, :length]
        if field.axes == "PS":
            part = part[:, :0]
        arrays[name] = part.copy()  # a view would keep the whole batch alive
    arrays["given"] |= arrays["mask"]
    arrays["mask"][:] = False
    return Rollouts.of(arrays)


def _with_replaced_failures(batch: Rollouts, stored: dict[int, Rollouts]) -> Rollouts:
    """The batch with each stored response in place of the first valid response of the group at its index."""
    if not stored:
        return batch
    count = len(batch.tokens)
    groups = list(stored)
    first_valid = batch.valid[groups].argmax(1)
    joined = Rollouts.join([batch, *stored.values()])  # which pads them alike
    for name, array in joined.named().items():
        # Each reward function's own score is only logged, and stays that of what the policy sampled.
        if joined.field(name).per_response and not name.startswith("reward_"):
            of_stored = array[count:, 0]  # each was joined on as a group of one
            array[groups, first_valid] = of_stored
    return joined.take(slice(count))
