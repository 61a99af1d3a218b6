"""Reward models that read further columns, or score several dimensions."""

import itertools
import json
import pathlib
import re
import types

import numpy as np
import pytest
import transformers
from flax_modules import Attention
from formulas import losses, same
from helpers import lines, untimed

import rljax
from rljax import UsageError, rewards
from rljax.chat import Template
from rljax.cli import main
from rljax.data import InputTemplate, ratings, tokenized
from rljax.data.examples import Writer
from rljax.data.shapes import Shaper
from rljax.evaluation import dimensions
from rljax.learners import Reader, TextLearner
from rljax.models import FlaxModel
from rljax.policies.making import Scoring
from rljax.recipes.reward_models import _polar, _salmon
from rljax.runtime import phases

NAN = float("nan")
PAGE = pathlib.Path(__file__).parents[2] / "docs" / "reward-models.md"


def said(role, content):
    return [{"role": role, "content": content}]


def learner_on(rows, method="multi_attribute", **settings):
    splits = {"train": rows, "test": [rows[0] | {"prompt": "Held out"}]}
    config = rljax.text_config(f"{method},smoke", source=lambda split: splits[split])
    return TextLearner(rljax.config.override(config, {key.replace("__", "."): x for key, x in settings.items()}))


# Templates


def test_plain_rows_and_chats_give_the_same_text_and_values_stay_text():
    template = InputTemplate("{{{prompt}}} {rules} {reference} {n}: {response}")
    plain = {"prompt": "Q {n}", "rules": "a\nb", "reference": "R", "n": "4"}
    chat = {"prompt": said("user", "Q {n}"), "rules": ["a", "b"], "reference": said("assistant", "R"), "n": 4.0}
    assert template.fill(plain, "{reference}") == "{Q {n}} a\nb R 4: {reference}"
    assert template.fill(chat, said("assistant", "<think>hm</think>{reference}")) == template.fill(plain, "{reference}")
    longer = chat | {"prompt": said("user", "a") + said("assistant", "b") + said("user", "c")}
    assert template.fill(longer, "").startswith("{user: a\n\nassistant: b\n\nuser: c}")


def test_only_the_templates_own_special_tokens_are_special():
    writer = Writer(Template(rljax.models.character_tokenizer()), True, InputTemplate("{rule}{response}<|end|>"))
    (example,) = writer({"prompt": "", "rule": "<|end|>", "responses": ["<|end|>"]})
    assert 0 not in example.tokens and example.responses[0].tolist() == [0]


@pytest.mark.parametrize("text", ["{prompt}", "{response", "{response} {}", "{response!r}", '{response} {"a": 1}'])
def test_a_bad_template_is_refused(text):
    with pytest.raises(UsageError, match="template"):
        InputTemplate(text)


def test_a_long_reference_drops_its_row_with_a_warning_and_a_missing_one_is_refused(messages):
    rows = [{"prompt": f"{n}", "chosen": "a", "rejected": "b", "reference": "r" * n} for n in (1, 2, 50)]
    settings = dict(recipe__template="{reference}{response}", data__max_tokens=20)
    assert [len(each.tokens) for each in learner_on(rows, "bradley_terry", **settings).source.tasks] == [1, 2]
    assert any(line.startswith("Dropped 1 of 3 training examples, which are longer") for line in messages)
    with pytest.raises(UsageError, match=r"begins '7'.* 'reference', which this row lacks or leaves empty"):
        learner_on([*rows, rows[0] | {"prompt": "7", "reference": " "}], "bradley_terry", **settings)


def test_a_long_response_does_not_take_the_others_to_its_prompt_with_it(messages):
    rows = [{"prompt": "p", "response": "r" * n, "good": n, "long": 1} for n in (1, 50, 2)]
    source = learner_on(rows, recipe__dimensions=("good", "long"), data__max_tokens=20).source
    assert [row["responses"] for row in source.tasks.rows] == [["r", "rr"]]
    assert source.batch_of([source.tasks[0]]).extras["ratings"].tolist() == [[[1, 1], [2, 1]]]
    assert any(line.startswith("Dropped 1 of 2 training examples, which are longer") for line in messages)


def test_a_large_set_of_ratings_is_tokenised_only_as_it_is_read(monkeypatch):
    monkeypatch.setattr(tokenized, "LARGE", 10)
    monkeypatch.setattr(tokenized, "_SAMPLE", 2)
    written = []
    write = Writer.__call__
    monkeypatch.setattr(Writer, "__call__", lambda self, row: written.append(row["prompt"]) or write(self, row))
    rows = [{"prompt": f"p{n}", "response": "r", "good": n, "long": 1} for n in range(30)]
    learner_on(rows, recipe__dimensions=("good", "long"))
    assert len(written) == 2 + 1  # the sample, and the held-out row


