"""Online forms of DPO, which make their preferences from sampled responses."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import use
from rljax.learners import Rollout, Task
from rljax.marks import adds, compares_group
from rljax.models import LanguageModel
from rljax.recipes._offline import pairwise_term
from rljax.recipes._online import online
from rljax.recipes._pairs import best_over_worst
from rljax.types import Rollouts


def iterative_dpo() -> ConfigDict:
    """Iterative DPO: trains on each group's best and worst response, for two epochs.

    A step is one of the paper's iterations, of `rollout.prompts` prompts. The reference stays the first model, as in
    the paper. The authors' scripts move it to the last iterate.
    """
    terms = dict(policy=pairwise_term(losses.dpo, label_smoothing=0.1))
    return online(collect=best_against_worst, derive={}, losses=terms, epochs=2)


@compares_group
@adds(beats=3)
def best_against_worst(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Samples groups, in each of which the best response beats the worst, unless they tie."""
    batch = rollout(tasks)
    return batch.adding(beats=best_over_worst(batch.rewards, batch.valid))


def _margins(scores: np.ndarray) -> np.ndarray:
    """From [P, G] to [P, G, G]: by how much each response's score exceeds each other's."""
    return scores[:, :, None] - scores[:, None]


def rso() -> ConfigDict:
    """RSO: DPO on pairs that rejection sampling draws from the optimal policy, out of the reference's samples.

    It keeps a `share` of the group, and at least two. The paper keeps 8 of 64 (`rollout.group_size`), sampled under
    top-k 40, and has a pairwise model in place of rewards.
    """
    return online(collect=by_rejection, derive={}, losses=dict(policy=pairwise_term(losses.dpo, beta=0.05)))


@compares_group
@adds(beats=3)
def by_rejection(
    rollout: Rollout,
    tasks: Sequence[Task],
    reference: LanguageModel,
    rng: np.random.Generator,
    *,
    share: float = 0.125,
    beta: float = 0.5,
    temperature: float = 0.7,
) -> Rollouts:
    """Samples groups from the reference, keeps a `share` of each by `rejection_sample`, and pairs those at random."""
    batch = rollout(tasks, temperature=temperature, model=reference)
    paired = np.zeros((*batch.valid.shape, rollout.group_size), bool)
    count = max(round(share * rollout.group_size), 2)
    for p in range(len(paired)):
        _, first_of_each = np.unique(batch.tokens[p], axis=0, return_index=True)
        distinct = np.sort(first_of_each)
        candidates = distinct[batch.valid[p, distinct]]
        kept = rng.permutation(candidates[rejection_sample(batch.rewards[p, candidates], count, beta, rng)])
        for first, second in zip(kept[::2], kept[1::2], strict=False):
            paired[p, first, second] = True
            paired[p, second, first] = True
    # The tokens count as given, since the policy did not sample them.
    return batch.adding(beats=paired & (_margins(batch.rewards) > 0), given=batch.mask)


def rejection_sample(scores: np.ndarray, count: int, beta: float, rng: np.random.Generator) -> list[int]:
    """The indices of `count` candidates, each accepted with the chance `exp((score - the best one left) / beta)`."""
    left = list(range(len(scores)))
    accepted: list[int] = []
    while left and len(accepted) < count:
        chances = np.exp((scores[left] - scores[left].max()) / max(beta, 1e-9))
        accepted += np.array(left)[rng.random(len(left)) < chances].tolist()
        left = [i for i in left if i not in accepted]
    return accepted[:count]


def dno() -> ConfigDict:
    """DNO: DPO against the last iterate, on pairs with a clear margin among its samples and the data's `solution`.

    This is the paper's practical form, from its description only. A step is an iteration. In place of its judge's six
    points, each group's rewards are stretched from 1 to 6. The last iterate is kept, not the best. A solution is
    optional, and is left out if it is longer than `rollout.max_new_tokens`.
    """
    terms = dict(policy=pairwise_term(losses.dpo, ref_logprobs=use("old_logprobs")))
    return online(collect=with_clear_leads, derive=dict(mask=advantages.include_given), losses=terms, minibatches=4)


@compares_group
@adds(beats=3)
def with_clear_leads(
    rollout: Rollout,
    tasks: Sequence[Task],
    memory: dict[str, list[Rollouts]],
    rng: np.random.Generator,
    *,
    replay: tuple[float, ...] = (0.3, 0.15),
) -> Rollouts:
    """Samples groups, adds any solution to each, and pairs them by `clear_leads`.

    The batch also gets a share of each earlier batch's groups: `replay` has those shares, the latest batch's first.
    """
    batch = rollout(tasks)
    solutions = [task.row.get("solution") or "" for task in tasks]
    if any(solutions):
        written = rollout.written(tasks, solutions, scored=True)
        usable = written.valid & written.finished & [[bool(text)] for text in solutions]
        batch = Rollouts.join([batch, written.replace(valid=usable)], axis=1)
    batch = batch.adding(beats=clear_leads(batch.rewards, batch.valid, rollout.group_size))

    earlier = memory.get("earlier", [])
    replayed = [
        old.take(rng.permutation(len(tasks))[: int(share * len(tasks))])
        for old, share in zip(earlier, replay, strict=False)
    ]
    # To later policies, these tokens are given, not sampled.
    as_given = batch.adding(given=batch.mask | batch.extras["given"]).replace(mask=np.zeros_like(batch.mask))
    memory["earlier"] = [as_given, *earlier][: len(replay)]
    return Rollouts.join([batch, *replayed])


def clear_leads(scores: np.ndarray, valid: np.ndarray, sampled: int) -> np.ndarray:
    """DNO's preferences [P, G, G], from `scores` [P, G] that are stretched to 1 to 6 points in each group.

    A winner needs 5 or 6 points, and a lead of 2. For the policy's own responses, the first `sampled`, a lead of 1
    does.
    """
    above_worst = np.where(valid, scores - scores.min(-1, keepdims=True, where=valid, initial=np.inf), 0)
    points = 1 + np.round(5 * above_worst / np.maximum(above_worst.max(-1, keepdims=True), 1e-8))
    needed_lead = np.where(np.arange(scores.shape[1]) < sampled, 1, 2)[:, None]
    both_valid = valid[:, :, None] & valid[:, None]
    return (_margins(points) >= needed_lead) & (points >= 5)[..., None] & both_valid
