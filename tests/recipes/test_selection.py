"""Methods whose point is which prompts, responses or tokens take part."""

import jax
import numpy as np
import pytest
import table
from helpers import assert_same_gradient, collect, gradient, lines, prompts_of, quick, untimed, update, with_weights

import rljax
from rljax.learners import TextLearner
from rljax.recipes.policy_gradient import _masking


def smoke(method, changes=None):
    return quick(changes, method=method)


def judged_by(reward, method, changes=None):
    config = smoke(method, {"correct.reward": "", "correct.at": 1} | (changes or {}))
    config.rewards.right_sum = rljax.rewards.weighted(reward)
    learner = TextLearner(config)
    return learner, learner.init()


@pytest.mark.parametrize(
    ("method", "right", "wrong"), [("psr", -1 / 2, 0), ("nsr", 0, 1 / 6), ("w_reinforce", -0.1 / 8, 1 / 8)]
)
def test_signed_rewards_by_hand(method, right, wrong):
    config, objective = table.objective_of(method)
    arrays = table.batch(table.first_params(config), jax.random.key(0), (1, 4))
    arrays |= {"correct": np.array([[True, False, False, False]]), "step": 1}
    slopes = table.loss_and_gradient(objective, arrays, {}, {"logprobs": arrays["logprobs"]})[1]["logprobs"]
    np.testing.assert_allclose(slopes[0], [[right] * 2, *[[wrong] * 2] * 3], rtol=1e-5)


def test_self_samples_groups_only_where_the_greedy_response_fails():
    learner, state = judged_by(lambda answer: [float(x % 2) for x in answer], "self")
    data = collect(learner, state, 1)[1].data
    failed = [
        task.id for task in learner.source.tasks.draw(learner.source.order, 0, 4).items if task.row["answer"] % 2 == 0
    ]
    assert 0 < len(failed) < 4 and data.extras["task_ids"][data.valid.all(1)].tolist() == failed


def test_rorecomp_takes_short_right_and_long_wrong_responses_and_replays_the_rest():
    changes = {"recipe.collect.share": 0.5, "recipe.collect.least": 1, "rollout.stop_ids": tuple(range(60))}
    learner, state = judged_by(lambda completions: [1.0, 0.0] * (len(completions) // 2), "rorecomp", changes)
    state, first = collect(learner, state, 1)
    lengths, selected = first.data.mask.sum(-1), first.data.extras["selected"]
    assert lengths[:, ::2][selected[:, ::2]].tolist() == lengths[:, ::2].min(1).tolist()
    assert lengths[:, 1::2][selected[:, 1::2]].tolist() == lengths[:, 1::2].max(1).tolist()
    replayed = collect(learner, state, 2)[1].data.take(slice(4, None))
    assert (replayed.tokens == first.data.tokens).all() and (replayed.extras["selected"] == ~selected).all()
    assert replayed.extras["minibatch"].all()


def test_pope_remembers_the_shortest_hint_that_works_and_uses_it_half_of_the_time():
    def needs_five(prompts, solution):
        return [float(f": {text[:5]}" in prompt[-1]["content"]) for prompt, text in zip(prompts, solution, strict=True)]

    learner, state = judged_by(needs_five, "pope", {"recipe.collect.shares": (0.0, 0.2, 0.6, 0.8)})
    solved = []
    for step in (1, 2, 3):
        state, batch = collect(learner, state, step)
        solved += batch.data.correct.all(1).tolist()
    assert list(state.actor.memory.values()) == [0.6] * 12 and 2 < sum(solved) < 10


@pytest.mark.parametrize(("top_p", "least", "allowed"), [(0.7, 1, [1, 3]), (0.1, 3, [0, 1, 3]), (0.1, 1, [1])])
def test_nlpos_mask_by_hand(top_p, least, allowed):
    policy, delayed = np.array([0.1, 0.2, 0.3, 0.25, 0.15]), np.array([0.1, 0.5, 0.06, 0.3, 0.04])
    found = _masking.masked_logprob(np.log(policy), np.log(delayed), np.array(1), (4,), top_p=top_p, least=least)
    assert np.exp(found) == pytest.approx(0.2 / policy[[*allowed, 4]].sum(), rel=1e-5)


def test_nlpo_samples_and_trains_among_the_delayed_copys_tokens():
    settings = {"top_p": 0.01, "least": 5}
    changes = {"recipe.readouts.masked_logprobs": settings, "recipe.losses.value.coef": 0, "recipe.minibatches": 1}
    learner = TextLearner(smoke("nlpo", changes))
    state = learner.init()
    state = with_weights(state, delayed=jax.tree.map(lambda x: -x if x.ndim == 3 else x, state.train.policy.delayed))
    data = collect(learner, state, 1)[1].data
    data = data.replace(rewards=np.random.default_rng(0).random((4, 4), np.float32))
    rows = np.concatenate([np.stack(prompts_of(data))[:, None].repeat(4, 1), data.tokens], -1).reshape(16, -1)
    delayed = np.asarray(learner.policy.holding(state.train.policy.delayed)(rows))[:, -9:-1]
    allowed = (delayed >= np.sort(delayed)[..., -5:-4]) | (np.arange(257) == 0)

    def masked(params):
        logprobs = jax.nn.log_softmax(learner.policy.holding(params)(rows)[:, -9:-1] - 1e9 * ~allowed)
        return jax.numpy.take_along_axis(logprobs, rows[:, -8:, None], -1).reshape(4, 4, 8) * data.mask

    advantages = learner.trainer.prepare(state.train.policy, data, 1, jax.random.key(0))["advantages"] / data.mask.sum()

    def loss(params):
        logprobs = masked(params)
        return -(advantages * logprobs).sum(), logprobs

    expected, logprobs = jax.jit(jax.grad(loss, has_aux=True))(state.train.policy.params)
    np.testing.assert_allclose(data.sampler_logprobs, logprobs, atol=1e-4)
    actual, sums = gradient(learner, state, data)
    assert_same_gradient(actual, expected)
    assert sums["gap"] / sums["sampled"] < 1e-5


def test_the_delayed_copy_is_refreshed_on_time_and_resumes(tmp_path):
    config = smoke("nlpo", {"recipe.delay": 2, "steps": 4, "eval.every": 3})
    states = [rljax.train(rljax.config.override(config, {"steps": n}), tmp_path / "parts") for n in (3, 4)]
    assert [
        (state.train.policy.delayed["embedding"] == state.train.policy.params["embedding"]).all() for state in states
    ] == [False, True]
    rljax.train(config, tmp_path / "whole")
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole") and len(lines(tmp_path / "whole")) == 5


def test_sdfts_teacher_is_a_float32_moving_average_that_is_shown_the_solution():
    learner = TextLearner(smoke("sdft", {"model.dtype": "bfloat16"}))
    state = learner.init()
    start = np.array(state.train.policy.params["embedding"])
    batch = collect(learner, state, 1)[1].data
    state = update(learner, state, batch, 1)[0]
    moved = state.train.policy.params["embedding"] - start
    assert moved.any()
    np.testing.assert_allclose(state.train.policy.delayed["embedding"] - start, 0.01 * moved, atol=1e-7)
    blank = with_weights(state, delayed=jax.tree.map(lambda x: 0 * x, state.train.policy.delayed))
    found = collect(learner, blank, 2)[1].data
    np.testing.assert_allclose(found.extras["teacher_logprobs"][found.mask], -np.log(257), rtol=1e-5)
