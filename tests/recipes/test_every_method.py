"""What must hold for every recipe, on a table of logits in place of a model."""

import pathlib

import jax
import numpy as np
import pytest
import table

from rljax.recipes import METHODS

# Those that make preferences, or read them, are in test_preferences.py.
ONLINE = [name for name, method in METHODS.items() if method.experiment == "arithmetic"]
ONLINE += ["turn_ppo", "gigpo", "loop", "salt", "empg", "g_ra", "igpo", "oprl", "score", "rise_introspection"]
ONLINE += ["pure", "clip_delta", "pav", "prof", "prime", "spo", "expert_iteration", "rest_grpo", "rest_mcts"]


@pytest.mark.parametrize("method", ONLINE)
def test_it_raises_the_reward_and_with_the_gradient_flipped_lowers_it(method):
    train, start = table.trainer(method), (table.distribution(table.REFERENCE) * table.REWARD).sum()
    assert (train(1.0) * table.REWARD).sum() > start + 0.2
    assert (train(-1.0) * table.REWARD).sum() < start


@pytest.mark.parametrize("method", ONLINE)
def test_padding_invalid_rows_ties_and_an_empty_batch(method):
    config, objective = table.objective_of(method)
    params, rng = table.first_params(config), np.random.default_rng(0)
    arrays = jax.device_get(table.batch(params, jax.random.key(1), (4, 8)))
    arrays |= dict(step=np.int32(3), progress=np.float32(0.1), valid=rng.random((4, 8)) < 0.8)
    arrays["mask"] = arrays["mask"] & (np.arange(2) < rng.integers(1, 3, (4, 8, 1)))
    arrays["step_ends"] = arrays["mask"]
    arrays["correct"] = rng.random((4, 8)) < 0.4
    names = ("logprobs", "entropy", "mean_logprob", "masked_logprobs", "values")
    now = {name: arrays[name] + 0.1 * rng.standard_normal(arrays[name].shape, np.float32) for name in names}
    memory = objective.first_memory(4)

    def run(arrays):
        return jax.device_get(table.loss_and_gradient(objective, arrays, memory, now)[:2])

    expected = run(arrays)
    assert np.isfinite(expected[0]) and (expected[1]["logprobs"] + expected[1]["masked_logprobs"]).any()

    real = arrays["mask"] & arrays["valid"][..., None]
    junk = {k: np.where(real.T, x.T, -7.0).T for k, x in arrays.items() if k.endswith(names) and x.ndim >= 3}
    junk |= {k: np.where(arrays["valid"], arrays[k], 50.0) for k in ("rewards", "reward_right_ending")}
    junk["step_scores"] = np.where(real, arrays["step_scores"], 0.77)
    junk["correct"] = arrays["correct"] | ~arrays["valid"]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), run(arrays | junk), expected)

    tied = dict.fromkeys(("rewards", "reward_right_ending"), np.full((4, 8), 0.2, np.float32))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(run(arrays | tied | {"correct": np.ones((4, 8), bool)})))
    assert not any(x.any() for x in jax.tree.leaves(run(arrays | {"valid": np.zeros((4, 8), bool)})))


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ("rloo", "derive.rewards"),
        ("p3o", "derive.rewards"),
        ("copg", "losses.policy"),
        ("ppo", "derive.token_rewards,kl_coef"),
        ("reinforce_pp", "derive.token_rewards,kl_coef"),
    ],
)
def test_it_reaches_the_kl_regularised_optimum(method, key):
    optimum = table.distribution(table.REFERENCE) * np.exp(table.REWARD / 0.5)
    found = table.trainer(method, {f"recipe.{key}.beta": 0.5}, steps=400, shape=(32, 8))()
    assert np.abs(found - optimum / optimum.sum()).sum() / 2 < 0.02


def test_the_docs_have_a_row_for_each():
    pages = "".join(page.read_text() for page in pathlib.Path(__file__).parents[2].glob("docs/methods-*.md"))
    assert [name for name in METHODS if f"\n| `{name}` |" not in pages] == []
