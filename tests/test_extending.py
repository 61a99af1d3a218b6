"""The examples of docs/extending.md, each held against a plain computation. The page's own code is what runs."""

import pathlib
import re
import runpy
import sys

import jax
import numpy as np
import pytest
import scipy.special
from families import theirs
from helpers import collect, collected, gradient, lines, prompts_of, shaken, started, update

import rljax
from rljax import experiment_files
from rljax.cli import main
from rljax.collection.reader import Loaded
from rljax.models import attention, families
from rljax.runtime._needs import lend_all

PAGE = pathlib.Path(__file__).parents[1] / "docs/extending.md"
FILES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
WIDTH = 24  # of every plain row, so that one program serves them all


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has the page's files. What they import and register is forgotten afterwards."""
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    families.FAMILIES.pop("gemma", None)
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def config_of(file, changes=None):
    config = experiment_files.load(str(file))("smoke")
    config.data.source = rljax.bind(config.data.source.fn, length=3, held_out=4)  # fewer rows to tokenise
    return rljax.config.override(config, changes or {})


@jax.jit
def _forward(model, rows):
    def attend(queries, keys, values, window, sinks, _):
        return attention.causal(queries, keys, values, window, sinks), None

    hidden, _ = model.hidden(rows, np.broadcast_to(np.arange(WIDTH), rows.shape), attend)
    return jax.nn.log_softmax(model.logits(hidden)), hidden


def plain(model, batch):
    """From whole rows: the vocabulary's log-probabilities before each token, and the hidden state after it."""
    prompts, group_size, length = batch.tokens.shape
    (start,) = set(map(len, prompts_of(batch)))
    rows = np.zeros((prompts, group_size, WIDTH), np.int32)
    rows[..., :start] = batch.prompt_tokens[:, None, :start]
    rows[..., start : start + length] = batch.tokens
    logprobs, hidden = (np.array(x).reshape(*rows.shape, -1) for x in _forward(model, rows.reshape(-1, WIDTH)))
    return logprobs[:, :, start - 1 : start - 1 + length], hidden[:, :, start : start + length]


def of_sampled(logprobs, batch):
    return np.take_along_axis(logprobs, batch.tokens[..., None], -1)[..., 0] * batch.mask


def test_every_example_is_a_file_that_is_tested():
    assert len(FILES) == PAGE.read_text().count("```python")
    assert [name for name in FILES if f'"{name}"' not in pathlib.Path(__file__).read_text()] == []


def test_the_collector_samples_on_from_half_of_each_best_reply(folder):
    batch = collected(config_of(folder / "branching.py"))[2].data
    first = batch.take(slice(4))
    second = batch.take(slice(4, None))
    assert first.extras["task_ids"].tolist() == second.extras["task_ids"].tolist()
    assert not first.extras["given"].any() and second.extras["given"].any()
    assert len(set(first.rewards.argmax(1))) > 1
    for prompt, rewards in enumerate(first.rewards.tolist()):
        best = rewards.index(max(rewards))
        half = first.mask[prompt, best].sum() // 2
        assert (second.tokens[prompt, :, :half] == first.tokens[prompt, best, :half]).all()
        assert (second.extras["given"][prompt].sum(-1) == half).all()
        assert (second.mask[prompt].argmax(-1) == half).all()


def test_the_readout_is_the_chance_of_drawing_a_token_twice_and_training_lowers_it(folder):
    learner, state, batch = collected(config_of(folder / "collision.py"))
    batch = batch.data.replace(rewards=0 * batch.data.rewards)  # so that only the penalty has a gradient

    def chance(state):
        probabilities = np.exp(plain(learner.model(state), batch)[0])
        return (probabilities * probabilities).sum(-1)[batch.mask].mean()

    before = chance(state)
    state, metrics = update(learner, state, batch, 1)
    assert metrics["loss/certainty"] == pytest.approx(before, rel=1e-4)
    assert metrics["loss"] == pytest.approx(0.05 * before, rel=1e-4)
    assert chance(state) < before


def test_the_head_has_the_gradient_of_logistic_regression(folder):
    learner, state, batch = collected(config_of(folder / "foresight.py"))
    rng = np.random.default_rng(0)
    batch = batch.data.replace(rewards=0 * batch.data.rewards, correct=rng.random((4, 4)) < 0.5)
    params = state.train.policy.params
    weight = 0.2 * rng.standard_normal(64, np.float32)
    params["critic/own/weight"] = jax.device_put(weight, params["critic/own/weight"].sharding)

    found, measured = gradient(learner, state, batch)
    hidden = plain(learner.model(state), batch)[1][batch.mask]
    outcomes = np.broadcast_to(batch.correct[..., None], batch.mask.shape)[batch.mask]
    errors = scipy.special.expit(hidden @ weight) - outcomes
    np.testing.assert_allclose(found["critic/own/weight"], 0.1 * errors @ hidden / len(errors), atol=1e-6)
    np.testing.assert_allclose(found["critic/own/bias"], 0.1 * errors.mean(), atol=1e-6)
    assert np.abs(found["embedding"]).max() > 0
    assert measured["metric/foresight/accuracy"] == pytest.approx(np.mean(np.abs(errors) < 0.5))


