"""Measures search, and process reward models, with the policy of a `search` run on its held-out puzzles.

It plots accuracy against tokens spent, compares each verifier's scores with the computed truth on the policy's own
samples (at a threshold of 0.5, and at the best on training puzzles), and pads those samples with idle steps.
"""

import json
import pathlib
import random
from typing import Any

import jax
import numpy as np
import scipy.special
from absl import app, flags, logging
from matplotlib import figure, ticker
from rljax.experiments import search as countdown

import rljax
from rljax import advantages
from rljax.evaluation.first_error import first_error
from rljax.learners import Reader

FLAGS = flags.FLAGS
flags.DEFINE_string("workdir", None, "Of `rljax train --config=search`.", required=True)
flags.DEFINE_list("verifiers", [], "Workdirs of further process reward models.")
flags.DEFINE_list("budgets", "4,16,64", "Of the searches; none for no plot.")
flags.DEFINE_string("output", "search.png", "The plot.")
METHODS = ("majority", "best_of_n", "weighted", "beam", "dvts", "mcts")


def curves(fold: int) -> dict[str, list[tuple[float, float]]]:
    """Each method's tokens and accuracy, at each budget."""
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in ("pass@N", *METHODS)}
    for budget in map(int, FLAGS.budgets):
        changes = {"search.methods": ",".join(("single", *METHODS)), "search.budget": budget, "data.source.fold": fold}
        config = rljax.config.override(countdown.get_config(), changes | {"search.width": min(4, max(budget // 2, 1))})
        metrics = rljax.evaluate(config, FLAGS.workdir)
        single = metrics["tokens/single"], metrics["single"]
        found["pass@N"].append((budget * single[0], metrics[f"pass@{budget}"]))
        for method in METHODS:
            found[method].append((metrics[f"tokens/{method}"], metrics[method]))
    return {"single": [single]} | found


def plot(found: dict[str, list[tuple[float, float]]]) -> None:
    picture = figure.Figure((6.4, 4), layout="constrained")
    axes = picture.subplots()
    for name, points in found.items():
        style = {"pass@N": "k--", "single": "ks"}.get(name, "o-")
        axes.plot(*zip(*points, strict=True), style, label=f"{name} (the ceiling)" if name == "pass@N" else name)
    axes.set(xscale="log", xlabel="Tokens sampled for a puzzle", ylabel="Held-out puzzles solved", ylim=(0, 1))
    axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
    axes.legend(loc="upper left", frameon=False)
    picture.savefig(FLAGS.output, dpi=110)


def own_samples(rows: list[dict[str, Any]], count: int = 8) -> tuple[list[dict[str, Any]], list[list[str]]]:
    model, tokenizer = rljax.runtime.load_model(pathlib.Path(FLAGS.workdir) / "start")
    sampler = rljax.sampling.Sampler(countdown.get_config().rollout.max_new_tokens, tokenizer=tokenizer)
    prompts = tokenizer([row["prompt"] for row in rows])["input_ids"]
    rule = rljax.sampling.Boundaries("\n")
    generate = rljax.sampling.Brancher(sampler, model, prompts, jax.random.key(0), rule)
    groups = generate([rljax.sampling.Solution(i) for i in range(len(rows))], count, whole=True)
    return [row for row in rows for _ in range(count)], [generate.texts(x) for group in groups for x in group]


def table(rows: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of uneven length as one array, with a place for each step, and which places are real."""
    real = np.arange(max(map(len, rows))) < np.array(list(map(len, rows)))[:, None]
    values = np.zeros(real.shape)
    values[real] = np.concatenate(rows)
    return values, real


def agreement(verifier: Reader, rows: list[dict[str, Any]], solutions: list[list[str]]) -> dict[float, Any]:
    """At each threshold."""
    scores, real = table(verifier.step_scores([row["prompt"] for row in rows], solutions))
    labels, _ = table([countdown.truth(r["numbers"], r["target"], x) for r, x in zip(rows, solutions, strict=True)])
    arrays = scipy.special.logit(scores), real, labels, real, np.asarray(labels.all(-1, where=real))
    return {i / 20: first_error(*arrays, threshold=i / 20) for i in range(1, 20)}


def padded(verifier: Reader, rows: list[dict[str, Any]], solutions: list[list[str]], idle: int) -> dict[str, float]:
    """The mean total of each kind of step reward, with idle steps after the first. Clipping is at 0.5."""
    longer = [[steps[0], *[countdown.IDLE] * idle, *steps[1:]] for steps in solutions]
    arrays: Any = [x[None] for x in table(verifier.step_scores([row["prompt"] for row in rows], longer))]
    scores, real = arrays
    credits = {"sum": scores, "pure": advantages.min_form_rewards(scores, real)}
    credits["lowest score"] = scores.min(-1, keepdims=True, where=real, initial=1)
    credits["clip_delta"] = advantages.clip_delta_rewards(scores, real, real, eta=0.5)
    return {name: float(x.sum(-1).mean()) for name, x in credits.items()}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    fold = json.loads((pathlib.Path(FLAGS.workdir) / "config.json").read_text())["config"]["data"]["source"]["fold"]
    rows, solutions = own_samples(countdown.puzzles("test", fold=fold))
    verifiers = {path: rljax.runtime.load_reader(path) for path in (FLAGS.workdir, *FLAGS.verifiers)}
    training = own_samples(random.Random(0).sample(countdown.puzzles("train", fold=fold), len(rows) // 8))
    for path, verifier in verifiers.items():
        tuning = agreement(verifier, *training)
        held_out = agreement(verifier, rows, solutions)
        for threshold in (0.5, max(tuning, key=lambda x: tuning[x]["f1"])):
            print(json.dumps({"verifier": path, "threshold": threshold} | held_out[threshold]))
    # An idle step is an easy one only while the puzzle can still be solved.
    truths = [countdown.truth(row["numbers"], row["target"], x) for row, x in zip(rows, solutions, strict=True)]
    gamed = [i for i, truth in enumerate(truths) if truth[0] and not truth[-1]]
    for idle in (0, 1, 2, 4):
        credits = padded(verifiers[FLAGS.workdir], [rows[i] for i in gamed], [solutions[i] for i in gamed], idle)
        print(json.dumps({"wrong solutions": len(gamed), "idle steps": idle} | credits))
    if FLAGS.budgets:
        print(json.dumps(found := curves(fold)))
        plot(found)


if __name__ == "__main__":
    app.run(main)
