"""Methods for policies that act from images, as a robot's does."""

import json
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image
import scipy.sparse.csgraph
import scipy.spatial.distance
import scipy.special
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from rljax import advantages, images, losses
from rljax.collection import assembly
from rljax.data.json_rows import Row
from rljax.data.values import as_chat
from rljax.errors import UsageError, require
from rljax.learners import Rollout, Task
from rljax.marks import adds, compares_group, reads_correct
from rljax.recipes._offline import pairwise_term
from rljax.recipes._online import grpo_with, online
from rljax.recipes._pairs import best_over_worst
from rljax.types import Rollouts

Embed = Callable[[list[PIL.Image.Image]], ArrayLike]

_OF_AN_EPISODE = ("observations", "actions", "turn_rewards", "finished")


def srpo() -> ConfigDict:
    """SRPO: GRPO in which a failed episode earns part of the reward, by how like the batch's successes it looks.

    Fei et al. 2025, "Self-Referential Policy Optimization", arXiv:2511.15605. Set `recipe.collect.embed` to a function
    from an episode's frames, a list of Pillow's images, to one vector. The paper's is the video model V-JEPA 2.
    The reward is that of the authors' code, and the loss is `grpo`'s.
    """
    return grpo_with(collect=with_credit_for_failures)


@compares_group
@reads_correct
def with_credit_for_failures(
    rollout: Rollout,
    tasks: Sequence[Task],
    *,
    embed: Embed | None = None,
    column: str = "prompt",
    most: float = 0.6,
    radius: float = 0.5,
) -> Rollouts:
    """Plays episodes, and replaces their rewards with `self_referential_rewards`, which has `most` and `radius`.

    Groups whose rows are equal in `column` share their successes. So by default, all starts of one instruction do.
    """
    if not callable(embed):
        raise UsageError("srpo needs recipe.collect.embed: a function from a list of an episode's images to a vector.")
    require(all(column in task.row for task in tasks), f"Some task has no {column!r}, which is recipe.collect.column.")
    batch, episodes = _played(rollout, tasks)
    if not batch.valid.any():
        return batch
    embeddings = _embeddings(episodes, embed)
    solved = batch.correct[batch.valid]
    names = np.array([json.dumps(episode[column], default=str) for episode in episodes])
    earned = np.zeros(len(episodes))
    for name in set(names):
        own = names == name
        earned[own] = self_referential_rewards(embeddings[own], solved[own], most=most, radius=radius)
    rewards = np.zeros_like(batch.rewards)
    rewards[batch.valid] = earned
    return assembly.with_rewards(batch, rewards)


def self_referential_rewards(
    embeddings: np.ndarray, solved: np.ndarray, *, most: float = 0.6, radius: float = 0.5
) -> np.ndarray:
    """SRPO's rewards [N] for the episodes of one task, from their `embeddings` [N, D].

    A success earns 1, and a failure `most * sigmoid(10 (0.5 - d))`. Its distance to the nearest centre of a cluster of
    successes is scaled to `d`, from 0 for the nearest failure to 1 for the furthest. With no success, all earn 0.
    """
    rewards = solved.astype(float)
    if solved.all() or not solved.any():
        return rewards
    centres = _centres(embeddings[solved], radius)
    distances = scipy.spatial.distance.cdist(embeddings[~solved], centres).min(1)
    spread = np.ptp(distances)
    scaled = (distances - distances.min()) / spread if spread >= 1e-6 else 0.5
    rewards[~solved] = most * scipy.special.expit(10 * (0.5 - scaled))
    return rewards


def _centres(points: np.ndarray, radius: float) -> np.ndarray:
    """The means of DBSCAN's clusters of the standardised points, or else the mean of all the points."""
    scales = points.std(0)
    standardised = (points - points.mean(0)) / np.where(scales > 0, scales, 1)
    # Where two points suffice for a cluster, DBSCAN's clusters are the connected sets of neighbours.
    are_near = scipy.spatial.distance.cdist(standardised, standardised) <= radius
    _, labels = scipy.sparse.csgraph.connected_components(are_near, directed=False)
    clusters = [points[labels == label] for label in np.flatnonzero(np.bincount(labels) > 1)]
    return np.stack([cluster.mean(0) for cluster in clusters or [points]])


