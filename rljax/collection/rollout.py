"""Sampling responses to tasks and scoring them."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rljax.chat import Reply
from rljax.chat.contexts import Context, ContextRenderer
from rljax.chat.replies import ReplyText
from rljax.chat.template import FOLLOWS
from rljax.collection.assembly import after, assemble, graded_extras, prompt_arrays
from rljax.config import Stage, bind
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.models import LanguageModel
from rljax.policies.heads import GIVEN
from rljax.policies.making import outputs_of
from rljax.rewards.failures import Failure
from rljax.rewards.grading import Grader, Grades, Status
from rljax.rewards.scorer import Scorer, TrainerState
from rljax.rewards.shares import score_in_shares
from rljax.sampling import Boundaries, Guided, Sampler, Samples
from rljax.types import Metrics, Rollouts


@dataclasses.dataclass
class Rollout:
    """`rollout(tasks)`, as a recipe's `collect` gets it. It lasts one step, and notes what the step's log needs."""

    model: LanguageModel
    sampler: Sampler
    scorer: Scorer
    grader: Grader
    group_size: int
    key: jax.Array
    trainer_state: TrainerState
    turn: Callable[[], contextlib.AbstractContextManager[None]]  # held while the devices sample
    reworded: Callable[[Task, str], Task]  # the task with more text at the end of the user's message
    budget: int  # tokens in a lane, for `logprobs`
    contexts: ContextRenderer  # makes those of later turns
    boundaries: Boundaries  # where the steps of a solution end
    rounds: int = 0
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    logged: dict[str, list[float]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    transcripts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rows: dict[int, Row] = dataclasses.field(default_factory=dict)  # of the tasks that it has scored, by their ids
    readouts: dict[Hashable, Stage] = dataclasses.field(default_factory=dict)  # kept for the run, to compile once

    def __call__(
        self,
        tasks: Sequence[Task],
        group_size: int | None = None,
        temperature: float | None = None,
        prefix: Sequence[Sequence[int]] | None = None,
        model: LanguageModel | Guided | None = None,
    ) -> Rollouts:
        """Samples and scores a group for each task.

        Args:
          tasks: at least one.
          group_size: by default the run's.
          temperature: by default the run's. Rows of another serve as baselines, and should not be trained on.
          prefix: for each task, tokens that its responses begin with. They are scored with the rest, and are `given`.
          model: by default the policy.
        """
        room = self.model.architecture.max_positions - self.sampler.max_new_tokens
        starts = [
            list(ids)[: room - len(task.tokens)] for task, ids in zip(tasks, prefix or [[]] * len(tasks), strict=True)
        ]
        prompts = [[*task.tokens, *ids] for task, ids in zip(tasks, starts, strict=True)]
        samples = self.sample(prompts, group_size, temperature, model)
        return self.scored(tasks, after(starts, samples) if prefix else samples, list(map(len, starts)))

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        group_size: int | None = None,
        temperature: float | None = None,
        model: LanguageModel | Guided | None = None,
    ) -> Samples:
        """Single replies to tokens, with no scores."""
        sampler = self.sampler_at(temperature)
        model = self.model if model is None else model
        with self.timed("time/sample"), self.turn(), jax.profiler.TraceAnnotation("sample"):
            samples = sampler(model, prompts, self.next_key(), group_size or self.group_size)
        self.counts["sampled_tokens"] += int(samples.lengths.sum())
        return samples

    def next_key(self) -> jax.Array:
        self.rounds += 1
        return jax.random.fold_in(self.key, self.rounds - 1)

    def sampler_at(self, temperature: float | None) -> Sampler:
        return self.sampler if temperature is None else dataclasses.replace(self.sampler, temperature=temperature)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.counts.update({name: time.perf_counter() - started})

    def scored(self, tasks: Sequence[Task], samples: Samples, given: Sequence[int]) -> Rollouts:
        """The batch of some samples, of whose tokens the first `given` in each group were not sampled."""
        size = samples.lengths.shape[1]
        ids = samples.rows()
        each = [task for task in tasks for _ in range(size)]
        self.rows |= {task.id: task.row for task in tasks}
        replies = [self.read(task.row, task.tokens, own) for task, own in zip(each, ids, strict=True)]
        columns = self.task_columns(each)
        completions = [
            reply.as_completion() if isinstance(prompt, str) else [reply.completion_message()]
            for prompt, reply in zip(columns["prompts"], replies, strict=True)
        ]
        columns |= dict(completions=completions, completion_ids=ids, finished=samples.finished.ravel().tolist())
        shown = [{"completion": reply.text} for reply in replies]
        grades = self.grade(columns, shown, size)
        batch = assemble(tasks, samples, {}, grades.total, grades.correct, grades.valid, given)
        return batch.adding(**graded_extras(grades, batch.valid.shape))

    def read(self, row: Row, context: Sequence[int], tokens: Sequence[int]) -> Reply:
        """A reply to a task's prompt, whose tokens are `context`."""
        return self.contexts.template_for(row).read_after(tokens, context, row["prompt"])

    def task_columns(self, tasks: Sequence[Task]) -> dict[str, list[Any]]:
        columns = {name: [task.row.get(name) for task in tasks] for name in {x: 0 for task in tasks for x in task.row}}
        columns["prompts"] = columns.pop("prompt")
        return columns

    def grade(
        self,
        columns: dict[str, list[Any]],
        shown: list[dict[str, Any]],
        group_size: int,
        episodes: Mapping[int, Failure] | None = None,
        solved: Sequence[bool | None] | None = None,
    ) -> Grades:
        """Calls the rewards, and notes each row with what is to be `shown` of it. The rest is as for `Grader`."""
        with self.timed("time/score"), jax.profiler.TraceAnnotation("score"):
            scores = score_in_shares(self.scorer, columns, self.trainer_state, group_size)
        grades = self.grader(scores, columns, episodes, solved)
        self.counts["reward/errors"] += int((grades.status == Status.FAILED).sum())
        self.counts["reward/unavailable"] += int((grades.status == Status.UNAVAILABLE).sum())
        for name, logged in scores.metrics.items():
            self.logged[name] += logged
        for i, row in enumerate(shown):
            ending = {"reward": float(grades.total[i]) if grades.valid[i] else None, "finished": columns["finished"][i]}
            if i in grades.causes:
                ending["failure"] = grades.causes[i]
            self.transcripts.append(scores.extras[i] | {"prompt": columns["prompts"][i]} | row | ending)
        return grades

    def encode(self, text: str) -> list[int]:
        """The tokens of a part of a response."""
        return self.sampler.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def spelt(self, task: Task, text: str) -> list[int]:
        """The tokens of a whole response as the model would have had to sample it, less the stop token."""
        context = self._context(task)
        return context.template.vocabulary.without_stop(context.spell(text).tokens)

    def before_answer(self, task: Task) -> str:
        """What the model writes if it answers at once. For a thinking model, that is an empty thought."""
        return self._context(task).before_answer

    def written(self, tasks: Sequence[Task], texts: Sequence[str], scored: bool = False) -> Rollouts:
        """A group of one for each task: a response that is `given` whole.

        One that is longer than a sampled response may be is cut there, and then has no stop token.
        """
        rows = [self._context(task).spell(text).tokens for task, text in zip(tasks, texts, strict=True)]
        width = self.sampler.max_new_tokens
        lengths = np.array([[min(len(row), width)] for row in rows])
        tokens = np.array([[[*row, *[0] * width][:width]] for row in rows], np.int32)
        finished = lengths == [[len(row)] for row in rows]
        zeros = np.zeros(tokens.shape, np.float32)
        scores = dict.fromkeys(self.scorer.stages, np.full(len(rows), np.nan, np.float32))
        samples = Samples(tokens, lengths, finished, zeros, zeros, zeros)
        yes = np.ones(len(rows), bool)
        if scored:
            return self.scored(tasks, samples, lengths[:, 0].tolist())
        return assemble(tasks, samples, scores, zeros[:, 0, 0], ~yes, yes, lengths[:, 0].tolist())

    def _context(self, task: Task) -> Context:
        template = self.contexts.template_for(task.row)
        end = template.vocabulary.decode(task.tokens[-FOLLOWS:])
        prompt = task.row["prompt"]
        # What continues the assistant's own words needs nothing before it.
        return Context(end, task.tokens, template, plain=isinstance(prompt, str) or prompt[-1]["role"] == "assistant")

    def logprobs(self, batch: Rollouts, model: LanguageModel | None = None, tasks: Sequence[Task] = ()) -> np.ndarray:
        """[P, G, T]: how likely `model` finds a batch's responses, to its own prompts or else to those of `tasks`."""
        return self._outputs(batch, model, tasks)["logprobs"]

    def readout(
        self,
        fn: Callable[..., jax.Array],
        batch: Rollouts,
        model: LanguageModel | None = None,
        tasks: Sequence[Task] = (),
        **settings: object,
    ) -> np.ndarray:
        """[P, G, T, ...]: `fn` of the whole vocabulary's `logprobs` before each token. The rest is as for `logprobs`.

        Like a recipe's readout, `fn` may also ask for `tokens`, `hidden` and the batch's arrays [P, G, T, ...]. Each
        function is compiled once, so it should not be made anew for each call.
        """
        stage = self.readouts.setdefault((fn, repr(settings)), Stage.of(bind(fn, **settings)))
        stage.check({*GIVEN, *(name for name in batch.named() if batch.field(name).axes == "PGT")})
        return self._outputs(batch, model, tasks, readout=stage)["readout"]

    def _outputs(
        self, batch: Rollouts, model: LanguageModel | None, tasks: Sequence[Task], **readouts: Stage
    ) -> dict[str, np.ndarray]:
        assert self.sampler.mesh
        if model is None:
            model = self.model
        if tasks:
            batch = batch.replace(**prompt_arrays(tasks))
        with self.turn():
            return outputs_of(model, batch, self.sampler.mesh, self.budget, self.sampler.temperature or 1.0, **readouts)

    def texts(self, batch: Rollouts) -> list[list[str]]:
        """Each group's responses, without any observations. `chat.read_text` gives the parts of one."""
        written = batch.mask | batch.extras["given"]
        groups = []
        for p, task_id in enumerate(batch.extras["task_ids"].tolist()):
            row = self.rows.get(task_id, {"prompt": ""})
            prompt = batch.prompt_tokens[p, batch.prompt_mask[p]].tolist()
            replies = [
                self.read(row, prompt + tokens[: own.argmax()].tolist(), tokens[own].tolist())
                for tokens, own in zip(batch.tokens[p], written[p], strict=True)
            ]
            groups.append([ReplyText.of(reply.text, reply) for reply in replies])
        return groups  # type: ignore[return-value]

    def metrics(self, rollouts: Rollouts) -> Metrics:
        """Describes the batch that `collect` made of this step's rollouts."""
        sampled = rollouts.mask.any(-1)
        rewards = rollouts.rewards[rollouts.valid & sampled]
        each = {name: rollouts.extras[f"reward_{name}"] for name in self.scorer.stages}
        return {
            "reward/mean": mean(rewards),
            "reward/std": mean(np.square(rewards - mean(rewards))) ** 0.5,
            **{f"rewards/{name}": mean(values[~np.isnan(values)]) for name, values in each.items()},
            "reward/unscored": int((sampled & ~rollouts.valid).sum()),
            "entropy": mean(rollouts.extras["sampler_entropy"][rollouts.mask]),
            "length/mean": mean(rollouts.mask.sum(-1)[sampled]),
            "length/truncated": mean(~rollouts.finished[sampled]),
            **self.counts,
            **{f"logged/{name}": mean(np.array(values)) for name, values in sorted(self.logged.items())},
        }


def mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64)) if values.size else float("nan")
