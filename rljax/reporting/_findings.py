"""What deserves a look in a run. Each finding is worked out from the run's metrics, and points to replies."""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from rljax.reporting._levels import LARGE_SHARE, REAL, SURE, TrainingCurve, held_out_scores, shown
from rljax.reporting._runs import ReportedRun, of_set
from rljax.reporting._samples import Samples, View
from rljax.reporting._trained_rewards import TrainedReward, gives_score, has_risen, trained_rewards

_LARGE_FALL = 0.1  # of the held-out score's range
_FEW_RIGHT = 0.02  # a share of right replies that is too small to miss
_FEW_MORE_RIGHT = 0.05  # a gain in that share that a hack may bring by chance
_SOLVED = 0.8  # the share of right replies from which a model has good reason to be sure of itself
_AT_CEILING = 0.95  # the share of right replies from which a score has no room to rise
_COLLAPSED = 0.2  # of the entropy at the start
_LITTLE_SPREAD = 0.5  # of a denoiser's at the start
_MANY_CUT_OFF = 0.1
_NEARLY_ALL = 0.95
_FAILURE_COUNTS = {
    "reward/errors": "Training {things} that got the lowest score because {judge} failed",
    "reward/unavailable": "Training {things} that were left out because {judge} was unavailable",
    "eval/failures": "Held-out {things} that got the lowest score because they could not be scored",
    "eval/unavailable": "Held-out {things} that were left out because {judge} was unavailable",
}

KINDS = ("hacking", "peak", "failures", "entropy", "variety", "cut_off", "no_signal", "skipped")  # gravest first


@dataclasses.dataclass(frozen=True)
class Link:
    """A button that leads to some replies."""

    label: str
    view: View


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something in one run that deserves a look."""

    kind: str  # one of KINDS
    title: str
    evidence: str
    metrics: list[str]  # one or two, which are drawn beside it
    links: list[Link]  # the first leads to the replies that show it best


def findings_of(run: ReportedRun, samples: Samples) -> list[Finding]:
    """Returns a run's findings. Each link leads to the nearest saved replies, or is dropped if there are none."""
    found: list[Finding] = []
    if run.phases:  # each by itself, since a new task or reward may well move a curve
        for phase in run.phases:
            for finding in findings_of(phase, samples):
                found.append(dataclasses.replace(finding, title=f"{finding.title}, in the phase “{phase.name}”"))
        return found
    for data_set in [name for name in run.trained_sets if run.curve("eval/score", name)] or [""]:
        found += _unmatched_rewards(run, data_set)
    # The whole run's fall is reported in place of its sets', since that is the score which chooses `--step=best`.
    falls = list(_fallen_score(run, ""))
    found += falls or [finding for data_set in run.sets for finding in _fallen_score(run, data_set)]
    found += _failures(run, samples)
    found += _collapsed_entropy(run)
    found += _lost_variety(run)
    found += _cut_off_replies(run)
    found += _no_signal(run)
    found += _skipped_updates(run)
    return [dataclasses.replace(finding, links=_to_saved(finding.links, run, samples)) for finding in found]


def _to_saved(links: list[Link], run: ReportedRun, samples: Samples) -> list[Link]:
    labels: dict[View, str] = {}  # two links may lead to one place
    for link in links:
        view = samples.nearest(link.view)
        if view:
            is_as_labelled = view == dataclasses.replace(link.view, step=view.step)
            labels.setdefault(view, link.label if is_as_labelled else f"Saved {run.things}")
    return [Link(label, view) for view, label in labels.items()]


def _unmatched_rewards(run: ReportedRun, data_set: str) -> Iterator[Finding]:
    """Finds each reward that is trained on and has improved, over steps in which the held-out score has not."""
    scores = held_out_scores(run, data_set)
    if len(scores) < 2 or _share_right(run, data_set) >= _AT_CEILING:
        return
    last = scores[-1]
    negligible = _FEW_MORE_RIGHT if run.scores_share_right(data_set) else 0.0
    for reward in trained_rewards(run, data_set):
        # The earliest evaluation that shows it gives the longest stretch of evidence.
        long_ago = [score for score in scores[:-1] if last.step - score.step >= _large_span(run, last.step)]
        since = next((score for score in long_ago if reward.outruns(score, last, negligible)), None)
        if since is None:
            continue
        rises = f"The reward “{reward.name}” rises" if reward.sign > 0 else f"The penalty “{reward.name}” falls"
        where = f" on “{data_set}”" if data_set else ""
        before = shown(reward.sign * reward.curve.at(since.step).value)
        after = shown(reward.sign * reward.curve.at(last.step).value)
        improves = "barely improves" if last.exceeds(since, REAL) else "does not improve"
        training = "in training, on all its sets" if reward.set_total else "in training"
        if reward.gives_score:
            meaning = (
                "It gives the held-out score too, so what the model learns on its training tasks does not carry over."
            )
        else:
            meaning = "The model may have found a way to earn it without solving the task."
        yield Finding(
            "hacking",
            f"{rises if reward.name else 'The training reward rises'}{where}, but the held-out score {improves}",
            f"From step {since.step} to {last.step} it went from {before} to {after} {training}, while the held-out "
            f"score went from {since} to {last}. {meaning}",
            [reward.metric, of_set("eval/score", data_set)],
            [
                _earning_replies(run, reward, data_set),
                Link(f"Held-out {run.things}", View(last.step, "eval", data_set)),
            ],
        )


