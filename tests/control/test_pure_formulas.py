"""The public formulas of control, on cases worked by hand. tests/recipes has the agents that use them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax.advantages import control as targets
from rljax.losses import control as losses


@pytest.mark.parametrize(
    ("formula", "arguments", "settings", "expected"),
    [
        (targets.td_target, ([1, -1], [0.9, 0], [10, 10]), {}, [10, -1]),
        (targets.double_q_target, ([1, 1], [0.5, 0.5], [[2, 6], [8, 4]], [[1, 0], [0, 1]]), {}, [2, 3]),
        (targets.soft_q_target, ([1], [0.5], [6], [2], 0.25), {}, [3.75]),
        # The second critic has the lesser mean, and the noise is clipped to -3.
        (targets.dsac_t_targets, ([1], [0.5], [[8], [6]], [[1], [2]], [2], 0.25, [-5]), {}, [[3.75], [0.75]]),
        (targets.recoil_target, ([1, 0, 0], [1, 0, 1], [5, 5, 5]), {"gamma": 0.9, "bound": 1}, [10, 3.5, -10]),
        (targets.advantage_weights, ([0, 2, 9], [1, 1, 1]), {"beta": 2, "most": 20}, [math.exp(-2), math.exp(2), 20]),
        # The second window terminates, and the third would only beyond its valid steps.
        (
            targets.n_step_reward,
            ([[1, 2, 4]] * 3, [[0, 0, 0], [0, 1, 0], [0, 0, 1]], [[1, 1, 1], [1, 1, 0], [1, 0, 0]]),
            {"gamma": 0.5},
            [[3, 2, 1], [0.125, 0, 0.5]],
        ),
        # The first terminates. The second is cut off after a reward of 2, which is taken to go on for ever.
        (
            targets.reference_returns,
            ([[1, 2, 4]] * 2, [[0, 0, 1]] * 2, [[1, 1, 1], [1, 1, 0]]),
            {"gamma": 0.5},
            [3, 1 + 1 + 0.25 * 4],
        ),
        (
            losses.conservative_penalty,
            ([[1]], [[[2, 4]]], [[2, 4 - 2 * math.log(3)]]),
            {"temperature": 2},
            [[2 * math.log(1 + 3) - 1]],
        ),
        (losses.squared_td_error, ([[1, 2], [4, 0]], [1, 3]), {}, [[0, 1], [9, 9]]),
        (losses.huber_td_error, ([1, -5], [0, 0]), {"delta": 2}, [0.5, 8]),
        (losses.sac_actor, ([-1, 2], [3, 3], 0.5), {}, [-3.5, -2]),
        (losses.sac_temperature, (0.5, [1, -4]), {"target_entropy": -2}, [1.5, -1]),
        (losses.behaviour_cloning, ([-1, -2], [3, 0.5]), {}, [3, 1]),
        (losses.expectile_regression, ([3, -2],), {"expectile": 0.9}, [8.1, 0.4]),
        (losses.chi_square_dual, ([4, -1],), {"lam": 0.6}, [3.2, 0.4]),
        (losses.total_variation_dual, ([4, -1],), {"lam": 0.6}, [0.8, 0.4]),
        (
            losses.gumbel_regression,
            ([0, 3, 99],),
            {"temperature": 3},
            np.array([0, math.e - 2, math.e**7 - 8]) / math.e**7,
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_case_worked_by_hand(formula, arguments, settings, expected):
    np.testing.assert_allclose(jax.jit(lambda: formula(*arguments, **settings))(), expected, rtol=1e-5, atol=1e-7)


def test_a_chunk_is_one_step_of_gae():
    # The rest of an earlier chunk; a whole one; one that terminates; a reset; one at a time limit; one that is cut off.
    places = np.array([2, 0, 1, 2, 0, 1, 0, 0, 0, 1])[:, None]
    time = np.arange(10)[:, None]

    @jax.jit
    def credit():
        members = targets.chunk_members(places, time != 6, length=3)
        return members, targets.chunk_gae(
            time, 10 * time, 100 * time, time == 5, time == 7, members, gamma=0.5, lam=0.5
        )

    members, (estimates, returns) = credit()
    assert members.sum(-1).ravel().tolist() == [0, 3, 0, 0, 2, 0, 0, 1, 2, 0]
    terminating = 4 + 5 - 40
    whole = 1 + 2 + 3 + 0.5 * 40 - 10 + 0.25 * terminating
    assert estimates.ravel().tolist() == [0, whole, 0, 0, terminating, 0, 0, 7 + 350 - 70, 17 + 450 - 80, 0]
    assert returns[4] == 9


def test_a_climb_keeps_the_best_point_that_it_passed_within_the_bounds():
    def values_of(x):
        return -jnp.abs(x - np.float32([[0.55], [3]])).sum(-1)

    found, values = targets.climbed_actions(values_of, [[0.0], [0.5]], steps=3, step_size=0.25)
    np.testing.assert_allclose([found[:, 0], values], [[0.5, 1], [-0.05, -2]], atol=1e-6)  # the first ends at 0.75


def test_each_denoising_step_has_its_own_credit_and_clip():
    # The first action's densities are held to -5 and 2, and so do not change. The third is not carried out.
    old = np.float32([[[-9, 3], [0, 0], [0, 0]]] * 3)
    new = np.float32([[[-6, 4], [1, 3], [9, 9]]] * 3)
    settings = dict(steps=3, discount=0.5, first_clip=0.1, clip=0.3)
    loss = jax.jit(lambda signs: losses.diffusion_ppo_clip(new, old, [[1, 1, 0]] * 3, signs, [0, 1, 2], **settings))
    middle = 0.1 + 0.2 * (math.exp(1.5) - 1) / (math.exp(3) - 1)
    np.testing.assert_allclose(loss(np.ones(3)), [-0.25 * 1.1, -0.5 * (1 + middle), -1.3], rtol=1e-5)
    np.testing.assert_allclose(loss(-np.ones(3)), np.array([0.25, 0.5, 1]) * math.exp((1 + 2) / 4), rtol=1e-5)


def test_targets_temperatures_and_weights_get_no_gradient():
    def total(x):
        terms = [
            targets.td_target(x, x, x),
            targets.advantage_weights(x, 2 * x),
            targets.recoil_target([False], [False], x),
            losses.squared_td_error([3.0], x),
            losses.sac_actor([3.0], [3.0], x[0]),
            losses.sac_temperature(3.0, x, target_entropy=0),
            losses.behaviour_cloning([3.0], x),
        ]
        return jnp.concatenate(terms).sum()

    assert jax.jit(jax.grad(total))(jnp.ones(1)) == 0


def test_a_column_is_not_broadcast_against_a_row():
    with pytest.raises(AssertionError):
        losses.squared_td_error(np.zeros((3, 1)), np.zeros(3))
    with pytest.raises(AssertionError):
        targets.td_target(np.zeros(3), np.zeros(3), np.zeros((3, 1)))
