"""Rubrics that a model writes: for each row before a run, or for all rows while it goes on."""

import dataclasses
import logging
import re
from collections.abc import Sequence

import numpy as np

from rljax import marks
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.errors import Unavailable, UsageError, require
from rljax.learners import Rollout
from rljax.rewards import Case, Voting, answer_text, judge_cases
from rljax.rewards.judge_forms import RUBRIC, FormLike, form_of
from rljax.rewards.quoting import defused, filled
from rljax.rewards.voting import WritingJudge
from rljax.types import HostData, Rollouts

log = logging.getLogger("rljax")

_END = "End with the rubric between <rubric> and </rubric>."
_CONTRAST = (
    "<conversation>\n{prompt}\n</conversation>\n\n<better>\n{chosen}\n</better>\n\n<worse>\n{rejected}\n</worse>\n\n"
    "Work out what makes the first response better than the second. Then write a rubric for any response to this "
    "conversation: first the hard rules that the request states, and then the principles that it only implies. "
    "The rubric must not mention these two responses. " + _END
)
_REFINE = (
    "A judge scores responses by this rubric.\n\n<rubric>\n{rubric}\n</rubric>\n\n"
    "<conversation>\n{prompt}\n</conversation>\n\n<response>\n{response}\n</response>\n\n<score>{score}</score>\n\n"
    "Say whether that score was deserved, and what the rubric misses or lets a response get away with. Then write a "
    "better one, which suits other conversations too. " + _END
)
_MERGE = "Merge these drafts into one rubric, in which no criterion comes twice.\n\n{drafts}\n\n" + _END
_DRAFT = "<draft>\n{}\n</draft>"


def _written_rubrics(
    writer: WritingJudge, questions: Sequence[str], max_new_tokens: int, seed: int
) -> list[str | Exception]:
    """Returns the rubric with which the reply to each question ends, or why there is none."""
    if not questions:
        return []
    chats = [[{"role": "user", "content": question}] for question in questions]
    rubrics: list[str | Exception] = []
    for (reply,) in writer.write(chats, samples=1, max_new_tokens=max_new_tokens, temperature=0.0, seed=seed):
        if isinstance(reply, Exception):
            rubrics.append(reply)
            continue
        found = re.fullmatch(r".*<rubric>\s*(\S.*?)\s*</rubric>\W*", reply, re.DOTALL)
        rubrics.append(found[1] if found else ValueError(f"The reply does not end with a rubric: {reply[-80:]!r}"))
    return rubrics


def contrastive_rubrics(
    pairs: Sequence[Row],
    writer: WritingJudge,
    judge: WritingJudge | None,
    form: FormLike,
    *,
    template: str = _CONTRAST,
    max_new_tokens: int = 1024,
    seed: int = 0,
) -> list[Row]:
    """Gives each pair a `rubric` that explains its preference, and drops those whose rubric misleads a judge.

    Liu et al. 2025, "OpenRubrics", arXiv:2510.07743, from its description only; the prompt is our own. We chose that
    the judge must prefer the chosen response in both orders. A rubric has seen its pair's label, so these rows are for
    training, and an accuracy on them means nothing. An outage is raised, since it says nothing of a rubric.

    Args:
      pairs: rows with a `prompt`, a `chosen` and a `rejected` response, as `rljax.data.read(path, "pairs")` gives.
      writer: writes the rubrics. Like the judge, it is a `learners.Reader` or an endpoint.
      judge: checks them. With None, all that are readable are kept.
      form: the judge's, which compares responses and shows the {rubric}.
      template: the writer's question, with {prompt}, {chosen} and {rejected}.
      max_new_tokens: the limit on a reply of either model.
      seed: of their random numbers.
    """
    form = form_of(form)
    require(form.compares and "{rubric}" in form.template, "The form must compare responses, and show the {rubric}.")
    cases = [Case(row["prompt"], [answer_text(row["chosen"]), answer_text(row["rejected"])], row) for row in pairs]
    questions = [filled(template, prompt=case.prompt, chosen=case.texts[0], rejected=case.texts[1]) for case in cases]
    rubrics = _written_rubrics(writer, questions, max_new_tokens, seed)
    _raise_outage(rubrics)
    cases = [
        dataclasses.replace(case, columns={**case.columns, RUBRIC: rubric})
        for case, rubric in zip(cases, rubrics, strict=True)
        if isinstance(rubric, str)
    ]
    readable = len(cases)
    if judge is not None:
        judgements = judge_cases(judge, form, cases, Voting(max_new_tokens=max_new_tokens), seed)
        verdicts = [[ballot.scores for ballot in judgement.ballots] for judgement in judgements]
        _raise_outage([scores for both in verdicts for scores in both])
        cases = [case for case, both in zip(cases, verdicts, strict=True) if all(map(_prefers_first, both))]
    log.info(f"Of {len(pairs)} pairs, {readable} got a readable rubric, and {len(cases)} are kept.")
    return [dict(case.columns) for case in cases]


