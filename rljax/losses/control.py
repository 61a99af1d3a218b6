"""The losses of control methods. Pure array functions, each with a float32 result.

N counts transitions and C critics. A loss is given for each transition, and the caller takes the mean.
`rljax.advantages.control` has the targets. PPO's losses are the language models' `ppo_clip` and `value_clip`.
"""

import math

import chex
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from rljax import losses

__all__ = [
    "behaviour_cloning",
    "chi_square_dual",
    "conservative_penalty",
    "diffusion_ppo_clip",
    "dsac_t_critic",
    "expectile_regression",
    "gumbel_regression",
    "huber_td_error",
    "sac_actor",
    "sac_temperature",
    "squared_td_error",
    "total_variation_dual",
]


def squared_td_error(q: ArrayLike, targets: ArrayLike) -> jax.Array:
    """`(q - targets) ** 2`, the loss of DQN's network and of most critics.

    Mnih et al. 2015, "Human-level control through deep reinforcement learning".

    Args:
      q: [N] or [C, N], of the actions that were taken. Only this gets a gradient.
      targets: [N].

    Returns:
      The shape of `q`.

    >>> squared_td_error([[1.0, 2.0], [3.0, 5.0]], [1.0, 3.0]).tolist()
    [[0.0, 1.0], [4.0, 4.0]]
    """
    return jnp.square(_td_error(q, targets))


def huber_td_error(q: ArrayLike, targets: ArrayLike, *, delta: float = 1.0) -> jax.Array:
    """Half the squared TD error up to `delta`, and a straight line beyond it.

    Huber 1964, "Robust Estimation of a Location Parameter". Its gradient is the clipped error of Mnih et al. 2015.

    Args:
      q: [N] or [C, N], of the actions that were taken. Only this gets a gradient.
      targets: [N].
      delta: the largest slope.

    Returns:
      The shape of `q`.

    >>> huber_td_error([1.0, 3.0], [0.0, 0.0]).tolist()
    [0.5, 2.5]
    """
    return jnp.asarray(optax.huber_loss(_td_error(q, targets), delta=delta))


def _td_error(q: ArrayLike, targets: ArrayLike) -> jax.Array:
    q = jnp.asarray(q, jnp.float32)
    targets = jnp.asarray(targets, jnp.float32)
    chex.assert_rank(q, {1, 2})
    chex.assert_shape(targets, q.shape[-1:])
    return q - stop_gradient(targets)


def sac_actor(logprobs: ArrayLike, q: ArrayLike, alpha: ArrayLike) -> jax.Array:
    """The loss of soft actor-critic's policy, `alpha * logprobs - q`.

    Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

    Args:
      logprobs: [N], of actions that were drawn by reparameterisation, so that gradients pass through them.
      q: [N], the critics' value of those actions.
      alpha: the temperature, which is the weight of the entropy. It gets no gradient.

    Returns:
      [N].

    >>> sac_actor([-2.0], [3.0], 0.5).tolist()
    [-4.0]
    """
    logprobs = jnp.asarray(logprobs, jnp.float32)
    q = jnp.asarray(q, jnp.float32)
    chex.assert_equal_shape([logprobs, q])
    return stop_gradient(alpha) * logprobs - q


def sac_temperature(alpha: ArrayLike, entropy: ArrayLike, *, target_entropy: float) -> jax.Array:
    """The loss of soft actor-critic's temperature, which rises while the entropy is below its target.

    Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

    Args:
      alpha: the temperature, one number. Only this gets a gradient.
      entropy: [...], minus the log-probabilities of actions that were drawn from the policy, or their mean.
      target_entropy: the paper's is minus the count of an action's numbers.

    Returns:
      The shape of `entropy`.

    >>> sac_temperature(0.5, [-3.0], target_entropy=-1.0).tolist()
    [-1.0]
    """
    alpha = jnp.asarray(alpha, jnp.float32)
    chex.assert_rank(alpha, 0)
    return alpha * stop_gradient(jnp.asarray(entropy, jnp.float32) - target_entropy)


