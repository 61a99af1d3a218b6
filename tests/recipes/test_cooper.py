"""Cooper's mechanism: what its reward model learns, and which rewards the policy then gets."""

import types

import jax
import numpy as np
import pytest
from helpers import fixed_rollouts, quick

from rljax.config import Stage
from rljax.recipes.reward_models import _cooper

WARMUP = 4


@pytest.fixture(scope="module")
def config():
    return quick({"recipe.reward_model.warmup": WARMUP}, method="cooper")


@pytest.mark.parametrize(
    ("step", "rewards", "trained_rows"),
    [(WARMUP, [1, 0, 0], [True, True, True]), (WARMUP + 1, [0.75, 0.2, 0.5], [True, False, True])],
)
def test_after_the_warmup_the_policy_earns_the_reward_models_chances(config, monkeypatch, step, rewards, trained_rows):
    """The rows are a right response, a wrong one, and a spoilt copy of the first."""
    beats = np.zeros((1, 3, 3), bool)
    beats[0, 0, 2] = True
    batch = fixed_rollouts([2], [[2, 2, 2]], [[1, 0, 0]])
    batch = batch.replace(correct=batch.rewards > 0).adding(beats=beats)
    scores = np.log(np.float32([[[9, 3], [9, 1 / 4], [9, 1]]]))
    updates = {}

    def trainee(name):
        def update(batch):
            updates[name] = batch
            return {"loss": 0.0, "grad_norm": 0.0}

        return types.SimpleNamespace(update=update, read=lambda batch: {"scores": scores})

    monkeypatch.setattr(_cooper, "_with_reference_answers", lambda batch, *_: batch)
    inputs = dict(batch=batch, step=step, recipe=config.recipe, all_tasks=[], contexts=None)
    metrics = Stage.of(config.recipe.schedule)(inputs | {name: trainee(name) for name in ("policy", "second")})
    np.testing.assert_allclose(updates["policy"].rewards, [rewards], atol=1e-6)
    assert updates["second"].valid.tolist() == [trained_rows]
    assert metrics["reward_model/accuracy"] == 1


@pytest.mark.parametrize(("step", "active"), [(WARMUP, "verdicts"), (WARMUP + 1, "pairs")])
def test_the_reward_model_learns_to_score_a_right_response_above_a_wrong_one(config, step, active):
    terms = Stage.of(config.recipe.trainers.second)(dict(config=config, all_tasks=[])).recipe.losses
    assert [name for name, term in terms.items() if Stage.of(term.coef)({"step": step})] == [active]
    pair = dict(mask=np.ones((2, 1), bool), correct=np.array([True, False]), margin=np.zeros(2))
    slopes = jax.jit(jax.grad(lambda scores: Stage.of(terms[active])(pair | {"scores": scores}).sum()))
    np.testing.assert_allclose(slopes(np.zeros((2, 1), np.float32)), [[-0.5], [0.5]], atol=1e-6)
