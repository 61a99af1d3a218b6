"""Turning a run's rows into tokens, with its model's tokenizer and chat template."""

import functools
import json
import pathlib
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.chat import Template
from rljax.chat.contexts import ContextRenderer
from rljax.data import tasks
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions
from rljax.data.tasks import Task
from rljax.data.tokenized import Tokenized
from rljax.envs.pool import EnvConfig
from rljax.errors import require
from rljax.policies import making

_PROMPTS = "prompts.json"  # among a workdir's assets


def asked_stop_ids(config: ConfigDict) -> tuple[int, ...] | None:
    """Returns `rollout.stop_ids`, which may be a single id, as a tuple. None stands for the model's own."""
    asked = config.rollout.stop_ids
    return None if asked is None else tuple(np.ravel(asked).tolist())


class Encoder:
    """Tokenises a run's rows. It reads the model's files only on first use, so that a mistake in the data shows sooner.

    Args:
      config: of the run.
      assets: a workdir's copy of the model's small files.
      env: the environment, if the run has one.
      steps: the `Architecture.steps` of the model that is trained.
    """

    def __init__(
        self,
        config: ConfigDict,
        assets: pathlib.Path | None,
        env: EnvConfig | None = None,
        steps: Mapping[str, object] | None = None,
    ):
        self.config = config
        self.assets = assets
        self.env = env
        self.steps = steps or {}

    @functools.cached_property
    def described(self) -> making.Described:
        config = self.config
        described = making.of_config(config.model, self.assets, config.recipe.scorer, self.steps, config.seed)
        require(
            config.recipe.scorer or not described.policy.model.architecture.labels,
            f"{config.init_from or config.model.name} is a reward model, and this method trains a language model.",
        )
        return described

    @property
    def policy(self) -> making.TextPolicy:
        """Without the recipe's heads."""
        return self.described.policy

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a response."""
        asked = asked_stop_ids(self.config)
        return self.policy.model.architecture.stop_ids if asked is None else asked

    @functools.cached_property
    def template(self) -> Template:
        tools = getattr(self.env.env, "tools", ()) if self.env else ()
        return Template(
            self.policy.tokenizer,
            self.config.model.template_args.to_dict(),
            self.stop_ids,
            tools,
            self.policy.model.architecture.vision,
        )

    @functools.cached_property
    def contexts(self) -> ContextRenderer:
        return ContextRenderer(self.template, self.config.env.history)

    @functools.cached_property
    def encode_prompts(self) -> tasks.Encode:
        return Conventions.of(self.config.data).prompt_encoder(self, self._encode_prompts)

    def _encode_prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        if not self.env:
            return tasks.encode_prompts(self.template, rows)
        encoded = []
        for row in rows:
            with tasks.naming(row):
                encoded.append(self.contexts.context(row).tokens)
        return encoded

    @property
    def room_for_prompts(self) -> int:
        return self.policy.room_for_prompts(self.config.rollout.max_new_tokens)

    @property
    def _longest_prompt(self) -> int:
        return min(self.config.data.max_prompt_tokens, self.room_for_prompts)

    def as_tasks(self, rows: Sequence[Row], split: str) -> Tokenized[Task]:
        lazy = Conventions.of(self.config.data).lazy
        return tasks.encode_tasks(rows, self.encode_prompts, self._longest_prompt, split, lazy)

    def task_of(self, row: Row, task_id: int) -> Task:
        """Returns the task of one row, or raises ValueError if its prompt cannot be rendered or is too long."""
        (tokens,) = self.encode_prompts([row])
        if not tokens:
            raise ValueError("its prompt has no character that the tokenizer knows")
        if len(tokens) > self._longest_prompt:
            raise ValueError(f"its prompt is longer than {self._longest_prompt} tokens")
        return Task(task_id, row, tokens)

    def takes_chats(self) -> bool:
        return bool(self.policy.tokenizer.chat_template) and not self._reads_plain_questions()

    def _reads_plain_questions(self) -> bool:
        """Whether the weights come from a run that gave them questions without the chat template."""
        return bool(self.assets and json.loads((self.assets / _PROMPTS).read_bytes())["plain_questions"])

    def save_assets(self, folder: pathlib.Path, first_row: Row) -> None:
        """Writes the model's description, and how it was prompted."""
        self.policy.save_assets(folder)
        prompts = {"plain": isinstance(first_row["prompt"], str), "plain_questions": self._reads_plain_questions()}
        (folder / _PROMPTS).write_text(json.dumps(prompts))
