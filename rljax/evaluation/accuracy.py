"""How well a model's scores of written responses agree with the data."""

import collections
import math
from collections.abc import Sequence

import numpy as np
import scipy.stats

from rljax.data import sets
from rljax.data.digests import digest
from rljax.data.examples import Example
from rljax.data.rankings import comparisons
from rljax.data.values import last_reply
from rljax.evaluation.by_set import SetScores
from rljax.types import Batch, Metrics, Sample

_Z = 1.96  # the normal quantile of a two-sided 95% interval


def summarise(examples: Sequence[Example], scores: np.ndarray, kind: str, by_set: SetScores | None = None) -> Batch:
    """Evaluates a model's `scores` [P, G] of held-out examples. docs/preferences.md defines each metric.

    The "score" is the accuracy where the data has labels or preferences, and otherwise the log-likelihood per token.
    """

    def metrics_at(places: np.ndarray) -> Metrics:
        return _metrics([examples[place] for place in places], scores[places], kind)

    names = [sets.name_of(example.row) for example in examples]
    samples = []
    for example, name, group_scores in zip(examples, names, scores, strict=True):
        sample: Sample = {sets.COLUMN: name} if name else {}
        sample |= {"prompt": example.row["prompt"], "completion": last_reply(example.row["responses"][0])}
        samples.append(sample | {"reward": float(group_scores[0]), "finished": True})
    by_set = by_set or SetScores(trained=names)
    return Batch(None, by_set(metrics_at, names), samples)


def _metrics(examples: Sequence[Example], scores: np.ndarray, kind: str) -> Metrics:
    if kind == "labels":
        metrics = separation(scores[:, 0], np.array([example.row["label"] for example in examples]))
        score = metrics["accuracy"]
    elif any(comparisons(example.row) for example in examples):
        metrics = _preferences(examples, scores)
        score = metrics["accuracy"]
    else:
        tokens = np.array([example.masks[0].sum() for example in examples])
        metrics = ratio("log_likelihood", scores[:, 0], tokens)
        score = metrics["log_likelihood"]
    return {"score": score} | metrics | {"tasks": len(examples)}


def ratio(name: str, totals: np.ndarray, counts: np.ndarray) -> Metrics:
    """Returns the mean over items that come in clusters, under `name`, and its cluster-robust "stderr".

    Args:
      name: of the mean.
      totals: [N], the sum over the items of each cluster.
      counts: [N], how many items each has.
    """
    mean = totals.sum(dtype=np.float64) / counts.sum()
    clusters = len(counts)
    error = math.nan
    if clusters > 1:
        squared_residuals = np.square(totals - mean * counts).sum()
        error = math.sqrt(squared_residuals * clusters / (clusters - 1)) / counts.sum()
    return {name: float(mean), "stderr": float(error)}


def _preferences(examples: Sequence[Example], scores: np.ndarray) -> Metrics:
    """Returns how often the preferred response of a pair scores higher, and the benchmarks' own figures."""
    # For each pair: whether the preferred response has the higher score, and whether it is the longer.
    wins_by_prompt: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    credits_by_subset: dict[str, list[float]] = collections.defaultdict(list)
    for example, score in zip(examples, scores, strict=True):
        pairs = comparisons(example.row)
        lengths = [mask.sum() for mask in example.masks]
        wins = [(_win(score[i], score[j]), _win(lengths[i], lengths[j])) for i, j in pairs]
        wins_by_prompt[digest(example.row["prompt"] or example.id)] += wins
        credits_by_subset[str(example.row.get("subset", ""))].append(best_of_n(score, pairs))

    clusters = list(wins_by_prompt.values())
    if len(clusters) == 1:  # a prompt that all rows share is an instruction, and does not tie their pairs together
        clusters = [[pair] for pair in clusters[0]]
    counts = np.array([len(cluster) for cluster in clusters])
    totals = np.array([np.sum(cluster, 0) for cluster in clusters])
    metrics = ratio("accuracy", totals[:, 0], counts)
    metrics["accuracy_low"], metrics["accuracy_high"] = _interval(metrics["accuracy"], metrics["stderr"], counts)
    metrics["longer_wins"] = totals[:, 1].sum() / counts.sum()
    metrics["pairs"] = int(counts.sum())
    if any(len(comparisons(example.row)) > 1 for example in examples):
        metrics |= one_to_many(examples, scores)

    subsets = {name: float(np.mean(credits)) for name, credits in credits_by_subset.items()}
    subsets |= ties_score(examples, scores)
    metrics["best_of_n"] = float(np.mean(list(subsets.values())))
    return metrics | {f"best_of_n/{name}": credit for name, credit in subsets.items() if name}


