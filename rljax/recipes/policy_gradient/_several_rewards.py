"""Methods that learn how to weigh several reward functions."""

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.errors import require
from rljax.learners import term
from rljax.marks import with_memory
from rljax.recipes._online import critic, online, policy_terms

_FRONT = 16  # points of the Pareto front that are remembered


def constrained_rlhf() -> ConfigDict:
    """Stays near the reference, subject to each reward reaching its threshold, with a learned multiplier for each.

    This is the paper's mu-PPO, with "at least" constraints. The multipliers take one step a batch, not one for each of
    our four updates. A threshold is on the reward times its weight, and is 1 until `thresholds` gives them, in the
    order of `config.rewards`.
    """
    return online(
        derive={"advantages,returns": lagrangian},
        losses=policy_terms(losses.ppo_clip, losses.token_mean) | dict(value=term(every_value, coef=0.1, rowwise=True)),
        critic=critic(per_reward=True),
        minibatches=4,
    )


@with_memory(lambda num_rewards: jnp.zeros((2, num_rewards)))
def lagrangian(
    memory: Array,
    reward_parts: Array,
    reward_weights: Array,
    values: Array,
    logprobs: Array,
    ref_logprobs: Array,
    mask: Array,
    *,
    thresholds: tuple[float, ...] = (1.0,),
    beta: float = 0.2,
    rate: float = 0.1,
    momentum: float = 0.1,
) -> tuple[tuple[Array, Array], Array]:
    """The mixed advantage, and the returns [P, G, T, rewards + 1] of each reward and of the KL penalty."""
    (logits, velocity) = memory
    count = reward_parts.shape[-1]
    require(len(thresholds) in (1, count), f"There are {count} rewards, but {len(thresholds)} thresholds.")
    reward_parts = jnp.where(reward_weights == 0, jnp.nan, reward_parts * reward_weights)
    parts = [advantages.token_rewards(part, mask) for part in jnp.unstack(jnp.nan_to_num(reward_parts), axis=-1)]
    parts.append(-beta * (logprobs - ref_logprobs))
    each, returns = jax.vmap(advantages.gae, (-1, -1, None), -1)(jnp.stack(parts, -1), values, mask)
    each = jax.vmap(advantages.whiten, (-1, None), -1)(each, mask)
    multipliers = jax.nn.sigmoid(logits) * (reward_weights[0, 0] != 0)
    mixed = (each * jnp.append(multipliers, count - multipliers.sum())).sum(-1)
    scored = mask[..., None] & ~jnp.isnan(reward_parts)[:, :, None]
    surplus = (returns[..., :-1] - jnp.array(thresholds)).sum((0, 1, 2), where=scored)
    velocity = momentum * velocity + multipliers * (1 - multipliers) * surplus / jnp.maximum(scored.sum((0, 1, 2)), 1)
    return (mixed, returns), jnp.stack([logits - rate * velocity, velocity])


def every_value(values: Array, old_values: Array, returns: Array, *, clip: float = 0.5) -> Array:
    return losses.value_clip(values, old_values, returns, clip=clip).sum(-1)


def dynamic_weights() -> ConfigDict:
    """Scales the reward by how much the policy has lately extended the Pareto front of the reward functions.

    The scores are means over `every` training batches, not over a validation set, and the first batch is the origin.
    The front keeps its last 16 points. Advantages are RLOO's, since GRPO's would cancel the scale.
    """
    return online(
        derive={"rewards,scale": by_hypervolume, "advantages": advantages.leave_one_out},
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def _no_front(num_rewards: int) -> dict[str, Array]:
    zeros = jnp.zeros(num_rewards)
    return dict(origin=zeros, sums=zeros, counts=zeros, front=jnp.zeros((_FRONT, num_rewards)), scale=jnp.float32(1))


@with_memory(_no_front)
def by_hypervolume(
    memory: dict[str, Array],
    rewards: Array,
    reward_parts: Array,
    reward_weights: Array,
    step: Array,
    *,
    every: int = 10,
) -> tuple[tuple[Array, Array], dict[str, Array]]:
    require(reward_parts.shape[-1] <= 5, "dynamic_weights takes at most 5 reward functions.")
    parts = reward_parts * jnp.sign(reward_weights)  # a reward with a negative weight is to be made small
    sums = memory["sums"] + jnp.nansum(parts, (0, 1))
    counts = memory["counts"] + (~jnp.isnan(parts)).sum((0, 1))
    origin = jnp.where(step == 1, sums / jnp.maximum(counts, 1), memory["origin"])
    point = jnp.maximum(sums / jnp.maximum(counts, 1) - origin, 0)
    due = step % every == 0
    gain = volume_added(point, memory["front"])
    new = dict(origin=origin, sums=sums * ~due, counts=counts * ~due)
    new["front"] = jnp.where(due & (gain > 0), jnp.concatenate([point[None], memory["front"][:-1]]), memory["front"])
    new["scale"] = jnp.where(due, 0.5 + 1.5 * jnp.tanh(gain), memory["scale"])
    return (memory["scale"] * rewards, memory["scale"]), new


def volume_added(point: Array, front: Array) -> Array:
    """The volume of the box from 0 to `point` [K] that lies in none of the boxes from 0 to `front` [N, K]."""
    edges = jnp.sort(jnp.concatenate([jnp.minimum(front, point), point[None]]), axis=0)
    corners, sides = (jnp.stack(jnp.meshgrid(*x.T), -1) for x in (edges, jnp.diff(edges, axis=0, prepend=0)))
    covered = (corners[..., None, :] <= front).all(-1).any(-1)
    return sides.prod(-1).sum(where=~covered)