def test_a_run_keeps_the_template_and_the_dimensions_that_its_model_has(messages):
    assert Scoring(None).template_after("{response}", ()) == "{response}" and not messages
    assert Scoring("").template_after("{response}", ()) == "" and "gives it no template" in messages[0]
    for others in ((), ("b", "a")):
        with pytest.raises(UsageError, match="scores the dimensions"):
            Scoring(None, others).template_after("", ("a", "b"))


# Ratings


def test_ratings_are_read_from_untidy_rows_and_gathered_by_prompt():
    raw = [
        {"prompt": "p", "response": "a", " Right": "0,5", "long": "N/A"},
        {"prompt": "q", "chosen": "b", "rejected": "c", "right": [True, False]},
        {"prompt": "p", "responses": '["d", "e"]', "right": "[1, null]", "long": [2, 3]},
    ]
    rows = [ratings.with_ratings(row, ("right", "long")) for each in raw for row in Shaper("ratings")(each)]
    first, second = ratings.gathered(rows, "ratings")
    assert (first["responses"], first["ratings"]) == (["a", "d", "e"], [[0.5, None], [1, 2], [None, 3]])
    assert second["ratings"] == [[1, None], [0, None]] and rows[0]["responses"] == ["a"]
    assert len(ratings.gathered(rows, "ratings", same=["long"])) == len(ratings.gathered(rows, "ratings", most=2)) == 3


@pytest.mark.parametrize(
    ("names", "cell", "message"),
    [
        (("a",), [1, 2], "two or more different columns"),
        (("a", "c"), [1, 2], "No training row has a rating in 'c'"),
        (("a", "b"), 1, "an item for each of the 2 responses"),
        (("a", "b"), [1, "good"], "must be a number"),
    ],
)
def test_bad_ratings_are_refused(names, cell, message):
    with pytest.raises(UsageError, match=message):
        learner_on([{"prompt": "p", "responses": ["x", "y"], "a": [1, 2], "b": cell}], recipe__dimensions=names)


def test_the_losses_on_ratings_equal_slow_loops():
    scores = np.random.default_rng(0).standard_normal((1, 4, 2, 2)).astype(np.float32)
    mask = np.array([[[1, 1], [1, 0], [1, 1], [0, 0]]], bool)  # the last is padding
    rated = np.array([[[3, NAN], [1, 0], [1, 2], [9, 9]]], np.float32)
    final = [scores[0, 0, 1], scores[0, 1, 0], scores[0, 2, 1]]
    errors = [np.nansum((final[g] - rated[0, g]) ** 2) / 2 for g in range(3)]
    same(losses.rating_squared_error(scores, mask, rated)[0, :3], errors)

    def pair(winner, loser, k):
        return np.log1p(np.exp(final[loser][k] - final[winner][k]))

    same(losses.rating_bradley_terry(scores, mask, rated), ((pair(0, 1, 0) + pair(0, 2, 0)) / 2 + pair(2, 1, 1)) / 2)


def test_accuracy_is_within_prompts_where_they_have_pairs_and_otherwise_across_them():
    rng = np.random.default_rng(0)
    scores = rng.integers(4, size=(30, 2, 2)).astype(float)
    rated = rng.integers(3, size=(30, 2, 2)).astype(float)
    rated[:, 1, 1] = NAN

    def accuracy(groups):
        pairs = [pair for group in groups for pair in itertools.permutations(group, 2)]
        return np.mean([(1 + np.sign(x - y)) / 2 for (x, above), (y, below) in pairs if above > below])

    both = np.stack([scores, rated], -1)
    expected = [accuracy(both[:, :, 0]), accuracy([both[:, 0, 1]])]
    found = dimensions.metrics(scores, rated, ("a", "b"))
    assert [found["accuracy/a"], found["accuracy/b"], found["score"]] == pytest.approx([*expected, np.mean(expected)])
    assert found["error/b"] == pytest.approx(np.sqrt(np.mean((scores - rated)[:, 0, 1] ** 2)))
    assert found["ratings/b"] == 30 and 0 < found["stderr"] < 0.2


def test_a_flax_module_gets_a_head_for_each_dimension():
    model = FlaxModel.of(Attention(), rljax.models.character_tokenizer("ab")).as_scorer().as_scorer(0, ("a", "b"))
    features = np.ones((3, model.architecture.width), np.float32)
    same(model.scores(features), features @ np.asarray(model.weights["score_head"]).T)


# SALMON and POLAR


def test_salmon_prefers_by_the_shown_principle_on_which_a_pair_differs_most_for_its_scale():
    train = [{"prompt": "t", "responses": ["x", "y"], "a": [1, 0], "b": [100, 0]}]
    row = {"prompt": "p", "responses": ["x", "y"], "a": [2, 0], "b": [0, 100]}
    settings = dict(principles=(("a", "A", "not A"), ("b", "B", "not B")), draws=100)
    made = _salmon.with_sampled_principles([row], train, ["principles"], np.random.default_rng(0), **settings)
    assert len({tuple(each["principles"]) for each in made}) == 12
    for each in made:
        first_wins = "A" in each["principles"] or each["principles"] == ["not B"]
        assert each["scores"] == ([1, 0] if first_wins else [0, 1])


