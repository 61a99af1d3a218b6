"""How well a model's scores of written responses agree with the data."""

import collections
import math
from collections.abc import Sequence

import numpy as np
import scipy.stats

from rljax.data.digests import digest
from rljax.data.examples import Example
from rljax.data.fields import comparisons
from rljax.data.values import last_reply
from rljax.types import Batch, Metrics


def summarise(examples: Sequence[Example], scores: np.ndarray, kind: str) -> Batch:
    """For `scores` [P, G]. docs/preferences.md defines each metric."""
    if kind == "labels":
        metrics = separation(scores[:, 0], np.array([example.row["label"] for example in examples]))
    elif any(comparisons(example.row) for example in examples):
        metrics = _preferences(examples, scores)
    else:
        tokens = np.array([example.masks[0].sum() for example in examples])
        metrics = ratio("log_likelihood", scores[:, 0], tokens)
    first = next(iter(metrics))
    samples = [
        {
            "prompt": x.row["prompt"],
            "completion": last_reply(x.row["responses"][0]),
            "reward": float(score[0]),
            "finished": True,
        }
        for x, score in zip(examples, scores, strict=True)
    ]
    return Batch(None, {"score": metrics[first]} | metrics | {"tasks": len(examples)}, samples)


def ratio(name: str, totals: np.ndarray, counts: np.ndarray) -> Metrics:
    """A mean over items that come in clusters, and its standard error, for which only the clusters are independent."""
    mean = totals.sum(dtype=np.float64) / counts.sum()
    n = len(counts)
    error = math.sqrt(np.square(totals - mean * counts).sum() * n / (n - 1)) / counts.sum() if n > 1 else math.nan
    return {name: float(mean), "stderr": float(error)}


def _preferences(examples: Sequence[Example], scores: np.ndarray) -> Metrics:
    by_prompt: dict[str, list[list[float]]] = collections.defaultdict(list)
    credits: dict[str, list[float]] = collections.defaultdict(list)
    for example, score in zip(examples, scores, strict=True):
        pairs = comparisons(example.row)
        lengths = [mask.sum() for mask in example.masks]
        won = [
            [(1 + np.sign(float(x[i]) - float(x[j]))) / 2 for x in (score, lengths)] for i, j in pairs
        ]  # a tie is half
        by_prompt[digest(example.row["prompt"] or example.id)] += won
        credits[str(example.row.get("subset", ""))].append(best_of_n(score, pairs))
    clusters = [*by_prompt.values()]
    clusters = clusters if len(clusters) > 1 else [[won] for won in clusters[0]]  # one prompt for all is no question
    counts = np.array([len(won) for won in clusters])
    totals = np.array([np.sum(won, 0) for won in clusters])
    metrics = ratio("accuracy", totals[:, 0], counts)
    metrics["accuracy_low"], metrics["accuracy_high"] = _interval(metrics["accuracy"], metrics["stderr"], counts)
    subsets = {name: float(np.mean(values)) for name, values in credits.items()}
    if ties := ties_score(examples, scores):
        subsets |= ties
    metrics |= {"longer_wins": totals[:, 1].sum() / counts.sum(), "pairs": int(counts.sum())}
    return (
        metrics
        | {"best_of_n": float(np.mean([*subsets.values()]))}
        | {f"best_of_n/{k}": x for k, x in subsets.items() if k}
    )


def _interval(share: float, error: float, counts: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval, for the number of independent pairs that would give this error."""
    n = min(share * (1 - share) / error**2, counts.sum()) if error > 0 else len(counts)
    spread = 1.96 * math.sqrt(share * (1 - share) / n + (1.96 / n) ** 2 / 4)
    low, high = ((share + 1.96**2 / (2 * n) + sign * spread) / (1 + 1.96**2 / n) for sign in (-1, 1))
    return float(max(low, 0)), float(min(high, 1))


def best_of_n(scores: np.ndarray, pairs: list[list[int]]) -> float:
    """RewardBench 2's credit: the share of the responses tied at the top that no other is preferred to."""
    rows = sorted({i for pair in pairs for i in pair})
    top = [i for i in rows if scores[i] == scores[rows].max()]
    return sum(all(i != loser for _, loser in pairs) for i in top) / max(len(top), 1)


def ties_score(examples: Sequence[Example], scores: np.ndarray) -> dict[str, float]:
    """RewardBench 2's score for its subset "Ties", whose ids are "ref:N" and "tied:N"; nothing if there is none."""
    gaps: dict[str, dict[str, float]] = {"ref": {}, "tied": {}}
    spreads = dict[str, float]()
    name = ""
    for example, score in zip(examples, scores, strict=True):
        side, _, item = str(example.row.get("id")).partition(":")
        if str(example.row.get("subset")).lower() == "ties" and side in gaps:
            right = np.array(example.row["scores"]) > 0
            good = score[: len(right)][right]
            name = example.row["subset"]
            gaps[side][item] = float(good.min() - score[: len(right)][~right].max())
            spreads |= {item: float(np.ptp(good))} if side == "tied" else {}
    if not (both := sorted(set(gaps["ref"]) & set(gaps["tied"]))):
        return {}
    tied, ref, spread = (np.array([side[item] for item in both]) for side in (gaps["tied"], gaps["ref"], spreads))
    least = np.minimum(ref, tied)
    bonus = np.where(spread > 0, np.tanh(least / np.where(spread > 0, spread, 1) - 1), np.sign(least))
    accuracy = sum(np.mean(np.array([*side.values()]) > 0) for side in gaps.values())
    return {
        name: float(0.3 * accuracy + 0.2 * np.mean(tied > spread) + 0.2 * np.mean(least > spread) + 0.01 * bonus.mean())
    }


def separation(scores: np.ndarray, good: np.ndarray) -> Metrics:
    """The chance that a good response outscores a bad one, with DeLong's standard error."""
    if good.all() or not good.any():
        return {"accuracy": math.nan, "stderr": math.nan}
    ranks = scipy.stats.rankdata(scores)
    passed = [(ranks[side] - scipy.stats.rankdata(scores[side])) / (~side).sum() for side in (good, ~good)]
    return {"accuracy": float(passed[0].mean()), "stderr": math.sqrt(sum(x.var() / max(len(x) - 1, 1) for x in passed))}
