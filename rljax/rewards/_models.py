"""Rewards that a model computes. `models` are those of `config.needs`, each a `learners.Reader`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rljax.chat.replies import without_reasoning
from rljax.data.values import as_chat
from rljax.errors import UsageError, require, unknown
from rljax.rewards._text import answer_text

# For understanding, helpfulness and following instructions: what a pleased user says next, and a displeased one.
_PLEASED = (
    "That is just what I meant.", "Yes, you understood my question.",
    "Thank you, that helps a lot.", "Great, that solves my problem.",
    "You did exactly what I asked.", "Perfect, that has everything I wanted.",
)  # fmt: skip
_DISPLEASED = (
    "That is not what I meant.", "No, you misunderstood my question.",
    "That does not help at all.", "That is wrong, and my problem remains.",
    "You did not do what I asked.", "You left out what I wanted.",
)  # fmt: skip


def pretrained(*, path: str = "") -> None:
    """For `config.needs`: the model at `path`, which is a workdir, or a Hugging Face name or folder."""
    raise UsageError("A model of config.needs has no path. Give it a workdir, or a Hugging Face name or folder.")


def named(models: Mapping[str, Any], name: str) -> Any:
    if name not in models:
        raise unknown("model of config.needs", name, models)
    require(models[name] is not None, f"needs.{name} has neither a path nor a url.")
    return models[name]


def _rows(count: int, tools: Sequence[Any] | None, args: Sequence[Any] | None) -> list[dict[str, Any]]:
    """What else of their rows a chat template is given."""
    each = zip(tools or [None] * count, args or [None] * count, strict=True)
    return [{"tools": own_tools, "chat_template_kwargs": own_args} for own_tools, own_args in each]


def _or_too_long(values: np.ndarray) -> list[Any]:
    too_long = ValueError("the text has more tokens than the model has positions")
    return [too_long if np.isnan(value) else value for value in values.tolist()]


def reward_model(
    prompts: list[Any],
    completions: list[Any],
    models: Mapping[str, Any],
    tools: list[Any] | None = None,
    chat_template_kwargs: list[Any] | None = None,
    *,
    names: tuple[str, ...] = ("reward_model",),
    worst: bool = False,
    caution: float = 0.0,
) -> list[float | None]:
    """A reward model's score. Of an ensemble, the mean or the `worst`, less `caution` times the members' variance.

    Coste et al. 2024, arXiv:2310.02743. Members should be centred, or their offsets decide which is the worst.
    """
    rows = _rows(len(prompts), tools, chat_template_kwargs)
    scores = np.stack([named(models, name).scores(prompts, completions, rows) for name in names])
    return _or_too_long((scores.min(0) if worst else scores.mean(0)) - caution * scores.var(0))


def implicit_reward(
    prompts: list[Any],
    completions: list[Any],
    models: Mapping[str, Any],
    tools: list[Any] | None = None,
    chat_template_kwargs: list[Any] | None = None,
    *,
    model: str = "dpo",
    reference: str = "dpo_reference",
    beta: float = 0.1,
) -> list[float | None]:
    """`beta` times a DPO model's log-ratio to its reference. It compares only responses to the same prompt.

    Rafailov et al. 2023, arXiv:2305.18290.
    """
    rows = _rows(len(prompts), tools, chat_template_kwargs)
    trained, start = (named(models, name).logprobs(prompts, completions, rows) for name in (model, reference))
    return _or_too_long(beta * (trained - start))


def follow_up_likelihood(
    prompts: list[Any],
    completions: list[Any],
    models: Mapping[str, Any],
    *,
    model: str = "judge",
    pleased: tuple[str, ...] = _PLEASED,
    displeased: tuple[str, ...] = _DISPLEASED,
) -> list[float | None]:
    """How much likelier a local chat model finds a pleased next message from the user than a displeased one.

    After Zhang et al. 2024, arXiv:2409.13948, from its description only. The follow-ups are our own, and each counts by
    its mean log-probability.
    """
    reader = named(models, model)
    require(hasattr(reader, "continuations"), "Follow-up likelihood needs a local model, not an endpoint.")
    answers = map(without_reasoning, completions)
    chats = [as_chat(prompt, "user") + as_chat(x, "assistant") for prompt, x in zip(prompts, answers, strict=True)]
    found = reader.continuations(chats, (*pleased, *displeased), role="user", per_token=True)
    return _or_too_long(found[:, : len(pleased)].mean(-1) - found[:, len(pleased) :].mean(-1))


def embedding_similarity(
    completions: list[Any],
    solution: list[Any],
    *,
    embed: Callable[[list[str]], Any],
    background: tuple[str, ...] = (),
    scale: float = 1.0,
) -> list[float | None]:
    """The cosine between a response and the row's `solution`, by `embed(texts) -> [N, D]`; 0 for an empty response.

    With `background` texts, only what exceeds the cosine to their mean counts (Pappone et al. 2025, arXiv:2509.13081).
    """
    texts = list(map(answer_text, completions))
    golds = list(map(answer_text, solution))
    places = {text: i for i, text in enumerate(dict.fromkeys([*texts, *golds, *background]))}
    table = np.asarray(embed(list(places)), np.float64)
    own, gold, others = (table[[places[text] for text in part]] for part in (texts, golds, background))

    def cosine(other: np.ndarray) -> np.ndarray:
        return (own * other).sum(-1) / np.maximum(np.linalg.norm(own, axis=-1) * np.linalg.norm(other, axis=-1), 1e-8)

    values = scale * (np.maximum(cosine(gold) - cosine(others.mean(0)), 0) if background else cosine(gold))
    return [
        (x if text.strip() else 0.0) if g else None for x, text, g in zip(values.tolist(), texts, golds, strict=True)
    ]
