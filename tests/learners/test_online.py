import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import collect, fixed_rollouts, gradient, quick, update

import rljax
from rljax import UsageError, bind, losses, optimizers, term, use
from rljax.evaluation import scores
from rljax.experiments import arithmetic
from rljax.learners import TextLearner


def one_step(config):
    learner = TextLearner(config)
    state, batch = collect(learner, learner.init(), 1)
    return batch, *update(learner, state, batch.data, 1)


@pytest.mark.parametrize("changes", [{"rollout.temperature": 0.7}, {"rollout.top_k": 5, "rollout.top_p": 0.8}])
def test_the_first_ratio_is_one_at_any_temperature_and_filter(changes):
    config = quick(changes | {"recipe.epochs": 2, "optimizer.learning_rate": 0.0})
    config.recipe.losses.ratio = term(lambda logprobs, old_logprobs: jnp.exp(logprobs - old_logprobs), rowwise=True)
    *_, metrics = one_step(config)
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["loss/ratio"] == pytest.approx(1, abs=1e-5)


def test_filtered_sampler_logprobs_are_refused_as_a_denominator():
    config = quick({"rollout.top_p": 0.9})
    config.recipe.losses.policy = term(losses.ppo_clip, old_logprobs=use("sampler_logprobs"))
    with pytest.raises(UsageError, match="top_p"):
        TextLearner(config)


def test_later_updates_of_a_batch_are_measured_against_the_policy_that_sampled():
    config = quick({"recipe.epochs": 2, "recipe.minibatches": 2})
    config.recipe.losses.moved = term(lambda logprobs, old_logprobs: jnp.abs(logprobs - old_logprobs), coef=1e-9)
    batch, state, metrics = one_step(config)
    assert state.train.policy.optimizer.count == 4
    assert metrics["trained_tokens"] == 2 * batch.data.mask.sum()
    assert metrics["loss/moved"] > 1e-3 and metrics["logprob_gap"] < 1e-5


def test_bfloat16_keeps_float32_weights_so_that_small_updates_count():
    config = quick({"model.dtype": "bfloat16", "optimizer.learning_rate": 1e-6, "recipe.losses.kl.coef": 0.1})
    before = TextLearner(config).init().train.policy.params["norm/scale"]
    _, state, metrics = one_step(config)
    assert {x.dtype for x in jax.tree.leaves((state.train.policy.params, state.train.policy.optimizer[1:]))} == {
        np.dtype("float32")
    }
    assert (state.train.policy.params["norm/scale"] != before).all()
    assert 0 < metrics["logprob_gap"] < 0.05
    assert metrics["loss/kl"] < 1e-4


def test_no_reference_is_held_unless_a_term_asks_for_it():
    assert not TextLearner(quick()).abstract_state().train.policy.reference


def test_updates_are_those_of_optax_adamw_with_clipping():
    settings = {"weight_decay": 0.1, "clip_norm": 0.5, "b2": 0.9, "learning_rate": 0.01}
    learner = TextLearner(quick({f"optimizer.{key}": value for key, value in settings.items()}))
    state = learner.init()
    params = jax.device_get(state.train.policy.params)
    matrices = {name: "norm" not in name for name in params}
    tx = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, b2=0.9, weight_decay=0.1, mask=matrices))
    moments = tx.init(params)
    for seed in range(2):
        batch = fixed_rollouts([5, 9], [[3, 8], [8, 2]], seed=seed)
        updates, moments = jax.jit(tx.update)(gradient(learner, state, batch)[0], moments, params)
        params = jax.device_get(jax.jit(optax.apply_updates)(params, updates))
        state, metrics = update(learner, state, batch, seed + 1)
        assert metrics["grad_norm"] > 0.5
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), state.train.policy.params, params)


