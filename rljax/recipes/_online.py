"""The builder of recipes that train on the policy's own samples, its parts, and GRPO and PPO, which others extend."""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypedDict, Unpack

from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind, node, use
from rljax.learners import TextLearner, term
from rljax.learners.schedule import update_policy
from rljax.learners.sources import Sampled, sample_groups

# A function, or a config node that `rljax.bind` has made of one.
Bindable: TypeAlias = Callable[..., object] | ConfigDict


class OnlineOptions(TypedDict, total=False):
    """The arguments that the other builders pass on to `online`, which describes them."""

    evaluate: Bindable
    epochs: int
    minibatches: int
    before_update: Mapping[str, Bindable]
    readouts: Mapping[str, Bindable]
    critic: ConfigDict
    head: Bindable
    models: Mapping[str, Bindable]
    reset_reference: int
    delay: int
    delay_mix: float
    trainers: Mapping[str, Bindable]
    schedule: Bindable


def online(
    *,
    derive: Mapping[str, Bindable],
    losses: Mapping[str, Bindable],
    collect: Bindable = sample_groups,
    evaluate: Bindable = sample_groups,
    epochs: int = 1,
    minibatches: int = 1,
    before_update: Mapping[str, Bindable] | None = None,
    readouts: Mapping[str, Bindable] | None = None,
    critic: ConfigDict | None = None,
    head: Bindable | None = None,
    models: Mapping[str, Bindable] | None = None,
    reset_reference: int = 0,
    delay: int = 0,
    delay_mix: float = 1.0,
    trainers: Mapping[str, Bindable] | None = None,
    schedule: Bindable = update_policy,
) -> ConfigDict:
    """Returns a recipe that trains on the policy's own samples. docs/architecture.md has the details.

    A *stage* is a function whose parameters name the arrays of the batch that it needs.

    Args:
      derive: stages that run in order on the whole batch. Each adds or replaces the array that its key names, such as
        `advantages`.
      losses: the terms of the loss, by name; see `rljax.term`.
      collect: the collector, a plain Python function that samples and returns each step's batch.
      evaluate: the function that returns an evaluation's batch. It may take `rollout`, `tasks`, `reference` and `head`.
      epochs: the passes over each batch.
      minibatches: the optimizer steps in each pass. With one optimizer step for a batch, PPO's ratio is 1 and is never
        clipped.
      before_update: stages that run before each optimizer step, on its minibatch, with the model's current outputs.
      readouts: further outputs of the model. Each is a function from `logprobs` [..., V] over the vocabulary to [...].
        It may also take `tokens`, `stop_ids`, the `hidden` state before the token, `head`, and any array [P, G, T, ...]
        of the batch. A parameter named `delayed`, or after one of `models`, gets that model's log-probabilities.
      critic: the settings of a value head, from `critic()`. The head supplies `values`.
      head: a function of `width`, `vocabulary` and `rng` that makes further trained weights. Losses and readouts take
        those weights as `head`.
      models: other models that `collect` and readouts can take by name. Give them as for `config.needs`.
      reset_reference: the step after which the current policy becomes the reference; 0 for never.
      delay: the steps between refreshes of `delayed`, a copy of the policy that lags behind it; 0 for no copy.
      delay_mix: the policy's share in each refresh. Below 1, `delayed` is an exponential moving average.
      trainers: further models that are trained beside the policy, by name. Each starts as a copy of the policy. A value
        is a function from the run's `config` to the config of that model's updates, which `run_of` helps to make.
      schedule: a plain Python function that updates `policy`, and each of `trainers`, on a step's `batch`. It returns
        the metrics.
    """
    return node(
        learner=TextLearner,
        source=bind(Sampled),
        schedule=bound(schedule),
        trainers=_all_bound(trainers),
        kind="prompts",
        scorer=False,
        head=None if head is None else bound(head),
        collect=bound(collect),
        evaluate=bound(evaluate),
        derive=_all_bound(derive),
        before_update=_all_bound(before_update),
        losses={name: fn if isinstance(fn, ConfigDict) else term(fn) for name, fn in losses.items()},
        epochs=epochs,
        minibatches=minibatches,
        readouts=_all_bound(readouts),
        critic=critic,
        models=_all_bound(models),
        reset_reference=reset_reference,
        delay=delay,
        delay_mix=delay_mix,
    )


