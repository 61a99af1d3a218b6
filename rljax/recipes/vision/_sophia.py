"""SOPHIA, which teaches a model that sees to reason, from a text model that reads its descriptions of the images."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, images, losses, rewards
from rljax.errors import require
from rljax.learners import Reader, Rollout, Task, term
from rljax.marks import adds, reads_correct, single_turn
from rljax.models import LanguageModel
from rljax.recipes._online import online
from rljax.rewards.endpoint import Chats
from rljax.types import Rollouts

log = logging.getLogger("rljax")

_DESCRIBE = "Describe all that the image shows, with every number, label and position."
_ASK = (
    "An image shows this:\n\n{description}\n\n{question}\n\n"
    "Write out your reasoning and then your answer, as if you saw the image yourself."
)


class Reasoner(Protocol):
    """A local model (a `learners.Reader`), an endpoint, or a program that stands in for one."""

    def replies(self, chats: Chats, max_new_tokens: int, seed: int) -> Sequence[str | None]:
        """A reply to each chat; None where there is none."""


def sophia() -> ConfigDict:
    """SOPHIA: imitates a text model's shortest right reasoning from one of the policy's good descriptions of the image.

    It follows descriptions of the paper only, and its thresholds and group sizes are recalled. The importance ratio is
    taken as 1, so the loss is the negative log-likelihood. The paper collects all its data before it trains. Here each
    step collects its own, and the describer is a copy of the policy that is refreshed every `recipe.delay` steps. The
    paper's warm-up on descriptions is left to an earlier phase.

    The text model is `recipe.models.reasoner`, with a `path` or a `url`. Of an endpoint's reply, only the part outside
    any hidden reasoning is imitated. With neither, the describer reasons from its own text, which the paper does not
    do.
    """
    return online(
        collect=reasoned_from_descriptions,
        derive=dict(valid=advantages.filter_shortest_well_described),
        losses=dict(policy=term(losses.negative_log_likelihood, rowwise=True)),
        models=dict(reasoner=rewards.judge),
        delay=100,
    )


@single_turn
@reads_correct
@adds(description_rewards=2)
def reasoned_from_descriptions(
    rollout: Rollout,
    tasks: Sequence[Task],
    delayed: LanguageModel,
    reasoner: Reasoner | None,
    rng: np.random.Generator,
    step: int,
    *,
    reasonings: int = 8,
    describe: str = _DESCRIBE,
    ask: str = _ASK,
) -> Rollouts:
    """Makes groups of `reasonings` replies of the reasoner to each of `rollout.group_size` descriptions.

    It adds `description_rewards` [P, G]: the share of right replies among those from the same description. The policy
    describes after the images and `describe`, without the question. `ask` is the reasoner's message.
    """
    require(reasonings >= 1, f"recipe.collect.reasonings must be at least 1, not {reasonings}.")
    require(
        "{description}" in ask and "{question}" in ask,
        "recipe.collect.ask must have {description} and {question}, where those go.",
    )
    if reasoner is None:
        if step == 1:
            log.warning("recipe.models.reasoner has no path and no url, so the policy reasons from its own text.")
        reasoner = Reader(delayed, rollout.sampler.tokenizer, rollout.sampler.mesh, device_lock=rollout.device_lock)
    chats = []
    for task, descriptions in zip(tasks, _descriptions(rollout, tasks, delayed, describe), strict=True):
        question = images.without_images(_text_of(task))
        for description in descriptions:
            pieces = [piece.replace("{question}", question) for piece in ask.split("{description}")]
            chats += [[{"role": "user", "content": description.join(pieces)}]] * reasonings
    replies = _whole_replies(reasoner, chats, rollout.sampler.max_new_tokens, seed=int(rng.integers(2**31)))
    batch = _in_groups(rollout, tasks, replies)

    by_description = (len(tasks), -1, reasonings)
    right = (batch.correct & batch.valid).reshape(by_description).sum(-1)
    shares = right / np.maximum(batch.valid.reshape(by_description).sum(-1), 1)
    return batch.adding(description_rewards=np.repeat(shares, reasonings, -1).astype(np.float32))


def _text_of(task: Task) -> str:
    prompt = task.row["prompt"]
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(message["content"] for message in prompt)


def _descriptions(rollout: Rollout, tasks: Sequence[Task], describer: LanguageModel, describe: str) -> list[list[str]]:
    """A group of descriptions of each task's images."""
    requests = []
    for task in tasks:
        tags = "".join(images.as_text(image, lasting=False) for image in images.in_text(_text_of(task)))
        require(tags, f"SOPHIA needs an image in every training prompt, and task {task.id} has none.")
        prompt = tags if isinstance(task.row["prompt"], str) else [{"role": "user", "content": tags}]
        requests.append(rollout.reworded(Task(task.id, task.row | {"prompt": prompt}, task.tokens), describe))
    sampled = iter(rollout.sample([request.tokens for request in requests], model=describer).rows())
    return [
        [rollout.read(request.row, request.tokens, next(sampled)).answer for _ in range(rollout.group_size)]
        for request in requests
    ]


def _whole_replies(reasoner: Reasoner, chats: Chats, max_new_tokens: int, seed: int) -> Sequence[str | None]:
    """A local model's `replies` would leave out its reasoning, which is what the policy is to learn."""
    if not isinstance(reasoner, Reader):
        return reasoner.replies(chats, max_new_tokens, seed)
    return [reply.text for reply in reasoner.sample_replies(chats, max_new_tokens, seed)]


def _in_groups(rollout: Rollout, tasks: Sequence[Task], replies: Sequence[str | None]) -> Rollouts:
    """Scores equally many replies to each task, all in one call of the rewards. A missing one is not valid."""
    size = len(replies) // len(tasks)
    repeated = [task for task in tasks for _ in range(size)]
    rows = rollout.written(repeated, [reply or "" for reply in replies], scored=True)
    valid = rows.valid & np.array([[reply is not None] for reply in replies])
    # The loss, and the log's rewards and lengths, are those of the tokens in `mask`.
    rows = rows.replace(valid=valid, mask=rows.extras["given"])
    return Rollouts.join([rows.take(slice(place, None, size)) for place in range(size)], axis=1)
