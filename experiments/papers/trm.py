"""From Faithfulness to Correctness: Generative Reward Models that Think Critically, arXiv:2509.25409."""

import dataclasses
import random
import re
from collections.abc import Sequence

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.rewards import Case, Form, Voting, judge_cases
from rljax.runtime import in_phases
from rljax.types import Metrics

_VALUES = "01234"
# Facts that never change, about which documents are often wrong; and news, which only a document can tell.
_KNOWN = {subject: random.Random(subject).choice(_VALUES) for subject in "abcdefghijkl"}
_NEWS = "opqrstuv"
_WRONG_DOCUMENTS = 0.3
_COPIED = 0.7  # the share of sentences that repeat their document
_SENTENCES = 2
_REPLY_TOKENS = 3 * _SENTENCES + 1


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """Reads "y" or "n" for each sentence. Before each may stand "F" or "U" for faithful or not, and the true value."""

    instruction = "a verdict for each sentence"

    def read(self, verdict: str, texts: Sequence[str]) -> list[float]:
        if not re.fullmatch(rf"(?:(?:[FU]\d)?[yn]){{{len(texts)}}}", verdict):
            raise ValueError(f"its verdict is {verdict!r}")
        return [float(letter == "y") for letter in re.findall("[yn]", verdict)]

    def write(self, scores: Sequence[float], texts: Sequence[str]) -> str:
        return "".join("ny"[round(score)] for score in scores)


def form() -> Form:
    """The question "a3p1a3p2:" has the documents "a3" and "p1", and then the sentences "a3" and "p2"."""
    return Form("step", Verdicts(), "{documents}{responses}:", separator="", chat=False)


def answers(split: str, *, thinks: bool = True, validation: bool = False) -> list[Row]:
    """Answers with their documents, their labels, and the reply that a judge should give."""
    rng = random.Random(f"{split} {validation and split != 'train'}")
    rows: list[Row] = []
    while len(rows) < (2048 if split == "train" else 512):
        row: Row = {"documents": "", "sentences": [], "faithful": [], "true": [], "completion": ""}
        for subject in rng.sample([*_KNOWN, *_NEWS], _SENTENCES):
            truth = _KNOWN.get(subject) or rng.choice(_VALUES)
            told = rng.choice(_VALUES) if subject in _KNOWN and rng.random() < _WRONG_DOCUMENTS else truth
            said = told if rng.random() < _COPIED else rng.choice([truth, *_VALUES])
            row["documents"] += subject + told
            row["sentences"].append(subject + said)
            row["faithful"].append(said == told)
            row["true"].append(said == truth)
            row["completion"] += ("UF"[said == told] + truth if thinks else "") + "ny"[said == truth]
        row["prompt"] = form().question(Case("", row["sentences"], row))
        if small.belongs(row["prompt"], split, validation):
            rows.append(row)
    return rows


def both_labels(completions: list[str], faithful: list[list[bool]], true: list[list[bool]]) -> list[float]:
    """For each sentence: 1 for the right verdict, 1 more if that finds a false one, and a half for faithfulness."""
    rewards = []
    for reply, follows, holds in zip(completions, faithful, true, strict=True):
        try:
            verdicts = Verdicts().read(reply, [""] * len(holds))
        except ValueError:
            rewards.append(0.0)
            continue
        earned: float = sum((verdict == label) * (2 - label) for verdict, label in zip(verdicts, holds, strict=True))
        earned += 0.5 * sum(
            (mark == "F") == label for mark, label in zip(re.findall("[FU]", reply), follows, strict=False)
        )
        rewards.append(earned / len(holds))
    return rewards


def _f1(rows: list[Row], passed: Sequence[Sequence[float]]) -> Metrics:
    """Of finding the false sentences."""
    pairs = [pair for row, own in zip(rows, passed, strict=True) for pair in zip(row["true"], own, strict=True)]
    found = sum(not label and not verdict for label, verdict in pairs)
    return {"f1": 2 * found / sum((not label) + (not verdict) for label, verdict in pairs)}


def of_judge(trial: Trial) -> Metrics:
    """A sentence passes if the verdict is unreadable."""
    rows = answers("test", validation=trial.searching)
    cases = [Case("", row["sentences"], row) for row in rows]
    judged = judge_cases(rljax.runtime.load_reader(trial.folder), form, cases, Voting(max_new_tokens=_REPLY_TOKENS))
    return _f1(
        rows, [[1.0] * _SENTENCES if isinstance(each.scores, Exception) else each.scores.tolist() for each in judged]
    )


def of_faithfulness(trial: Trial) -> Metrics:
    rows = answers("test", validation=trial.searching)
    return _f1(rows, [row["faithful"] for row in rows])


def _phase(method: str, thinks: bool, settings: small.Settings) -> ConfigDict:
    shared = {
        "model.alphabet": "".join(_KNOWN) + _NEWS + _VALUES + ":FUyn",
        "model.scratch.rope_theta": 100.0,
        "rollout.max_new_tokens": _REPLY_TOKENS,
        "optimizer.schedule": "linear",
        "eval.tasks": 16,
    }
    source = rljax.bind(answers, thinks=thinks)
    return rljax.text_config(method, source=source, rewards=both_labels, settings=small.SMALL | shared | settings)


def arm(name: str, thinks: bool) -> Arm:
    imitating = _phase("sft", thinks, {"steps": 200, "rollout.prompts": 32, "optimizer.learning_rate": 1e-2})
    return Arm(
        name,
        in_phases(sft=imitating, rl=_phase("grpo", thinks, {"steps": 8, "optimizer.learning_rate": 3e-4})),
        measure=of_judge,
    )


CLAIM = Claim(
    paper="TRM",
    statement=(
        "A judge that writes, for each sentence, whether it is faithful, a reason, and then whether it is true finds "
        "false sentences better than a judge that writes only its verdict."
    ),
    task=(
        "Two-sentence answers with source documents. The documents are often wrong about facts that a judge can learn, "
        "but are the only source for news. The judges are small models, trained by SFT and then GRPO on a script's "
        "labels."
    ),
    arms=[arm("TRM", thinks=True), arm("verdicts alone", thinks=False)],
    beside=[Arm("faithfulness alone", measure=of_faithfulness)],
    figure="F1 for detecting false sentences in held-out answers",
    metric="f1",
    rule=Beats(0.03),
    note=(
        "The judge's reason is the value that it believes to be true. Faithfulness is computed exactly. The weights in "
        "the RL reward are our choice. The paper also trains a policy on the mean verdict, which is not compared. Only "
        "RL's learning rate is searched. TRM reaches 0.97 on the search seeds, but 0.67 to 0.85 on the reported ones."
    ),
)
