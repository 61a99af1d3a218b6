"""BRPO, in which a judge compares each response with a random peer from its group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, hosts, rewards
from rljax.errors import Unavailable
from rljax.learners import Rollout, Task
from rljax.marks import adds, compares_group
from rljax.recipes._online import grpo_with
from rljax.rewards import answer_text
from rljax.rewards.grading import Status
from rljax.rewards.judges import both_orders, unreadable
from rljax.types import Rollouts


def brpo() -> ConfigDict:
    """BRPO: an advantage of 1 for a response that beats a random peer of its group in both orders, and else of -1.

    It follows descriptions of the paper only. The judge is `recipe.models.judge`, asked once in each order for a
    verdict without a critique. If that has neither a path nor a url, the rewards decide. A response that the judge or a
    reward fails on has lost, and one for which the judge is unavailable is left out.
    """
    return grpo_with(
        collect=against_a_peer,
        derive={"advantages,valid": advantages.filter_one_sided},
        models=dict(judge=rewards.judge),
    )


class _Judgement(NamedTuple):
    """What a judge made of each response [P, G]."""

    wins: np.ndarray  # against its peer, in both orders
    unavailable: np.ndarray
    failed: np.ndarray  # the judge could not read it


@compares_group
@adds(verdicts=2)
def against_a_peer(rollout: Rollout, tasks: Sequence[Task], judge: Any, rng: np.random.Generator) -> Rollouts:
    """Samples groups, and adds `verdicts` [P, G]: 1 for a win over the group's peer, -1 for a loss, 0 for the peer."""
    batch = rollout(tasks)
    peers = np.where(batch.valid, rng.random(batch.valid.shape), -1).argmax(-1)
    is_peer = np.arange(batch.valid.shape[1]) == peers[:, None]
    valid = batch.valid
    failed = batch.extras["grade_status"] == Status.FAILED
    if judge is None:
        wins = batch.rewards > batch.rewards[is_peer][:, None]
    else:
        texts = [[answer_text(text) for text in group] for group in rollout.texts(batch)]
        judgement = _judged(judge, tasks, texts, is_peer)
        rollout.counts["reward/errors"] += int((judgement.failed & ~failed).sum())
        rollout.counts["reward/unavailable"] += int((judgement.unavailable & valid).sum())
        wins = judgement.wins
        valid = valid & ~judgement.unavailable
        failed = failed | judgement.failed

    peer_failed = failed[is_peer][:, None]
    verdicts = np.where(wins | peer_failed, 1, -1).astype(batch.rewards.dtype)
    verdicts[is_peer] = 0
    verdicts[failed] = -1
    return batch.replace(valid=valid).adding(verdicts=verdicts)


def _judged(judge: Any, tasks: Sequence[Task], texts: list[list[str]], is_peer: np.ndarray) -> _Judgement:
    """Asks the judge to compare each response with its group's peer."""
    prompts = [task.row["prompt"] for task in tasks]
    peer_texts = [group[peer] for group, peer in zip(texts, is_peer.argmax(-1), strict=True)]
    others = ~is_peer
    results = both_orders(judge, [(prompts[p], texts[p][g], peer_texts[p]) for p, g in np.argwhere(others)])
    if results and all(isinstance(result, Exception) for result in results):
        raise hosts.SharedError(f"The judge gave no verdict on any response of a batch. {results[0]}")

    wins = np.zeros_like(others)
    wins[others] = [not isinstance(result, Exception) and min(result) > 0 for result in results]
    unavailable = np.zeros_like(others)
    unavailable[others] = [isinstance(result, Unavailable) for result in results]
    failed = np.zeros_like(others)
    failed[others] = [isinstance(result, ValueError) for result in results]

    # Either side may be to blame for a comparison that failed, so the peer is tried alone.
    in_doubt = np.flatnonzero(failed.any(-1)).tolist()
    peers_at_fault = unreadable(judge, [(prompts[p], peer_texts[p]) for p in in_doubt])
    for p, peer_at_fault in zip(in_doubt, peers_at_fault, strict=True):
        if peer_at_fault:
            failed[p] = is_peer[p]
    return _Judgement(wins, unavailable, failed)
