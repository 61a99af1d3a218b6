"""Online Intrinsic Rewards for Decision Making Agents from Large Language Model Feedback: the form that classifies."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rljax.claims import Beats, Claim
from rljax.control import Experience, Net, Report, Tree
from rljax.control.networks import LinearHead, Network
from rljax.experiments.papers.tasks import captions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(captions.CaptionBonus):
    """A classifier reads a caption's two phrases, and learns from the answers so far. What it calls helpful scores 1.

    Attributes:
      updates: the classifier's, in each round.
    """

    updates: int = 8

    def init_model(self, key: Array) -> Any:
        network = Network(jnp.asarray, self.torso(), LinearHead(1, gain=0))  # at first it calls nothing helpful
        return {"waits": jnp.zeros(captions.CAPTIONS, int), "net": Net.of(network, key, captions.PHRASES)}

    def scores(self, model: Any) -> Array:
        return model["net"](captions.PHRASES)[:, 0] > 0

    def update(self, model: Any, experience: Experience, key: Array) -> tuple[Tree, Report]:
        assert experience.fresh is not None
        waits = self.waited(model["waits"], captions.visits(experience.fresh) > 0)
        answered = self.answered(waits)

        def loss(net: Net) -> tuple[Array, Report]:
            losses = optax.sigmoid_binary_cross_entropy(net(captions.PHRASES)[:, 0], captions.HELPFUL.astype(float))
            return losses.sum(where=answered) / jnp.maximum(answered.sum(), 1), {}

        def descend(_: Array, net: Net) -> Net:
            return net.descend(loss, experience.optimizer)[0]

        net = jax.lax.fori_loop(0, self.updates, descend, model["net"])
        return {"waits": waits, "net": net}, {"labels": answered.sum(), "right": self.scores(model) == captions.HELPFUL}


CLAIM = Claim(
    paper="ONI",
    statement=(
        "A classifier that learns a language model's caption labels while the agent trains gives a bonus that solves a "
        "task that the sparse reward alone does not."
    ),
    task=captions.TASK,
    arms=[captions.arm("ONI-classification", Classification), captions.SPARSE],
    figure=captions.FIGURE,
    rule=Beats(0.2),
    shows=["train/Classification/right"],
    note=f"{captions.STAND_INS} The paper's third form, which ranks pairs of captions, is not tried.",
)
