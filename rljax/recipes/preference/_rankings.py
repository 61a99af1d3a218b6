"""Offline methods that use the scores of a prompt's responses, and not only their order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.data.values import last_reply, number, sequence, with_system
from rljax.errors import require
from rljax.learners import term
from rljax.losses.preference import log_ratios, logistic, total
from rljax.marks import adds
from rljax.recipes._offline import implicit_reward, mean_logprobs, negative_logprob, offline, on_pairs
from rljax.types import Rollouts


def pro() -> ConfigDict:
    """Each response against all that rank below it, more sharply the further below, and the likelihood of the best."""
    return offline(losses=dict(policy=term(ranking, weights=losses.prompt_mean)), score=mean_logprobs)


def ranking(logprobs: Array, mask: Array, rewards: Array, *, sft: float = 0.05, by_gap: bool = True) -> Array:
    """Without `by_gap`, it is the Plackett-Luce loss."""
    order = jnp.argsort(jnp.where(mask.any(-1), -rewards, jnp.inf), axis=-1)
    valid, rewards, means, sums = (
        jnp.take_along_axis(x, order, -1)
        for x in (mask.any(-1), rewards, total(logprobs, mask, per_token=True), total(logprobs, mask))
    )
    places = jnp.arange(valid.shape[-1])
    own = places[:, None] == places
    later = (places[:, None] < places) & valid[..., None, :]
    later &= by_gap | (rewards[..., None] > rewards[..., None, :])  # a tie is no preference
    gaps = jnp.where(later, rewards[..., None] - rewards[..., None, :] if by_gap else 1.0, 0.0)
    logits = jnp.where(own, gaps.max(-1, keepdims=True), gaps) * means[..., None, :]
    each = jax.nn.logsumexp(logits, -1, where=own | later) - logits.sum(-1, where=own)
    return each.sum(-1) - sft * (valid.sum(-1) - 1) ** 2 * sums[..., 0]


def tpo() -> ConfigDict:
    """A listwise loss over the steps of reasoning, in which steps that are alike count for more.

    It follows the paper's description only; the released code computes something else. Our own choices: a step ends
    with a line, scores are scaled to [0, 1] within a prompt, and the weights get no gradient.
    """
    return offline(
        collect=with_step_ids, losses=dict(policy=term(by_steps, weights=losses.pair_mean)), score=implicit_reward
    )


@adds(step_ids=3)
def with_step_ids(batch_of: Callable[..., Rollouts], examples: Sequence[Example], tokenizer: Any) -> Rollouts:
    batch = batch_of(examples)
    ends = np.isin(batch.tokens, [i for i in np.unique(batch.tokens).tolist() if "\n" in tokenizer.decode([i])])
    begins = np.roll(ends, 1, -1) & ~ends & (np.arange(ends.shape[-1]) > 0)  # an empty line is not a step
    return batch.adding(step_ids=begins.cumsum(-1))


def by_steps(
    logprobs: Array,
    ref_logprobs: Array,
    hidden: Array,
    mask: Array,
    step_ids: Array,
    rewards: Array,
    *,
    beta: float = 0.5,
    steps: int = 16,
) -> Array:
    """Steps beyond the last of `steps` count as part of it."""
    valid = mask.any(-1)
    member = jax.nn.one_hot(jnp.minimum(step_ids, steps - 1), steps) * mask[..., None]
    gains = beta * jnp.einsum("pgt,pgtk->pgk", logprobs - ref_logprobs, member)
    meanings = jnp.einsum("pgtw,pgtk->pgkw", jax.lax.stop_gradient(hidden), member)
    meanings /= jnp.maximum(jnp.linalg.norm(meanings, axis=-1, keepdims=True), 1e-8)
    margins = ((1 + jnp.einsum("pikw,pjkw->pijk", meanings, meanings)) * (gains[:, :, None] - gains[:, None])).sum(-1)

    def gaps(x: Array) -> Array:
        return x[:, :, None] - x[:, None]

    below = jnp.where(valid, rewards - rewards.min(-1, keepdims=True, where=valid, initial=jnp.inf), 0.0)
    quality = 2 ** (below / jnp.maximum(below.max(-1, keepdims=True), 1e-8))
    ranks = 1 + jnp.where(valid, -gains.sum(-1), jnp.inf).argsort(-1).argsort(-1)
    weights = jax.nn.relu(gaps(quality)) * jnp.abs(gaps(1 / jnp.log1p(ranks))) * (valid[:, :, None] & valid[:, None])
    return (weights * logistic(margins)).sum((1, 2))


def reward_augmented_dpo() -> ConfigDict:
    """DPO on each pair twice: asked for the better response's score, and turned round, asked for the worse one's.

    Evaluation asks for the best score of the data, and so should you, in the system message. Tied pairs are left out.
    """
    terms = dict(policy=on_pairs(losses.dpo, beta=0.01))
    return offline(kind="pairs", arrange=with_goals, losses=terms, score=implicit_reward)


def with_goals(
    rows: list[Row], split: str, train: list[Row], *, goal: str = "Write a response that would score {}."
) -> list[Row]:
    if split != "train":
        best = max(max(row["scores"]) for row in train)
        return [_told(row, goal.replace("{}", f"{best:g}")) for row in rows]
    return [
        _told(row, goal.replace("{}", f"{row['scores'][i]:g}")) | {"comparisons": [[i, 1 - i]]}
        for row in rows
        for i in (0, 1)
        if row["scores"][0] != row["scores"][1]
    ]


def _told(row: Row, text: str) -> Row:
    prompt = row["prompt"]
    if isinstance(prompt, list) and prompt[0]["role"] == "system":
        text = f"{prompt[0]['content']}\n\n{text}"
    return row | {"prompt": with_system(prompt, text)}


def a_lol() -> ConfigDict:
    """Raises responses that score above the prompt's value, drawn and weighted by how far, under a clipped ratio.

    The authors fit that value to the reference's own samples. Here it is the column `value`, or else the mean score
    of the prompt's responses. Rows are drawn once, and every epoch then uses those.
    """
    terms = dict(policy=term(advantage_weighted, weights=losses.sequence_mean, rowwise=True))
    return offline(arrange=by_advantage, losses=terms, score=implicit_reward)


def by_advantage(rows: list[Row], split: str, rng: np.random.Generator) -> list[Row]:
    if split != "train":
        return rows
    good = [
        _alone(row, i, score - value)
        for row in rows
        for value in [number(row["value"], "value") if "value" in row else float(np.mean(row["scores"]))]
        for i, score in enumerate(row["scores"])
        if score > value
    ]
    good = [good[i] for i in rng.permutation(len(good))]  # or even steps would keep time with a pattern in the file
    edges = np.cumsum([0.0, *(row["scores"][0] for row in good)])
    counts = np.diff(np.floor(edges * len(good) / (edges[-1] or 1) + rng.random())).astype(int)  # systematic sampling
    return [row for row, count in zip(good, counts, strict=True) for _ in range(count)]


def _alone(row: Row, i: int, score: float) -> Row:
    return row | {"responses": [row["responses"][i]], "scores": [score], "comparisons": []}


def advantage_weighted(
    logprobs: Array, ref_logprobs: Array, mask: Array, rewards: Array, *, clip: float = 0.9
) -> Array:
    ratio = jax.lax.stop_gradient(jnp.clip(jnp.exp(log_ratios(logprobs, ref_logprobs, mask)), 1 - clip, 1 + clip))
    return -rewards * ratio * total(logprobs, mask)


def dpa() -> ConfigDict:
    """SFT on the response that lies furthest along a random direction between two objectives, which the prompt names.

    It follows the paper's description only. The paper samples candidates anew in four rounds; here they are a row's
    responses. The column `objectives` has their two numbers each. Without it, they are the percentiles of score and of
    length. Evaluation asks for the first objective alone.
    """
    return offline(
        arrange=along_directions, losses=dict(policy=term(negative_logprob, rowwise=True)), score=mean_logprobs
    )


def along_directions(
    rows: list[Row],
    split: str,
    rng: np.random.Generator,
    *,
    draws: int = 4,
    low: float = -45.0,
    high: float = 0.0,
    goal: str = "Weigh helpfulness and verbosity, in that order, by {}.",
) -> list[Row]:
    def asking(row: Row, direction: Sequence[float]) -> Row:
        return _told(row, goal.replace("{}", " and ".join(str(round(100 * x)) for x in direction)))

    if split != "train":
        return [asking(row, (1, 0)) for row in rows]
    result = []
    for row, objectives in zip(rows, _objectives(rows), strict=True):
        for angle in np.radians(rng.uniform(low, high, draws)):
            direction = (math.cos(angle), math.sin(angle))
            result.append(_alone(asking(row, direction), int(np.argmax(objectives @ direction)), 1.0))
    return result


def _objectives(rows: list[Row]) -> list[np.ndarray]:
    if any("objectives" in row for row in rows):
        given = [np.array(sequence(row.get("objectives"), "objectives"), float) for row in rows]
        fits = all(x.shape == (len(row["responses"]), 2) for x, row in zip(given, rows, strict=True))
        require(fits, "The column 'objectives' must have two numbers for each response.")
        return given
    values = [
        (score, len(last_reply(x))) for row in rows for score, x in zip(row["scores"], row["responses"], strict=True)
    ]
    ends = np.cumsum([len(row["responses"]) for row in rows])
    return np.split(100 * scipy.stats.rankdata(values, axis=0) / len(values), ends[:-1])
