"""Cooper, whose reward model goes on training beside the policy."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from ml_collections import ConfigDict

from rljax import hosts, losses, rewards
from rljax.chat.contexts import ContextRenderer
from rljax.collection import assembly
from rljax.collection.rollout import mean
from rljax.config import bind
from rljax.data.examples import Writer
from rljax.data.values import last_text
from rljax.errors import Unavailable, require
from rljax.learners import Rollout, Task, Trainee, term
from rljax.learners.schedule import labelled
from rljax.marks import adds
from rljax.recipes._offline import offline, on_pairs, run_of
from rljax.recipes._online import like_grpo, with_settings
from rljax.recipes.reward_models._scorers import final_score, score_lead
from rljax.rewards.endpoint import Endpoint
from rljax.types import Metrics, Rollouts

_REWRITE = "Rewrite this solution so that it seems right, but ends on a wrong answer. Give only the rewrite.\n\n"


def cooper() -> ConfigDict:
    """GRPO on a reward model that sees the column `answer`, and learns from right responses and spoilt copies of them.

    The authors pretrain that model on labelled responses. Here it starts from the policy, and for `warmup` steps learns
    the rule's verdicts while the policy trains on the rule. Copies are spoilt by `recipe.models.assistant` if it has a
    path or a url, and otherwise by changing their last digit or letter.
    """
    recipe = like_grpo(
        collect=with_spoilt_copy,
        models=dict(assistant=rewards.judge),
        trainers=dict(second=cooper_reward_model),
        schedule=cooper_schedule,
    )
    recipe.losses.kl.coef = 0.001
    own = dict(warmup=20, rate_scale=10.0, template="Question: {prompt}\nReference answer: {answer}\nResponse:\n")
    return with_settings(recipe, reward_model=own)


@adds(beats=3)
def with_spoilt_copy(
    rollout: Rollout, tasks: Sequence[Task], assistant: Any, rng: np.random.Generator, *, tries: int = 3
) -> Rollouts:
    """Each group gets one more row, which its first right response beats if the rule rejects it."""
    batch = rollout(tasks)
    first = batch.correct.argmax(-1)
    texts = [group[g] for group, g in zip(rollout.texts(batch), first, strict=True)]
    copies = list(texts)
    waiting = np.flatnonzero(batch.correct.any(-1))
    for attempt in range(tries):
        if len(waiting):
            found = _spoilt([texts[p] for p in waiting], assistant, rollout, rng)
            if attempt == 0 and all(isinstance(x, Unavailable) for x in found):
                raise hosts.SharedError(f"The assistant was unavailable for a whole batch. {found[0]}")
            for p, copy in zip(waiting, found, strict=True):
                copies[p] = texts[p] if isinstance(copy, Exception) else copy  # a right copy makes no pair
            judged = rollout.written([tasks[int(p)] for p in waiting], [copies[p] for p in waiting], scored=True)
            waiting = waiting[(judged.correct | ~judged.valid)[:, 0]]
    spoilt = rollout.written(tasks, copies)
    joined = Rollouts.join([batch, spoilt.replace(valid=spoilt.valid & False)], axis=1)
    beats = np.zeros((*joined.valid.shape, joined.valid.shape[1]), bool)
    beats[np.arange(len(tasks)), first, -1] = batch.correct.any(-1) & ~np.isin(np.arange(len(tasks)), waiting)
    return joined.adding(beats=beats)


def _spoilt(texts: list[str], assistant: Any, rollout: Rollout, rng: np.random.Generator) -> list[str | Exception]:
    if assistant is None:
        return [_with_another_ending(text, rng) for text in texts]
    chats = [[{"role": "user", "content": _REWRITE + text}] for text in texts]
    ask = assistant.try_replies if isinstance(assistant, Endpoint) else assistant.replies
    found = ask(chats, rollout.sampler.max_new_tokens, int(rng.integers(1 << 31)))
    # A response does not escape the reward model's training by being one that the assistant refuses.
    return [
        _with_another_ending(text, rng) if isinstance(reply, ValueError) else reply or text
        for reply, text in zip(found, texts, strict=True)
    ]


def _with_another_ending(text: str, rng: np.random.Generator) -> str:
    def other(last: re.Match[str]) -> str:
        return str(rng.choice(sorted(set("0123456789" if last[0].isdigit() else "abcd") - {last[0]})))

    return re.sub(r"\d(?=\D*$)" if re.search(r"\d", text) else r"\w(?=\W*$)", other, text)


def verdict_loss(scores: Array, mask: Array, correct: Array) -> Array:
    return jax.nn.softplus(jnp.where(correct, -1, 1) * final_score(scores, mask))


def during_warmup(step: Array, *, steps: int, after: bool = False) -> Array:
    return (step > steps) == after


def cooper_reward_model(config: ConfigDict, all_tasks: Iterable[Task]) -> ConfigDict:
    """The config of the reward model's updates: on the rule's verdicts during the warm-up, and then on pairs."""
    require(all("answer" in task.row for task in all_tasks), "This method needs the column 'answer'.")
    settings = config.recipe.reward_model
    terms = dict(
        verdicts=term(verdict_loss, coef=bind(during_warmup, steps=settings.warmup), weights=losses.sequence_mean),
        pairs=on_pairs(score_lead, coef=bind(during_warmup, steps=settings.warmup, after=True)),
    )
    recipe = offline(scorer=True, losses=terms, score=final_score)
    return run_of(config, recipe, 0, settings.rate_scale * config.optimizer.learning_rate, 0)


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
    scores = final_score(second.read(shown)["scores"], shown.mask)  # type: ignore[arg-type]
    beliefs = scipy.special.expit(np.asarray(scores))
    accuracy = mean(((beliefs > 0.5) == batch.correct)[batch.valid])
    if step > recipe.reward_model.warmup:
        beats = shown.extras["beats"]
        batch = batch.replace(rewards=beliefs)
        shown = shown.replace(valid=shown.valid & (beats.any(1) | beats.any(2)))
    metrics = policy.update(batch)
    return metrics | {"reward_model/accuracy": accuracy} | labelled("reward_model", second.update(shown))


def _with_reference_answers(
    batch: Rollouts, all_tasks: Sequence[Task], contexts: ContextRenderer, prompt_format: str
) -> Rollouts:
    """The batch as the reward model reads it."""
    examples = []
    writer = Writer(contexts.template, scorer=True)
    written = batch.mask | batch.extras["given"]
    for task_id, group, masks in zip(batch.extras["task_ids"], batch.tokens, written, strict=True):
        task = all_tasks[task_id]
        prompt = prompt_format.format(prompt=last_text(task.row["prompt"]), answer=task.row["answer"])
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
