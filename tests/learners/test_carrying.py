"""Carrying unfinished replies into later steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_modules import CachedAttention
from helpers import (
    assert_same_gradient,
    call_forked,
    collect,
    lines,
    plain_logprobs,
    prompts_of,
    quick,
    shaken,
    started,
    tiny,
    untimed,
)

import rljax
from rljax.collection.carrying import Carrier
from rljax.models.architecture import Architecture
from rljax.models.weights import filled, weights_of
from rljax.sampling import Guided, Sampler, decode
from rljax.sampling.continuing import Continuation, Group, as_samples
from rljax.sampling.guided import Mix
from rljax.sampling.sampler import row_keys

KEY = jax.random.key(0)
PROMPTS = [[1, 2, 3, 4, 5], [0, 6], [3], [2, 2, 1], [5, 4], [6], [1, 1], [4, 3, 2]]
# A fifteenth of the tokens end a reply, so that lengths are very uneven.
UNEVEN = {"rollout.stop_ids": tuple(range(0, 257, 15)), "rollout.max_new_tokens": 40, "rollout.prompts": 2}
CARRYING = UNEVEN | {"rollout.carry_over": 3}


def in_turns(sampler, models, size=2):
    """Finishes two groups with each model in turn, while the others use the free slots."""
    groups = list(map(Group.new, PROMPTS, np.asarray(row_keys(KEY, len(PROMPTS), 4))))
    whole, calls = [], []
    for version, model in enumerate(models):
        continuation = Continuation(sampler, model, groups, size, version)
        continuation.run()
        whole += continuation.groups[:size]
        groups = continuation.groups[size:]
        calls.append(continuation)
    return as_samples(whole, sampler.max_new_tokens), calls


def assert_as_sampled_at_once(sampler, model):
    samples, calls = in_turns(sampler, [model] * 4)
    expected = sampler(model, PROMPTS, KEY, 4)
    for name in ("tokens", "lengths", "finished"):
        np.testing.assert_array_equal(getattr(samples, name), getattr(expected, name))
    np.testing.assert_allclose(samples.logprobs, expected.logprobs, atol=5e-5)
    first, last = samples.versions[..., 0], samples.versions.max(-1)
    assert (first < last).any()  # some rows did go on from an earlier call
    assert sum(call.drawn for call in calls) == expected.lengths.sum()
    return calls


def test_rows_that_are_interrupted_are_those_sampled_at_once_and_fill_the_slots():
    first, *_ = assert_as_sampled_at_once(Sampler(10), tiny()[0])
    assert first.drawn == first.room


def test_so_are_long_rows_when_few_prompts_fit_and_the_slots_are_narrowed(monkeypatch):
    sizes, shrink = [], decode.shrink
    monkeypatch.setattr(Architecture, "small", False)
    monkeypatch.setattr("rljax.sampling.sampler._FEWEST_SLOTS", {jax.default_backend(): 4})
    monkeypatch.setattr(decode, "shrink", lambda slots, size: sizes.append(size) or shrink(slots, size))
    monkeypatch.setattr(Sampler, "most_prompts", lambda *_: 3)
    assert_as_sampled_at_once(Sampler(150, stop_ids=(0, 1, 2)), tiny("", model_type="mistral", sliding_window=70)[0])
    assert sizes


def test_so_are_rows_that_end_at_a_stop_string():
    model, tokenizer = tiny()
    assert_as_sampled_at_once(Sampler(10, stop=("ab", "g"), tokenizer=tokenizer), model)


def check_mesh():
    heads = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=8)
    recurrent, tokenizer = tiny(
        model_type="qwen3_5_text", num_hidden_layers=1, layer_types=("linear_attention",), **heads
    )
    guided = Guided(recurrent, rljax.models.FlaxModel.of(CachedAttention(), tokenizer), Mix(1.0, 0.5))
    mesh = rljax.mesh.make(tp=2)
    assert_as_sampled_at_once(Sampler(10, mesh=mesh), jax.device_put(guided, jax.NamedSharding(mesh, jax.P())))


def test_so_are_those_of_a_recurrent_model_that_a_flax_module_guides_on_a_mesh():
    call_forked(check_mesh, devices=4)


def test_each_token_has_the_log_probability_of_the_weights_that_drew_it():
    models = [shaken(tiny()[0], seed) for seed in range(4)]
    samples, _ = in_turns(Sampler(10), models)
    assert set(samples.versions[samples.mask]) == {0, 1, 2, 3}
    for version, model in enumerate(models):
        own = samples.versions == version
        np.testing.assert_allclose(
            samples.logprobs[own], plain_logprobs(model, PROMPTS, samples.tokens)[own], atol=2e-5
        )


def batches(config, steps):
    """With weights that do not change."""
    learner, state = started(config)
    collected = []
    for step in range(1, steps + 1):
        state, batch = collect(learner, state, step)
        collected.append(batch)
    return collected


def with_random_prefixes(rollout, tasks, rng):
    first = rollout(tasks, prefix=[rng.integers(1, 9, 2).tolist() for _ in tasks])
    return rljax.types.Rollouts.join([first, rollout(tasks[:1])])


def with_remembered_words(rollout, tasks, memory):
    """What it asks of its second task cannot be foreseen."""
    memory["words"] = memory.get("words", "") + "a"
    return rollout([tasks[0], rollout.reworded(tasks[1], memory["words"])])


@pytest.mark.parametrize("collector", [None, with_random_prefixes, with_remembered_words])
def test_each_step_has_the_batch_that_it_would_have_had_anyway(collector):
    configs = [quick(UNEVEN), quick(CARRYING)]
    for config in configs:
        if collector:
            config.recipe.collect = rljax.bind(collector)
    plain, carried = (batches(config, 5) for config in configs)
    for expected, actual in zip(plain, carried, strict=True):
        for name in ("prompt_tokens", "tokens", "mask", "rewards", "finished"):
            np.testing.assert_array_equal(getattr(actual.data, name), getattr(expected.data, name))
        np.testing.assert_array_equal(actual.data.extras["versions"] >= 0, actual.data.mask)
    assert all(batch.metrics["carry_over/lag"] > 0 for batch in carried[1:])


def test_tasks_that_a_collector_draws_besides_are_not_those_of_later_steps():
    config = quick(CARRYING)
    config.recipe.collect = rljax.bind(lambda rollout, tasks, next_tasks: rollout([*tasks, *next_tasks(1)]))
    ids = np.concatenate([batch.data.extras["task_ids"] for batch in batches(config, 6)])
    assert len(set(ids)) == len(ids) == 18


def test_two_attempts_that_are_joined_into_an_episode_keep_their_versions():
    _, batch = batches(quick(CARRYING, method="score"), 2)
    versions = batch.data.extras["versions"]
    first, second = (versions[batch.data.mask & (batch.data.turn_ids == turn)] for turn in range(2))
    assert 0 in first and set(second) == {1}
    assert batch.metrics["carry_over/lag"] == pytest.approx((first == 0).sum() / batch.data.mask.sum())


def test_a_version_counts_the_updates_of_the_weights_that_sampled_even_if_sampling_runs_ahead():
    collected = batches(quick(CARRYING | {"staleness": 1}), 3)
    assert [batch.data.extras["versions"].max() for batch in collected] == [0, 0, 1]


def test_only_the_policys_tokens_have_a_version_by_which_they_can_be_stale():
    policy, _ = tiny()
    other = jax.tree.map(lambda weight: weight, policy)
    carrier = Carrier(step=4, version=3, policy=policy, begun={}, later=list)
    assert [carrier.version_of(model) for model in (policy, other)] == [3, -1]


def test_the_gradient_at_a_stale_token_is_weighted_by_its_truncated_ratio():
    learner, state = started(quick(CARRYING))
    batch = collect(learner, state, 1)[1].data
    stale = batch.mask & (np.arange(40) < 3)
    batch = batch.adding(versions=np.where(batch.mask, 1 - stale, -1).astype(np.int32))
    shift = np.random.default_rng(0).normal(size=stale.shape).astype(np.float32)
    drawn_with = batch.extras["unfiltered_logprobs"] - shift  # on fresh tokens too, where it must not count
    given = stale & (np.arange(40) == 1)  # as in the groups that `dno` replays
    batch = batch.adding(unfiltered_logprobs=drawn_with, given=given)
    arrays = learner.trainer.prepare(state.train.policy, batch, 2, KEY)
    gradient, _ = learner.trainer.gradient(state.train.policy, batch, arrays)

    model = learner.model(state)
    weights = np.where(stale & ~given, np.minimum(np.exp(shift), 2), 1) * arrays["advantages"]
    weights = weights * batch.mask / batch.mask.sum(-1, keepdims=True) / batch.valid.size

    def loss(params):
        return -jnp.sum(weights * plain_logprobs(filled(model, params), prompts_of(batch), batch.tokens))

    assert_same_gradient(gradient, jax.grad(loss)(weights_of(model)))


def test_a_method_with_a_correction_of_its_own_gets_no_second_one():
    def corrects(method, settings):
        return rljax.training.Objective.of_config(quick(settings, method=method)).corrects_stale

    assert corrects("grpo", CARRYING) and not corrects("grpo", UNEVEN) and not corrects("tis", CARRYING)


def test_with_several_updates_the_ratio_is_that_before_the_first():
    config = quick(CARRYING | {"recipe.epochs": 2})
    config.recipe.losses = {"policy": rljax.term(lambda logprobs, advantages: -logprobs * advantages)}
    learner, state = started(config)
    state, batch = collect(learner, state, 1)
    arrays = learner.trainer.prepare(state.train.policy, batch.data, 1, KEY)
    assert "old_logprobs" in next(learner.trainer.calls(state.train.policy, batch.data, arrays)).rows.arrays


def test_it_resumes_exactly_with_its_unfinished_replies(tmp_path):
    settings = CARRYING | {"steps": 5, "log.samples": 16}
    rljax.train(quick(settings), tmp_path / "unbroken")
    for steps in (2, 5):
        rljax.train(quick(settings | {"steps": steps}), tmp_path / "resumed")

    def trained(workdir):  # the shorter run evaluated at its end too
        rows = untimed(workdir) + lines(workdir, "samples.jsonl")
        return [{k: v for k, v in row.items() if "eval" not in k} for row in rows if row.get("split") != "eval"]

    assert trained(tmp_path / "resumed") == trained(tmp_path / "unbroken")
    assert lines(tmp_path / "resumed")[3]["carry_over/lag"] > 0