def dsac_t_critic(
    q: ArrayLike, deviations: ArrayLike, expected: ArrayLike, drawn: ArrayLike, mean_deviations: ArrayLike
) -> jax.Array:
    """The loss of DSAC-T's critics. The mean learns from the expected return, and the deviation from a drawn one.

    Duan et al. 2023, "Distributional Soft Actor-Critic with Three Refinements", arXiv:2310.05858. This is the loss of
    the authors' code, which has Huber errors and bounded weights where the paper has neither. Only its gradient
    has a meaning.

    Args:
      q: [C, N], each critic's mean return.
      deviations: [C, N], the standard deviations of those returns. Only these and `q` get a gradient.
      expected: [N], from `advantages.control.dsac_t_targets`.
      drawn: [N], likewise.
      mean_deviations: [C], each critic's running mean of `deviations`. It bounds the errors and scales the loss.

    Returns:
      [C, N].

    >>> slope = jax.grad(lambda q: dsac_t_critic(q, [[2.0]], [1.0], [7.0], [2.0]).sum())(jnp.array([[3.0]]))
    >>> round(slope.item(), 3)  # the error of 2, times 2 ** 2 / (2 ** 2 + 0.1)
    1.951
    """
    q = jnp.asarray(q, jnp.float32)
    deviations = jnp.asarray(deviations, jnp.float32)
    scale = stop_gradient(jnp.asarray(mean_deviations, jnp.float32))[:, None]
    chex.assert_equal_shape([q, deviations])
    chex.assert_shape(scale, (len(q), 1))
    fixed = stop_gradient(deviations)
    miss = stop_gradient(jnp.clip(_td_error(q, drawn), -3 * scale, 3 * scale))
    weights = jnp.clip(scale**2 / (fixed**2 + 0.1), 0.1, 10)
    deviation_slope = (fixed**2 - optax.huber_loss(miss, delta=50)) / (fixed + 0.1)
    return weights * (huber_td_error(q, expected, delta=50) + deviations * deviation_slope)


def behaviour_cloning(logprobs: ArrayLike, weights: ArrayLike = 1.0) -> jax.Array:
    """The weighted negative log-likelihood of recorded actions.

    Pomerleau 1988, "ALVINN". With `advantages.control.advantage_weights`, it is advantage-weighted regression.

    Args:
      logprobs: [...], of the recorded actions. Only this gets a gradient.
      weights: one number, or the shape of `logprobs`.

    Returns:
      The shape of `logprobs`.

    >>> behaviour_cloning([-1.0, -2.0], [1.0, 3.0]).tolist()
    [1.0, 6.0]
    """
    logprobs = jnp.asarray(logprobs, jnp.float32)
    weights = jnp.asarray(weights, jnp.float32)
    if weights.ndim:
        chex.assert_equal_shape([logprobs, weights])
    return -stop_gradient(weights) * logprobs


def expectile_regression(advantages: ArrayLike, *, expectile: float = 0.7) -> jax.Array:
    """IQL's loss for the value, which is least where the value is that expectile of Q.

    Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning", arXiv:2110.06169.

    Args:
      advantages: [...], the target critics' Q minus the value.
      expectile: 0.5 gives the mean of Q, and nearer to 1 gives nearer to its maximum.

    Returns:
      The shape of `advantages`.

    >>> expectile_regression([2.0, -2.0], expectile=0.75).tolist()
    [3.0, 1.0]
    """
    advantages = jnp.asarray(advantages, jnp.float32)
    return jnp.where(advantages > 0, expectile, 1 - expectile) * advantages**2


def chi_square_dual(advantages: ArrayLike, *, lam: float = 0.7) -> jax.Array:
    """f-DVL's loss for the value under Pearson's chi-square, `lam * max(A + A ** 2 / 4, 0) - (1 - lam) * A`.

    Sikchi et al. 2023, "Dual RL", arXiv:2302.08560, as in the authors' code.

    Args:
      advantages: [...], A, the target critics' Q minus the value.
      lam: the nearer to 1, the nearer the value is drawn to the best Q.

    Returns:
      The shape of `advantages`.

    >>> chi_square_dual([2.0, -2.0], lam=0.75).tolist()
    [1.75, 0.5]
    """
    advantages = jnp.asarray(advantages, jnp.float32)
    return lam * jnp.maximum(advantages + advantages**2 / 4, 0) - (1 - lam) * advantages


def total_variation_dual(advantages: ArrayLike, *, lam: float = 0.7) -> jax.Array:
    """f-DVL's loss for the value under the total variation, `lam * max(A, 0) - (1 - lam) * A`.

    Sikchi et al. 2023, "Dual RL", arXiv:2302.08560, as in the authors' code.

    Args:
      advantages: [...], A, the target critics' Q minus the value.
      lam: the nearer to 1, the nearer the value is drawn to the best Q. Below 0.5 the loss has no minimum.

    Returns:
      The shape of `advantages`.

    >>> total_variation_dual([2.0, -2.0], lam=0.75).tolist()
    [1.0, 0.5]
    """
    advantages = jnp.asarray(advantages, jnp.float32)
    return lam * jnp.maximum(advantages, 0) - (1 - lam) * advantages


