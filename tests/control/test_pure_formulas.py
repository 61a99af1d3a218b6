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
