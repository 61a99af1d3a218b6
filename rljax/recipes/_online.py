"""How a recipe for the online learner is put together, and the two that most others start from."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind, node, use
from rljax.learners import TextLearner, term
from rljax.learners.schedule import update_policy
from rljax.learners.sources import Sampled, sample_groups
from rljax.marks import with_memory


def online(
    *,
    derive: Mapping[str, Any],
    losses: Mapping[str, Any],
    collect: Any = sample_groups,
    evaluate: Any = sample_groups,
    epochs: int = 1,
    minibatches: int = 1,
    before_update: Mapping[str, Any] | None = None,
    readouts: Mapping[str, Any] | None = None,
    critic: ConfigDict | None = None,
    head: Any = None,
    models: Mapping[str, Any] | None = None,
    reset_reference: int = 0,
    delay: int = 0,
    delay_mix: float = 1.0,
    trainers: Mapping[str, Any] | None = None,
    schedule: Any = update_policy,
) -> ConfigDict:
    """A recipe that trains on the policy's own samples. docs/architecture.md has the details.

    Args:
      derive: stages that run in order on the whole batch, each adding or replacing the array that its key names.
      losses: the named terms of the loss; see `rljax.term`.
      collect: host code that makes a batch.
      evaluate: host code that makes the batch of an evaluation, from `rollout`, `tasks`, `reference` and `head`.
      epochs: passes over each batch.
      minibatches: updates in each pass. With one update for a batch, the ratio is 1 and no clip ever fires.
      before_update: stages that run before each update, on its rows, with the model's outputs as they then are.
      readouts: further outputs of the model, each a function from `logprobs` [..., V] to [...]. It may also ask for
        `tokens`, `stop_ids`, the `hidden` state before the token, `head`, any array [P, G, T, ...] of the batch,
        and the log-probabilities of `delayed` or of one of `models`, by its name.
      critic: from `critic()`, which supplies `values`.
      head: makes further weights from `width`, `vocabulary` and `rng`, which losses and readouts get as `head`.
      models: other models that `collect` and readouts can ask for, given as for `config.needs`.
      reset_reference: the step after which the policy becomes the reference; 0 for never.
      delay: the steps between refreshes of `delayed`, a copy of the policy; 0 for no copy.
      delay_mix: the policy's share in each refresh. Below 1, the copy is a moving average.
      trainers: further models that are trained beside the policy, each starting as a copy of it. Each is a function
        from the run's `config` to the config of its own updates, such as `run_of` makes.
      schedule: host code that updates `policy`, and each of `trainers`, on a step's `batch`, and returns the metrics.
    """
    return node(
        learner=TextLearner,
        source=bind(Sampled),
        schedule=bound(schedule),
        trainers={name: bound(fn) for name, fn in (trainers or {}).items()},
        kind="prompts",
        scorer=False,
        head=head and bound(head),
        collect=bound(collect),
        evaluate=bound(evaluate),
        derive={name: bound(fn) for name, fn in derive.items()},
        before_update={name: bound(fn) for name, fn in (before_update or {}).items()},
        losses={name: fn if isinstance(fn, ConfigDict) else term(fn) for name, fn in losses.items()},
        epochs=epochs,
        minibatches=minibatches,
        readouts={name: bound(fn) for name, fn in (readouts or {}).items()},
        critic=critic,
        models={name: bound(fn) for name, fn in (models or {}).items()},
        reset_reference=reset_reference,
        delay=delay,
        delay_mix=delay_mix,
    )


def with_settings(recipe: ConfigDict, **settings: Any) -> ConfigDict:
    """A copy of a recipe with further keys, or with other values for some."""
    return node(**dict(recipe.items()) | settings)


def bound(fn: Any) -> ConfigDict:
    return fn if isinstance(fn, ConfigDict) else bind(fn)


def critic(*, separate: bool = False, rate_scale: float = 1.0, per_reward: bool = False) -> ConfigDict:
    """A value head, which starts at zero. Its gradient is clipped together with the policy's.

    Args:
      separate: puts it on a copy of the policy's trained weights, rather than on the policy itself.
      rate_scale: multiplies the learning rate of the head, and of that copy.
      per_reward: makes `values` [P, G, T, rewards + 1].
    """
    return node(separate=separate, rate_scale=rate_scale, per_reward=per_reward)


def policy_terms(
    loss: Callable[..., Any], weights: Callable[..., Any], kl: float = 0.0, **settings: Any
) -> dict[str, ConfigDict]:
    """A loss for each row, with a KL term and an entropy bonus that are off until their `coef` is set."""
    return dict(
        policy=term(loss, weights=weights, rowwise=True, **settings),
        kl=term(losses.kl, coef=kl, weights=weights, rowwise=True),
        entropy=term(losses.entropy_bonus, coef=0.0, weights=weights, rowwise=True),
    )


def like_grpo(**changes: Any) -> ConfigDict:
    """GRPO, with some of the arguments of `online` replaced."""
    terms = policy_terms(losses.ppo_clip, losses.sequence_mean)
    defaults: dict[str, Any] = dict(derive=dict(advantages=advantages.group_relative), losses=terms)
    return online(**defaults | changes)


def centred() -> dict[str, ConfigDict]:
    """The `derive` of methods that take the group's mean from each reward, and do not scale it."""
    return dict(advantages=bind(advantages.group_relative, scale=False))


