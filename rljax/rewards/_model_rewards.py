"""Rewards that a model computes. `models` are those of `config.needs`, each a `learners.Reader`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rljax import marks
from rljax.chat.replies import without_reasoning
from rljax.data.input_template import InputTemplate
from rljax.data.json_rows import Row
from rljax.data.tasks import naming
from rljax.data.values import Text, as_chat, sequence
from rljax.errors import UsageError, require, unknown
from rljax.rewards._reply_text import answer_text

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

PRINCIPLES = "principles"  # the column that a template shows them from

_Model = TypeVar("_Model")
_Texts = Sequence[Text]


class LocalModel(Protocol):
    """What these rewards ask of a `learners.Reader`. Each result is NaN where the text is too long for the model."""

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of a reward model's outputs, if it has several."""

    @property
    def input_template(self) -> InputTemplate | None:
        """The template that a reward model was trained to read, if it has one."""

    def dimension_scores(self, prompts: _Texts, completions: _Texts, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """The scores [N] of each of those outputs."""

    def scores(self, prompts: _Texts, completions: _Texts, rows: Sequence[Row]) -> np.ndarray:
        """A reward model's score [N] of each completion."""

    def logprobs(self, prompts: _Texts, completions: _Texts, rows: Sequence[Row]) -> np.ndarray:
        """The log-probability [N] of each completion."""

    def continuations(self, chats: _Texts, texts: Sequence[str], /, *, role: str, per_token: bool) -> np.ndarray:
        """The log-probability [N, texts] of each text as the next message of each chat."""


def pretrained(*, path: str = "") -> None:
    """For `config.needs`: the model at `path`, which is a workdir, or a Hugging Face name or folder."""
    raise UsageError("A model of config.needs has no path. Give it a workdir, or a Hugging Face name or folder.")


def named(models: Mapping[str, _Model | None], name: str) -> _Model:
    """Looks up a model of `config.needs`."""
    if name not in models:
        raise unknown("model of config.needs", name, models)
    model = models[name]
    if model is None:
        raise UsageError(f"needs.{name} has neither a path nor a url.")
    return model


def _template_inputs(count: int, tools: Sequence[object] | None, template_args: Sequence[object] | None) -> list[Row]:
    """For each completion, the columns that a chat template is given besides the messages."""
    pairs = zip(tools or [None] * count, template_args or [None] * count, strict=True)
    return [{"tools": row_tools, "chat_template_kwargs": row_args} for row_tools, row_args in pairs]


def _or_too_long(values: np.ndarray) -> list[float | Exception]:
    """Puts an error in place of each NaN, so that the reply counts as failed."""
    too_long = ValueError("the text has more tokens than the model has positions")
    return [too_long if np.isnan(value) else value for value in values.tolist()]


def _rows_for(model: LocalModel, rows: list[Row], columns: Mapping[str, Sequence[object]]) -> list[Row]:
    """The `rows` with those of the batch's `columns` that the model's template reads."""
    template = getattr(model, "input_template", None)  # a stand-in for a model need not have one
    shown = [name for name in template.columns if name in columns] if template else []
    return [row | {name: columns[name][i] for name in shown} for i, row in enumerate(rows)]


def _check_columns(name: str, model: LocalModel, rows: Iterable[Row]) -> None:
    if not model.input_template:
        return
    try:
        for row in rows:
            with naming(row):
                model.input_template.check(row)
    except UsageError as error:
        raise UsageError(f"For needs.{name}: {error}") from error


def _check_one_score(name: str, model: LocalModel) -> None:
    require(
        not model.dimensions,
        f"needs.{name} scores {', '.join(model.dimensions)}, and this reward needs one score. Use "
        "rewards.dimension_reward to weight the dimensions.",
    )


def _check_member(name: str, reader: LocalModel, rows: Iterable[Row], *, names: Sequence[str], **_: object) -> None:
    if name in names:
        _check_one_score(name, reader)
        _check_columns(name, reader, rows)


@marks.checks_models(_check_member)
@marks.shows_prompts_to("names")
def reward_model(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    models: Mapping[str, LocalModel | None],
    tools: Sequence[object] | None = None,
    chat_template_kwargs: Sequence[object] | None = None,
    *,
    names: tuple[str, ...] = ("reward_model",),
    worst: bool = False,
    caution: float = 0.0,
    **columns: Sequence[object],
) -> list[float | Exception]:
    """A reward model's score. One that was trained with a template reads the same columns here, in the same way.

    Several `names` make an ensemble (Coste et al. 2024, arXiv:2310.02743). Its score is the members' mean, or their
    minimum if `worst`, less `caution` times their variance. Members should be centred, or their offsets decide which
    is the worst.
    """
    rows = _template_inputs(len(prompts), tools, chat_template_kwargs)
    members = [named(models, name) for name in names]
    scores = np.stack([member.scores(prompts, completions, _rows_for(member, rows, columns)) for member in members])
    combined = scores.min(0) if worst else scores.mean(0)
    return _or_too_long(combined - caution * scores.var(0))


def _check_weights(*, dimensions: Sequence[str], weights: Sequence[float], **_: object) -> None:
    require(dimensions, "dimension_reward needs the names of one or more `dimensions`.")
    require(
        len(weights) in (0, len(dimensions)),
        f"dimension_reward has {len(dimensions)} dimensions and {len(weights)} weights. Give one for each, or none.",
    )


def _check_dimensions(
    name: str, reader: LocalModel, rows: Iterable[Row], *, model: str, dimensions: Sequence[str], **_: object
) -> None:
    if name != model:
        return
    require(reader.dimensions, f"needs.{name} has no dimensions. For a single score, use rewards.reward_model.")
    for dimension in dimensions:
        if dimension not in reader.dimensions:
            raise unknown(f"dimension of needs.{name}", dimension, reader.dimensions)
    _check_columns(name, reader, rows)


@marks.checked_by(_check_weights)
@marks.checks_models(_check_dimensions)
@marks.shows_prompts_to("model")
def dimension_reward(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    models: Mapping[str, LocalModel | None],
    log_metric: Callable[[str, float], None] | None = None,
    *,
    dimensions: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
    model: str = "reward_model",
    **columns: Sequence[object],
) -> list[float | Exception]:
    """The sum of some `dimensions` of a reward model, each times its weight, which is 1 by default.

    It logs the mean of each. Several such rewards of one model, on the same rows, share one forward pass.
    """
    reader = named(models, model)
    rows = _template_inputs(len(prompts), columns.get("tools"), columns.get("chat_template_kwargs"))
    by_name = reader.dimension_scores(prompts, completions, _rows_for(reader, rows, columns))
    scores = np.stack([by_name[name] for name in dimensions], -1)
    fits = ~np.isnan(scores).any(-1)
    if log_metric and fits.any():
        for name, mean in zip(dimensions, scores[fits].mean(0).tolist(), strict=True):
            log_metric(f"{model}/{name}", mean)
    return _or_too_long(scores @ np.array(weights or [1.0] * len(dimensions)))


def _with_principles(row: Row, principles: Sequence[str]) -> Row:
    """Puts `principles` before the row's own, which are a list or one text."""
    own = row.get(PRINCIPLES) or []
    if isinstance(own, str):
        try:
            own = [] if own == "[]" else sequence(own, PRINCIPLES)  # a list in a table's cell
        except ValueError:
            own = [own]
    return row | {PRINCIPLES: [*principles, *own]}


def _check_principles(name: str, reader: LocalModel, rows: Iterable[Row], *, model: str, always: Sequence[str]) -> None:
    if name != model:
        return
    require(
        reader.input_template and PRINCIPLES in reader.input_template.columns,
        f"needs.{name} was not trained to read {{{PRINCIPLES}}}, as the method salmon trains a reward model to.",
    )
    require(not isinstance(always, str), "For principle_reward, `always` is a tuple of principles, and not one text.")
    _check_one_score(name, reader)
    _check_columns(name, reader, (_with_principles(row, always) for row in rows))


@marks.checks_models(_check_principles)
@marks.shows_prompts_to("model")
def principle_reward(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    models: Mapping[str, LocalModel | None],
    *,
    always: tuple[str, ...] = (),
    model: str = "reward_model",
    **columns: Sequence[object],
) -> list[float | Exception]:
    """The score of a reward model that is shown the principles in `always`, and then any in the column `principles`.

    This is how SALMON steers RL without training its reward model again (Sun et al. 2023, arXiv:2310.05910). Every
    principle is shown for every prompt, and the authors' bonuses for length and language are left to other rewards.
    """
    reader = named(models, model)
    rows = [_with_principles(row, always) for row in _rows_for(reader, [{}] * len(prompts), columns)]
    return _or_too_long(reader.scores(prompts, completions, rows))


@marks.shows_prompts_to("model", "reference")
def implicit_reward(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    models: Mapping[str, LocalModel | None],
    tools: Sequence[object] | None = None,
    chat_template_kwargs: Sequence[object] | None = None,
    *,
    model: str = "dpo",
    reference: str = "dpo_reference",
    beta: float = 0.1,
) -> list[float | Exception]:
    """`beta` times a DPO model's log-ratio to its reference. It compares only responses to the same prompt.

    Rafailov et al. 2023, arXiv:2305.18290.
    """
    rows = _template_inputs(len(prompts), tools, chat_template_kwargs)
    logprobs = named(models, model).logprobs(prompts, completions, rows)
    reference_logprobs = named(models, reference).logprobs(prompts, completions, rows)
    return _or_too_long(beta * (logprobs - reference_logprobs))


@marks.shows_prompts_to("model")
def follow_up_likelihood(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    models: Mapping[str, LocalModel | None],
    *,
    model: str = "judge",
    pleased: tuple[str, ...] = _PLEASED,
    displeased: tuple[str, ...] = _DISPLEASED,
) -> list[float | Exception]:
    """How much likelier a local chat model finds a pleased next message from the user than a displeased one.

    After Zhang et al. 2024, arXiv:2409.13948, from its description only. The follow-ups are our own, and each counts by
    its mean log-probability.
    """
    reader = named(models, model)
    require(hasattr(reader, "continuations"), "Follow-up likelihood needs a local model, not an endpoint.")
    chats = [
        as_chat(prompt, "user") + as_chat(without_reasoning(completion), "assistant")
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    logprobs = reader.continuations(chats, (*pleased, *displeased), role="user", per_token=True)
    return _or_too_long(logprobs[:, : len(pleased)].mean(-1) - logprobs[:, len(pleased) :].mean(-1))


def embedding_similarity(
    completions: Sequence[Text],
    solution: Sequence[Text | None],
    *,
    embed: Callable[[list[str]], ArrayLike],
    background: tuple[str, ...] = (),
    scale: float = 1.0,
) -> list[float | None]:
    """The cosine between a response and the row's `solution`, by `embed(texts) -> [N, D]`; 0 for an empty response.

    With `background` texts, only what exceeds the cosine to their mean counts (Pappone et al. 2025, arXiv:2509.13081).
    """
    responses = list(map(answer_text, completions))
    solutions = list(map(answer_text, solution))
    distinct = list(dict.fromkeys([*responses, *solutions, *background]))
    table = np.asarray(embed(distinct), np.float64)
    row_of = {text: row for row, text in enumerate(distinct)}

    def vectors(texts: Sequence[str]) -> np.ndarray:
        return table[[row_of[text] for text in texts]]

    similarities = _cosine(vectors(responses), vectors(solutions))
    if background:
        similarities = np.maximum(similarities - _cosine(vectors(responses), vectors(background).mean(0)), 0)

    scores: list[float | None] = []
    for response, reference, similarity in zip(responses, solutions, similarities.tolist(), strict=True):
        if not reference:
            scores.append(None)
        elif not response.strip():
            scores.append(0.0)
        else:
            scores.append(scale * similarity)
    return scores


def _cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return (first * second).sum(-1) / np.maximum(norms, 1e-8)
