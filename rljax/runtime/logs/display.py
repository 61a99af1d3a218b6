"""What a person sees of a run: a progress bar, evaluations, and a few responses to read."""

import collections
import contextlib
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from rljax import images
from rljax.data.values import last_text
from rljax.types import Metrics

with warnings.catch_warnings(action="ignore"):  # in a notebook without widgets, it says so, and draws in text
    import tqdm.auto

log = logging.getLogger("rljax")

_PATIENCE = 10  # steps in a row for which one of these metrics may be 1 before its warning is given
_STUCK = {
    "groups/no_signal": "all responses to a prompt have had the same reward, so most methods have nothing to learn "
    "from. Read samples.jsonl: the task may be too hard or too easy, or the reward may not read the replies.",
    "length/truncated": "every response has been cut off at rollout.max_new_tokens, or by the limits in env. Raise "
    "them, or check the stop ids.",
}
# The metrics that count replies which an evaluation leaves out, each with the reason.
_LEFT_OUT = {
    "unavailable": "a reward or the environment was unavailable",
    "unreadable_gold": "their gold answer is unreadable",
    "other_task": "eval.reward does not apply to their task",
}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.auto.tqdm.write(prefix + record.getMessage(), sys.stderr)


def show_messages(quiet: bool = False) -> None:
    """Sends rljax's messages to standard error, above any progress bar, unless the user has routed them elsewhere."""
    if not log.handlers:
        log.addHandler(_Handler())
        log.setLevel(log.level or (logging.WARNING if quiet else logging.INFO))
        log.propagate = False


@contextlib.contextmanager
def progress_bar(done: int, steps: int) -> Iterator[tqdm.auto.tqdm]:
    """Shows a bar that starts at `done` of `steps`, unless nothing is left to do or rljax has been told to be quiet."""
    # In a log file every redraw would stay, so there the bar is redrawn rarely.
    interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
    hidden = done == steps or not log.isEnabledFor(logging.INFO)
    with tqdm.auto.tqdm(initial=done, total=steps, unit="step", mininterval=interval, disable=hidden) as bar:
        yield bar


def advance(bar: tqdm.auto.tqdm, metrics: Metrics) -> None:
    """Moves the bar on by a step, and shows that step's main metrics beside it."""
    if "reward/mean" in metrics:
        names = {"reward": "reward/mean", "length": "length/mean", "entropy": "entropy"}
    else:
        names = {"loss": "loss", "epoch": "epoch"}
    bar.set_postfix({label: f"{metrics[name]:.3g}" for label, name in names.items() if name in metrics}, refresh=False)
    bar.update()


def warn_if_stuck(streaks: collections.Counter[str], metrics: Metrics) -> None:
    """Warns when a sign that nothing can be learnt has lasted. `streaks` keeps the counts from step to step."""
    for name, what in _STUCK.items():
        streaks[name] = streaks[name] + 1 if metrics.get(name) == 1 else 0
        if streaks[name] == _PATIENCE:
            log.warning(f"For {_PATIENCE} steps, {what}")


def show_evaluation(step: int, metrics: Metrics) -> None:
    """Logs an evaluation's score, with a further line for a verifier, a search or a reward model."""
    line = f"Step {step}: eval/score {_with_error(metrics['score'], metrics['stderr'])} on {_mean_over(metrics)}"
    if "median" in metrics:
        line += f"; the median seed has {metrics['median']:.3f}"
    log.info("\n".join([line, *_of_each_set(metrics)]))

    if "f1" in metrics:
        log.info(
            f"  F1 {metrics['f1']:.3f}: it finds the first wrong step in {metrics['flawed_accuracy']:.3f} of the "
            f"flawed solutions, and passes {metrics['clean_accuracy']:.3f} of the clean ones."
        )
    searches = [key.removeprefix("tokens/") for key in metrics if key.startswith("tokens/")]
    if searches:
        results = [f"{name} {metrics[name]:.3f} ({metrics[f'tokens/{name}']:.0f} tokens)" for name in searches]
        log.info("  " + ", ".join(results))
    if "longer_wins" in metrics:
        log.info(
            f"  It orders {metrics['accuracy']:.3f} of {metrics['pairs']} pairs rightly "
            f"(95%: {metrics['accuracy_low']:.3f} to {metrics['accuracy_high']:.3f}). "
            f"Always picking the longer would get {metrics['longer_wins']:.3f}."
        )


def _with_error(score: float, error: float) -> str:
    return f"{score:.3f} +- {error:.3f}" if math.isfinite(error) else f"{score:.3f}"


def _of_each_set(metrics: Metrics) -> Iterator[str]:
    """Yields a line with the score of each data set, if there are several."""
    names = [key.removeprefix("score/") for key in metrics if key.startswith("score/")]
    if len(names) < 2:
        return
    width = max(map(len, names))
    for name in sorted(names, key=lambda name: -metrics.get(f"in_score/{name}", 0)):
        parts = [_with_error(metrics[f"score/{name}"], metrics[f"stderr/{name}"])]
        if f"tasks/{name}" in metrics:
            parts[0] += f" on {metrics[f'tasks/{name}']} tasks"
        if metrics.get(f"failures/{name}"):
            parts.append(f"{metrics[f'failures/{name}']} replies failed")
        if metrics.get(f"unscored/{name}"):
            parts.append(f"{metrics[f'unscored/{name}']} replies are left out")
        if metrics.get(f"in_score/{name}") == 0:
            parts.append("not a part of eval/score")
        yield f"  {name:{width}}  {'; '.join(parts)}"


def _mean_over(metrics: Metrics) -> str:
    """Describes what a score is the mean over, and what was left out of it."""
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
    """Logs a line for each sample: its prompt, its response or episode, and its reward."""
    for sample in samples:
        prompt = last_text(sample["prompt"] or "")
        response = sample["completion"]
        notes = ["unscored" if sample["reward"] is None else f"reward {sample['reward']:.3g}"]
        if not sample["finished"]:
            notes.append("cut off")
        if "failure" in sample:
            notes.append("failed")
        if "actions" in sample:
            response = _transcript(sample, prompt)
            turns = len(sample["actions"])
            notes.append("1 turn" if turns == 1 else f"{turns} turns")
        log.info(f"  step {step}  {_brief(prompt, 80)} -> {_brief(response, 200)}  ({', '.join(notes)})")


def _transcript(episode: dict[str, Any], prompt: str) -> str:
    """Returns an episode's observations and actions in turn, on one line."""
    first, *later = [last_text(observation).strip() for observation in episode["observations"]]
    texts = [] if first == prompt.strip() else [first]  # an agent's first request is the prompt again
    for action, observation in zip(episode["actions"], later, strict=True):
        texts += [action, observation]
    return " | ".join(filter(None, texts))


def _brief(text: str, most: int) -> str:
    """Returns the text's start and end, as a repr so that its control characters cannot act on the terminal."""
    text = images.readable(text)
    return repr(text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}")
