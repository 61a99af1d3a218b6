"""What an update hands to a loss, and does with its gradient. No model runs."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import table
from helpers import fixed_rollouts, playing
from rljax.experiments import toy

import rljax
from rljax import bind, optimizers, term
from rljax.learners import Online
from rljax.recipes.agents import _archer
from rljax.training.gradient import Gradient
from rljax.training.objective import Objective

BATCH = fixed_rollouts([2, 2], [[2, 1], [1, 2]], [[1, 0], [0, 1]])


def moments_of(params):
    return optax.ScaleByAdamState(np.int32(0), *(jax.tree.map(np.zeros_like, params) for _ in range(2)))


def updated(changes, batch=BATCH, step=1):
    """The arrays of each update, and the last state. Every log-probability is the one weight, whose gradient is 1."""
    updater, seen = Online(rljax.config.override(toy.get_config("smoke"), changes)).updater, []
    params = {"w": np.float32(-1)}

    def summed(params, frozen, rollouts, arrays, skip_rows):
        seen.append(arrays)
        return {"w": np.float32(1)}, {"tokens": 0}

    updater.summed = summed
    updater.network.read = lambda params, *_: {"logprobs": np.full(batch.mask.shape, params["w"])}
    state = {"params": params, "optimizer": moments_of(params), "frozen": {"weights": {}, "reference": {}}}
    return seen, updater(state, batch, step, jax.random.key(0))[0]


@pytest.mark.parametrize(
    ("changes", "labels"), [({"recipe.epochs": 2}, [0, 0]), ({"recipe.minibatches": 2}, [0, 0]), ({}, [0, 1])]
)
def test_whatever_makes_a_second_update_it_gets_the_log_probabilities_from_before_the_first(changes, labels):
    seen, state = updated(changes, BATCH.adding(minibatch=np.array(labels)))
    assert len(seen) == 2 and state["params"]["w"] < -1
    assert all((arrays["old_logprobs"] == -1).all() for arrays in seen)


def test_progress_is_the_share_of_the_steps_before_this_one():
    assert updated({"steps": 4}, step=4)[0][0]["progress"] == 0.75


def test_a_stage_before_an_update_can_drop_rows_and_give_advantages_by_row():
    config = toy.get_config("smoke")
    config.recipe.before_update = dict(
        valid=bind(lambda rewards: rewards > 0), advantages=bind(lambda rewards: rewards)
    )
    arrays = BATCH.named() | {"valid": np.array([[True, True], [False, False]])}  # the second prompt is another's
    found = Objective(config).before_update(arrays)
    assert found["mask"].tolist() == [[[True, True], [False, False]], [[False, False], [False, False]]]
    np.testing.assert_array_equal(found["advantages"], found["mask"])


def test_a_batch_with_no_valid_row_takes_no_step():
    state = updated({}, BATCH.replace(valid=BATCH.valid & False))[1]
    assert (state["params"]["w"], state["optimizer"].count) == (-1, 0)


def test_in_a_batchs_only_update_the_old_outputs_are_constants_and_masked_tokens_get_no_gradient():
    def ratios(logprobs, old_logprobs):
        return jnp.exp(logprobs - old_logprobs).sum(-1)

    config = toy.get_config("smoke")
    config.recipe.losses = dict(ratio=term(ratios))

    class Network:
        def __call__(self, params, *_):
            return {"logprobs": params}

        def head(self, params):
            return {}

    own = types.SimpleNamespace(objective=Objective(config), network=Network(), _measure=lambda *_: {})
    mask, weights = BATCH.mask[0], np.float32([[1, 2], [3, 0]])

    def loss(logprobs):
        return Gradient._loss(own, logprobs, {}, None, {"mask": mask}, {"ratio": weights}, {}, keep="", group_size=2)[0]

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(-np.ones((2, 2), np.float32)), [[3, 3], [3, 0]])


def test_weights_stop_at_the_mask_and_a_loss_that_compares_rows_gets_their_whole_group():
    config = toy.get_config("smoke")
    first_row = bind(lambda mask: jnp.zeros(mask.shape).at[1, 0].set(1))
    config.recipe.losses = dict(policy=term(lambda logprobs: logprobs.mean(1, keepdims=True), weights=first_row))
    weights, needed = jax.jit(Objective(config).weigh)({"mask": BATCH.mask, "valid": BATCH.valid})
    assert np.argwhere(weights["policy"]).tolist() == [[1, 0, 0]]
    assert needed.tolist() == [[False, False], [True, True]]


def test_the_length_limit_of_an_episode_counts_all_its_turns():
    objective = Objective(playing("dr_grpo", {"env.max_turns": 3, "rollout.max_new_tokens": 5}))
    assert jax.jit(objective.derive)(BATCH.named() | {"key": jax.random.key(0)}, {})["max_length"] == 15


@pytest.mark.parametrize(("limit", "clipped"), [(10.0, [3, 4]), (1.0, [0.6, 0.8]), (0.0, [3, 4])])
def test_only_a_longer_gradient_is_clipped_and_a_critic_has_its_own_rate(limit, clipped):
    changes = {"optimizer.clip_norm": limit, "optimizer.learning_rate": 0.1, "recipe.critic.rate_scale": 5.0}
    settings = optimizers.Optimizer.of(table.objective_of("ppo", changes)[0]).arguments(1)
    params, gradient = (dict(zip(("a", "critic/a"), np.float32(x), strict=True)) for x in ([0, 0], [3, 4]))
    params, moments, norm = optimizers.apply(params, moments_of(params), gradient, settings)
    assert norm == 5
    np.testing.assert_allclose(list(moments.mu.values()), (1 - settings["b1"]) * np.array(clipped), rtol=1e-5)
    np.testing.assert_allclose(list(params.values()), [-0.1, -0.5], rtol=1e-4)  # Adam's first step is the rate


def test_archer_bootstraps_from_each_target_head_and_follows_the_lesser_estimates(monkeypatch):
    sizes = dict(gamma=0.5, steps=1, actor_steps=1, batch=2, warmup=0)
    learner, seen = object.__new__(_archer.Archer), {}
    learner.config = playing("archer", {f"recipe.critic_model.{key}": x for key, x in sizes.items()})
    one, two, three = np.arange(1, 4)[:, None]
    transitions = [_archer._Transition(one, one, 1.0, three), _archer._Transition(two, one, 2.0, None)]

    def estimates(state, pairs, delayed=False):
        return np.array([x[0] * (10 if delayed else 1) * np.array([2.0, 1, 4, 7]) for x in pairs])

    def update(state, batch, step):
        seen.update(batch.named())
        return state, {"loss": 0, "grad_norm": 0}

    ones = np.ones((2, 1, 1), int)
    learner._fresh = lambda *_: rljax.sampling.Samples(ones, ones[..., 0], ones[..., 0] > 0, *[0.0 * ones] * 3)
    learner._estimates, learner.update_second = estimates, update
    monkeypatch.setattr(Online, "update", staticmethod(update))
    monkeypatch.setattr(_archer._Replay, "draw", lambda *_: transitions)
    learner.update({"replay": rljax.types.Memory({})}, BATCH, 1)
    assert seen["targets"][:, 0].tolist() == [[40, 70, 1 + 0.5 * 60, 1 + 0.5 * 30], [80, 140, 2, 2]]
    assert seen["rewards"][:, 0].tolist() == [4 - 1, 8 - 2]
