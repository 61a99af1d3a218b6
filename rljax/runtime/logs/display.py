"""What a person sees of a run: a progress bar, evaluations, and a few responses to read."""

import collections
import contextlib
import itertools
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from rljax.data.values import last_text
from rljax.types import Metrics

with warnings.catch_warnings(action="ignore"):  # in a notebook without widgets, it says so, and draws in text
    import tqdm.auto

log = logging.getLogger("rljax")

_PATIENCE = 10
_STUCK = {
    "groups/no_signal": "all responses to a prompt have had the same reward, so most methods have nothing to learn "
    "from. Read samples.jsonl: the task may be too hard or too easy, or the reward may not read the replies.",
    "length/truncated": "every response has been cut off at rollout.max_new_tokens, or by the limits in env. Raise "
    "them, or check the stop ids.",
}
_LEFT_OUT = {
    "unavailable": "a reward or the environment was unavailable",
    "unreadable_gold": "their gold answer is unreadable",
    "other_task": "eval.reward does not apply to their task",
}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.auto.tqdm.write(
            ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), sys.stderr
        )


def show_messages(quiet: bool = False) -> None:
    """Sends rljax's messages to standard error, above any progress bar, unless the user has routed them elsewhere."""
    if not log.handlers:
        log.addHandler(_Handler())
        log.setLevel(log.level or (logging.WARNING if quiet else logging.INFO))
        log.propagate = False


@contextlib.contextmanager
def progress_bar(done: int, steps: int) -> Iterator[Any]:
    # In a log file, every redraw would stay.
    interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
    hidden = done == steps or not log.isEnabledFor(logging.INFO)
    with tqdm.auto.tqdm(initial=done, total=steps, unit="step", mininterval=interval, disable=hidden) as bar:
        yield bar


def advance(bar: Any, metrics: Metrics) -> None:
    names = {"reward": "reward/mean", "length": "length/mean", "entropy": "entropy"}
    names = names if "reward/mean" in metrics else {"loss": "loss", "epoch": "epoch"}
    bar.set_postfix({label: f"{metrics[name]:.3g}" for label, name in names.items() if name in metrics}, refresh=False)
    bar.update()


def warn_if_stuck(streaks: collections.Counter[str], metrics: Metrics) -> None:
    for name, what in _STUCK.items():
        streaks[name] = streaks[name] + 1 if metrics.get(name) == 1 else 0
        if streaks[name] == _PATIENCE:
            log.warning(f"For {_PATIENCE} steps, {what}")


def show_evaluation(step: int, metrics: Metrics) -> None:
    error = f" +- {metrics['stderr']:.3f}" if math.isfinite(metrics["stderr"]) else ""
    median = f"; the median seed has {metrics['median']:.3f}" if "median" in metrics else ""
    log.info(f"Step {step}: eval/score {metrics['score']:.3f}{error} on {_mean_over(metrics)}{median}")
    if "f1" in metrics:
        shares = f"{metrics['flawed_accuracy']:.3f} of the flawed solutions, and passes {metrics['clean_accuracy']:.3f}"
        log.info(f"  F1 {metrics['f1']:.3f}: it finds the first wrong step in {shares} of the clean ones.")
    if searches := [key.removeprefix("tokens/") for key in metrics if key.startswith("tokens/")]:
        log.info("  " + ", ".join(f"{x} {metrics[x]:.3f} ({metrics[f'tokens/{x}']:.0f} tokens)" for x in searches))
    if "longer_wins" in metrics:
        share, low, high = (f"{metrics[f'accuracy{end}']:.3f}" for end in ("", "_low", "_high"))
        longer = f"Always picking the longer would get {metrics['longer_wins']:.3f}."
        log.info(f"  It orders {share} of {metrics['pairs']} pairs rightly (95%: {low} to {high}). {longer}")


def _mean_over(metrics: Metrics) -> str:
    """What a score is the mean over."""
    if "tasks" not in metrics:
        return f"{metrics['episodes']} episodes"
    trained_on = metrics.get("trained_on", 0)
    parts = [f"{metrics['tasks']} {'training' if trained_on == 1 else 'held-out'} tasks"]
    if 0 < trained_on < 1:
        parts.append(f"{trained_on:.0%} of the held-out set is also trained on")
    if metrics.get("failures"):
        parts.append(f"{metrics['failures']} of {metrics['replies']} replies failed, and count as the lowest")
    for name, why in _LEFT_OUT.items():
        if metrics.get(name):
            parts.append(f"{metrics[name]} of {metrics['replies']} replies are left out, since {why}")
    if metrics.get("too_long"):
        parts.append(f"{metrics['too_long']} solutions are left out, since they are too long for the verifier")
    return "; ".join(parts)


def show_samples(step: int, samples: list[dict[str, Any]]) -> None:
    for sample in samples:
        prompt = last_text(sample["prompt"] or "")
        reward = "unscored" if sample["reward"] is None else f"reward {sample['reward']:.3g}"
        cut = "" if sample["finished"] else ", cut off"
        said = sample["completion"]
        if "failure" in sample:
            cut += ", failed"
        if "actions" in sample:
            seen = [last_text(x).strip() for x in sample["observations"]]
            seen[0] = "" if seen[0] == prompt.strip() else seen[0]  # an agent's first request
            said = " | ".join(filter(None, itertools.chain(*zip(seen, [*sample["actions"], ""], strict=True))))
            cut += f", {len(sample['actions'])} turns"
        log.info(f"  step {step}  {_brief(prompt, 80)} -> {_brief(said, 200)}  ({reward}{cut})")


def _brief(text: str, most: int) -> str:
    # repr, so that control characters in a response cannot act on the terminal.
    return repr(text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}")
