"""Sums over responses, under the names by which the offline recipes import them."""

import jax
from jax.typing import ArrayLike

from rljax.losses._log_ratios import mean_logprobs, sequence_log_ratio, summed_logprobs


def total(x: ArrayLike, mask: ArrayLike, per_token: bool = False) -> jax.Array:
    return mean_logprobs(x, mask) if per_token else summed_logprobs(x, mask)


def log_ratios(logprobs: ArrayLike, ref_logprobs: ArrayLike, mask: ArrayLike, per_token: bool = False) -> jax.Array:
    return sequence_log_ratio(logprobs, ref_logprobs, mask, per_token=per_token)
