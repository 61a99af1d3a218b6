"""RLFR: its advantage against a slow loop, and its collector on made-up hidden states and on a tiny model."""

import numpy as np
import pytest
from formulas import advantages
from helpers import collect, fixed_rollouts, started, update

import rljax
from rljax import UsageError
from rljax.data.tasks import Task
from rljax.experiments import toy
from rljax.recipes.process import _rlfr
from rljax.runtime.workdir import host_data
from rljax.types import Memory

STATES = np.random.default_rng(0).choice(np.float32([-1, 1]), (4, 8))  # the state after each of four tokens
GOOD = [1, 2, 3, 1, 2, 3]
ASTRAY = [1, 2, 3, 2, 3, 1]  # each token is a usual one, and only the fourth has an unusual one before it
SETTINGS = dict(solutions=8, passes=200, depth=1, learning_rate=1e-2)


@pytest.mark.parametrize("top", [0, 2, 15])
def test_the_advantage(top):
    rng = np.random.default_rng(1)
    lengths = [12, 9, 2, 1, 7]
    mask = np.arange(12) < np.array(lengths)[:, None]
    errors = rng.uniform(1, 3, (5, 12)).astype(np.float32)
    errors[0, 4] = 0  # not measured, so it is not the response's least
    rewards = np.float32([1, 0, 0, 1, 9])
    valid = np.arange(5) < 4

    expected = np.zeros((5, 12))
    for row, length in enumerate(lengths[:4]):
        known = {t: errors[row, t] for t in range(length) if errors[row, t]}
        low, high = min(known.values()), max(known.values())
        scores = {t: (error - low) / (high - low) for t, error in known.items() if high > low}
        worst = sorted((t for t in scores if scores[t] > 0.6), key=scores.get, reverse=True)[: top or None]
        outcome = (rewards[row] - 0.5) / rewards[:4].std(ddof=1)
        expected[row, :length] = [outcome - 0.5 * sum(scores[u] for u in worst if u >= t) for t in range(length)]
    np.testing.assert_allclose(advantages.rlfr(rewards, errors, mask, valid, coef=0.5, top=top), expected, atol=1e-4)


class MadeUp:
    """Stands for a `Rollout` that always samples these responses, and whose model remembers only the last token."""

    def __init__(self, responses, correct):
        self.batch = self.batch_of(responses).replace(correct=np.array([correct]))

    def batch_of(self, responses):
        return fixed_rollouts([1], [list(map(len, responses))]).replace(tokens=np.array([responses]))

    def __call__(self, tasks):
        return self.batch

    def written(self, tasks, texts):
        batch = self.batch_of([list(map(int, text)) for text in texts])
        return batch.replace(mask=batch.mask & False).adding(given=batch.mask)

    def readout(self, fn, batch):
        return STATES[np.pad(batch.tokens[..., :-1], [(0, 0), (0, 0), (1, 0)])]


def errors_of(rollout, memory, step=1, **settings):
    def next_tasks(count):
        return [Task(id=0, row={"solution": "".join(map(str, GOOD))}, tokens=[1])] * count

    rng = np.random.default_rng(step)
    return _rlfr.with_flow_errors(rollout, [], next_tasks, memory, rng, **SETTINGS | settings).extras["flow_errors"][0]


def test_the_error_is_highest_on_the_token_that_leaves_the_solutions():
    errors = errors_of(MadeUp([GOOD] * 8 + [ASTRAY] * 8, [False] * 16), {})
    assert (errors[:, :5] > 0).all() and not errors[:, 5:].any()
    assert (errors[8:].argmax(-1) == 3).all()
    assert errors[8:, 3].mean() > 5 * errors[:8, :5].mean()


def test_the_flow_goes_on_to_learn_from_right_responses_and_from_no_others():
    def last_error(astray_is_right):
        rollout = MadeUp([GOOD] * 8 + [ASTRAY] * 8, [True] * 8 + [astray_is_right] * 8)
        memory = {}
        return [errors_of(rollout, memory, step) for step in range(60)][-1][8:, 3].mean()

    assert last_error(True) < last_error(False) / 5


def test_a_stored_flow_goes_on_exactly():
    rollout = MadeUp([GOOD, ASTRAY], [True, True])
    memory = {}
    errors_of(rollout, memory, passes=2)
    restored = host_data.from_bytes(host_data.to_bytes(Memory(memory))).value
    for step in (2, 3):
        np.testing.assert_array_equal(errors_of(rollout, restored, step), errors_of(rollout, memory, step))


@pytest.mark.parametrize("setting", [{"time": 1.0}, {"passes": 0}, {"learning_rate": 0.0}])
def test_a_bad_setting_is_refused_before_any_sampling(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        errors_of(None, {}, **setting)


def test_a_model_gets_a_gradient_from_the_flow_where_all_rewards_are_equal():
    changes = {"recipe.collect.solutions": 4, "recipe.collect.passes": 1, "recipe.collect.depth": 1}
    learner, state = started(rljax.config.override(toy.get_config("rlfr,smoke"), changes))
    state, batch = collect(learner, state, 1)
    assert ((batch.data.extras["flow_errors"] > 0).sum(-1) == batch.data.mask.sum(-1) - 1).all()
    _, metrics = update(learner, state, batch.data.replace(rewards=0 * batch.data.rewards), 1)
    assert metrics["grad_norm"] > 0 and metrics["derived/flow_error"] > 0