def _prefers_first(scores: np.ndarray | Exception) -> bool:
    return not isinstance(scores, Exception) and scores[0] > scores[1]


def _raise_outage(results: Sequence[object]) -> None:
    for result in results:
        if isinstance(result, Unavailable):
            raise result


@marks.single_turn
def rewriting_rubric(
    rollout: Rollout,
    tasks: Sequence[Task],
    step: int,
    rng: np.random.Generator,
    memory: HostData,
    meta_judge: WritingJudge | None,
    *,
    rubric: str,
    every: int = 20,
    samples: int = 20,
    refine: str = _REFINE,
    merge: str = _MERGE,
    max_new_tokens: int = 2048,
) -> Rollouts:
    """A collector that gives every task the column `rubric`, which the model `needs.meta_judge` keeps rewriting.

    Kim et al. 2025, "Toward Evaluative Thinking: Meta Policy Optimization with Evolving Reward Models",
    arXiv:2504.20157. After `every` so many steps, that model reads each of some random `samples` with its reward, and
    drafts a better rubric. It then merges the drafts. The authors' code takes several turns for each draft, and has
    the judge score each criterion apart; here each is one reply, and the prompts are our own. If no rubric can be
    read, the old one stays, and `rubric/failures` counts that. An evaluation has the form's own rubric.

    `rubric` is the first one. `refine` has {rubric}, {prompt}, {response} and {score}, and `merge` has {drafts}.
    """
    require(every >= 1 and samples >= 1, "recipe.collect.every and recipe.collect.samples must be at least 1.")
    require(
        not any(task.row.get(RUBRIC) for task in tasks),
        "The rows bring rubrics in the column 'rubric', which this method would replace. Remove that column.",
    )
    if meta_judge is None:
        raise UsageError("needs.meta_judge has neither a path nor a url.")
    rubric = str(memory.get(RUBRIC, rubric))
    batch = rollout([dataclasses.replace(task, row=task.row | {RUBRIC: rubric}) for task in tasks])
    if step % every:
        return batch

    texts = rollout.texts(batch)
    questions = [
        filled(
            refine,
            rubric=rubric,
            prompt=tasks[p].row["prompt"],
            response=answer_text(texts[p][g]),
            score=f"{batch.rewards[p, g]:.2f}",
        )
        for p, g in rng.permutation(np.argwhere(batch.valid))[:samples].tolist()
    ]
    seed = int(rng.integers(2**30))
    results = _written_rubrics(meta_judge, questions, max_new_tokens, seed)
    drafts = [_DRAFT.format(defused(draft, _DRAFT + _END)) for draft in results if isinstance(draft, str)]
    if drafts:
        results = _written_rubrics(meta_judge, [merge.format(drafts="\n\n".join(drafts))], max_new_tokens, seed)
    merged = results[0] if results else ValueError("No reply was scored.")
    rollout.counts["rubric/failures"] += isinstance(merged, Exception)
    if isinstance(merged, Exception):
        log.warning(f"The rubric stays as it was after step {step}. {merged}")
    else:
        memory[RUBRIC] = merged
        log.info(f"After step {step}, the rubric is:\n{merged}")
    return batch