def test_a_run_with_such_a_head_gives_its_model(folder, tmp_path):
    state = rljax.train(rljax.config.override(config_of(folder / "foresight.py"), {"steps": 1}), tmp_path)
    loaded = rljax.models.weights.weights_of(rljax.runtime.load_model(tmp_path)[0])
    assert set(state.train.policy.params) - set(loaded) == {"critic/own/weight", "critic/own/bias"}
    np.testing.assert_array_equal(loaded["embedding"], state.train.policy.params["embedding"])


def test_the_frozen_model_is_trained_first_and_the_penalty_is_the_kl_to_it(folder):
    config = config_of(folder / "anchored.py")
    learner, state = started(config)
    anchor = shaken(learner.model(state), seed=1)
    asked = []

    def train(config, workdir):
        asked.append((config.recipe, config.steps, pathlib.Path(workdir).name))
        rljax.models.export(anchor, learner.policy.tokenizer, workdir)

    lend_all(config, folder, learner, {}, train)
    assert asked == [(rljax.recipes.sft(), 50, "anchor")]

    batch = collect(learner, state, 1)[1].data
    ours = np.exp(plain(learner.model(state), batch)[0])
    anchors = np.exp(plain(anchor, batch)[0])
    kl = scipy.special.rel_entr(ours, anchors).sum(-1)[batch.mask].mean()
    assert update(learner, state, batch, 1)[1]["loss/drift"] == pytest.approx(kl, rel=1e-4)


def test_the_reward_is_the_frozen_models_log_probability(folder):
    learner, state = started(config_of(folder / "fluent.py"))
    writer = shaken(learner.model(state), seed=1)
    assert learner.uses("writer")
    learner.lend("writer", lambda mesh: Loaded(writer, learner.policy.tokenizer))
    batch = collect(learner, state, 1)[1].data
    expected = of_sampled(plain(writer, batch)[0], batch).sum(-1)
    whole = batch.finished  # the text of any other is read with a stop token that was not sampled
    assert whole.any()
    np.testing.assert_allclose(batch.extras["reward_fluency"][whole], expected[whole], rtol=1e-4)


def test_the_second_model_learns_the_replies_and_its_surprise_is_the_bonus(folder, monkeypatch):
    learner, state, batch = collected(config_of(folder / "novelty.py"))
    batch = batch.data
    trained_on = []

    def spy(state, batch, *_):
        trained_on.append(batch)
        return state, {}

    def surprise(state):
        imitator = learner.others["imitator"].model(state.train.others["imitator"])
        return -of_sampled(plain(imitator, batch)[0], batch).sum(-1)

    monkeypatch.setattr(learner.trainer, "update", spy)
    before = surprise(state)
    state, metrics = update(learner, state, batch, 1)
    (shaped,) = trained_on
    np.testing.assert_allclose(shaped.rewards - batch.rewards, 0.02 * before / batch.mask.sum(-1), atol=1e-6)
    assert metrics["imitator/loss"] == pytest.approx(before.sum() / batch.mask.sum(), rel=1e-4)
    assert surprise(state).sum() < before.sum()


def test_the_family_gives_the_logits_of_transformers(folder):
    names = runpy.run_path(str(folder / "check_gemma.py"))
    assert names["ours"].architecture.family.classes == "Gemma"


def test_a_run_of_the_family_resumes_evaluates_samples_and_exports_without_its_file(folder):
    config = config_of(folder / "gemma.py", {"steps": 2, "model.scratch.num_hidden_layers": 1})
    workdir = folder / "run"
    with rljax.Run(config, workdir) as run:
        next(metrics for metrics in run if metrics["step"] == 1)
        architecture = run.model()[0].architecture
    del families.FAMILIES["gemma"]

    rljax.train(config, workdir)
    assert [line["step"] for line in lines(workdir)] == [0, 1, 2]
    assert rljax.evaluate(config, workdir)["score"] == lines(workdir)[-1]["eval/score"]
    assert len(rljax.sample(workdir, ["abc="] * 16, max_new_tokens=8)) == 16
    model, _ = rljax.runtime.load_model(workdir)
    assert model.architecture == architecture

    main(["export", f"--workdir={workdir}", f"--output={folder / 'exported'}"])
    tokens = np.arange(WIDTH)[None] % 6
    np.testing.assert_allclose(_forward(model, tokens)[0], theirs(folder / "exported", tokens), atol=1e-4)
    with pytest.raises(rljax.UsageError, match="register_family"):
        rljax.models.load(folder / "exported")