def bound(fn: Bindable) -> ConfigDict:
    """Returns the config node of a function, with its default settings. A node is returned unchanged."""
    return fn if isinstance(fn, ConfigDict) else bind(fn)


def _all_bound(functions: Mapping[str, Bindable] | None) -> dict[str, ConfigDict]:
    return {name: bound(fn) for name, fn in (functions or {}).items()}


def with_settings(recipe: ConfigDict, **settings: object) -> ConfigDict:
    """Returns a copy of a recipe with some keys added or replaced, such as settings that its `schedule` reads."""
    return node(**dict(recipe.items()) | settings)


def critic(*, separate: bool = False, rate_scale: float = 1.0, per_reward: bool = False) -> ConfigDict:
    """Returns the settings of a value head, for `online`.

    The head starts at zero, and its gradient is clipped together with the policy's.

    Args:
      separate: puts the head on its own copy of the policy's trained weights, and not on the policy itself.
      rate_scale: multiplies the learning rate of the head, and of that copy.
      per_reward: predicts a value for each of the F reward functions and one more, so `values` is [P, G, T, F + 1].
    """
    return node(separate=separate, rate_scale=rate_scale, per_reward=per_reward)


def policy_terms(
    loss: Callable[..., object], weights: Bindable, kl: float = 0.0, **settings: object
) -> dict[str, ConfigDict]:
    """Returns the usual `losses` of an online recipe: the terms `policy`, `kl` and `entropy`.

    A term whose `coef` is 0 is not computed. The entropy bonus has the coefficient 0 until a config sets it.

    Args:
      loss: the policy loss. A response's loss must not depend on the other responses of its group.
      weights: how all three terms are averaged, such as `losses.token_mean`.
      kl: the coefficient of the KL penalty against the reference model.
      **settings: values for the keyword-only parameters of `loss`.
    """
    return dict(
        policy=term(loss, weights=weights, rowwise=True, **settings),  # type: ignore[arg-type]
        kl=term(losses.kl, coef=kl, weights=weights, rowwise=True),
        entropy=term(losses.entropy_bonus, coef=0.0, weights=weights, rowwise=True),
    )


def grpo_with(
    *,
    derive: Mapping[str, Bindable] | None = None,
    losses: Mapping[str, Bindable] | None = None,
    collect: Bindable = sample_groups,
    **more: Unpack[OnlineOptions],
) -> ConfigDict:
    """GRPO's recipe, with any of the arguments of `online` replaced."""
    plain = grpo()
    return online(
        derive=plain.derive if derive is None else derive,
        losses=plain.losses if losses is None else losses,
        collect=collect,
        **more,
    )


def grpo() -> ConfigDict:
    """GRPO: advantages relative to the group, PPO's clip, and a mean over each response and then over responses.

    Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300. Its KL term has the coefficient 0.04; here it is off, and needs
    no reference model, until `recipe.losses.kl.coef` is set. The reference is never refreshed.
    """
    return online(
        derive=dict(advantages=advantages.group_relative),
        losses=policy_terms(losses.ppo_clip, losses.sequence_mean),
    )


def ppo(**first: Bindable) -> ConfigDict:
    """PPO: a critic with a clipped loss, whitened GAE, a KL penalty in the reward, and the clipped surrogate.

    Schulman et al. 2017, arXiv:1707.06347, in the form for language models of Ziegler et al. 2019, arXiv:1909.08593.
    The clips, the penalty and the four updates a batch are verl's defaults, without its dual clip. The critic is a head
    on the policy, at the policy's rate; verl's is `recipe.critic.separate`, with a `rate_scale` of 10. The penalty
    adapts once its `target` is set.

    Args:
      **first: stages of `derive` that run before PPO's own, such as one that reshapes `rewards`.
    """
    stages = {
        "token_rewards,kl_coef": advantages.token_kl_penalty,
        "raw_advantages,returns": advantages.gae,
        "advantages": bind(advantages.whiten, x=use("raw_advantages")),
    }
    terms = policy_terms(losses.ppo_clip, losses.token_mean)
    terms["value"] = term(losses.value_clip, coef=0.1, rowwise=True)
    return online(derive=first | stages, losses=terms, critic=critic(), minibatches=4)