def test_polar_prefers_the_references_own_policy_and_then_takes_the_best_response_as_the_reference():
    rows = [{"prompt": "p", "responses": [text], "policy": text[0]} for text in ("a1", "b1", "a2")]
    made = _polar.with_same_policy_preferred(rows, ["reference"], np.random.default_rng(0))
    found = [(row["reference"], row["responses"], row["scores"]) for row in made]
    assert found == [("a1", ["a2", "b1"], [1, 0]), ("a2", ["a1", "b1"], [1, 0])]
    ranking = {"prompt": "p", "responses": ["x", "best", "y"], "scores": [0, 2, 1]}
    (row,) = _polar.with_best_as_reference([ranking], ["reference"])
    assert (row["reference"], row["responses"], row["comparisons"]) == ("best", ["x", "y"], [[1, 0]])


# Rewards


def test_principles_come_before_a_rows_own():
    template = InputTemplate("{principles}|{response}")
    shown = []

    def scores(prompts, completions, rows):
        shown.extend(template.fill(row | {"prompt": ""}, "x") for row in rows)
        return np.array([1.0, 2.0, NAN])

    models = {"reward_model": types.SimpleNamespace(input_template=template, scores=scores)}
    own = [None, "b", '["b", "c"]']
    found = rewards.principle_reward([""] * 3, ["x"] * 3, models, always=("a",), principles=own)
    assert shown == ["a|x", "a\nb|x", "a\nb\nc|x"]
    assert found[:2] == [1, 2] and isinstance(found[2], ValueError)


@pytest.mark.parametrize(
    ("reward", "settings", "names", "message"),
    [
        (rewards.reward_model, {}, ("a", "b"), "to weight the dimensions"),
        (rewards.reward_model, {}, (), "needs.reward_model.* 'reference', which this row lacks"),
        (rewards.dimension_reward, dict(dimensions=("c",)), ("a", "b"), "dimension of needs.reward_model"),
        (rewards.dimension_reward, dict(dimensions=("a",)), (), "has no dimensions"),
        (rewards.principle_reward, {}, (), "was not trained to read"),
    ],
)
def test_a_reward_refuses_a_model_that_does_not_suit_it(reward, settings, names, message):
    model = types.SimpleNamespace(dimensions=names, input_template=InputTemplate("{reference}{response}"))
    stage = rljax.config.Stage.of(rewards.weighted(reward, **settings))
    with pytest.raises(UsageError, match=message):
        reward.check_model("reward_model", model, [{"prompt": "p"}], **stage.settings)


def test_the_page_resumes_exactly_and_rl_and_transformers_read_what_was_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    questions = [{"prompt": f"Say {n}.", "reference": str(n)} for n in range(10, 30)]
    rated = [row | {"response": "NO", "correctness": 0, "verbosity": None} for row in questions]
    rated += [row | {"response": row["reference"], "correctness": 4, "verbosity": 1} for row in questions]
    for name, rows in (("questions", questions), ("ratings", rated)):
        pathlib.Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], page)
    config = phases.override(page["get_config"]("smoke"), {"phases.rl.steps": 1})
    rljax.train(config, "whole")
    with rljax.Run(config, "parts") as run:
        next(line for line in run if line["step"] == 2)
    rljax.train(config, "parts")
    assert untimed("parts/scorer") == untimed("whole/scorer") and untimed("parts/rl") == untimed("whole/rl")
    first, *_, last = lines("whole/scorer")
    assert last["eval/error/correctness"] < first["eval/error/correctness"]

    main(["export", "--workdir=whole/scorer", "--output=scorer"])
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("scorer")
    assert list(theirs.config.id2label.values()) == ["correctness", "verbosity"]
    assert theirs.config.rljax_template == page["TEMPLATE"]
    reader = Reader(*rljax.models.load("scorer"))
    sample = next(row for row in lines("whole/rl", "samples.jsonl") if row["split"] == "train")
    prompt = sample["prompt"]
    text = f"Question: {prompt}\nReference: {prompt[4:6]}\nResponse: {sample['completion']}\nRating:"
    expected = theirs(**reader.tokenizer(text, return_tensors="pt")).logits[0].tolist()
    assert sample["rewards"]["quality"] == pytest.approx(expected[0] - 0.25 * expected[1], abs=1e-4)

    asked = ([prompt], [sample["completion"]], [{"reference": prompt[4:6]}])
    assert [scores[0] for scores in reader.dimension_scores(*asked).values()] == pytest.approx(expected, abs=1e-4)
    monkeypatch.setattr(Reader, "_read", None)  # a second reward on the same texts does not run the model
    reader.dimension_scores(*asked)
    with pytest.raises(UsageError, match="one score is needed"):
        reader.scores(*asked)