def gumbel_regression(advantages: ArrayLike, *, temperature: float = 2.0) -> jax.Array:
    """Extreme Q-learning's loss for the value, `exp(z) - z - 1` with `z = advantages / temperature`.

    Garg et al. 2023, "Extreme Q-Learning", arXiv:2301.02328. It is least where the value is the soft maximum of Q.
    As in the authors' code, `z` is held below 7, and the loss is divided by the batch's largest `exp(z)`, or by
    `exp(-1)` if that is larger.

    Args:
      advantages: [...], the target critics' Q minus the value.
      temperature: of the soft maximum.

    Returns:
      The shape of `advantages`.

    >>> [round(loss, 3) for loss in gumbel_regression([0.0, -2.0]).tolist()]
    [0.0, 0.368]
    """
    z = jnp.minimum(jnp.asarray(advantages, jnp.float32) / temperature, 7)
    return (jnp.exp(z) - z - 1) * jnp.exp(-stop_gradient(jnp.maximum(z.max(), -1)))


def conservative_penalty(
    q: ArrayLike, sampled_q: ArrayLike, logprobs: ArrayLike, *, temperature: float = 1.0
) -> jax.Array:
    """CQL's penalty: a soft maximum of Q over all actions, estimated from samples, less the Q of the data's action.

    Kumar et al. 2020, "Conservative Q-Learning for Offline Reinforcement Learning", arXiv:2006.04779. As in the
    authors' code, it is `temperature * logsumexp((sampled_q - logprobs) / temperature) - q`.

    Args:
      q: [C, N], of the recorded actions.
      sampled_q: [C, N, M], of M other actions at each observation. Only this and `q` get a gradient.
      logprobs: [N, M], the log-densities with which those were drawn.
      temperature: of the soft maximum.

    Returns:
      [C, N].

    >>> half = math.log(0.5)
    >>> round(conservative_penalty([[1.0]], [[[3.0, 3.0]]], [[half, half]]).item(), 3)  # 3 + log(4) - 1
    3.386
    """
    q = jnp.asarray(q, jnp.float32)
    sampled_q = jnp.asarray(sampled_q, jnp.float32)
    logprobs = jnp.asarray(logprobs, jnp.float32)
    chex.assert_shape(sampled_q, (*q.shape, None))
    chex.assert_shape(logprobs, sampled_q.shape[1:])
    return temperature * jax.nn.logsumexp((sampled_q - stop_gradient(logprobs)) / temperature, -1) - q


def diffusion_ppo_clip(
    log_densities: ArrayLike,
    old_log_densities: ArrayLike,
    carried: ArrayLike,
    advantages: ArrayLike,
    places: ArrayLike,
    *,
    steps: int,
    discount: float = 0.99,
    first_clip: float = 0.01,
    clip: float = 0.01,
) -> jax.Array:
    """PPO's clipped loss for one denoising step of each chunk. Noisier steps get less credit, and their own clip.

    Ren et al. 2024, "Diffusion Policy Policy Optimization", arXiv:2409.00588. As in the authors' code, a step's
    log-probability is the mean of its numbers' log-densities, each held within [-5, 2].

    Args:
      log_densities: [N, chunk, A], of each number that the step led to. Only this gets a gradient.
      old_log_densities: likewise, under the policy that sampled.
      carried: [N, chunk], the actions that were carried out. The mean is over those.
      advantages: [N], of the chunks.
      places: [N], the number of each step, from 0 for the noisiest that is tuned.
      steps: how many are tuned.
      discount: multiplies the advantage once for each step that follows.
      first_clip: how far the ratio of the step 0 may move from 1.
      clip: that of the last. Between the two, the width rises as `exp(3 * places / (steps - 1))`.

    Returns:
      [N].

    >>> same = [[[0.0]], [[0.0]]]
    >>> diffusion_ppo_clip(same, same, [[True], [True]], [4.0, 4.0], [0, 1], steps=2, discount=0.5).tolist()
    [-2.0, -4.0]
    """
    carried = jnp.asarray(carried, bool)
    places = jnp.asarray(places, jnp.float32)

    def logprobs(densities: ArrayLike) -> jax.Array:
        of_actions = jnp.clip(jnp.asarray(densities, jnp.float32), -5, 2).mean(-1)
        chex.assert_equal_shape([of_actions, carried])
        return of_actions.sum(-1, where=carried) / jnp.maximum(carried.sum(-1), 1)

    progress = places / (steps - 1) if steps > 1 else jnp.ones_like(places)
    width = first_clip + (clip - first_clip) * jnp.expm1(3 * progress) / math.expm1(3)
    credit = discount ** (steps - 1 - places) * jnp.asarray(advantages, jnp.float32)
    return losses.ppo_clip(logprobs(log_densities), logprobs(old_log_densities), credit, low=width, high=width)  # type: ignore[arg-type]
