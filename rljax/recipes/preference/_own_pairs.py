"""Online methods that make preferences from the policy's own samples."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import hosts, losses, rewards
from rljax.config import bind, use
from rljax.data.fields import comparisons
from rljax.data.json_rows import Row
from rljax.errors import Unavailable
from rljax.learners import Rollout, Task, term
from rljax.marks import adds, compares_group
from rljax.recipes._arrays import mean_where
from rljax.recipes._offline import dpo, on_pairs, run_of
from rljax.recipes._online import like_grpo, online
from rljax.recipes.policy_gradient._guidance import with_given
from rljax.rewards import answer_text
from rljax.rewards.grading import Status
from rljax.rewards.judges import both_orders, unreadable
from rljax.types import Rollouts


def iterative_dpo() -> ConfigDict:
    """DPO on each group's best and worst response, for two epochs. A step is an iteration, of `rollout.prompts`.

    The reference stays the first model, as in the paper. The authors' scripts move it to the last iterate.
    """
    return online(
        collect=best_against_worst, derive={}, losses=dict(policy=on_pairs(losses.dpo, label_smoothing=0.1)), epochs=2
    )


@compares_group
@adds(beats=3)
def best_against_worst(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    batch = rollout(tasks)
    best, worst = (np.where(batch.valid, sign * batch.rewards, -np.inf).argmax(-1) for sign in (1, -1))
    chosen = np.zeros((*batch.valid.shape, batch.valid.shape[1]), bool)
    chosen[np.arange(len(tasks)), best, worst] = True
    return batch.adding(beats=chosen & (_leads(batch.rewards) > 0))


def _leads(scores: np.ndarray) -> np.ndarray:
    return scores[:, :, None] - scores[:, None]


def rso() -> ConfigDict:
    """DPO on pairs that rejection sampling draws from the optimal policy, out of a group sampled from the reference.

    It keeps a `share` of the group, and at least two. The paper keeps 8 of 64 (`rollout.group_size`), sampled under
    top-k 40, and has a pairwise model in place of rewards.
    """
    return online(collect=by_rejection, derive={}, losses=dict(policy=on_pairs(losses.dpo, beta=0.05)))


@compares_group
@adds(beats=3)
def by_rejection(
    rollout: Rollout,
    tasks: Sequence[Task],
    reference: Any,
    rng: np.random.Generator,
    *,
    share: float = 0.125,
    beta: float = 0.5,
    temperature: float = 0.7,
) -> Rollouts:
    batch = rollout(tasks, temperature=temperature, model=reference)
    paired = np.zeros((*batch.valid.shape, rollout.group_size), bool)
    keep = max(round(share * rollout.group_size), 2)
    for p, pairs in enumerate(paired):
        distinct = np.sort(np.unique(batch.tokens[p], axis=0, return_index=True)[1])
        distinct = distinct[batch.valid[p, distinct]]
        kept = rng.permutation(distinct[accepted(batch.rewards[p, distinct], keep, beta, rng)])
        for first, second in zip(kept[::2], kept[1::2], strict=False):
            pairs[first, second] = pairs[second, first] = True
    return batch.adding(beats=paired & (_leads(batch.rewards) > 0), given=batch.mask)  # the policy did not sample them


def accepted(scores: np.ndarray, count: int, beta: float, rng: np.random.Generator) -> list[int]:
    """The places of `count` candidates, each accepted with the chance `exp((score - the best one left) / beta)`."""
    left = list(range(len(scores)))
    taken = list[int]()
    while left and len(taken) < count:
        chances = np.exp((scores[left] - scores[left].max()) / max(beta, 1e-9))
        taken += np.array(left)[rng.random(len(left)) < chances].tolist()
        left = [i for i in left if i not in taken]
    return taken[:count]


def dno() -> ConfigDict:
    """DPO against the last iterate, on pairs with a clear lead among its samples and the data's `solution`, if any.

    This is the paper's practical form, from its description only. A step is an iteration. Its judge's six points are
    here the rewards, stretched over each group. The last iterate is kept, not the best. A solution longer
    than `rollout.max_new_tokens` is left out.
    """
    terms = dict(policy=on_pairs(losses.dpo, ref_logprobs=use("old_logprobs")))
    return online(collect=with_clear_leads, derive=dict(mask=with_given), losses=terms, minibatches=4)


@compares_group
@adds(beats=3)
def with_clear_leads(
    rollout: Rollout,
    tasks: Sequence[Task],
    memory: dict[str, Any],
    rng: np.random.Generator,
    *,
    replay: tuple[float, ...] = (0.3, 0.15),
) -> Rollouts:
    batch = rollout(tasks)
    own = rollout.group_size
    if any(solutions := [task.row.get("solution") or "" for task in tasks]):
        taught = rollout.written(tasks, solutions, scored=True)
        usable = taught.valid & taught.finished & [[bool(text)] for text in solutions]
        batch = Rollouts.join([batch, taught.replace(valid=usable)], axis=1)
    batch = batch.adding(beats=clear_leads(batch.rewards, batch.valid, own))
    earlier = memory.get("earlier", [])
    memory["earlier"] = [
        batch.adding(given=batch.mask | batch.extras["given"]).replace(mask=batch.mask & False),
        *earlier,
    ][: len(replay)]
    again = [
        old.take(rng.permutation(len(tasks))[: int(share * len(tasks))])
        for old, share in zip(earlier, replay, strict=False)
    ]
    return Rollouts.join([batch, *again])


def clear_leads(scores: np.ndarray, valid: np.ndarray, own: int) -> np.ndarray:
    """A winner has 5 or 6 points, and leads by 2; or by 1, if it is among the first `own`, which the policy sampled."""
    above = np.where(valid, scores - scores.min(-1, keepdims=True, where=valid, initial=np.inf), 0)
    points = 1 + np.round(5 * above / np.maximum(above.max(-1, keepdims=True), 1e-8))
    needed = np.where(np.arange(scores.shape[1]) < own, 1, 2)[:, None]
    return (_leads(points) >= needed) & (points >= 5)[..., None] & valid[:, :, None] & valid[:, None]


def align_distil() -> ConfigDict:
    """Distils, on the policy's own samples, a DPO model pushed away from one that was trained on swapped preferences.

    Both are trained first on the experiment's pairs, unless they have a path. Rewards are only logged.
    """
    return online(
        derive={},
        losses=dict(policy=term(as_loss, weights=losses.sequence_mean, rowwise=True)),
        readouts=dict(divergence=to_extrapolated),
        models=dict(dpo=by_dpo, reverse_dpo=bind(by_dpo, swapped=True)),
    )


def as_loss(divergence: Array) -> Array:
    return divergence


def to_extrapolated(
    logprobs: Array, dpo: Array, reverse_dpo: Array, *, beta: float = 0.1, reach: float = 15.0
) -> Array:
    push = reach * jnp.abs(jnp.exp(dpo) - jnp.exp(reverse_dpo)).sum(-1) + 1e-3
    teacher = jax.nn.log_softmax(dpo + push[..., None] * (dpo - reverse_dpo))
    return beta / push * (jnp.exp(logprobs) * (logprobs - teacher)).sum(-1)


def by_dpo(
    config: ConfigDict,
    *,
    swapped: bool = False,
    path: str = "",
    steps: int = 0,
    learning_rate: float = 0.0,
    prompts: int = 0,
) -> ConfigDict:
    recipe = dpo()
    recipe.arrange = bind(turned_round) if swapped else None
    return run_of(config, recipe, steps, learning_rate, prompts)


def turned_round(rows: list[Row]) -> list[Row]:
    return [row | {"comparisons": [pair[::-1] for pair in comparisons(row)]} for row in rows]


def brpo() -> ConfigDict:
    """An advantage of 1 for a response that beats a random one of its group in both orders, and of -1 otherwise.

    It follows descriptions of the paper only. The judge is `recipe.models.judge`, asked once in each order for a
    verdict without a critique. If that has neither a path nor a url, the rewards decide. A response that the judge or a
    reward fails on has lost, and one for which the judge is unavailable is left out.
    """
    return like_grpo(
        collect=against_a_peer, derive={"advantages,valid": unless_one_sided}, models=dict(judge=rewards.judge)
    )


@compares_group
@adds(verdicts=2)
def against_a_peer(rollout: Rollout, tasks: Sequence[Task], judge: Any, rng: np.random.Generator) -> Rollouts:
    batch = rollout(tasks)
    peers = np.where(batch.valid, rng.random(batch.valid.shape), -1).argmax(-1)
    others = np.arange(batch.valid.shape[1]) != peers[:, None]
    odds = (batch.rewards - batch.rewards[np.arange(len(tasks)), peers, None])[others]
    valid = batch.valid.copy()
    failed = batch.extras["grade_status"] == Status.FAILED
    if judge is not None:
        texts = [list(map(answer_text, row)) for row in rollout.texts(batch)]
        asked = [(tasks[p].row["prompt"], texts[p][g], texts[p][peers[p]]) for p, g in np.argwhere(others)]
        compared = both_orders(judge, asked)
        if compared and all(isinstance(x, Exception) for x in compared):
            raise hosts.SharedError(f"The judge gave no verdict on any response of a batch. {compared[0]}")
        odds = np.array([-np.inf if isinstance(x, Exception) else min(x) for x in compared])
        valid[others] &= np.array([not isinstance(x, Unavailable) for x in compared], bool)
        unread = np.zeros_like(others)
        unread[others] = [isinstance(x, ValueError) for x in compared]
        groups = np.flatnonzero(unread.any(-1)).tolist()  # in which either side may be to blame
        faults = unreadable(judge, [(tasks[p].row["prompt"], texts[p][peers[p]]) for p in groups])
        for p, fault in zip(groups, faults, strict=True):
            failed[p] |= ~others[p] if fault else unread[p]
        rollout.counts["reward/errors"] += int((failed & (batch.extras["grade_status"] != Status.FAILED)).sum())
        rollout.counts["reward/unavailable"] += int((batch.valid & ~valid).sum())
    verdicts = np.zeros_like(batch.rewards)
    verdicts[others] = np.where(odds > 0, 1, -1)
    verdicts[others & failed[np.arange(len(tasks)), peers, None]] = 1
    verdicts[failed] = -1
    return batch.replace(valid=valid).adding(verdicts=verdicts)


def unless_one_sided(verdicts: Array, valid: Array, *, most: float = 0.6) -> tuple[Array, Array]:
    """A group whose peer was much the best or the worst says little, and is left out."""
    lean = jnp.abs(mean_where(verdicts, valid, -1, keepdims=True))
    return verdicts, valid & (lean <= most)
