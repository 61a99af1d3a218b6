"""A frozen model that is asked about text."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.chat import Template
from rljax.collection import assembly
from rljax.data.examples import Example, Writer
from rljax.data.json_rows import Row
from rljax.data.step_rows import StepWriter
from rljax.data.values import Text, as_chat
from rljax.errors import require
from rljax.models import LanguageModel
from rljax.policies.making import outputs_of
from rljax.sampling import Sampler
from rljax.types import Rollouts

SUMMARIES: dict[str, Any] = {"min": np.min, "product": np.prod, "last": lambda scores: scores[-1]}
_HERE = "\ue000"  # stands for the text of a message, to find where a template puts it


class Loaded(NamedTuple):
    """A model as it comes from a workdir or a checkpoint."""

    model: LanguageModel
    tokenizer: Any
    reference: LanguageModel | None = None  # of an implicit process reward model


@dataclasses.dataclass(frozen=True)
class Reader:
    """What rewards and collectors get for a model of `config.needs`. Each result is NaN for a text that is too long.

    Prompts and completions are text or messages. Responses that follow the same prompt share its computation.
    `rows` give each prompt its `tools` and `chat_template_kwargs`.
    """

    model: LanguageModel
    tokenizer: Any
    mesh: Mesh | None = None
    template_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    turn: Callable[[], Any] = contextlib.nullcontext  # held while it uses the devices
    reference: LanguageModel | None = None  # of an implicit process reward model

    def scores(self, prompts: Sequence[Text], completions: Sequence[Text], rows: Sequence[Row] = ()) -> np.ndarray:
        """[N]: a reward model's score at the last token of each whole text."""
        require(self.model.architecture.labels, "This is a language model, where a reward model is needed.")
        return np.array([x[-1] for x in self._read(self._examples(prompts, completions, rows))], np.float32)

    def logprobs(self, prompts: Sequence[Text], completions: Sequence[Text], rows: Sequence[Row] = ()) -> np.ndarray:
        """[N]: the log-probability of each completion, with its stop token."""
        require(not self.model.architecture.labels, "This is a reward model, where a language model is needed.")
        return np.array([x.sum() for x in self._read(self._examples(prompts, completions, rows))], np.float32)

    def step_scores(
        self, prompts: Sequence[Text], steps: Sequence[Sequence[str]], rows: Sequence[Row] = ()
    ) -> list[np.ndarray]:
        """A process reward model's probability that each solution is sound after each of its steps."""
        reading: Mapping[str, Any] = self.model.architecture.steps
        require(reading, "A process reward model is needed here: one from prm, math_shepherd or implicit_prm.")
        writer = StepWriter.of(Template(self.tokenizer, reading["template_args"], stop_ids=()), reading["separator"])
        prompts = [as_chat(prompt, "user") for prompt in prompts] if reading["chat"] else prompts
        examples = [writer(group)[0] for group in _groups(prompts, steps, rows)]
        scores = scipy.special.expit(self.token_scores(assembly.written(examples)).astype(np.float64))
        return [scores[p, g, ends] for p, example in enumerate(examples) for g, ends in enumerate(example.ends)]

    def solution_scores(
        self, prompts: Sequence[Text], steps: Sequence[Sequence[str]], summary: str = "", rows: Sequence[Row] = ()
    ) -> np.ndarray:
        """[N]: the "min", "product" or "last" of `step_scores`; by default, what suits the way it was trained."""
        found = self.step_scores(prompts, steps, rows)
        return np.array(list(map(SUMMARIES[summary or str(self.model.architecture.steps["summary"])], found)))

    def token_scores(self, batch: Rollouts) -> np.ndarray:
        """[P, G, T]: the score after each token. A language model's is `beta` times its log-ratio so far."""
        if self.model.architecture.labels:
            return self._outputs(self.model, batch)
        require(self.reference is not None, "An implicit process reward model needs its reference. Give its workdir.")
        ratios = self._outputs(self.model, batch) - self._outputs(self.reference, batch)
        return self.model.architecture.steps["beta"] * ratios.cumsum(-1)

    def continuations(
        self, chats: Sequence[Text], options: Sequence[str], role: str = "assistant", per_token: bool = False
    ) -> np.ndarray:
        """[N, options]: the log-probability that each chat goes on with a message of `role` that begins so."""
        require(not self.model.architecture.labels, "This is a reward model, where a language model is needed.")
        vocabulary = self._template.vocabulary
        examples = []
        for chat in chats:
            before = self._template.before_answer(chat) if role == "assistant" else self._up_to_message(chat, role)
            ends = [np.array(vocabulary.after(before, option)) for option in options]
            examples.append(Example(0, {}, np.array(vocabulary.encode(before)), ends, [x >= 0 for x in ends]))
        return np.reshape(
            [x.mean() if per_token else x.sum() for x in self._read(examples)], (len(chats), len(options))
        )

    def choose(self, chats: Sequence[Text], first: str, second: str) -> np.ndarray:
        """[N]: the log-odds that the reply to each chat begins with `first` rather than `second`."""
        return self.continuations(chats, (first, second)) @ [1.0, -1.0]

    def replies(self, chats: Sequence[Text], max_new_tokens: int, seed: int) -> list[str]:
        """A sampled reply to each chat, without its reasoning."""
        template = self._template
        sampler = Sampler(max_new_tokens, stop_ids=template.stop_ids, mesh=self.mesh)
        prompts = list(map(template.encode, chats))
        with self.turn():
            samples = sampler(self.model, prompts, jax.random.key(seed))
        return [template.read_after(*each).answer for each in zip(samples.rows(), prompts, chats, strict=True)]

    @functools.cached_property
    def _template(self) -> Template:
        return Template.of_model(self.tokenizer, self.template_args, self.model.architecture.stop_ids)

    def _up_to_message(self, chat: Text, role: str) -> str:
        return self._template.render([*chat, {"role": role, "content": _HERE}], whole=True).rpartition(_HERE)[0]

    def _examples(self, prompts: Sequence[Text], completions: Sequence[Text], rows: Sequence[Row]) -> list[Example]:
        writer = Writer(self._template, scorer=self.model.architecture.labels > 0)
        examples = []
        for group in _groups(prompts, completions, rows):
            if any(isinstance(x, list) for x in (group["prompt"], *group["responses"])):
                group["prompt"] = as_chat(group["prompt"], "user")
                group["responses"] = [as_chat(x, "assistant") for x in group["responses"]]
            (example,) = writer(group)
            examples.append(example)
        return examples

    def _read(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Each response's outputs, at the tokens of its mask."""
        batch = assembly.written(examples)
        outputs = self._outputs(self.model, batch)
        rows = [(p, g) for p, example in enumerate(examples) for g in range(len(example.responses))]
        return [outputs[at][batch.mask[at]] if batch.valid[at] else np.full(1, np.nan) for at in rows]

    def _outputs(self, model: Any, batch: Rollouts) -> np.ndarray:
        mesh = self.mesh or meshes.single()
        lengths = batch.prompt_mask.sum(-1)[:, None] + (batch.turn_ids >= 0).sum(-1)
        fits = lengths <= model.architecture.max_positions
        with self.turn():
            (outputs,) = outputs_of(model, batch.replace(valid=batch.valid & fits), mesh).values()
        return np.where(fits[..., None], outputs, np.float32("nan"))


def _groups(prompts: Sequence[Text], responses: Sequence[Any], rows: Sequence[Row]) -> Iterator[Row]:
    """A row for each run of responses that are shown after the same text."""
    starts = [
        {"prompt": prompt, "tools": row.get("tools"), "chat_template_kwargs": row.get("chat_template_kwargs")}
        for prompt, row in zip(prompts, rows or [{}] * len(prompts), strict=True)
    ]
    for _, run in itertools.groupby(zip(starts, responses, strict=True), lambda x: json.dumps(x[0], default=str)):
        (start, *_), own = zip(*run, strict=True)
        yield start | {"responses": own}
