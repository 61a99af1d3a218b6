"""Losses on a pair of responses, of which one is preferred.

Each takes [..., 2, T] arrays with the preferred response first. In a recipe, `recipes.pairwise_term` applies one to
every preference within a group.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rljax.advantages.precision import in_float32
from rljax.errors import require
from rljax.losses._log_ratios import mean_logprobs, sequence_log_ratio, summed_logprobs


@in_float32
def preference_margin(pair: Array) -> Array:
    """How far the preferred response's number exceeds the other's. `pair` is [..., 2], and the result is [...].

    Example:
      >>> print(preference_margin(jnp.array([3.0, 1.0])))
      2.0
    """
    require(pair.shape[-1:] == (2,), "A preference loss takes [..., 2, T]. For a group, give its term pairwise=True.")
    return pair[..., 0] - pair[..., 1]


@in_float32
def logistic(margin: Array, label_smoothing: float = 0.0) -> Array:
    """The logistic loss, `-log sigmoid(margin)`.

    Args:
      margin: [...], the log-odds that the preference holds.
      label_smoothing: the chance that a preference is the wrong way round, from 0 to below 0.5.

    Returns:
      [...].

    Example:
      >>> print(logistic(jnp.array([0.0, -10.0])))
      [0.693 10.]
    """
    in_range = not isinstance(label_smoothing, int | float) or 0 <= label_smoothing < 0.5
    require(in_range, f"label_smoothing must be from 0 to below 0.5, not {label_smoothing}.")
    return (1 - label_smoothing) * jax.nn.softplus(-margin) + label_smoothing * jax.nn.softplus(margin)


def dpo(
    logprobs: ArrayLike,
    ref_logprobs: ArrayLike,
    mask: ArrayLike,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    per_token: bool = False,
) -> Array:
    """DPO's loss, `-log sigmoid(beta h)`. `h` is the preferred response's log-ratio to the reference less the other's.

    Rafailov et al. 2023, "Direct Preference Optimization", arXiv:2305.18290.

    Args:
      logprobs: [..., 2, T], the preferred response first. Only this gets a gradient.
      ref_logprobs: [..., 2, T].
      mask: [..., 2, T].
      beta: the weight of the KL penalty whose optimum is sought.
      label_smoothing: the chance that a preference is the wrong way round, from 0 to below 0.5.
      per_token: divides each log-ratio by its response's length, as Tulu 3 does, with a `beta` of 5.

    Returns:
      [...] float32.

    Example:
      >>> print(dpo([[-1.0], [-3.0]], [[-2.0], [-2.0]], [[True], [True]], beta=0.5))  # -log sigmoid(1)
      0.313
    """
    margin = preference_margin(sequence_log_ratio(logprobs, ref_logprobs, mask, per_token=per_token))
    return logistic(beta * margin, label_smoothing)


@in_float32
def ipo(logprobs: Array, ref_logprobs: Array, mask: Array, *, beta: float = 0.1, per_token: bool = True) -> Array:
    """IPO's loss, `(h - 1 / (2 beta)) ** 2`, with `h` as in `dpo`.

    "A General Theoretical Paradigm", arXiv:2310.12036.

    Args:
      logprobs: [..., 2, T], the preferred response first. Only this gets a gradient.
      ref_logprobs: [..., 2, T].
      mask: [..., 2, T].
      beta: the weight of the KL penalty, the paper's tau.
      per_token: divides each log-ratio by its response's length, as TRL does. The paper prints sums.

    Returns:
      [...] float32.

    Example:
      >>> print(ipo([[-1.0], [-3.0]], [[-2.0], [-2.0]], [[True], [True]]))  # (2 - 5) ** 2
      9.0
    """
    margin = preference_margin(sequence_log_ratio(logprobs, ref_logprobs, mask, per_token=per_token))
    return jnp.square(margin - 1 / (2 * beta))


@in_float32
def slic(logprobs: Array, mask: Array, *, beta: float = 0.1) -> Array:
    """SLiC's rank calibration loss: a hinge on the margin in log-probability, with no reference.

    "SLiC-HF", arXiv:2305.10425.

    Args:
      logprobs: [..., 2, T], the preferred response first.
      mask: [..., 2, T].
      beta: the loss is 0 once the margin reaches `1 / beta`.

    Returns:
      [...] float32.

    Example:
      >>> print(slic([[-1.0], [-3.0]], [[True], [True]]))
      0.8
    """
    return jax.nn.relu(1 - beta * preference_margin(summed_logprobs(logprobs, mask)))


@in_float32
def orpo(logprobs: Array, mask: Array) -> Array:
    """ORPO's odds-ratio term: the logistic loss on the margin in log-odds, by the mean log-probability per token.

    "ORPO", arXiv:2403.07691. The whole method adds the preferred response's `negative_log_likelihood`.

    Args:
      logprobs: [..., 2, T], the preferred response first.
      mask: [..., 2, T].

    Returns:
      [...] float32.

    Example:
      >>> print(orpo(jnp.log(jnp.array([[0.75], [0.5]])), [[True], [True]]))  # odds of 3 and 1, so -log(3/4)
      0.288
    """
    per_token = jnp.minimum(mean_logprobs(logprobs, mask), -1e-7)  # a certain response has infinite odds
    log_odds = per_token - jnp.log(-jnp.expm1(per_token))
    return logistic(preference_margin(log_odds))


@in_float32
def simpo(
    logprobs: Array, mask: Array, *, beta: float = 2.0, gamma: float = 0.5, label_smoothing: float = 0.0
) -> Array:
    """SimPO's loss: the logistic loss on the margin in mean log-probability, less a target margin, with no reference.

    "SimPO", arXiv:2405.14734.

    Args:
      logprobs: [..., 2, T], the preferred response first.
      mask: [..., 2, T].
      beta: multiplies the mean log-probabilities.
      gamma: the target margin.
      label_smoothing: as for `logistic`.

    Returns:
      [...] float32.

    Example:
      >>> print(simpo([[-1.0], [-1.25]], [[True], [True]]))  # exactly on target, so log 2
      0.693
    """
    return logistic(beta * preference_margin(mean_logprobs(logprobs, mask)) - gamma, label_smoothing)


@in_float32
def madpo(
    logprobs: Array,
    ref_logprobs: Array,
    mask: Array,
    model_scores: Array,
    *,
    beta: float = 0.1,
    least: float = 0.5,
    most: float = 2.0,
    sharpness: float = 1.0,
    threshold: float = 2.0,
) -> Array:
    """MADPO's loss: DPO's, times `sigmoid(c d) / sigmoid(d)`, where `d` is a reward model's margin for the pair.

    "Margin Adaptive DPO". `c` is above 1 for a pair that the reward model finds close, and below 1 for a clear one.

    Args:
      logprobs: [..., 2, T], the preferred response first.
      ref_logprobs: [..., 2, T].
      mask: [..., 2, T].
      model_scores: [..., 2], the reward model's.
      beta: as for `dpo`.
      least: the bound on `c` from below.
      most: the bound on `c` from above.
      sharpness: how fast `c` goes from one to the other.
      threshold: the size of `d` at which `c` is 1. A pair with `d` below `-threshold` has the weight 1.

    Returns:
      [...] float32.

    Example:
      >>> same = jnp.zeros((2, 1))  # DPO's loss is log 2, and a very clear pair has c = 1/2
      >>> scores = jnp.log(jnp.array([81.0, 1.0]))
      >>> print(madpo(same, same, same == 0, scores, sharpness=50.0) / jnp.log(2))  # (9/10) / (81/82)
      0.911
    """
    require(least < 1 < most, f"MADPO needs least < 1 < most, not {least} and {most}.")
    margin = preference_margin(model_scores)
    offset = np.log((most - 1) / (1 - least))  # which makes the coefficient 1 at the threshold
    coefficient = least + (most - least) * jax.nn.sigmoid(sharpness * (threshold - jnp.abs(margin)) - offset)
    weight = jnp.where(margin > -threshold, jnp.exp(logistic(margin) - logistic(coefficient * margin)), 1.0)
    return weight * dpo(logprobs, ref_logprobs, mask, beta=beta)


@in_float32
def step_apo(logprobs: Array, ref_logprobs: Array, mask: Array, step_values: Array, *, beta: float = 0.3) -> Array:
    """Step-APO's loss: DPO's on two sibling steps, with the difference of their values as the target margin.

    "Critical Plan Step Learning", arXiv:2409.08642.

    Args:
      logprobs: [..., 2, T], the preferred step first.
      ref_logprobs: [..., 2, T].
      mask: [..., 2, T].
      step_values: [..., 2], of the states after the two steps.
      beta: as for `dpo`.

    Returns:
      [...] float32.

    Example:
      >>> values = jnp.array([0.5, -0.5])  # exactly on target, so log 2
      >>> print(step_apo([[-1.0], [-3.0]], [[-2.0], [-2.0]], [[True], [True]], values, beta=0.5))
      0.693
    """
    margin = preference_margin(sequence_log_ratio(logprobs, ref_logprobs, mask))
    return logistic(beta * margin - preference_margin(step_values))