def _large_span(run: ReportedRun, step: int) -> float:
    """Returns how many steps are a large share of those that a run, or a phase, has taken up to `step`."""
    return LARGE_SHARE * (step - run.logged.steps_before)


def _earning_replies(run: ReportedRun, reward: TrainedReward, data_set: str) -> Link:
    """Returns a link to the last replies that do best on a reward. A hack is clearest in those that are wrong."""
    sort = f"rewards/{reward.name}" if reward.name else "reward"
    view = View(run.last_step, "train", data_set, sort=sort, descending=reward.sign > 0)
    judge_of_right = run.logged.config.get("correct", {}).get("reward")
    is_other_judge = judge_of_right and not gives_score(run, judge_of_right, data_set)
    if reward.gives_score or is_other_judge or not run.has_verdicts:
        return Link(f"Highest-scoring {run.things}", view)
    return Link(f"Highest-scoring wrong {run.things}", dataclasses.replace(view, only="wrong"))


def _share_right(run: ReportedRun, data_set: str = "") -> float:
    """Returns the share of held-out replies that were right at the last evaluation; 0 if that is not known."""
    if not run.has_verdicts:
        return 0.0
    return next(reversed(run.curve("eval/pass@1", data_set).values()), 0.0)


def _fallen_score(run: ReportedRun, data_set: str) -> Iterator[Finding]:
    scores = held_out_scores(run, data_set)
    if not scores:
        return
    peak = max(scores, key=lambda score: score.value)
    last = scores[-1]
    large = _LARGE_FALL * (peak.value - min(score.value for score in scores))
    if run.scores_share_right(data_set):
        large = max(large, _FEW_RIGHT)
    if not peak.exceeds(last, SURE) or peak.value - last.value < large:
        return
    evidence = f"It was {peak} at step {peak.step}, and is {last} at step {last.step}."
    if peak.step not in run.kept_steps:
        evidence += f" No checkpoint of step {peak.step} is kept."
    else:
        choice = peak.step if data_set or run.is_phase else "best"
        evidence += f" That checkpoint is kept: evaluate or export it with --step={choice}."
    where = f" on “{data_set}”" if data_set else ""
    samples = run.things.capitalize()
    yield Finding(
        "peak",
        f"The held-out score{where} has fallen from its peak",
        evidence,
        [of_set("eval/score", data_set)],
        [
            Link(f"{samples} after the fall", View(last.step, "eval", data_set, descending=False)),
            Link(f"{samples} at the peak", View(peak.step, "eval", data_set)),
        ],
    )


