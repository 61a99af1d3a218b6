"""The offline learner, and runs that build on one another, on a tiny model."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import (
    assert_same_gradient,
    collect,
    gradient,
    lines,
    plain_logprobs,
    prompts_of,
    quick,
    shaken,
    untimed,
    update,
)

import rljax
from rljax import UsageError
from rljax.cli import main
from rljax.data.examples import Example
from rljax.evaluation import accuracy
from rljax.experiments import arithmetic, preference, sft
from rljax.learners import Reader, TextLearner


def smoke(method, changes=None, experiment=preference):
    return quick(changes, experiment, method)


def on_rows(method, rows, **settings):
    splits = {"train": rows, "test": [rows[0] | {"prompt": "Held out"}]}
    return rljax.text_config(f"{method},smoke", source=lambda split: splits[split], settings=settings)


@pytest.mark.parametrize("budget", [0, 1])
def test_packed_chats_stay_apart_and_only_the_assistants_turns_are_trained_on(budget):
    learner = TextLearner(smoke("sft", {"compute.micro_batch_tokens": budget}, sft))
    state = learner.init()
    data = collect(learner, state, 1)[1].data
    text = learner.policy.tokenizer.decode(data.tokens[0, 0][data.mask[0, 0]])
    number = text.split("<|end|>")[1]
    assert text == f"Here: {number}<|end|>{number}<|end|>"

    def loss(params):
        return -plain_logprobs(learner.policy.holding(params), prompts_of(data), data.tokens).mean(where=data.mask)

    assert_same_gradient(gradient(learner, state, data)[0], jax.jit(jax.grad(loss))(state.train.policy.params))


def test_dpo_with_lora_resumes_exactly_and_runs_the_reference_once(tmp_path, monkeypatch):
    config = smoke("dpo", {"model.lora_rank": 2, "steps": 6, "eval.every": 3})
    rljax.train(config, tmp_path / "whole")
    rljax.train(rljax.config.override(config, {"steps": 3}), tmp_path / "parts")
    calls, read = [], rljax.training.Trainer.read
    monkeypatch.setattr(rljax.training.Trainer, "read", lambda *args, **copy: calls.append(copy) or read(*args, **copy))
    rljax.train(config, tmp_path / "parts")
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")
    assert len(calls) == 3  # the first epoch's last step, and one evaluation of the policy and the reference
    first, second, *_, last = lines(tmp_path / "whole")
    assert (first["eval/score"], last["eval/score"]) == (0.5, 1) and second["loss"] == pytest.approx(np.log(2))


def test_pairs_that_are_too_long_are_dropped_and_counted_and_the_loss_stays_finite(messages):
    rows = [{"prompt": "x" * length, "chosen": "a", "rejected": "b"} for length in (3, 4, 50)]
    learner = TextLearner(on_rows("orpo", rows, **{"data.max_tokens": 20}))
    state, batch = collect(learner, learner.init(), 1)
    assert np.isfinite(update(learner, state, batch.data, 1)[1]["loss"])
    assert any(line.startswith("Dropped 1 of 3 training examples, which are longer than 20") for line in messages)


def test_from_sft_to_a_reward_model_to_rl_and_to_transformers(tmp_path, capsys):
    first, scorer, exported = (str(tmp_path / name) for name in ("sft", "scorer", "exported"))
    rljax.train(smoke("sft"), first)
    main(["train", "--config=reward_model:smoke", f"--config.init_from={first}", f"--workdir={scorer}"])
    main(["eval", f"--workdir={scorer}"])
    assert json.loads(capsys.readouterr().out)["score"] == 1
    main(["export", f"--workdir={scorer}", f"--output={exported}"])
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(exported)
    model, tokenizer = rljax.models.load(exported)
    ids = tokenizer("it is 3", return_tensors="pt")
    assert Reader(model, tokenizer).scores(["it"], [" is 3"]) == pytest.approx(theirs(**ids).logits.item(), abs=1e-5)

    for name, path in (("a", scorer), ("b", exported)):
        rljax.train(smoke("grpo", {"init_from": first, "needs.reward_model.path": path, "steps": 1}), tmp_path / name)
    assert untimed(tmp_path / "a") == untimed(tmp_path / "b") and lines(tmp_path / "a")[1]["rewards/reward_model"]
    with pytest.raises(UsageError, match="is a reward model"):
        rljax.train(smoke("dpo", {"init_from": scorer}), tmp_path / "c")
    with pytest.raises(SystemExit, match="reward model"):
        main(["sample", f"--workdir={scorer}", "--prompt=x"])


@pytest.mark.parametrize(("family", "labels"), [("llama", 1), ("gpt2", 2)])
def test_a_classifier_is_read_at_the_last_real_token_though_the_pad_token_ends_each_turn(family, labels, tmp_path):
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=257, initializer_range=0.3)
    config = transformers.AutoConfig.for_model(family, num_labels=labels, eos_token_id=0, bos_token_id=0, **sizes)
    theirs, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_config(config),
        rljax.models.from_scratch()[1],
    )
    theirs.eval().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompt, replies = [{"role": "user", "content": "Hi"}], ["Yes", "A longer reply"]
    found = Reader(*rljax.models.load(tmp_path)).scores([prompt] * 2, replies)
    for reply, score in zip(replies, found, strict=True):
        ids = tokenizer(f"user: Hi<|end|>assistant: {reply}<|end|>", return_tensors="pt").input_ids
        with torch.no_grad():
            logits = theirs.score(theirs.base_model(ids).last_hidden_state)[0, -1]
        assert score == pytest.approx(float(logits[-1] - logits[0] * (labels - 1)), abs=1e-4)


def test_a_reader_gives_the_log_probabilities_of_the_plain_model():
    model, tokenizer = rljax.models.from_scratch()
    reader, chat = Reader(shaken(model), tokenizer), [{"role": "user", "content": "Hi"}]

    def plain(prompt, text):
        tokens = np.array([[tokenizer.encode(text)]])
        return float(plain_logprobs(reader.model, [tokenizer.encode(prompt)], tokens).sum())

    asked = "user: Hi<|end|>assistant: "
    assert reader.logprobs([chat], ["ab"]) == pytest.approx(plain(asked, "ab<|end|>"), abs=1e-4)
    assert reader.choose([chat], "Yes", "No") == pytest.approx(plain(asked, "Yes") - plain(asked, "No"), abs=1e-4)
    models = {"judge": reader, "dpo": reader, "dpo_reference": Reader(model, tokenizer)}
    found = rljax.rewards.follow_up_likelihood([chat], ["a"], models, pleased=("ok",), displeased=("no!",))
    asked += "a<|end|>user: "
    assert found == pytest.approx([plain(asked, "ok") / 2 - plain(asked, "no!") / 3], abs=1e-4)
    ratio = reader.logprobs([chat], ["a"]) - models["dpo_reference"].logprobs([chat], ["a"])
    assert rljax.rewards.implicit_reward([chat], ["a"], models) == pytest.approx(0.1 * ratio)


def test_vpl_learns_opposite_tastes_from_each_users_other_preferences(tmp_path):
    def rows(split):
        numbers = range(8) if split == "test" else range(8, 40)
        return [
            {"prompt": f"{n // 2:02}:", "chosen": "ab"[n % 2], "rejected": "ba"[n % 2], "user": n % 2} for n in numbers
        ]

    config = rljax.text_config("vpl,smoke", source=rows, settings={"recipe.head.size": 32, "recipe.arrange.pairs": 2})
    rljax.train(rljax.config.override(config, {"steps": 80, "eval.tasks": 0, "rollout.prompts": 8}), tmp_path)
    assert lines(tmp_path)[-1]["eval/score"] == 1


@pytest.mark.parametrize(
    "config",
    [smoke("crm", {"steps": 6}), smoke("cooper", {"steps": 6, "recipe.reward_model.warmup": 4}, arithmetic)],
    ids=["crm", "cooper"],
)
def test_a_method_with_two_models_resumes_exactly(config, tmp_path):
    config.eval.every = 5
    rljax.train(config, tmp_path / "whole")
    for steps in (5, 6):
        rljax.train(rljax.config.override(config, {"steps": steps}), tmp_path / "parts")
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")
    assert all(line["grad_norm"] > 0 for line in lines(tmp_path / "whole")[1:])


def example(prompt, scores, lengths, **more):
    masks = [np.ones(length, bool) for length in lengths]
    return Example(0, {"prompt": prompt, "responses": [""] * len(scores), "scores": scores, **more}, None, masks, masks)


def test_pair_accuracy_its_interval_best_of_n_and_longer_wins():
    examples = [example("a", [1, 0, 0], [3, 1, 5]), example("b", [1, 0], [2, 2])]
    found = accuracy.summarise(examples, np.array([[2.0, 2, 1], [0, 1, 9]]), "rankings").metrics
    assert [found[key] for key in ("score", "pairs", "longer_wins", "best_of_n")] == [0.5, 3, 0.5, 0.25]
    examples = [example(str(i), [1, 0], [1, 1]) for i in range(100)]
    scores = np.array([[i < 80, 0.5] for i in range(100)])
    found = accuracy.summarise(examples, scores, "rankings").metrics
    assert [found["accuracy_low"], found["accuracy_high"]] == pytest.approx([0.711, 0.867], abs=2e-3)  # Wilson's
    twice = accuracy.summarise(examples * 2, np.tile(scores, (2, 1)), "rankings").metrics
    assert twice["accuracy_low"] == pytest.approx(found["accuracy_low"])  # copies of a question say nothing new


def test_rewardmaths_right_response_must_beat_every_rival_and_loses_a_tie():
    examples = [example(prompt, [0, 1, 0], [1] * 3) for prompt in "abc"]
    scores = np.array([[1.0, 2, 0, 9], [2, 2, 0, 9], [3, 2, 4, 9]])  # the last column is padding
    found = accuracy.summarise(examples, scores, "rankings").metrics
    assert [found["beats_all"], found["mrr"]] == pytest.approx([1 / 3, (1 + 1 / 2 + 1 / 3) / 3])
    circle = example("d", [0, 0, 0], [1] * 3, comparisons=[[0, 1], [1, 2], [2, 0]])
    assert accuracy.one_to_many([examples[0], circle], scores[:2]) == {"beats_all": 1, "mrr": 1}


def test_the_ties_subset_of_rewardbench():
    examples = [
        example("a", [1, 0], [1, 1], id="ref:0", subset="Ties"),
        example("b", [1, 1, 0], [1] * 3, id="tied:0", subset="Ties"),
    ]
    found = accuracy.ties_score(examples, np.array([[1.0, 0.5, 0], [4, 3, 1]]))
    assert found == pytest.approx({"Ties": 0.3 + 0.3 + 0.2 + 0 + 0.01 * np.tanh(0.5 - 1)})


def swapped_then_as_written(batch_of, examples, cursor):
    batch = batch_of(examples)
    return batch if cursor else batch.replace(tokens=batch.tokens[:, ::-1])


def test_the_cached_reference_serves_only_groups_that_the_collector_left_as_written():
    rows = [{"prompt": "x" * length, "chosen": "a", "rejected": "b"} for length in (3, 4)]
    config = on_rows("dpo", rows)
    config.recipe.collect = rljax.bind(swapped_then_as_written)
    learner = TextLearner(config)
    state = learner.init()
    for step in (1, 2):
        state, batch = collect(learner, state, step)
        expected = learner.trainer.read(state.train.policy, batch.data, copy="reference")["logprobs"]
        np.testing.assert_allclose(batch.data.extras["ref_logprobs"], expected, atol=1e-5)
