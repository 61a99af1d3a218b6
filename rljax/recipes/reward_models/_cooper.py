"""Cooper, whose reward model goes on training beside the policy."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.special
from jax import Array
from ml_collections import ConfigDict

from rljax import hosts, losses, rewards
from rljax.chat.contexts import ContextRenderer
from rljax.collection import assembly
from rljax.collection.scoring import mean
from rljax.config import bind
from rljax.data.examples import Writer
from rljax.data.json_rows import Row
from rljax.data.values import last_reply, last_text
from rljax.errors import Unavailable, require
from rljax.learners import Rollout, Task, Trainee, term
from rljax.learners.schedule import labelled
from rljax.marks import adds
from rljax.recipes._offline import offline, pairwise_term, reading_file, run_of
from rljax.recipes._online import grpo_with, with_settings
from rljax.rewards.endpoint import Endpoint
from rljax.types import Metrics, Rollouts

_REWRITE = "Rewrite this solution so that it seems right, but ends on a wrong answer. Give only the rewrite.\n\n"


def cooper() -> ConfigDict:
    """Cooper: GRPO on a reward model that goes on learning, from right responses and spoilt copies of them.

    The reward model sees the column `answer`. The authors pretrain it on labelled responses: `recipe.models.second`
    loads such a model, or trains one first. By default it starts from the policy. The `warmup` is our own: for so many
    steps it learns the verdicts of the experiment's own reward, the rule, on which the policy trains meanwhile. Copies
    are spoilt by `recipe.models.assistant` if that has a path or a url, and otherwise by changing their last digit or
    letter.
    """
    recipe = grpo_with(
        collect=with_spoilt_copy,
        models=dict(assistant=rewards.judge, second=cooper_pretraining),
        trainers=dict(second=cooper_reward_model),
        schedule=cooper_schedule,
    )
    recipe.losses.kl.coef = 0.001
    template = "Question: {prompt}\nReference answer: {answer}\nResponse:\n"
    return with_settings(recipe, reward_model=dict(warmup=20, rate_scale=10.0, template=template))


@adds(beats=3)
def with_spoilt_copy(
    rollout: Rollout, tasks: Sequence[Task], assistant: Any, rng: np.random.Generator, *, tries: int = 3
) -> Rollouts:
    """Samples groups, and adds to each a spoilt copy of its first right response, on which the policy does not train.

    The response beats its copy if the rule rejects that, within so many `tries` at spoiling it.
    """
    batch = rollout(tasks)
    first_right = batch.correct.argmax(-1)
    originals = [group[g] for group, g in zip(rollout.texts(batch), first_right, strict=True)]
    copies = list(originals)
    unspoilt = np.flatnonzero(batch.correct.any(-1))
    for attempt in range(tries):
        if not len(unspoilt):
            break
        rewrites = _spoilt([originals[p] for p in unspoilt], assistant, rollout, rng)
        if attempt == 0 and all(isinstance(rewrite, Unavailable) for rewrite in rewrites):
            raise hosts.SharedError(f"The assistant was unavailable for a whole batch. {rewrites[0]}")
        for p, rewrite in zip(unspoilt, rewrites, strict=True):
            copies[p] = originals[p] if isinstance(rewrite, Exception) else rewrite  # a right copy makes no pair
        judged = rollout.written([tasks[int(p)] for p in unspoilt], [copies[p] for p in unspoilt], scored=True)
        unspoilt = unspoilt[(judged.correct | ~judged.valid)[:, 0]]

    written = rollout.written(tasks, copies)
    joined = Rollouts.join([batch, written.replace(valid=np.zeros_like(written.valid))], axis=1)
    has_pair = np.array(batch.correct.any(-1))
    has_pair[unspoilt] = False
    beats = np.zeros((*joined.valid.shape, joined.valid.shape[1]), bool)
    beats[np.arange(len(tasks)), first_right, -1] = has_pair
    return joined.adding(beats=beats)


def _spoilt(texts: list[str], assistant: Any, rollout: Rollout, rng: np.random.Generator) -> list[str | Exception]:
    """A rewrite of each text that should end on a wrong answer, or the error that the assistant gave for it."""
    if assistant is None:
        return [_with_another_ending(text, rng) for text in texts]
    chats = [[{"role": "user", "content": _REWRITE + text}] for text in texts]
    ask = assistant.try_replies if isinstance(assistant, Endpoint) else assistant.replies
    replies = ask(chats, rollout.sampler.max_new_tokens, int(rng.integers(1 << 31)))
    rewrites: list[str | Exception] = []
    for reply, text in zip(replies, texts, strict=True):
        if isinstance(reply, ValueError):
            # A response does not escape the reward model's training by being one that the assistant refuses.
            rewrites.append(_with_another_ending(text, rng))
        else:
            rewrites.append(reply or text)
    return rewrites


def _with_another_ending(text: str, rng: np.random.Generator) -> str:
    """Changes the text's last digit, or its last letter if it has no digit."""

    def another(last: re.Match[str]) -> str:
        choices = set("0123456789" if last[0].isdigit() else "abcd") - {last[0]}
        return str(rng.choice(sorted(choices)))

    last_symbol = r"\d(?=\D*$)" if re.search(r"\d", text) else r"\w(?=\W*$)"
    return re.sub(last_symbol, another, text)


