"""Asking a frozen model about text: its scores, its log-probabilities and its replies."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import scipy.special
from jax.sharding import Mesh

from rljax import images
from rljax import mesh as meshes
from rljax.chat import Reply, Template
from rljax.collection import assembly
from rljax.data.examples import Example, Writer
from rljax.data.input_template import InputTemplate
from rljax.data.json_rows import Row
from rljax.data.step_rows import StepWriter
from rljax.data.values import Text, as_chat
from rljax.errors import UsageError, require
from rljax.models import LanguageModel
from rljax.policies.making import outputs_of
from rljax.rewards.failures import CannotSee
from rljax.sampling import Sampler, Samples
from rljax.types import Rollouts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The ways to make one score of a solution from the log-odds after each of its steps. Each lies from 0 to 1.
SUMMARIES: dict[str, Callable[[np.ndarray], float]] = {
    "min": lambda logits: scipy.special.expit(logits.min()),
    "product": lambda logits: scipy.special.expit(logits).prod(),
    "last": lambda logits: scipy.special.expit(logits[-1]),
    "least_gain": lambda logits: scipy.special.expit(np.diff(logits, prepend=0.0).min()),
}
_PLACEHOLDER = "\ue000"  # stands for the text of a message, to find where a template puts it


class Loaded(NamedTuple):
    """A model as it comes from a workdir or a checkpoint."""

    model: LanguageModel
    tokenizer: "PreTrainedTokenizerBase"
    reference: LanguageModel | None = None  # of an implicit process reward model


@dataclasses.dataclass(frozen=True)
class Reader:
    """A frozen model that scores or writes text. Rewards and collectors get each model of `config.needs` as a `Reader`.

    Prompts and completions are strings or lists of messages, and may have images. A prompt with several completions is
    computed once. `rows` give each prompt its `tools` and `chat_template_kwargs`. A text that is too long for the model
    gets NaN.
    """

    model: LanguageModel
    tokenizer: "PreTrainedTokenizerBase"
    mesh: Mesh | None = None
    template_args: Mapping[str, object] = dataclasses.field(default_factory=dict)
    # Held while the devices work.
    device_lock: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    reference: LanguageModel | None = None  # of an implicit process reward model

    def scores(self, prompts: Sequence[Text], completions: Sequence[Text], rows: Sequence[Row] = ()) -> np.ndarray:
        """Returns a reward model's score of each prompt with its completion, [N]. It is read at the last token.

        If the model has an `input_template`, the `rows` must have its columns.
        """
        require(self.model.architecture.labels, "This is a language model, where a reward model is needed.")
        require(
            not self.dimensions,
            f"This reward model scores {', '.join(self.dimensions)}, and one score is needed. Use "
            "rewards.dimension_reward to combine the dimensions.",
        )
        by_token = self._read(self._examples(prompts, completions, rows))
        return np.array([scores[-1] for scores in by_token], np.float32)

    def dimension_scores(
        self, prompts: Sequence[Text], completions: Sequence[Text], rows: Sequence[Row] = ()
    ) -> dict[str, np.ndarray]:
        """As `scores`, for a reward model with several outputs. Returns the scores [N] of each, by its name."""
        require(
            self.dimensions,
            "dimension_scores needs a reward model with several dimensions, which the method multi_attribute trains.",
        )
        examples = self._examples(prompts, completions, rows)
        # Each dimension may be a reward of its own, so the next call is likely to be for the same texts.
        texts = tuple((each.tokens.tobytes(), *(ids.tobytes() for ids in each.responses)) for each in examples)
        scores = self._last_scored.get(texts)
        if scores is None:
            scores = np.empty((len(prompts), len(self.dimensions)), np.float32)
            for row, by_token in zip(scores, self._read(examples), strict=True):
                row[:] = by_token[-1]
            self._last_scored.clear()
            self._last_scored[texts] = scores
        return dict(zip(self.dimensions, scores.T.copy(), strict=True))

    @functools.cached_property
    def _last_scored(self) -> dict[object, np.ndarray]:
        return {}

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of a reward model's outputs, if it has several."""
        return self.model.architecture.dimensions

    @functools.cached_property
    def input_template(self) -> InputTemplate | None:
        """The template that a reward model was trained to read, if it has one."""
        text = self.model.architecture.input_template
        return InputTemplate(text) if text else None

    def logprobs(self, prompts: Sequence[Text], completions: Sequence[Text], rows: Sequence[Row] = ()) -> np.ndarray:
        """Returns the log-probability of each completion, with its stop token, [N]."""
        require(not self.model.architecture.labels, "This is a reward model, where a language model is needed.")
        by_token = self._read(self._examples(prompts, completions, rows))
        return np.array([logprobs.sum() for logprobs in by_token], np.float32)

    def step_scores(
        self, prompts: Sequence[Text], steps: Sequence[Sequence[str]], rows: Sequence[Row] = ()
    ) -> list[np.ndarray]:
        """Returns, after each step of each solution, a process reward model's probability that it is correct so far."""
        return list(map(scipy.special.expit, self._step_logits(prompts, steps, rows)))

    def _step_logits(
        self, prompts: Sequence[Text], steps: Sequence[Sequence[str]], rows: Sequence[Row]
    ) -> list[np.ndarray]:
        as_trained: Mapping[str, Any] = self.model.architecture.steps
        require(as_trained, "A process reward model is needed here: one from prm, math_shepherd or implicit_prm.")
        self._require_sight(prompts)
        template = Template(
            self.tokenizer, as_trained["template_args"], stop_ids=(), vision=self.model.architecture.vision
        )
        writer = StepWriter.of(template, as_trained["separator"])
        if as_trained["chat"]:
            prompts = [as_chat(prompt, "user") for prompt in prompts]
        examples = [writer(group)[0] for group in _groups(prompts, steps, rows)]
        logits = self.token_scores(assembly.written(examples)).astype(np.float64)
        return [logits[p, g, ends] for p, example in enumerate(examples) for g, ends in enumerate(example.ends)]

    def solution_scores(
        self, prompts: Sequence[Text], steps: Sequence[Sequence[str]], summary: str = "", rows: Sequence[Row] = ()
    ) -> np.ndarray:
        """Returns one score for each solution, [N], from its `step_scores`.

        `summary` is "min", "product", "last" or "least_gain". "least_gain" is the sigmoid of the smallest increase that
        any step makes to the log-odds, which start at 0. The default is the summary that the model was trained for.
        """
        by_step = self._step_logits(prompts, steps, rows)
        summarise = SUMMARIES[summary or str(self.model.architecture.steps["summary"])]
        return np.array([summarise(logits) for logits in by_step])

    def token_scores(self, batch: Rollouts) -> np.ndarray:
        """Returns the score after each token, [P, G, T].

        For an implicit process reward model, the score is `beta` times the log-ratio to its reference so far.
        """
        if self.model.architecture.labels:
            return self._outputs(self.model, batch)
        if self.reference is None:
            raise UsageError(
                "An implicit process reward model needs its reference model, which only its workdir has. Give the "
                "workdir as the path."
            )
        ratios = self._outputs(self.model, batch) - self._outputs(self.reference, batch)
        return self.model.architecture.steps["beta"] * ratios.cumsum(-1)

    def continuations(
        self, chats: Sequence[Text], options: Sequence[str], role: str = "assistant", per_token: bool = False
    ) -> np.ndarray:
        """Returns the log-probability that each chat's next message, from `role`, begins with each option.

        The result is [N, options]. With `per_token`, it is the mean over an option's tokens, and not their sum.
        """
        require(not self.model.architecture.labels, "This is a reward model, where a language model is needed.")
        self._require_sight(chats)
        vocabulary = self._template.vocabulary
        examples = []
        for chat in chats:
            before = self._template.before_answer(chat) if role == "assistant" else self._up_to_message(chat, role)
            responses = [np.array(vocabulary.after(before, option)) for option in options]
            masks = [np.ones(len(response), bool) for response in responses]
            examples.append(Example(0, {}, np.array(vocabulary.encode(before)), responses, masks))
        totals = [logprobs.mean() if per_token else logprobs.sum() for logprobs in self._read(examples)]
        return np.reshape(totals, (len(chats), len(options)))

    def choose(self, chats: Sequence[Text], first: str, second: str) -> np.ndarray:
        """Returns the log-odds that the reply to each chat begins with `first` rather than `second`, [N]."""
        chats = list(map(self._template.vocabulary.harmless_prompt, chats))
        return self.continuations(chats, (first, second)) @ [1.0, -1.0]

    def replies(self, chats: Sequence[Text], max_new_tokens: int, seed: int) -> list[str]:
        """Samples a reply to each chat, and returns its text without any reasoning."""
        return [reply.answer for reply in self.sample_replies(chats, max_new_tokens, seed)]

    def sample_replies(self, chats: Sequence[Text], max_new_tokens: int, seed: int) -> list[Reply]:
        """Internal: samples a reply to each chat, and returns it parsed."""
        self._require_sight(chats)
        template = self._template
        sampler = Sampler(max_new_tokens, stop_ids=template.stop_ids, mesh=self.mesh)
        prompts = list(map(template.encode, chats))
        with self.device_lock():
            samples = sampler(self.model, prompts, jax.random.key(seed))
        return [
            template.read_after(tokens, prompt, chat)
            for tokens, prompt, chat in zip(samples.rows(), prompts, chats, strict=True)
        ]

    def write(
        self, chats: Sequence[Text], *, samples: int = 1, max_new_tokens: int, temperature: float = 1.0, seed: int
    ) -> list[list[str | Exception]]:
        """Samples `samples` replies to each chat, and returns their texts without any reasoning.

        Special tokens in a chat are read as plain text. If a reply was truncated, or its chat is too long for the
        model, the result has a ValueError in its place.
        """
        self._require_sight(chats)
        template = self._template

        def sample(prompts: list[list[int]]) -> Samples:
            sampler = Sampler(max_new_tokens, temperature, stop_ids=template.stop_ids, mesh=self.mesh)
            with self.device_lock():
                return sampler(self.model, prompts, jax.random.key(seed), samples)

        return written_replies(chats, template, sample, samples, max_new_tokens, self.model.architecture.max_positions)

    @functools.cached_property
    def _template(self) -> Template:
        return Template.of_model(
            self.tokenizer, self.template_args, self.model.architecture.stop_ids, self.model.architecture.vision
        )

    def _require_sight(self, texts: Sequence[Text]) -> None:
        if not self.model.architecture.vision and images.within(list(texts)):
            raise CannotSee(
                "A judge or a reward model that cannot see images was given one. Use a vision-language model, or "
                "remove the images from the text with rljax.images.without_images."
            )

    def _up_to_message(self, chat: Text, role: str) -> str:
        """Renders a chat up to where the text of one more message, from `role`, would begin."""
        text = self._template.render([*chat, {"role": role, "content": _PLACEHOLDER}], whole=True)
        return text.rpartition(_PLACEHOLDER)[0]

    def _examples(self, prompts: Sequence[Text], completions: Sequence[Text], rows: Sequence[Row]) -> list[Example]:
        self._require_sight([*prompts, *completions])
        writer = Writer(self._template, self.model.architecture.labels > 0, self.input_template)
        columns = self.input_template.columns if self.input_template else ()
        examples = []
        for group in _groups(prompts, completions, rows, columns):
            self._require_sight([group[name] for name in columns])
            if any(isinstance(text, list) for text in (group["prompt"], *group["responses"])):
                group["prompt"] = as_chat(group["prompt"], "user")
                group["responses"] = [as_chat(text, "assistant") for text in group["responses"]]
            (example,) = writer(group)
            examples.append(example)
        return examples

    def _read(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Returns the model's outputs at the masked tokens of each response, or a lone NaN if it has none."""
        batch = assembly.written(examples)
        outputs = self._outputs(self.model, batch)
        rows = [(p, g) for p, example in enumerate(examples) for g in range(len(example.responses))]
        return [outputs[at][batch.mask[at]] if batch.valid[at] else np.full(1, np.nan) for at in rows]

    def _outputs(self, model: LanguageModel, batch: Rollouts) -> np.ndarray:
        """[P, G, T]: a reward model's scores or a language model's log-probabilities; NaN in a row that is too long."""
        mesh = self.mesh or meshes.single()
        lengths = batch.prompt_mask.sum(-1)[:, None] + (batch.turn_ids >= 0).sum(-1)
        fits = lengths <= model.architecture.max_positions
        with self.device_lock():
            (outputs,) = outputs_of(model, batch.replace(valid=batch.valid & fits), mesh).values()
        return np.where(np.expand_dims(fits, tuple(range(2, outputs.ndim))), outputs, np.float32("nan"))


def written_replies(
    chats: Sequence[Text],
    template: Template,
    sample: Callable[[list[list[int]]], Samples],
    samples: int,
    max_new_tokens: int,
    positions: int,
) -> list[list[str | Exception]]:
    """Implements `Reader.write`. `sample(prompts)` draws the groups, from a model with so many `positions`."""
    chats = list(map(template.vocabulary.harmless_prompt, chats))
    prompts = list(map(template.encode, chats))
    too_long = ValueError(f"The text and {max_new_tokens} new tokens exceed the model's {positions} positions.")
    replies: list[list[str | Exception]] = [[too_long] * samples for _ in chats]
    fitting = [i for i, prompt in enumerate(prompts) if len(prompt) + max_new_tokens <= positions]
    if not fitting:
        return replies
    sampled = sample([prompts[i] for i in fitting])
    for ((row, column), finished), tokens in zip(np.ndenumerate(sampled.finished), sampled.rows(), strict=True):
        i = fitting[row]
        reply = template.read_after(tokens, prompts[i], chats[i])
        cut_off = f"The model was cut off after {max_new_tokens} tokens (max_new_tokens), at {reply.text[-80:]!r}"
        replies[i][column] = reply.answer if finished else ValueError(cut_off)
    return replies


def _groups(
    prompts: Sequence[Text],
    responses: Sequence[Text] | Sequence[Sequence[str]],
    rows: Sequence[Row],
    columns: Sequence[str] = (),
) -> Iterator[Row]:
    """Yields a data row for each run of responses that share a prompt, tools, template settings and `columns`."""
    starts = [
        {"prompt": prompt} | {name: row.get(name) for name in ("tools", "chat_template_kwargs", *columns)}
        for prompt, row in zip(prompts, rows or [{}] * len(prompts), strict=True)
    ]
    pairs = zip(starts, responses, strict=True)
    for _, run in itertools.groupby(pairs, lambda pair: json.dumps(pair[0], default=str)):
        same_starts, group = zip(*run, strict=True)
        yield same_starts[0] | {"responses": group}