def grpo() -> ConfigDict:
    """Advantages relative to the group, PPO's clip, and a mean over each response and then over responses.

    Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300. Its KL term has the coefficient 0.04; here it is off, and needs
    no reference model, until `recipe.losses.kl.coef` is set. The reference is never refreshed.
    """
    return like_grpo()


def ppo(**first: Any) -> ConfigDict:
    """A critic with a clipped loss, whitened GAE, a KL penalty in the reward, and PPO's clip. `first` stages go first.

    Schulman et al. 2017, arXiv:1707.06347, in the form for language models of Ziegler et al. 2019, arXiv:1909.08593.
    The clips, the penalty and the four updates a batch are verl's defaults, without its dual clip. The critic is a head
    on the policy, at the policy's rate; verl's is `recipe.critic.separate`, with a `rate_scale` of 10. The penalty
    adapts once its `target` is set.
    """
    return online(
        derive=first
        | {
            "token_rewards,kl_coef": kl_penalised,
            "raw_advantages,returns": advantages.gae,
            "advantages": bind(advantages.whiten, x=use("raw_advantages")),
        },
        losses=policy_terms(losses.ppo_clip, losses.token_mean)
        | dict(value=term(losses.value_clip, coef=0.1, rowwise=True)),
        critic=critic(),
        minibatches=4,
    )


@with_memory(lambda: jnp.float32(1))
def kl_penalised(
    memory: Array,
    rewards: Array,
    logprobs: Array,
    ref_logprobs: Array,
    mask: Array,
    turn_rewards: Array | None = None,
    turn_ids: Array | None = None,
    *,
    beta: float = 0.001,
    target: float = 0.0,
    horizon: float = 10000.0,
) -> tuple[tuple[Array, Array], Array]:
    """Token rewards with a KL penalty on every token, and its coefficient.

    With a `target`, the coefficient adapts until a response's summed KL is that, as in Ziegler et al. 2019,
    arXiv:1909.08593. It can change by a fifth for every `horizon` responses.
    """
    kl = jnp.where(mask, logprobs - ref_logprobs, 0.0)
    rows = mask.any(-1).sum()
    coef = beta * memory
    error = jnp.clip(kl.sum() / jnp.maximum(rows, 1) / target - 1, -0.2, 0.2) if target else 0.0
    placed = advantages.token_rewards(rewards, mask, turn_rewards, turn_ids)
    return (placed - coef * kl, coef), memory * (1 + error * rows / horizon)


def less_kl(rewards: Array, logprobs: Array, ref_logprobs: Array, mask: Array, *, beta: float = 0.001) -> Array:
    """Each reward less `beta` times its response's log-ratio to the reference."""
    return rewards - beta * (logprobs - ref_logprobs).sum(-1, where=mask)