def _win(first: float, second: float) -> float:
    """Returns 1 if the first is the greater, 0 if the second is, and a half for a tie."""
    return (1 + np.sign(float(first) - float(second))) / 2


def _interval(share: float, error: float, counts: np.ndarray) -> tuple[float, float]:
    """Returns Wilson's 95% interval, for the number of independent pairs that would give this standard error."""
    pairs = min(share * (1 - share) / error**2, counts.sum()) if error > 0 else len(counts)
    centre = share + _Z**2 / (2 * pairs)
    spread = _Z * math.sqrt(share * (1 - share) / pairs + (_Z / pairs) ** 2 / 4)
    scale = 1 + _Z**2 / pairs
    return float(max((centre - spread) / scale, 0)), float(min((centre + spread) / scale, 1))


def best_of_n(scores: np.ndarray, pairs: list[list[int]]) -> float:
    """Returns RewardBench 2's credit for a prompt: the share of its top-scoring responses that lose none of `pairs`."""
    compared = sorted({i for pair in pairs for i in pair})
    top = [i for i in compared if scores[i] == scores[compared].max()]
    losers = {loser for _, loser in pairs}
    return sum(i not in losers for i in top) / max(len(top), 1)


def one_to_many(examples: Sequence[Example], scores: np.ndarray) -> Metrics:
    """Returns RewardMATH's figures (Kim et al. 2024, arXiv:2410.01729): its accuracy as "beats_all", and "mrr".

    A right response is one that loses to none, and its rivals are all that lose. A tie goes to the rival.
    """
    beats_all = []
    reciprocal_ranks = []
    for example, score in zip(examples, scores, strict=True):
        pairs = comparisons(example.row)
        losers = {loser for _, loser in pairs}
        right = score[sorted({winner for winner, _ in pairs} - losers)]
        if not len(right):  # the preferences go round in a circle
            continue
        rivals = score[sorted(losers)]
        beats_all.append(right.min() > rivals.max())
        reciprocal_ranks.append(1 / (1 + np.sum(rivals >= right.max())))
    if not beats_all:
        return {"beats_all": math.nan, "mrr": math.nan}
    return {"beats_all": float(np.mean(beats_all)), "mrr": float(np.mean(reciprocal_ranks))}


def ties_score(examples: Sequence[Example], scores: np.ndarray) -> dict[str, float]:
    """Returns RewardBench 2's score of its subset "Ties", under that subset's name; or nothing if it is not there.

    Each item of the subset has two rows: "ref:N", with one right response, and "tied:N", with several.
    """
    # By side and item: how far the worst right response scores above the best wrong one.
    margins: dict[str, dict[str, float]] = {"ref": {}, "tied": {}}
    spreads: dict[str, float] = {}  # by item: the range of the scores of its several right responses
    name = ""
    for example, padded_scores in zip(examples, scores, strict=True):
        side, _, item = str(example.row.get("id")).partition(":")
        if str(example.row.get("subset")).lower() != "ties" or side not in margins:
            continue
        name = example.row["subset"]
        is_right = np.array(example.row["scores"]) > 0
        score = padded_scores[: len(is_right)]
        margins[side][item] = float(score[is_right].min() - score[~is_right].max())
        if side == "tied":
            spreads[item] = float(np.ptp(score[is_right]))

    items = sorted(margins["ref"].keys() & margins["tied"].keys())
    if not items:
        return {}
    tied_margin = np.array([margins["tied"][item] for item in items])
    least_margin = np.minimum([margins["ref"][item] for item in items], tied_margin)
    spread = np.array([spreads[item] for item in items])
    relative_margin = np.tanh(least_margin / np.where(spread > 0, spread, 1) - 1)
    bonus = np.where(spread > 0, relative_margin, np.sign(least_margin))
    accuracies = sum(np.mean(np.array(list(side.values())) > 0) for side in margins.values())
    total = 0.3 * accuracies + 0.2 * np.mean(tied_margin > spread) + 0.2 * np.mean(least_margin > spread)
    return {name: float(total + 0.01 * bonus.mean())}


def separation(scores: np.ndarray, good: np.ndarray) -> Metrics:
    """Returns the chance that a good response outscores a bad one (the ROC AUC), with DeLong's standard error."""
    if good.all() or not good.any():
        return {"accuracy": math.nan, "stderr": math.nan}
    ranks = scipy.stats.rankdata(scores)

    def placements(side: np.ndarray) -> np.ndarray:
        """For each response of one side, the share of the other side that it outscores."""
        return (ranks[side] - scipy.stats.rankdata(scores[side])) / (~side).sum()

    of_good = placements(good)
    of_bad = placements(~good)
    variance = sum(shares.var() / max(len(shares) - 1, 1) for shares in (of_good, of_bad))
    return {"accuracy": float(of_good.mean()), "stderr": math.sqrt(variance)}
