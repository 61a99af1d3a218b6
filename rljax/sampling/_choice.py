"""From logits to a token: filters, drawing, and the figures that are recorded."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_BLOCK = 128


def filter_logits(logits: ArrayLike, *, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> jax.Array:
    """Sets to -inf the logits [..., V] that top-k, then top-p, then min-p rule out. Ties with the last kept token stay.

    Args:
      logits: [..., V], already divided by the temperature.
      top_k: keeps the k most likely tokens; 0 keeps all.
      top_p: keeps the fewest most likely tokens whose probabilities add up to at least this.
      min_p: keeps tokens that are at least this share as likely as the most likely one.
    """
    logits = jnp.asarray(logits, jnp.float32)
    if 0 < top_k < logits.shape[-1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][..., -1:], logits, -jnp.inf)
    if top_p < 1:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), top_p), logits, -jnp.inf)
    if min_p > 0:
        logits = jnp.where(logits >= logits.max(-1, keepdims=True) + jnp.log(min_p), logits, -jnp.inf)
    return logits


def _nucleus(probabilities: jax.Array, top_p: float) -> jax.Array:
    """Marks the fewest most likely tokens whose probabilities add up to at least `top_p`."""
    # Positive floats order as their bits do, so the cut is found bit by bit. That is much cheaper than a sort.
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(bit: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (1 << (29 - bit))
        mass = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(mass >= top_p, higher, cut)

    return bits >= jax.lax.fori_loop(0, 30, refine, bits[..., :1] * 0)


def draw(key: jax.Array, logits: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Samples a token from `softmax(logits)` for one row [V], and returns it with its float32 log-probability.

    It draws a block of the vocabulary and then a token within it, which takes some hundreds of random numbers in place
    of V. Each draw is a Gumbel argmax, so a token at -inf cannot be chosen, and rounding seldom changes the outcome.
    """
    blocks = _blocks(logits)
    masses = jnp.exp(blocks).sum(-1)
    size = blocks.shape[1]
    noise = jax.random.gumbel(key, (len(blocks) + size,))
    block = jnp.argmax(jnp.log(masses) + noise[size:])
    candidates = blocks[block]
    within = jnp.argmax(candidates + noise[:size])
    return block * size + within, candidates[within] - jnp.log(masses.sum())


def logprob_and_entropy(logits: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-probability of a token under one row of logits [V], and that row's entropy.

    It adds up by blocks as `draw` does, so that the compiler can do both in one pass.
    """
    blocks = _blocks(logits)
    weights = jnp.exp(blocks)
    total = weights.sum(-1).sum()
    expected = (weights * jnp.maximum(blocks, -1e30)).sum(-1).sum() / total
    return logits[token] - logits.max() - jnp.log(total), jnp.log(total) - expected


def _blocks(logits: ArrayLike) -> jax.Array:
    """A row of logits [V] less its largest, as [blocks, size], padded with -inf."""
    logits = jnp.asarray(logits, jnp.float32)
    size = min(_BLOCK, len(logits))
    return jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size) - logits.max()