def _embeddings(episodes: Sequence[Row], embed: Embed) -> np.ndarray:
    """A vector for each episode, [N, D]. Episodes with the same frames are embedded once."""
    videos = [_frames(episode) for episode in episodes]
    require(all(videos), "srpo compares the images in episodes' observations, and an episode has none.")
    vectors = {}
    for video in dict.fromkeys(videos):
        vectors[video] = np.asarray(embed([frame.open() for frame in video]), float)
    shapes = sorted({vector.shape for vector in vectors.values()})
    require(
        len(shapes) == 1 and len(shapes[0]) == 1,
        f"recipe.collect.embed must give one vector for an episode, always of one size. It gave the shapes {shapes}.",
    )
    embeddings = np.stack([vectors[video] for video in videos])
    require(np.isfinite(embeddings).all(), "recipe.collect.embed gave a number that is not finite.")
    return embeddings


def _frames(episode: Row) -> tuple[images.Image, ...]:
    messages = [message for observation in episode["observations"] for message in as_chat(observation, "user")]
    return tuple(image for message in messages for image in images.in_text(message["content"]))


def _played(rollout: Rollout, tasks: Sequence[Task]) -> tuple[Rollouts, list[Row]]:
    """A batch of episodes, and each of its valid ones as a recorded row that also has its task's columns."""
    batch = rollout(tasks)
    require("turn_rewards" in batch.extras, "This method is for episodes, so it needs an environment.")
    shown = rollout.transcripts[-batch.valid.size :]
    episodes = []
    for (p, g), transcript in zip(np.ndindex(batch.valid.shape), shown, strict=True):
        if batch.valid[p, g]:
            episodes.append(tasks[p].row | {name: transcript[name] for name in _OF_AN_EPISODE})
    return batch, episodes


def grape() -> ConfigDict:
    """GRAPE: DPO on each group's best and worst whole episode, ranked by success, by costs and by likelihood.

    Zhang et al. 2024, "Generalizing Robot Policy via Preference Alignment", arXiv:2411.19309. Set
    `recipe.collect.costs` to a function of an episode, where the paper has a vision model write one. The default counts
    turns, and so asks for speed. The score and its weights are those of the authors' code. The loss is on whole
    episodes, as in the paper, where that code takes windows of eight turns. A step is one iteration of sampling and
    training. The reference stays the first model, where each run of that code takes the model that it starts from.
    """
    return online(collect=ranked_by_costs, derive={}, losses=dict(policy=pairwise_term(losses.dpo)))


def turns_taken(episode: Row) -> int:
    """The cost that asks for speed."""
    return len(episode["actions"])


@compares_group
@reads_correct
@adds(beats=3)
def ranked_by_costs(
    rollout: Rollout,
    tasks: Sequence[Task],
    *,
    costs: Callable[[Row], ArrayLike] = turns_taken,
    thresholds: tuple[float, ...] = (0.0,),
    cost_weight: float = 0.01,
    success_weight: float = 5.0,
    likelihood_weight: float = 0.01,
) -> Rollouts:
    """Plays groups of episodes, in each of which the one with the highest score beats the one with the lowest.

        score = success_weight * solved + exp(-cost_weight * excess) + likelihood_weight * log-likelihood

    Args:
      rollout: plays the episodes.
      tasks: the step's.
      costs: gets an episode as a dict of `observations`, `actions`, `turn_rewards`, `finished` and its task's columns.
        It returns a number, or one for each kind of cost in each stage of the task.
      thresholds: how much of each cost is free; one for all, or one for each. `excess` is the sum of what is over.
      cost_weight: see above.
      success_weight: see above.
      likelihood_weight: see above. In the likelihood, no action counts as less likely than 0.05.
    """
    batch, episodes = _played(rollout, tasks)
    excess = np.zeros(batch.valid.shape)
    excess[batch.valid] = [_excess(costs(episode), thresholds) for episode in episodes]
    turns = batch.extras["turn_rewards"].shape[-1]
    by_turn = advantages.by_turn(batch.extras["unfiltered_logprobs"], batch.mask, batch.turn_ids, turns=turns)
    log_likelihood = np.maximum(np.asarray(by_turn), np.log(0.05)).sum(-1)
    scores = success_weight * batch.correct + np.exp(-cost_weight * excess) + likelihood_weight * log_likelihood
    return batch.adding(beats=best_over_worst(scores, batch.valid))


def _excess(costs: ArrayLike, thresholds: Sequence[float]) -> float:
    each = np.asarray(costs, float).ravel()
    require(np.isfinite(each).all(), f"recipe.collect.costs must give finite numbers, not {costs!r}.")
    require(
        len(thresholds) in (1, len(each)),
        f"An episode has {len(each)} costs, but recipe.collect.thresholds has {len(thresholds)} numbers.",
    )
    return float(np.maximum(each - thresholds, 0).sum())
