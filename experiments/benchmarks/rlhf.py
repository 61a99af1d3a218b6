"""Trains `sentiment`'s reward model, then PPO and DPO, and plots reward against KL. Run it from a checkout.

Held-out continuations are also judged by a classifier that took no part in training, which needs torch. It resumes.
"""

import json
import math
import pathlib
import subprocess
import sys
from typing import Any

from absl import app, flags
from matplotlib.figure import Figure
from rljax.experiments import sentiment

import rljax

FLAGS = flags.FLAGS
flags.DEFINE_string("data", "", "Rated sentences; by default, the experiment's own.")
flags.DEFINE_string("workdir", None, "A folder for the runs, and for reward_and_kl.png.", required=True)
flags.DEFINE_list("methods", ["ppo", "dpo"], "Whose curves to draw.")
flags.DEFINE_integer("points", 3, "Evaluations after the first.", lower_bound=1)
flags.DEFINE_integer("prompts", 96, "Held-out prompts in each.", lower_bound=1)

_JUDGE = pathlib.Path(__file__).resolve().parents[2] / "third_party/sentiment_judge.py"


def curve(method: str, reward_model: pathlib.Path) -> list[dict[str, Any]]:
    """Each evaluation's metrics, and under "positive" the share of its continuations that the judge finds so."""
    config = sentiment.get_config(method)
    workdir = pathlib.Path(FLAGS.workdir, method)
    settings = {"data.path": FLAGS.data, "needs.reward_model.path": str(reward_model), "log.samples": FLAGS.prompts}
    settings |= {"eval.every": config.steps // FLAGS.points, "eval.tasks": FLAGS.prompts}
    rljax.train(rljax.config.override(config, settings | {"eval.reward": "reward_model", "eval.kl": True}), workdir)
    metrics, samples = (rljax.data.read(workdir / name) for name in ("metrics.jsonl", "samples.jsonl"))
    samples = [x for x in samples if x["split"] == "eval"]
    texts = json.dumps([x["prompt"].removeprefix(sentiment.START) + x["completion"] for x in samples])
    judged = subprocess.run([sys.executable, _JUDGE], input=texts, stdout=subprocess.PIPE, text=True, check=True)
    chances = list(zip(samples, json.loads(judged.stdout), strict=True))
    return [
        line | {"positive": sum(verdicts) / len(verdicts)}
        for line in metrics
        if (verdicts := [chance > 0.5 for x, chance in chances if x["step"] == line["step"]])
    ]


def draw(curves: dict[str, list[dict[str, Any]]], output: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    reward, judge = figure.subplots(1, 2)
    for method, lines in curves.items():
        kl, score, error, share = ([x[k] for x in lines] for k in ("eval/kl", "eval/score", "eval/stderr", "positive"))
        reward.errorbar(kl, score, error, marker="o", capsize=2, label=method)
        judge.errorbar(kl, share, [math.sqrt(x * (1 - x) / FLAGS.prompts) for x in share], marker="o", capsize=2)
    for panel, title in ((reward, "The reward model's score"), (judge, "Share that the outside judge finds positive")):
        panel.set(title=title, xlabel="KL from the start, in nats for each continuation")
    reward.legend(frameon=False)
    figure.savefig(output, dpi=100)


def main(_: list[str]) -> None:
    reward_model = pathlib.Path(FLAGS.workdir, "bradley_terry")
    rljax.train(rljax.config.override(sentiment.get_config("bradley_terry"), {"data.path": FLAGS.data}), reward_model)
    curves = {method: curve(method, reward_model) for method in FLAGS.methods}
    draw(curves, pathlib.Path(FLAGS.workdir, "reward_and_kl.png"))
    print("| Method | Step | KL | Reward | Positive |\n|---|---|---|---|---|")
    for method, lines in curves.items():
        for x in lines:
            print(f"| `{method}` | {x['step']} | {x['eval/kl']:.1f} | {x['eval/score']:.2f} | {x['positive']:.2f} |")


if __name__ == "__main__":
    app.run(main)