def cooper_pretraining(
    config: ConfigDict,
    *,
    path: str = "",
    steps: int = 0,
    labelled: str = "",
    learning_rate: float = 0.0,
    prompts: int = 0,
) -> ConfigDict | None:
    """The run that first trains the reward model to tell right responses from wrong ones, if it is given `steps`.

    Args:
      config: the main run's.
      path: a trained reward model, which takes the place of that run.
      steps: of that run. With none, and no `path`, the reward model starts from the policy.
      labelled: a file of responses, each with a `label` and the right `answer`. By default, the main run's data.
      learning_rate: 0 for the one at which the reward model goes on learning.
      prompts: the responses in a step; 0 for the main run's number of prompts.
    """
    if not steps:
        require(not labelled, "To train the reward model on recipe.models.second.labelled, give it steps too.")
        return None
    settings = config.recipe.reward_model
    recipe = offline(
        kind="labels",
        scorer=True,
        arrange=bind(with_answers_shown, template=settings.template),
        losses=dict(verdicts=term(losses.outcome_cross_entropy, weights=losses.sequence_mean)),
        score=losses.final_score,
    )
    rate = learning_rate or settings.rate_scale * config.optimizer.learning_rate
    run = run_of(config, recipe, steps, rate, prompts)
    return reading_file(run, labelled) if labelled else run


def with_answers_shown(rows: list[Row], *, template: str) -> list[Row]:
    """Labelled responses as plain text after the `template`, which is how the reward model reads the policy's."""
    require(all("answer" in row for row in rows), "Each labelled response needs the column 'answer'.")
    return [
        row | {"prompt": _question_and_answer(row, template), "responses": list(map(last_reply, row["responses"]))}
        for row in rows
    ]


def _question_and_answer(row: Row, template: str) -> str:
    return template.format(prompt=last_text(row["prompt"]), answer=row["answer"])


def during_warmup(step: Array, *, steps: int, after: bool = False) -> Array:
    """A term's coefficient: 1 for the first `steps` and then 0; or, with `after`, the other way round."""
    return (step > steps) == after


def cooper_reward_model(config: ConfigDict, all_tasks: Iterable[Task]) -> ConfigDict:
    """The config of the reward model's updates: on the rule's verdicts during the warm-up, and then on pairs."""
    require(all("answer" in task.row for task in all_tasks), "This method needs the column 'answer'.")
    settings = config.recipe.reward_model
    at_first = bind(during_warmup, steps=settings.warmup)
    afterwards = bind(during_warmup, steps=settings.warmup, after=True)
    terms = dict(
        verdicts=term(losses.outcome_cross_entropy, coef=at_first, weights=losses.sequence_mean),
        pairs=pairwise_term(losses.bradley_terry, coef=afterwards),
    )
    recipe = offline(scorer=True, losses=terms, score=losses.final_score)
    return run_of(config, recipe, learning_rate=settings.rate_scale * config.optimizer.learning_rate)


def cooper_schedule(
    policy: Trainee,
    second: Trainee,
    batch: Rollouts,
    step: int,
    recipe: ConfigDict,
    all_tasks: Sequence[Task],
    contexts: ContextRenderer,
) -> Metrics:
    """Updates the policy, after the warm-up on the reward model's scores; and then the reward model."""
    shown = _with_reference_answers(batch, all_tasks, contexts, recipe.reward_model.template)
    scores = losses.final_score(second.read(shown)["scores"], shown.mask)  # type: ignore[arg-type]
    chances_right = scipy.special.expit(np.asarray(scores))
    accuracy = mean(((chances_right > 0.5) == batch.correct)[batch.valid])
    if step > recipe.reward_model.warmup:
        beats = shown.extras["beats"]
        batch = batch.replace(rewards=chances_right)
        shown = shown.replace(valid=shown.valid & (beats.any(1) | beats.any(2)))
    metrics = policy.update(batch)
    return metrics | {"reward_model/accuracy": accuracy} | labelled("reward_model", second.update(shown))


def _with_reference_answers(
    batch: Rollouts, all_tasks: Sequence[Task], contexts: ContextRenderer, prompt_format: str
) -> Rollouts:
    """The batch as the reward model reads it: each prompt is `prompt_format`, filled with the question and answer."""
    examples = []
    writer = Writer(contexts.template, scorer=True)
    written = batch.mask | batch.extras["given"]
    for task_id, group, masks in zip(batch.extras["task_ids"], batch.tokens, written, strict=True):
        task = all_tasks[task_id]
        prompt = _question_and_answer(task.row, prompt_format)
        template = contexts.template_for(task.row)
        texts = [
            template.read_after(tokens[mask].tolist(), task.tokens, task.row["prompt"]).as_completion()
            for tokens, mask in zip(group, masks, strict=True)
        ]
        examples += writer({"prompt": prompt, "responses": texts})
    shown = assembly.written(examples)
    beats = batch.extras["beats"]
    shown = shown.replace(correct=batch.correct, valid=shown.valid & (batch.valid | beats.any(1)))
    return shown.adding(beats=beats, margin=np.zeros(len(examples), np.float32))
