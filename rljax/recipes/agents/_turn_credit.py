"""Methods that share an episode's credit among its turns."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.advantages import by_turn, to_tokens
from rljax.collection import assembly
from rljax.collection.episode import TurnIndex, one_turn
from rljax.config import bind, use
from rljax.data.examples import Example
from rljax.learners import Rollout, Task
from rljax.marks import adds, compares_group, reads
from rljax.recipes._arrays import mean_where
from rljax.recipes._online import like_grpo, online, policy_terms, ppo
from rljax.types import Rollouts


def played(mask: Array, turn_ids: Array, turn_rewards: Array) -> Array:
    """[P, G, K]: the turns in which the policy wrote."""
    return by_turn(1.0, mask, turn_ids, turns=turn_rewards.shape[-1]) > 0


def among_turns(x: Array, real: Array) -> Array:
    """[P, G, K]: standardised over all the `real` turns of a group."""
    return advantages.group_relative(x.reshape(len(x), -1), real.reshape(len(x), -1)).reshape(x.shape)


def _to_go(x: Array, real: Array, gamma: float) -> Array:
    return advantages.gae(x, jnp.zeros_like(x), real, gamma=gamma)[1]


def _later(x: Array, steps: int = 1, fill: float = 0) -> Array:
    """Each turn's entry from `steps` turns later."""
    places = np.arange(x.shape[-1]) + steps
    return jnp.where((places >= 0) & (places < x.shape[-1]), jnp.roll(x, -steps, -1), np.array(fill, x.dtype))


def _class_mean(x: Array, classes: Array, real: Array) -> tuple[Array, Array]:
    """For each turn, the mean of `x` over its group's real turns of the same class, and their number."""

    def mean(x: Array, classes: Array, real: Array) -> tuple[Array, Array]:
        totals, counts = (
            jax.ops.segment_sum(y.ravel(), classes.ravel(), 2 * x.size)[classes] for y in (x * real, 1.0 * real)
        )
        return totals / jnp.maximum(counts, 1), counts

    return jax.vmap(mean)(x, classes, real)


def turn_ppo() -> ConfigDict:
    """`ppo` with GAE over turns: a turn is one action, whose value is read before its first token."""
    recipe = ppo()
    recipe.derive["raw_advantages,returns"] = bind(advantages.turn_gae)
    recipe.losses.value.weights = bind(on_first_tokens)
    return recipe


def on_first_tokens(mask: Array, turn_ids: Array) -> Array:
    return losses.token_mean(advantages.turn_starts(mask, turn_ids))


def gigpo() -> ConfigDict:
    """GRPO's advantage, plus each turn's discounted return relative to the group's other turns in the same state.

    The ratio is for each token, as in the authors' code. States must match exactly. The penalty for an illegal action
    lowers only its turn's own return, and not the episode's, so it does nothing in a state that is met once.
    """
    return online(derive=dict(advantages=in_groups), losses=policy_terms(losses.ppo_clip, losses.token_mean, kl=0.01))


@compares_group
def in_groups(
    rewards: Array,
    turn_rewards: Array,
    state_ids: Array,
    legal: Array,
    valid: Array,
    mask: Array,
    turn_ids: Array,
    *,
    gamma: float = 0.95,
    weight: float = 1.0,
    scale: bool = True,
    illegal: float = 0.1,
) -> Array:
    real = played(mask, turn_ids, turn_rewards)
    returns = _to_go(turn_rewards, real, gamma) - illegal * (real & ~legal)
    # Measured from the best of their state, ties are exact zeros.
    best = jax.vmap(lambda x, ids: jax.ops.segment_max(x.ravel(), ids.ravel(), 2 * x.size)[ids])
    returns = jnp.where(real, returns - best(jnp.where(real, returns, -jnp.inf), state_ids), 0.0)
    mean, count = _class_mean(returns, state_ids, real)
    variance = _class_mean(jnp.square(returns - mean), state_ids, real)[0] * count / jnp.maximum(count - 1, 1)
    own = (returns - mean) / (jnp.sqrt(variance) + 1e-6 if scale else 1.0)
    return to_tokens(advantages.group_relative(rewards, valid, scale=scale)[..., None] + weight * own, turn_ids)


def loop() -> ConfigDict:
    """Leave-one-out advantages under PPO's clip for two epochs, without the episodes that have next to none."""
    terms = policy_terms(losses.ppo_clip, losses.sequence_mean, low=1 - 1 / 1.1, high=0.1)
    return online(
        derive=dict(advantages=advantages.leave_one_out, valid=telling), losses=terms, epochs=2, minibatches=4
    )


def telling(advantages: Array, valid: Array, *, least: float = 0.01) -> Array:
    return valid & (jnp.abs(advantages) >= least)


def salt() -> ConfigDict:
    """GRPO in which the turns of a group with the same state, action and next state share their mean advantage.

    No code of the authors' was found. A state is the last `history` actions and observations, which must match
    exactly, where the paper also compares embeddings.
    """
    stages = dict(of_episodes=advantages.group_relative, advantages=bind(by_edge, advantages=use("of_episodes")))
    return like_grpo(derive=stages)


