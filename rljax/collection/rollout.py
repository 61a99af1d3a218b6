"""Sampling responses to tasks and scoring them."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import numpy as np

from rljax.chat import Reply
from rljax.chat.contexts import Context, ContextRenderer
from rljax.chat.replies import ReplyText
from rljax.chat.template import FOLLOWS
from rljax.collection import transcripts
from rljax.collection.assembly import assemble, prompt_arrays, with_prefixes
from rljax.collection.carrying import Carrier, Lookout, Request
from rljax.collection.scoring import Columns, Scoring, mean
from rljax.config import Stage, bind
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.models import LanguageModel
from rljax.policies.heads import READOUT_INPUTS
from rljax.policies.making import outputs_of
from rljax.rewards.failures import Failure
from rljax.rewards.grading import Grades
from rljax.sampling import Boundaries, Guided, Sampler, Samples
from rljax.types import Metrics, Rollouts


@dataclasses.dataclass(kw_only=True)
class Rollout(Scoring):
    """Samples and scores responses for a collector: `rollout(tasks)` returns a scored batch.

    Each step gets a new `Rollout`, which also gathers the counts, timings and transcripts for that step's log.
    """

    model: LanguageModel
    sampler: Sampler
    device_lock: Callable[[], contextlib.AbstractContextManager[None]]  # internal: held while the devices sample
    reworded: Callable[[Task, str], Task]  # the task with more text at the end of the user's message
    budget: int  # internal: the tokens in a lane's micro-batch, for `logprobs` and `readout`
    contexts: ContextRenderer  # renders what the model reads before each of its replies
    boundaries: Boundaries  # where the steps of a solution end
    rows: dict[int, Row] = dataclasses.field(default_factory=dict)  # internal: of the tasks scored, by their ids
    readouts: dict[Hashable, Stage] = dataclasses.field(default_factory=dict)  # internal: so each compiles once
    carrier: Carrier | Lookout | None = None  # internal: it serves the first call, under `rollout.carry_over`

    def __call__(
        self,
        tasks: Sequence[Task],
        group_size: int | None = None,
        temperature: float | None = None,
        prefix: Sequence[Sequence[int]] | None = None,
        model: LanguageModel | Guided | None = None,
    ) -> Rollouts:
        """Samples a group of responses to each task, scores them with the run's rewards, and returns their batch.

        Args:
          tasks: at least one task.
          group_size: by default `rollout.group_size` of the config.
          temperature: by default the run's. Responses at another temperature can be baselines, but should not be
            trained on.
          prefix: for each task, token ids that its responses begin with. The rewards see them as part of the response.
            The batch marks them as `given`, and leaves them out of `mask`.
          model: the model to sample from; by default the policy.
        """
        room = self.model.architecture.max_positions - self.sampler.max_new_tokens
        prefixes = []
        for task, ids in zip(tasks, prefix or [[]] * len(tasks), strict=True):
            prefixes.append(list(ids)[: room - len(task.tokens)])
        prompts = [[*task.tokens, *ids] for task, ids in zip(tasks, prefixes, strict=True)]
        samples = self.sample(prompts, group_size, temperature, model)
        if prefix:
            samples = with_prefixes(samples, prefixes)
        batch = self.scored(tasks, samples, [len(ids) for ids in prefixes])
        self._note_sampler(batch, temperature, model)
        return batch

    def _note_sampler(self, batch: Rollouts, temperature: float | None, model: LanguageModel | Guided | None) -> None:
        """Marks the transcripts of the batch that was scored last, if the policy did not sample it as usual."""
        if isinstance(model, Guided):
            self.note_origin(batch, "guided decoding")
        elif model is not None and model is not self.model:
            self.note_origin(batch, "another model")
        elif temperature is not None and temperature != self.sampler.temperature:
            self.note_origin(batch, f"temperature {temperature:g}")

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        group_size: int | None = None,
        temperature: float | None = None,
        model: LanguageModel | Guided | None = None,
    ) -> Samples:
        """Samples a group of single replies to each list of token ids, without scoring them."""
        sampler = self.sampler_at(temperature)
        model = self.model if model is None else model
        carrier = self.take_carrier()
        request = Request(sampler, model, prompts, self.next_key(), group_size or self.group_size)
        if isinstance(carrier, Lookout):
            carrier.stop(request)
        with self.timed("time/sample"), jax.profiler.TraceAnnotation("sample"):
            if carrier:
                samples = carrier.sample(request, self.device_lock)
            else:
                with self.device_lock():
                    samples = sampler(model, prompts, request.key, request.group_size)
        self.counts["sampled_tokens"] += int(samples.lengths.sum())
        return samples

    def take_carrier(self) -> Carrier | Lookout | None:
        """Internal: the carrier, for the first call that samples, and None from then on."""
        carrier = self.carrier
        self.carrier = None
        return carrier

    def sampler_at(self, temperature: float | None) -> Sampler:
        """Returns the run's sampler, at another temperature if one is given."""
        return self.sampler if temperature is None else dataclasses.replace(self.sampler, temperature=temperature)

    def scored(self, tasks: Sequence[Task], samples: Samples, given: Sequence[int] | None = None) -> Rollouts:
        """Scores samples, and returns their batch. `given` has, for each group, the length of its unsampled prefix."""
        group_size = samples.lengths.shape[1]
        responses = samples.rows()
        row_tasks = [task for task in tasks for _ in range(group_size)]
        self.rows |= {task.id: task.row for task in tasks}
        replies = [self.read(task.row, task.tokens, ids) for task, ids in zip(row_tasks, responses, strict=True)]

        columns = self.task_columns(row_tasks)
        columns["completions"] = [
            reply.as_completion() if isinstance(prompt, str) else [reply.completion_message()]
            for prompt, reply in zip(columns["prompts"], replies, strict=True)
        ]
        columns["completion_ids"] = responses
        columns["finished"] = samples.finished.ravel().tolist()
        shown = []
        for reply, (p, g) in zip(replies, np.ndindex(samples.lengths.shape), strict=True):
            sampled = slice(given[p] if given else 0, samples.lengths[p, g])
            shown.append(transcripts.of_reply(reply, samples.unfiltered_logprobs[p, g, sampled]))
        grades = self.grade(tasks, columns, shown)
        batch = assemble(tasks, samples, rewards=grades.total, correct=grades.correct, valid=grades.valid, given=given)
        return self.with_grades(batch, grades)

    def read(self, row: Row, context: Sequence[int], tokens: Sequence[int]) -> Reply:
        """Parses the `tokens` of a response. `context` has the tokens of the row's prompt, which came before it."""
        return self.contexts.template_for(row).read_after(tokens, context, row["prompt"])

    def grade(
        self,
        tasks: Sequence[Task],
        columns: Columns,
        shown: list[Row],
        episodes: Mapping[int, Failure] | None = None,
        solved: Sequence[bool | None] | None = None,
    ) -> Grades:
        """Internal: as `Scoring.grade`, but no reward is called ahead of its step."""
        if isinstance(self.carrier, Lookout):
            self.carrier.stop()
        return super().grade(tasks, columns, shown, episodes, solved)

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a part of a response, with no special tokens added."""
        return self.contexts.template.vocabulary.encode(text)

    def spelt(self, task: Task, text: str) -> list[int]:
        """Tokenises `text` as the model's response to a task. The result has no stop token."""
        context = self._context(task)
        return context.template.vocabulary.without_stop(context.spell(text).tokens)

    def before_answer(self, task: Task) -> str:
        """Returns the text that precedes an immediate answer. For a reasoning model, it is an empty reasoning block."""
        return self._context(task).before_answer

    def written(self, tasks: Sequence[Task], texts: Sequence[str], scored: bool = False) -> Rollouts:
        """Makes a batch with one given response to each task, from `texts`. All its tokens are marked as `given`.

        A text that is longer than `max_new_tokens` is truncated, and then has no stop token. The reward functions are
        called only if `scored` is set. Otherwise the rewards are zero.
        """
        responses = [self._context(task).spell(text).tokens for task, text in zip(tasks, texts, strict=True)]
        width = self.sampler.max_new_tokens
        shape = (len(responses), 1)
        tokens = np.zeros((*shape, width), np.int32)
        for group, response in zip(tokens, responses, strict=True):
            group[0, : len(response)] = response[:width]
        whole_lengths = np.array([[len(response)] for response in responses])
        lengths = np.minimum(whole_lengths, width)
        zeros = np.zeros(tokens.shape, np.float32)
        samples = Samples(tokens, lengths, lengths == whole_lengths, zeros, zeros, zeros)
        given = lengths[:, 0].tolist()
        if scored:
            batch = self.scored(tasks, samples, given)
            self.note_origin(batch, "written")
            return batch
        return assemble(
            tasks,
            samples,
            rewards=np.zeros(shape, np.float32),
            correct=np.zeros(shape, bool),
            valid=np.ones(shape, bool),
            given=given,
            unscored_by=self.scorer.stages,
        )

    def _context(self, task: Task) -> Context:
        template = self.contexts.template_for(task.row)
        end = template.vocabulary.decode(task.tokens[-FOLLOWS:])
        prompt = task.row["prompt"]
        # A reply that continues plain text, or the assistant's own words, is not a message of its own.
        plain = isinstance(prompt, str) or prompt[-1]["role"] == "assistant"
        return Context(end, task.tokens, template, plain=plain)

    def logprobs(self, batch: Rollouts, model: LanguageModel | None = None, tasks: Sequence[Task] = ()) -> np.ndarray:
        """Returns the log-probability of each token of a batch's responses, [P, G, T].

        Args:
          batch: has the responses.
          model: by default the policy.
          tasks: if given, the responses are scored after these tasks' prompts, and not after the batch's own.
        """
        return self._outputs(batch, model, tasks)["logprobs"]

    def readout(
        self,
        fn: Callable[..., jax.Array],
        batch: Rollouts,
        model: LanguageModel | None = None,
        tasks: Sequence[Task] = (),
        **settings: object,
    ) -> np.ndarray:
        """Applies `fn` to the log-probabilities of the whole vocabulary before each token. Returns [P, G, T, ...].

        `fn` takes `logprobs`. Like a recipe's readout, it may also take `tokens`, `hidden` and the batch's arrays [P,
        G, T, ...]. Each function is compiled once, so do not define it anew for each call. `settings` are its
        keyword-only arguments. `model` and `tasks` are as for `logprobs`.
        """
        stage = self.readouts.setdefault((fn, repr(settings)), Stage.of(bind(fn, **settings)))
        per_token = [name for name in batch.named() if batch.field(name).axes == "PGT"]
        stage.check({*READOUT_INPUTS, *per_token})
        return self._outputs(batch, model, tasks, readout=stage)["readout"]

    def _outputs(
        self, batch: Rollouts, model: LanguageModel | None, tasks: Sequence[Task], **readouts: Stage
    ) -> dict[str, np.ndarray]:
        assert self.sampler.mesh
        if model is None:
            model = self.model
        if tasks:
            batch = batch.replace(**prompt_arrays(tasks))
        temperature = self.sampler.temperature or 1.0
        with self.device_lock():
            return outputs_of(model, batch, self.sampler.mesh, self.budget, temperature, **readouts)

    def texts(self, batch: Rollouts) -> list[list[str]]:
        """Returns the texts of each group's responses, without any observations. `chat.read_text` parses one."""
        by_model = batch.mask | batch.extras["given"]
        groups = []
        for p, task_id in enumerate(batch.extras["task_ids"].tolist()):
            row = self.rows.get(task_id, {"prompt": ""})
            prompt = batch.prompt_tokens[p, batch.prompt_mask[p]].tolist()
            texts: list[str] = []
            for tokens, in_reply in zip(batch.tokens[p], by_model[p], strict=True):
                context = prompt + tokens[: in_reply.argmax()].tolist()
                reply = self.read(row, context, tokens[in_reply].tolist())
                texts.append(ReplyText.of(reply.text, reply))
            groups.append(texts)
        return groups

    def metrics(self, rollouts: Rollouts) -> Metrics:
        """Internal: adds those of the responses' tokens."""
        sampled = rollouts.mask.any(-1)
        return super().metrics(rollouts) | {
            "entropy": mean(rollouts.extras["sampler_entropy"][rollouts.mask]),
            "length/mean": mean(rollouts.mask.sum(-1)[sampled]),
            "length/truncated": mean(~rollouts.finished[sampled]),
        }