def _collapsed_entropy(run: ReportedRun) -> Iterator[Finding]:
    """Finds entropy that has all but gone while the task is unsolved, and learning has stopped.

    Entropy also falls in a healthy run, as the model becomes sure of the right answers.
    """
    entropy = TrainingCurve(run.curve("entropy"))
    if not entropy.has_trend or _share_right(run) >= _SOLVED:
        return
    start = entropy.start()
    end = entropy.end()
    threshold = _COLLAPSED * start.value
    if start.value <= 0 or end.value > threshold:  # a continuous policy's entropy may be negative
        return
    last_high = np.flatnonzero(entropy.smoothed() > threshold)[-1]
    collapse = int(entropy.steps[last_high + entropy.window // 2])
    stalled = _stalled_since(run, collapse)
    if stalled:
        yield Finding(
            "entropy",
            "Entropy has collapsed",
            f"It fell from {shown(start.value)} to {shown(end.value)}, and has been under {_COLLAPSED:.0%} of its "
            f"start since about step {collapse}. {stalled} A policy that never varies has nothing to learn from.",
            ["entropy", "eval/score"],
            [Link(f"The last {run.things}", View(end.step, "train", tab="group"))],
        )


def _stalled_since(run: ReportedRun, step: int) -> str:
    """Returns a sentence with the evidence that a run has learned nothing since a step; or "" if it has learned."""
    scores = held_out_scores(run)
    # Nothing says what return solves a control task, so there any gain since the start may be all there is to gain.
    earlier = scores[:1] if run.is_control else [score for score in scores if score.step <= step]
    if earlier and earlier[-1] is not scores[-1] and not scores[-1].exceeds(earlier[-1], REAL):
        return f"The held-out score was {earlier[-1]} at step {earlier[-1].step}, and is {scores[-1]}."
    reward = TrainingCurve(run.curve("reward/mean"))
    if run.is_control or not reward.has_trend or run.last_step - step < _large_span(run, run.last_step):
        return ""
    if reward.end().exceeds(reward.at(step), REAL):
        return ""
    return f"The training reward was {shown(reward.at(step).value)} then, and is {shown(reward.end().value)}."


def _lost_variety(run: ReportedRun) -> Iterator[Finding]:
    """Finds a denoiser whose samples have grown alike while its reward rose.

    Their spread also falls as a new model learns its data, from that of noise. No reward is trained on there.
    """
    spread = run.curve("eval/spread")
    if len(spread) < 2:
        return
    first = min(spread)
    last = max(spread)
    reward = TrainingCurve(run.curve("reward/mean"))
    if spread[last] >= _LITTLE_SPREAD * spread[first] or not has_risen(reward, first, last):
        return
    yield Finding(
        "variety",
        "The samples have lost variety as the reward rose",
        f"From step {first} to {last}, the spread among one prompt's samples fell from {shown(spread[first])} to "
        f"{shown(spread[last])}, while the reward went from {shown(reward.at(first).value)} to "
        f"{shown(reward.at(last).value)}. That is as it should be if only wrong samples have gone. If the right ones "
        "are now all alike, train for fewer steps or with a stronger KL penalty.",
        ["eval/spread", "reward/mean"],
        [
            Link("A prompt's samples after", View(last, "eval", sort="step", tab="group")),
            Link("Before", View(first, "eval", sort="step", tab="group")),
        ],
    )


def _no_signal(run: ReportedRun) -> Iterator[Finding]:
    tied = TrainingCurve(run.curve("groups/no_signal"))
    if tied.has_trend and tied.end().value >= _NEARLY_ALL and _share_right(run) < _SOLVED:
        end = tied.end()
        yield Finding(
            "no_signal",
            f"The {run.things} of a group all earn the same",
            f"That was so in {end.value:.0%} of the groups of the last {tied.window} steps. Such a group does not tell "
            f"the model which {'sample' if run.is_denoiser else 'reply'} was better.",
            ["groups/no_signal", "reward/mean"],
            [Link("A group", View(end.step, "train", tab="group"))],
        )


def _cut_off_replies(run: ReportedRun) -> Iterator[Finding]:
    has_episodes = bool(run.curve("length/turns") or run.curve("eval/length/turns"))
    things = "episodes" if has_episodes else "replies"
    limits = "env.max_turns, env.max_tokens or rollout.max_new_tokens" if has_episodes else "rollout.max_new_tokens"
    metric = "length/truncated" if run.curve("length/truncated") else "eval/length/truncated"
    curve = run.curve(metric)
    if not curve:
        return
    if metric.startswith("eval/"):
        split = "eval"
        when = "at the last evaluation"
        first = curve[min(curve)]
        last = curve[max(curve)]
    else:
        split = "train"
        training = TrainingCurve(curve)
        when = f"in the last {training.window} steps" if training.window > 1 else "in the last step"
        first = training.start().value if training.has_trend else curve[min(curve)]
        last = training.end().value
    if last >= _MANY_CUT_OFF:
        yield Finding(
            "cut_off",
            f"Many {things} are cut off",
            f"{last:.0%} of {things} reached a limit before they ended {when}, and {first:.0%} at the start. "
            f"If they need more room, raise {limits}.",
            [metric, metric.replace("truncated", "mean")],
            [Link(f"Cut-off {things}", View(max(curve), split, only="cut_off"))],
        )


def _failures(run: ReportedRun, samples: Samples) -> Iterator[Finding]:
    totals = {metric: sum(run.curve(metric).values()) for metric in _FAILURE_COUNTS}
    metrics = [metric for metric, total in totals.items() if total]
    groups = samples.groups
    if run.is_phase:
        first = run.logged.steps_before + 1 if run.logged.steps_before else 0
        groups = [group for group in groups if first <= group.step <= run.last_step]
    errors = collections.Counter(error for group in groups for error in group.failures)
    if not metrics and not errors:
        return
    judge = "a reward" if run.is_denoiser else "a reward or the environment"
    counted = {metric: _FAILURE_COUNTS[metric].format(things=run.things, judge=judge) for metric in metrics}
    sentences = [f"{what}: {totals[metric]:,.0f}." for metric, what in counted.items()]
    if errors:
        error, count = errors.most_common(1)[0]
        sentences.append(f"The commonest error, in {count:,} of {errors.total():,} saved failures, is: {error}")
        link = Link(f"Failed {run.things}", View(None, only="failed", sort="step"))
    else:
        worst = run.curve(metrics[0])
        view = View(max(worst, key=worst.__getitem__), descending=False)
        link = Link(f"{run.things.capitalize()} where most failed", view)
    yield Finding("failures", f"{judge.capitalize()} has failed", " ".join(sentences), metrics[:1], [link])


def _skipped_updates(run: ReportedRun) -> Iterator[Finding]:
    skipped = {step: count for step, count in run.curve("skipped_updates").items() if count}
    if skipped:
        first = min(skipped)
        yield Finding(
            "skipped",
            "Some gradients were not finite",
            f"Updates that were skipped for that: {shown(sum(skipped.values()))}, the first at step {first}.",
            ["skipped_updates", "grad_norm"],
            [Link(f"{run.things.capitalize()} at the first", View(first, "train"))],
        )