def test_schedules():
    def rates(schedule):
        changes = {"optimizer.schedule": schedule, "optimizer.warmup_steps": 2, "optimizer.learning_rate": 1.0}
        return list(map(optimizers.Optimizer.of(quick(changes | {"steps": 6})).rate, range(1, 7)))

    assert rates("constant") == [0.5, 1, 1, 1, 1, 1]
    assert rates("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)


def test_a_gradient_that_is_not_finite_is_reported_and_never_applied(messages):
    config = quick()
    config.recipe.losses.broken = term(lambda logprobs: jnp.sqrt(logprobs), rowwise=True)
    before = jax.device_get(TextLearner(config).init().train.policy)
    _, state, metrics = one_step(config)
    assert metrics["skipped_updates"] == 1 and any("not finite" in line for line in messages)
    for part in ("params", "optimizer"):
        jax.tree.map(np.testing.assert_array_equal, getattr(state.train.policy, part), getattr(before, part))


def test_a_repeated_prompt_gets_new_responses_at_the_next_step():
    learner = TextLearner(quick())
    state = learner.init()
    first, second = (collect(learner, state, step)[1].data for step in (1, 2))
    np.testing.assert_array_equal(first.prompt_tokens, second.prompt_tokens)
    assert (first.tokens != second.tokens).mean() > 0.9


def test_the_stop_token_is_trained_on_though_it_is_also_the_pad_token():
    learner = TextLearner(quick({"model.alphabet": "ahst:"}))
    rollouts = collect(learner, learner.init(), 1)[1].data
    assert (rollouts.prompt_tokens[rollouts.prompt_mask] == 0).any() and rollouts.finished.any()
    np.testing.assert_array_equal(((rollouts.tokens == 0) & rollouts.mask).sum(-1), rollouts.finished)


def test_rewards_are_weighted_and_logged_apart_and_unscored_rows_get_no_advantage():
    def partly(completions, **_):
        return [None if i % 4 == 0 else i % 2 for i in range(len(completions))]

    config = quick({"correct.reward": ""})
    config.rewards = rljax.config.node(a=rljax.rewards.weighted(partly, 3.0), b=partly)
    learner = TextLearner(config)
    state, batch = collect(learner, learner.init(), 1)
    assert batch.metrics["rewards/a"] == pytest.approx(2 / 3) and batch.metrics["reward/mean"] == pytest.approx(8 / 3)
    assert batch.metrics["reward/unscored"] == 4
    advantages = learner.trainer.prepare(state.train.policy, batch.data, 1, jax.random.key(0))["advantages"][..., 0]
    np.testing.assert_allclose(advantages, np.tile([0, 1, -2, 1], (4, 1)) / np.sqrt(3), rtol=1e-5)


def test_a_misspelt_input_fails_at_set_up_and_lists_the_known_ones():
    config = quick()
    config.recipe.derive.advantages = bind(lambda reward: reward)
    with pytest.raises(UsageError, match=r"'reward'.*Did you mean 'rewards'.*ref_logprobs"):
        TextLearner(config)


def test_evaluation_by_hand():
    metrics = scores.summarise(np.array([[1, 0, 0, 0], [1, 1, 1, np.nan], [np.nan] * 4]))
    assert (metrics["score"], metrics["pass@1"], metrics["stderr"]) == pytest.approx((0.625, 0.625, 0.375))
    assert (metrics["pass@2"], metrics["pass@4"], metrics["tasks"], metrics["unscored"]) == (0.75, 1, 2, 5)


def test_stages_keep_the_order_written_and_one_without_effect_is_refused():
    config = quick()
    shaping, advantages = bind(lambda rewards: rewards**2), config.recipe.derive.advantages
    config.recipe.derive.rewards = shaping
    with pytest.raises(UsageError, match=r"The stage 'rewards' of recipe\.derive would have no effect"):
        TextLearner(config)
    config.recipe.derive = dict(rewards=shaping, advantages=advantages)
    assert [each.label for each in TextLearner(config).trainer.objective.stages] == ["rewards", "advantages"]


def test_a_right_reply_on_which_another_reward_failed_gets_the_lowest_score():
    def right(completions):
        return [i % 2 for i in range(len(completions))]

    def fragile(completion_ids):
        return [1 / (ids[0] % 2) for ids in completion_ids]

    learner = TextLearner(rljax.text_config("smoke", source=arithmetic.sums, rewards=[right, fragile]))
    batch = learner.evaluate(learner.init(), 0)
    survived = batch.data.tokens[..., 0].ravel() % 2
    assert batch.data.valid.all() and batch.metrics["failures"] == (survived == 0).sum() > 0
    assert batch.metrics["score"] == np.mean(right(survived) * survived) < 0.5
