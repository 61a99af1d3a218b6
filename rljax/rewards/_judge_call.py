"""What the rewards from a judge that writes have in common: choosing the columns to show, asking, and logging.

A reward gets its settings and the data's columns alike by name, so this also keeps the two apart.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from rljax.data.json_rows import Row
from rljax.errors import require
from rljax.rewards._model_rewards import LocalModel, named
from rljax.rewards.judge_forms import RUBRIC, Case, Form
from rljax.rewards.scorer import TrainerState
from rljax.rewards.voting import Judgement, Voting, WritingJudge, judge_cases

Judges = Mapping[str, WritingJudge | None]
LogMetric = Callable[[str, float], None]
LogExtra = Callable[[str, Sequence[object]], None]

TRANSCRIPT = "transcript"  # the column in which an episode has all that follows its prompt

_INPUTS = ("form", "prompts", "completions", "models", "group_size", "trainer_state", "log_metric", "log_extra")


@dataclasses.dataclass(frozen=True)
class JudgeCall:
    """One call of a reward, which asks the judge that is `models[name]`."""

    name: str
    models: Judges
    form: Form
    voting: Voting
    trainer_state: TrainerState | None
    log_metric: LogMetric | None
    log_extra: LogExtra | None

    def rows(self, columns: Mapping[str, Sequence[object]], count: int, also: str = "") -> list[Row]:
        """Returns for each of `count` responses the columns that the form shows, and the column `also`."""
        shown = self.form.columns | {RUBRIC, also}
        return [{name: cells[i] for name, cells in columns.items() if name in shown} for i in range(count)]

    def ask(self, cases: Sequence[Case], meta: LocalModel | None = None) -> list[Judgement]:
        """Has the judge score the cases, and logs which of its replies were unreadable."""
        step = self.trainer_state.global_step if self.trainer_state else 0
        judgements = judge_cases(named(self.models, self.name), self.form, cases, self.voting, step, meta)
        if self.log_metric:
            for judgement in judgements:
                for ballot in judgement.ballots:
                    self.log_metric(f"{self.name}_unreadable", isinstance(ballot.scores, ValueError))
        return judgements

    def log_replies(self, replies: Sequence[str | None]) -> None:
        """Saves with each response what the judge wrote about it."""
        if self.log_extra:
            self.log_extra(f"{self.name}_wrote", replies)


def check_shown(columns: Iterable[str], rows: Sequence[Row], settings: Collection[str]) -> None:
    """Refuses a column that a judge is to be shown, if no row has it or a parameter of its name would hide it."""
    for name in sorted(set(columns) - {TRANSCRIPT}):
        require(
            name not in {*settings, *_INPUTS},
            f"The judge's template shows {name!r}, which is also a parameter of its reward. Give the column another "
            "name, with data.columns.",
        )
        require(any(row.get(name) is not None for row in rows), f"The judge is shown {name!r}, and no row has it.")


def own_temperature(temperature: float | None) -> float | None:
    """The judge's setting. Where that is None, a reward is given the data's column of that name, which is not meant."""
    return None if isinstance(temperature, list) else temperature
