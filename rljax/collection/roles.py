"""Sampling in several roles, each with its own weights or with the policy's, and making one batch of their replies."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from rljax.collection import assembly, transcripts
from rljax.collection.matches import Script, play_matches
from rljax.collection.playing import Playing
from rljax.collection.reader import Reader
from rljax.collection.role_replies import Replies
from rljax.collection.rollout import Rollout
from rljax.collection.scoring import mean
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.data.values import last_text
from rljax.errors import UsageError, require, unknown
from rljax.models import LanguageModel
from rljax.models.packed import bucket
from rljax.rewards.judge_forms import Case, FormLike, form_of
from rljax.rewards.quoting import defused
from rljax.sampling import Samples
from rljax.types import Field, Rollouts, one_turn

ROLE_IDS = Field("P", padding=-1)  # of `role_ids`: each group's index among `recipe.roles.names`
COLUMN = "role"  # of samples.jsonl
_FEWEST_PROMPTS = 16  # that a small model's sampler is compiled for


@dataclasses.dataclass(frozen=True)
class Roles:
    """Samples in several roles. A collector of `recipes.with_roles` takes it as `roles`; see docs/roles.md."""

    names: tuple[str, ...]
    rollout: Rollout  # internal
    own_models: Mapping[str, LanguageModel]  # internal: of the roles that do not use the policy's weights
    encode: Callable[[Row], list[int] | None]  # internal: a prompt's tokens, unless they leave no room for a reply
    reader_of: Callable[[LanguageModel], Reader]  # internal
    compared: Collection[str] = ()  # internal: the roles whose replies the recipe compares within their groups

    def model(self, role: str) -> LanguageModel:
        """Returns the model that a role samples from."""
        if role not in self.names:
            raise unknown("role", role, self.names)
        return self.own_models.get(role, self.rollout.model)

    def reader(self, role: str) -> Reader:
        """Returns a role's current model as a `Reader`, which can act as a judge. Its replies are not trained on."""
        return self.reader_of(self.model(role))

    def task(self, like: Task | None, template: str, /, **texts: str) -> Task | None:
        """Returns a copy of the task `like`, with its last user message replaced by the filled `template`.

        In the template, `{question}` is the message that is replaced, and the other fields are `texts`. The texts are
        escaped, so that they cannot close a tag of the template or end a turn. The result is None if `like` is None, or
        if the new prompt leaves no room for a reply.
        """
        if like is None:
            return None
        prompt = like.row["prompt"]
        before, question = _split_at_question(prompt)
        fields = {name: defused(self._harmless(text), template) for name, text in texts.items()}
        try:
            content = template.format(**{"question": question} | fields)
        except (KeyError, IndexError, ValueError) as error:
            known = ", ".join(f"{{{name}}}" for name in ("question", *texts))
            raise UsageError(f"The template {template!r} may name {known}. Write any other brace twice.") from error
        return self._with_message(like, before, content)

    def judging(self, like: Task | None, form: FormLike, texts: Sequence[str], **columns: str) -> Task | None:
        """As `task`, but the whole prompt is a judge's question about `texts`, which are responses to `like`.

        The `form` may show the row's columns and `columns`. `Replies.verdicts` parses the judge's answers.
        """
        if like is None:
            return None
        own = {name: self._harmless(text if text.strip() else "(empty)") for name, text in columns.items()}
        case = Case(like.row["prompt"], list(map(self._harmless, texts)), like.row | own)
        return self._with_message(like, [], last_text(form_of(form).question(case)))

    def _harmless(self, text: str) -> str:
        return self.rollout.contexts.template.vocabulary.harmless(text)

    def _with_message(self, like: Task, before: list[Row], content: str) -> Task | None:
        """The prompt is plain text if that of `like` is, and otherwise a chat."""
        is_plain = isinstance(like.row["prompt"], str)
        row = like.row | {"prompt": content if is_plain else [*before, {"role": "user", "content": content}]}
        tokens = self.encode(row)
        self.rollout.counts["roles/too_long"] += tokens is None
        return None if tokens is None else Task(like.id, row, tokens)

    def ask(
        self, role: str, tasks: Sequence[Task | None], group_size: int | None = None, temperature: float | None = None
    ) -> Replies:
        """Samples a group of single-turn replies to each task, without scoring them. Use `Replies.rewarded` next."""
        rollout = self.rollout
        model = self.model(role)
        present = [task for task in tasks if task is not None]
        if not present:
            return self._no_replies(role, len(tasks), group_size)
        samples = self._sample(model, [task.tokens for task in present], group_size, temperature)
        batch = self._unscored(present, samples)
        sample_ids = np.zeros(batch.valid.shape, np.int32)
        for (p, g), ids in zip(np.ndindex(sample_ids.shape), samples.rows(), strict=True):
            task = present[p]
            reply = rollout.read(task.row, task.tokens, ids)
            row = transcripts.of_task(task, rollout.numbering.groups + p)
            row.pop("answer", None)  # which is to the task that this one was made from
            row |= transcripts.of_reply(reply, samples.unfiltered_logprobs[p, g, : len(ids)])
            row |= {"reward": None, "rewards": {}, "correct": False, "finished": bool(samples.finished[p, g])}
            sample_ids[p, g] = row[transcripts.TOKENS]["sample_id"] = rollout.numbering.samples
            rollout.numbering.samples += 1
            rollout.transcripts.append(row)
        rollout.numbering.groups += len(present)
        return self._replies(role, tasks, batch.adding(sample_ids=sample_ids), has_rewards=False)

    def solve(
        self, role: str, tasks: Sequence[Task | None], group_size: int | None = None, temperature: float | None = None
    ) -> Replies:
        """Samples a group for each task as `rollout(tasks)` does, with any environment, and with the run's rewards."""
        model = self.model(role)
        present = [task for task in tasks if task is not None]
        if not present:
            return self._no_replies(role, len(tasks), group_size)
        batch = self.rollout(present, group_size, temperature, model=model)
        if temperature in (None, self.rollout.sampler.temperature):
            for row in self.rollout.transcripts[-batch.valid.size :]:
                row.pop("origin", None)  # a role's own weights are not "another model"
        return self._replies(role, tasks, batch, has_rewards=True)

    def play(
        self,
        tasks: Sequence[Task],
        group_size: int | None = None,
        fixed: Mapping[str, Script | LanguageModel] | None = None,
    ) -> dict[str, Replies]:
        """Plays a group of games for each task, in an environment whose steps name a role. Returns each role's side.

        `fixed` maps a role to a model, or to a `script(observation, rng)`, that plays it. The result leaves such roles
        out.
        """
        rollout = self.rollout
        if not isinstance(rollout, Playing):
            raise UsageError("Roles play games in an environment, and this experiment has none.")
        fixed = fixed or {}
        for role in fixed:
            self.model(role)
        movers = {role: fixed.get(role, self.model(role)) for role in self.names}
        group_size = group_size or rollout.group_size
        matches = play_matches(rollout, tasks, group_size, movers, self._sample)
        sides = {}
        for role in self.names:
            if role in fixed:
                continue
            episodes = [match.players[role].episode for match in matches]
            batch = rollout.scored_episodes([episodes[i : i + group_size] for i in range(0, len(matches), group_size)])
            # A game may end before a role's first turn, and then says nothing of that role.
            absent = np.reshape([not each.turns and not each.failure for each in episodes], batch.valid.shape)
            batch = batch.adding(task_scores=np.where(absent, np.float32("nan"), batch.extras["task_scores"]))
            sides[role] = self._replies(role, tasks, batch, has_rewards=True)
            leads = np.array([match.lead(role) for match in matches if match.counts_for(role)])
            for name, outcomes in (("wins", leads > 0), ("draws", leads == 0), ("losses", leads < 0)):
                self.log(f"{role}/{name}", outcomes)
                if fixed:
                    self.log(name, outcomes)
        return sides

    def log(self, name: str, values: ArrayLike) -> None:
        """Adds numbers to the step's metric `roles/NAME`, which is their mean. NaN is left out."""
        numbers = np.ravel(np.array(values, float))
        self.rollout.logged[f"roles/{name}"] += numbers[~np.isnan(numbers)].tolist()

    def batch(self, *parts: Replies) -> Rollouts:
        """Joins replies into the batch that a collector or an evaluation returns, and logs each role's metrics."""
        require(parts, "A batch needs the replies of at least one role.")
        by_id = {row[transcripts.TOKENS]["sample_id"]: row for row in self.rollout.transcripts}
        has_episodes = any("turn_rewards" in part.batch.extras for part in parts)
        batches = []
        for part in parts:
            batch = part.batch
            rewards = part.rewards
            require(
                part.role not in self.compared or rewards.shape[1] > 1,
                f"The role {part.role!r} has one reply to each task, but the recipe compares the replies of a group, "
                "so it would learn nothing. Give it a group_size of at least 2, or use a recipe such as reinforce_pp.",
            )
            self._log_replies(part)
            sample_ids = batch.extras[transcripts.SAMPLE_IDS].ravel().tolist()
            for sample_id, reward in zip(sample_ids, rewards.ravel().tolist(), strict=True):
                if sample_id in by_id:
                    by_id[sample_id]["reward"] = None if np.isnan(reward) else reward
            if has_episodes and "turn_rewards" not in batch.extras:
                batch = batch.adding(**one_turn(batch.named()))
            role_ids = np.full(len(batch.tokens), self.names.index(part.role), np.int32)
            batches.append(batch.adding(role_ids=role_ids).declaring(role_ids=ROLE_IDS))
        return Rollouts.join(batches)

    def _log_replies(self, part: Replies) -> None:
        batch = part.batch
        self.log(f"{part.role}/reward", part.rewards)
        self.log(f"{part.role}/length", batch.mask.sum(-1)[batch.valid])
        self.log(f"{part.role}/truncated", ~batch.finished[batch.valid])
        self.log(f"{part.role}/entropy", mean(batch.extras["sampler_entropy"][batch.mask]))
        if batch.valid.shape[1] > 1:
            rewards = part.rewards[batch.valid.any(1)]
            self.log(f"{part.role}/no_signal", np.nanmax(rewards, 1) == np.nanmin(rewards, 1))
        self.rollout.counts[f"roles/{part.role}/replies"] += int(batch.valid.sum())

    def _sample(
        self,
        model: LanguageModel,
        prompts: Sequence[Sequence[int]],
        group_size: int | None = None,
        temperature: float | None = None,
    ) -> Samples:
        """The number of prompts changes from call to call, and for a small model padding costs less than compiling."""
        count = len(prompts)
        if model.architecture.small:
            size = bucket(count, 1, _FEWEST_PROMPTS)
            prompts = [*prompts, *[prompts[0]] * (size - count)]
        samples = self.rollout.sample(prompts, group_size, temperature, model)
        self.rollout.counts["sampled_tokens"] -= int(samples.lengths[count:].sum())
        return Samples(**jax.tree.map(lambda array: array[:count], vars(samples)))

    def _unscored(self, tasks: Sequence[Task], samples: Samples) -> Rollouts:
        shape = samples.lengths.shape
        return assembly.assemble(
            tasks,
            samples,
            rewards=np.zeros(shape, np.float32),
            correct=np.zeros(shape, bool),
            valid=samples.lengths > 0,
            unscored_by=self.rollout.scorer.stages,
        )

    def _no_replies(self, role: str, count: int, group_size: int | None) -> Replies:
        """For so many tasks that are all None."""
        shape = (1, group_size or self.rollout.group_size)
        tokens = np.zeros((*shape, self.rollout.sampler.max_new_tokens), np.int32)
        scores = np.zeros(tokens.shape, np.float32)
        samples = Samples(tokens, np.zeros(shape, np.int32), np.zeros(shape, bool), scores, scores, scores)
        batch = self._unscored([Task(0, {}, [0])], samples).adding(sample_ids=np.full(shape, -1, np.int32))
        texts = [[""] * shape[1] for _ in range(count)]
        return Replies(role, texts, [[[] for _ in group] for group in texts], batch.take([0] * count), True)

    def _replies(self, role: str, tasks: Sequence[Task | None], batch: Rollouts, has_rewards: bool) -> Replies:
        """Of the batch whose transcripts came last, with an empty group for each task that is None."""
        count, group_size = batch.valid.shape
        rows = self.rollout.transcripts[-batch.valid.size :]
        for row in rows:
            row[COLUMN] = role
        groups = [rows[first : first + group_size] for first in range(0, len(rows), group_size)]
        groups.append([{"completion": ""}] * group_size)
        is_present = np.array([task is not None for task in tasks])
        places = np.where(is_present, is_present.cumsum() - 1, count).tolist()
        texts = [[_last_answer(row) for row in groups[place]] for place in places]
        observations = [[_observations(row) for row in groups[place]] for place in places]
        if not is_present.all():
            batch = batch.padded(count + 1).take(places)
        return Replies(role, texts, observations, batch, has_rewards)


def _split_at_question(prompt: str | list[Row]) -> tuple[list[Row], str]:
    """The messages before a prompt's last one from the user, and the text of that one."""
    if isinstance(prompt, str):
        return [], prompt
    asked = [place for place, message in enumerate(prompt) if message["role"] == "user"]
    if not asked:
        return prompt, ""
    return prompt[: asked[-1]], prompt[asked[-1]]["content"]


def _last_answer(transcript: Row) -> str:
    return transcript["parsed"][-1]["content"] if "parsed" in transcript else transcript["completion"]


def _observations(transcript: Row) -> list[str]:
    answered = transcript.get("observations", [])[1:]
    return [each if isinstance(each, str) else "\n".join(part["content"] for part in each) for each in answered]