def by_edge(
    advantages: Array,
    turn_rewards: Array,
    state_ids: Array,
    action_ids: Array,
    mask: Array,
    turn_ids: Array,
    *,
    history: int = 3,
) -> Array:
    columns = [_later(state_ids, i, -1) for i in range(1 - max(history, 1), 2)]
    columns += [_later(action_ids, i, -1) for i in range(-history, 1)]
    edges = jnp.stack(columns, -1).reshape(len(state_ids), -1, len(columns))
    classes = jax.vmap(lambda x: jnp.unique(x, return_inverse=True, axis=0, size=len(x))[1])(edges)
    each = jnp.broadcast_to(advantages[..., None], state_ids.shape)
    mean, _ = _class_mean(each, classes.reshape(each.shape), played(mask, turn_ids, turn_rewards))
    return to_tokens(mean, turn_ids)


def empg() -> ConfigDict:
    """GRPO's advantage, larger on confident turns, with a bonus for a turn that leads to a confident one."""
    stages = dict(of_episodes=advantages.group_relative, advantages=bind(by_confidence, advantages=use("of_episodes")))
    return like_grpo(derive=stages)


def by_confidence(
    advantages: Array,
    sampler_entropy: Array,
    turn_rewards: Array,
    mask: Array,
    turn_ids: Array,
    *,
    k: float = 1.0,
    k_next: float = 1.0,
    zeta: float = 0.05,
) -> Array:
    total, tokens = (by_turn(x, mask, turn_ids, turns=turn_rewards.shape[-1]) for x in (sampler_entropy, 1.0))
    real = tokens > 0
    entropy = total / jnp.maximum(tokens, 1)
    above = jnp.where(real, entropy - entropy.min(where=real, initial=jnp.inf), 0.0)
    h = above / (above.max() + 1e-8)
    scale = jnp.exp(-k * h) / (mean_where(jnp.exp(-k * h), real) + 1e-8)
    each = advantages[..., None] * scale + zeta * _later(real * jnp.exp(-k_next * h))
    return to_tokens(each - mean_where(each, real), turn_ids)


def g_ra() -> ConfigDict:
    """GRPO in which the rewards of earlier turns count only if the last turn's reaches the `gate`.

    No code of the authors' was found. There are two levels of priority, and the gate suits outcomes of 0 and 1.
    """
    return like_grpo(derive=dict(rewards=gated, advantages=advantages.group_relative))


def gated(rewards: Array, turn_rewards: Array, mask: Array, turn_ids: Array, *, gate: float = 1.0) -> Array:
    earlier = turn_rewards.sum(-1, where=_later(played(mask, turn_ids, turn_rewards)))
    return jnp.where(rewards - earlier >= gate - 1e-6, rewards, rewards - earlier)


def igpo() -> ConfigDict:
    """Each turn but the last earns the rise that it brings in the policy's belief in the column `answer`.

    The last earns the episode's reward. The authors' later scripts set `logs` and `apart`.
    """
    return like_grpo(collect=with_beliefs, derive=dict(advantages=information_gains))


@reads("answer", text=False)
@adds(beliefs=3)
def with_beliefs(rollout: Rollout, tasks: Sequence[Task], *, template: str = "The answer is") -> Rollouts:
    """`beliefs` [P, G, K] is the mean log-probability of the answer's tokens, were it to be given in that turn."""
    batch = rollout(tasks)
    beliefs = np.zeros((one_turn(batch.named()) | batch.named())["turn_rewards"].shape, np.float32)
    turns = TurnIndex.of(batch)
    leads = [np.array(rollout.encode(rollout.before_answer(task) + template), int) for task in tasks]
    answers = [np.array(rollout.encode(f" {task.row['answer']}")) for task in tasks]
    # An episode of one turn has no gain, and first turns are alike throughout a group.
    several = np.where(batch.mask, batch.turn_ids, 0).max(-1)[*turns.places.T[:2]] > 0
    asked = {i: (turns.places[i, 0], *turns.tokens(i)[0]) for i in np.flatnonzero(several).tolist()}
    if distinct := list(dict.fromkeys(asked.values())):
        rows = [Example(0, {}, np.r_[context, leads[p]], [answers[p]], [answers[p] >= 0]) for p, *context in distinct]
        written = assembly.written(rows)
        found = dict(zip(distinct, rollout.logprobs(written).mean(-1, where=written.mask)[:, 0], strict=True))
        beliefs[*turns.places[list(asked)].T] = [found[key] for key in asked.values()]
    return batch.adding(beliefs=beliefs)


@compares_group
def information_gains(
    beliefs: Array,
    rewards: Array,
    turn_rewards: Array,
    mask: Array,
    turn_ids: Array,
    *,
    gamma: float = 1.0,
    logs: bool = False,
    apart: bool = False,
) -> Array:
    """With `logs`, gains are in log-probability. With `apart`, gains and outcomes are each standardised alone."""
    real = played(mask, turn_ids, turn_rewards)
    beliefs = beliefs[..., : turn_rewards.shape[-1]]
    beliefs = beliefs if logs else jnp.exp(beliefs)
    earlier = _later(real)
    each = jnp.where(earlier, _later(beliefs) - beliefs, rewards[..., None])
    scaled = among_turns(each, earlier) + among_turns(each, real & ~earlier) if apart else among_turns(each, real)
    return to_tokens(_to_go(scaled, real, gamma), turn_ids)
