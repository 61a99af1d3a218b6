"""Online Intrinsic Rewards for Decision Making Agents from Large Language Model Feedback, arXiv:2410.23022."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from rljax.claims import Beats, Claim
from rljax.control import Experience, Report, Tree
from rljax.experiments.papers.tasks import captions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retrieval(captions.CaptionBonus):
    """Asks about each new caption, and looks its label up. Until the answer has come, the caption scores 0."""

    def init_model(self, key: Array) -> Tree:
        return jnp.zeros(captions.CAPTIONS, int)

    def scores(self, model: Any) -> Array:
        return self.answered(model) & captions.HELPFUL

    def update(self, model: Any, experience: Experience, key: Array) -> tuple[Tree, Report]:
        assert experience.fresh is not None
        waits = self.waited(model, captions.visits(experience.fresh) > 0)
        return waits, {"labels": self.answered(waits).sum()}


CLAIM = Claim(
    paper="ONI",
    statement=(
        "A bonus for captions that a language model labels as helpful while the agent trains solves a task that the "
        "sparse reward alone does not."
    ),
    task=captions.TASK,
    arms=[captions.arm("ONI-retrieval", Retrieval), captions.SPARSE],
    figure=captions.FIGURE,
    rule=Beats(0.2),
    note=captions.STAND_INS,
)
