"""Cooper's mechanism: what its reward model learns, and which rewards the policy then gets."""

import json
import types

import jax
import numpy as np
import pytest
from helpers import fixed_rollouts, quick

import rljax
from rljax.collection.reader import Loaded
from rljax.config import Stage
from rljax.learners import TextLearner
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


def test_a_reward_model_is_trained_first_on_labelled_responses_as_it_will_read_the_policys(config, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": f"{n}+1?"}], "completion": "3", "label": n == 2, "answer": n + 1}
        for n in range(20)
    ]
    file = tmp_path / "labelled.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    assert Stage.of(config.recipe.models.second)({"config": config}) is None

    asked = {"recipe.models.second.labelled": str(file), "recipe.reward_model.template": "{prompt} {answer}:"}
    config = rljax.config.override(config, asked | {"data.shares.sums": 1.0})  # a set that the labelled file lacks
    with pytest.raises(rljax.UsageError, match="give it steps"):
        Stage.of(config.recipe.models.second)({"config": config})
    config.recipe.models.second.steps = 5
    run = Stage.of(config.recipe.models.second)({"config": config})
    assert (run.steps, run.optimizer.learning_rate) == (5, 10 * config.optimizer.learning_rate)
    source = TextLearner(run).source
    examples = [*source.tasks, *source.held_out]
    correct = source.batch_of(examples).correct[:, 0]
    right = [example.row for example, is_right in zip(examples, correct, strict=True) if is_right]
    assert [(row["prompt"], row["responses"]) for row in right] == [("2+1? 3:", ["3"])]


def test_the_reward_model_starts_from_the_one_that_is_lent_if_that_fits(config):
    learner = TextLearner(config)
    assert learner.uses("second")
    trainer = learner.others["second"]
    trained = trainer.init(seed=7)
    tokenizer = learner.policy.tokenizer
    learner.lend("second", lambda mesh: Loaded(trainer.model(trained), tokenizer))
    state = learner.init()
    jax.tree.map(np.testing.assert_array_equal, state.train.others["second"].params, trained.params)

    wider = TextLearner(rljax.config.override(config, {"model.scratch.hidden_size": 128})).others["second"].policy.model
    for model, complaint in [(learner.model(state), "must be a reward model"), (wider, "the policy's architecture")]:
        learner.lend("second", lambda mesh, model=model: Loaded(model, tokenizer))
        with pytest.raises(rljax.UsageError, match=complaint):
            learner.init()
