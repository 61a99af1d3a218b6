"""Decoding with a second model, which reads the same tokens and has a say in each choice."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from rljax.errors import require
from rljax.models.block import Attend
from rljax.models.decoder import Decoder
from rljax.models.delta import Recur


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Guided:
    """Stands in for a model. Tokens are drawn from `steer(logits, the guide's logits)`, both [V] and after temperature.

    With `read`, `read(the guide's hidden states, head)` takes the place of the guide's logits. Both functions are
    compiled in, so equal ones must compare equal, as a module's functions and frozen dataclasses do.

    With `ahead`, the guide is a reward model, which scores the text after each of so many likeliest tokens. Those
    scores less their mean take the place of its logits, and other tokens have 0.
    """

    model: Decoder
    guide: Decoder
    steer: Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(metadata={"static": True})
    read: Callable[[jax.Array, Any], jax.Array] | None = dataclasses.field(default=None, metadata={"static": True})
    head: Any = None
    ahead: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def blocks(self) -> list[Any]:
        return [*self.model.blocks, *self.guide.blocks]

    def hidden(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, caches: Sequence[Any] = (), *, recur: Recur
    ) -> tuple[Any, list[Any]]:
        count = len(self.model.blocks)
        own, first = self.model.hidden(tokens, positions, attend, caches[:count], recur=recur)
        other, second = self.guide.hidden(tokens, positions, attend, caches[count:], recur=recur)
        return (own, other), first + second

    def logits(self, hidden: Any, peek: Callable[[Decoder, jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
        own = self.model.logits(hidden[0])
        if self.ahead:
            likely = jax.lax.top_k(own, min(self.ahead, own.shape[-1]))[1]
            values = jax.vmap(lambda tokens: self.guide.scores(peek(self.guide, tokens)), -1, -1)(likely)
            centred = values - values.mean(-1, keepdims=True)
            return own, jnp.put_along_axis(jnp.zeros_like(own), likely, centred, -1, inplace=False)
        other = self.read(hidden[1].astype("float32"), self.head) if self.read else self.guide.logits(hidden[1])
        return own, other


@dataclasses.dataclass(frozen=True)
class Mix:
    """A `steer` that adds up multiples of the two."""

    own: float
    other: float

    def __call__(self, logits: jax.Array, guide: jax.Array) -> jax.Array:
        return self.own * logits + self.other * guide


def blended(trained: Decoder, base: Decoder, *, strength: float) -> Guided:
    """Each token's probability is in proportion to `base ** (1 - strength) * trained ** strength`.

    The language-model form of RLG (arXiv:2508.21016), whose paper is on diffusion models. A strength of 0 is the base,
    1 the trained model, and more goes beyond it, much as a smaller KL penalty would have.
    """
    a = trained.architecture
    b = base.architecture
    require(not b.labels and a.vocab_size == b.vocab_size, "The base must be a language model with the same tokens.")
    return Guided(trained, base, Mix(strength, 1 - strength))


def value_augmented(model: Decoder, values: Decoder, *, strength: float = 1.0, top_k: int = 20) -> Guided:
    """Adds `strength` times the centred value after each of the `top_k` likeliest tokens to its logit.

    Han et al. 2024, "Value Augmented Sampling", arXiv:2405.06639. The method `vas` trains the `values`, which read
    `top_k` tokens for each that is sampled. The temperature comes afterwards.
    """
    fits = values.architecture.labels and not values.architecture.steps
    require(fits, "The values must come from a model that scores every token, such as the method vas trains.")
    require(top_k >= 1, f"Value-augmented sampling needs at least one token to weigh, not {top_k}.")
    return Guided(model, values, Mix(1.0, strength), ahead=top_k)
