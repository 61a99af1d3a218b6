"""Scores of spans, steps and turns: finding them, putting them on tokens, and the methods that learn from them."""

import collections
import dataclasses
import functools
import json
import pathlib
import random
import re
import types

import jax
import numpy as np
import pytest
import templates
import transformers
from helpers import SMOLLM, lines, untimed

import rljax
from rljax import advantages, recipes, rewards
from rljax.chat import Template
from rljax.chat.contexts import ContextRenderer
from rljax.collection import Episode, Playing, Rollout
from rljax.data.tasks import Task
from rljax.envs import Step
from rljax.errors import UsageError
from rljax.models.scratch import character_tokenizer
from rljax.rewards import Parts, ScriptedJudge, Unavailable, answer_text, quotes, weighted
from rljax.rewards.grading import Grader, History
from rljax.rewards.scorer import Scorer, TrainerState
from rljax.sampling import Samples
from rljax.types import one_turn

PAGE = pathlib.Path(__file__).parents[2] / "docs/judging-parts.md"
CHAT = [{"role": "user", "content": "Go."}]


@functools.cache
def template_of(name=""):
    if name == SMOLLM:
        return Template(transformers.AutoTokenizer.from_pretrained(SMOLLM))
    return Template(templates.tokenizer_of(name) if name else character_tokenizer())


def rollout_of(kind, template, functions, judge=None, first="", **more):
    scorer = Scorer(functions, {"transcript", "turn_rewards"})
    scorer.models["judge"] = judge
    unused = dict.fromkeys(("key", "sampler", "device_lock", "reworded", "budget", "boundaries", "group_size"))
    return kind(
        scorer=scorer,
        grader=Grader(scorer, first, "", 1.0, History()),
        trainer_state=TrainerState(0, 1, 0.0),
        contexts=ContextRenderer(template),
        model=types.SimpleNamespace(architecture=types.SimpleNamespace(small=True)),
        **unused,
        **more,
    )


def collected(replies, functions, template=None, collect=recipes.with_part_scores, judge=None, row=None, step=1):
    """The batch of a collector, had the model sampled these texts or tokens and then stopped."""
    template = template or template_of()
    row = row or {"prompt": CHAT}
    task = Task(0, row, template.for_row(row).encode(row["prompt"]))
    rows = [template.vocabulary.encode(reply) if isinstance(reply, str) else reply for reply in replies]
    lengths = np.array([[len(ids) + 1 for ids in rows]])
    tokens = np.full((1, len(rows), lengths.max()), template.stop_ids[-1], np.int32)
    for padded, ids in zip(tokens[0], rows, strict=True):
        padded[: len(ids)] = ids
    zeros = np.zeros(tokens.shape, np.float32)

    class Given(Rollout):
        def __call__(self, tasks):
            return self.scored(tasks, Samples(tokens, lengths, lengths > 0, zeros, zeros, zeros))

    return collect(rollout_of(Given, template, functions, judge), [task], step)


def played(episodes, functions, judge=None, prompt=CHAT, collect=recipes.with_part_scores):
    """The same for episodes, each a list of (reply, observation, reward)."""
    template = template_of()
    task = Task(0, {"prompt": prompt}, template.encode(prompt))
    group = [Episode(task, ContextRenderer(template)) for _ in episodes]
    for episode, turns in zip(group, episodes, strict=True):
        episode.see(Step(None, ""))
        for count, (text, observation, reward) in enumerate(turns, 1):
            episode.context(9, 999, 1)
            reply = episode.upcoming.spell(text)
            episode.say(reply, np.zeros((3, len(reply.tokens))))
            episode.see(Step(None, observation, reward, done=count == len(turns)))

    class Given(Playing):
        def __call__(self, tasks):
            return self.scored_episodes([group])

    env = types.SimpleNamespace(settings=types.SimpleNamespace(max_turns=9))
    functions = {"env": rewards.episode_return, **functions}
    return collect(rollout_of(Given, template, functions, judge, env=env), [task], 1)


def marked(batch, template=None, g=0):
    """The text of a response's tokens that are in parts, by their score."""
    ids = collections.defaultdict(list)
    for t in np.flatnonzero(batch.extras["in_part"][0, g]):
        ids[round(float(batch.extras["part_scores"][0, g, t]), 3)].append(batch.tokens[0, g, t])
    return {score: (template or template_of()).vocabulary.decode(tokens) for score, tokens in ids.items()}


def quoting(*scored):
    return lambda completions: [Parts.of_quotes(answer_text(completion), scored) for completion in completions]


def saying(*replies):
    """A judge that gives these replies in turn, and keeps its questions."""
    asked = []

    def script(question, rng):
        asked.append(question)
        return replies[(len(asked) - 1) % len(replies)]

    return ScriptedJudge(script), asked


@pytest.mark.parametrize(
    ("scored", "expected"),
    [
        ([("cat", 1)], "The [cat] sat. A cat, 150 or 5, concatenated the very long list of nine words."),
        ([("cat", -1)], "The [cat] sat. A [cat], 150 or 5, concatenated the very long list of nine words."),
        ([("5", -1)], "The cat sat. A cat, 150 or [5], concatenated the very long list of nine words."),
        ([("oncat", 1), ("", 1)], "The cat sat. A cat, 150 or 5, c[oncat]enated the very long list of nine words."),
        ([("SAT a  cat", 1)], "The cat [sat. A cat], 150 or 5, concatenated the very long list of nine words."),
        ([("150 ... very", 1)], "The cat sat. A cat, [150 or 5, concatenated the very] long list of nine words."),
        ([("very big list of", 1)], "The cat sat. A cat, 150 or 5, concatenated the [very long list of] nine words."),
        ([("the short row of", 1)], "The cat sat. A cat, 150 or 5, concatenated the very long list of nine words."),
    ],
)  # fmt: skip
def test_a_quote_is_found_where_it_was_meant(scored, expected):
    text = re.sub(r"[\[\]]", "", expected)
    spans, _ = quotes.locate(scored, text)
    for start, end, _ in reversed(spans):
        text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
    assert text == expected


def test_a_phrase_that_is_praised_and_blamed_is_good_only_once():
    assert quotes.locate([("a", -1), ("a", 1), ("a", 1), ("b", 1)], "a a a") == (
        [(0, 1, 1), (2, 3, -1), (4, 5, -1)],
        ["b"],
    )


def test_steps_cover_the_text_and_none_is_blank():
    text = "\n\nOne.\n\n\n\nTwo\nlines.\n\n "
    assert rewards.split_steps(text) == ["One.", "Two\nlines."]
    assert "".join(text[start:end] for start, end in quotes.steps_of(text)) == text
    assert rewards.split_steps(" \n\n") == rewards.split_steps("") == []
    prose = 'It is 3.5 m. "Really?" Yes, since 1999. So:\n1. Go on\n好。对'
    sentences = ["It is 3.5 m.", '"Really?"', "Yes, since 1999.", "So:", "1. Go on", "好。", "对"]
    assert rewards.split_steps(prose, "sentences") == sentences


def test_spans_land_on_the_tokens_of_a_real_tokenizer_however_the_model_spelt_them():
    template = template_of(SMOLLM)
    text = "The capital is Sydney 🦘, unbelievably."
    by_letter = [token for letter in text for token in template.vocabulary.encode(letter)]
    batch = collected([text, by_letter], {"spans": quoting(("Sydney", -1), ("🦘", 0.5), ("capit", 1))}, template)
    assert marked(batch, template) == {1: " capital", -1: " Sydney", 0.5: " 🦘"}
    assert marked(batch, template, 1) == {1: "capit", -1: "Sydney", 0.5: "🦘"}
    assert batch.extras["part_ends"].sum(-1).tolist() == [[3, 3]]

    both = {"a": quoting(("c", 1), ("apital", -1)), "b": weighted(quoting(("The capital", 1)), 2.0)}
    assert marked(collected([text], both, template), template) == {2: "The", round(2 + (1 - 6) / 7, 3): " capital"}


def test_every_letter_among_random_bytes_and_special_tokens_is_found():
    template = template_of("qwen3")
    special = [i for i, name in template.vocabulary.special.items() if "im_start" in name]
    letters = template.vocabulary.encode("xyz")
    rng = random.Random(0)
    replies = [rng.choices([*range(256), *(letters + special) * 20], k=rng.randrange(1, 40)) for _ in range(100)]

    def each_x(completions):
        texts = map(answer_text, completions)
        return [Parts.of_spans(text, [(*found.span(), 1) for found in re.finditer("x", text)]) for text in texts]

    batch = collected(replies, {"x": each_x}, template)
    is_x = batch.tokens == letters[0]
    assert (batch.extras["part_ends"] == is_x).all()
    assert (batch.extras["in_part"] == is_x).all()


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gemma4", "gptoss"])
def test_a_span_of_the_answer_is_not_put_on_the_reasoning_that_has_it_too(name):
    template = template_of(name).with_settings({"enable_thinking": True}, None)
    message = {"role": "assistant", "reasoning_content": "Try a.\n\nNo, final a", "content": "a"}
    tokens = template.write(message, template.render(CHAT)).tokens[:-1]
    last_a = max(t for t, token in enumerate(tokens) if token == template.vocabulary.encode("a")[0])
    batch = collected([tokens], {"spans": quoting(("a", -1))}, template)
    assert np.flatnonzero(batch.extras["in_part"]).tolist() == [last_a]

    judge, asked = saying('Spans: -"No, final"')
    batch = collected([tokens], {"spans": weighted(rewards.span_judge, reasoning=True)}, template, judge=judge)
    assert marked(batch, template) == {-1: "No, final"} and "Try a." in asked[0]


def test_a_span_in_a_rewritten_call_scores_that_call_alone():
    template = template_of("gemma4")
    row = {"prompt": CHAT, "tools": [templates.tool("find", query="string")]}
    with_tools = template.for_row(row)
    tokens = with_tools.write(templates.calling(("find", {"query": "owls"})), with_tools.render(CHAT)).tokens[:-1]
    reply = template.vocabulary.encode("owls") + tokens
    found = marked(collected([reply], {"spans": quoting(("owls", 1), ("owls", -1))}, template, row=row), template)
    assert found[1] == "owls" and "find{query:" in found[-1] and found[-1].count("owls") == 1


def test_the_outcome_has_the_other_rewards_and_a_failure_never_pays():
    def spans(completions):
        given = {"oh no": ValueError("broken"), "out": Unavailable("away"), "other": None}
        return [given.get(answer_text(each), *quoting(("bad", -1))([each])) for each in completions]

    functions = {"plain": weighted(lambda completions: [1.0] * len(completions), 0.5), "spans": spans}
    batch = collected(["so bad", "oh no", "out", "other"], functions)
    assert batch.extras["outcomes"].tolist() == [[0.5, 0.5 - 3, 0, 0.5]]
    assert batch.valid.tolist() == [[True, True, False, True]] and batch.rewards[0, 0] == -0.5
    assert batch.extras["in_part"].sum(-1).tolist() == [[3, 0, 0, 0]]


def test_a_judge_of_steps_votes_step_by_step_and_a_blank_reply_has_none():
    judge, asked = saying("Steps: right, wrong", "Steps: right, right", "Steps: wrong, wrong")
    steps = weighted(rewards.step_judge, separator="\n", votes=3, majority=True, total="min")
    batch = collected(["<think>hm</think>a {b}\nSteps: right", " "], {"steps": steps}, judge=judge)
    assert marked(batch) == {1: "a {b}\n", 0: "Steps: right"} and batch.rewards.tolist() == [[0, 0]]
    assert len(asked) == 3 and "hm" not in asked[0] and "Steps: right" not in asked[0]


def test_a_judge_of_spans_counts_a_blank_reply_as_a_failure():
    judge, asked = saying('Spans: +"good", -"bad"')
    batch = collected(["good, bad, bad", "<think>so"], {"spans": rewards.span_judge}, judge=judge)
    assert marked(batch) == {1: "good", -1: "badbad"} and len(asked) == 1
    assert batch.rewards.tolist() == [[-1, -1]] and batch.extras["outcomes"].tolist() == [[0, 4 - 6]]


EPISODE = [("look", "a key", 0.0), ("take", "taken", 0.0), ("go", "", 1.0)]


@pytest.mark.parametrize("prompt", [CHAT, "Go."])
def test_turns_are_judged_without_what_follows_and_observations_get_nothing(prompt):
    judge, asked = saying("Score: 10", "Score: 4")
    batch = played([EPISODE], {"turns": weighted(rewards.turn_judge, last=False)}, judge, prompt)
    assert marked(batch) == {1: "look<|end|>", 0.333: "take<|end|>"}
    assert "a key" not in asked[0] and "a key" in asked[1] and "taken" not in asked[1]
    assert batch.extras["outcomes"].tolist() == [[1]]

    judge, asked = saying("Steps: wrong, wrong, right")
    batch = played([EPISODE], {"turns": weighted(rewards.turn_judge, form=rewards.step_form)}, judge, prompt)
    assert marked(batch) == {0: "look<|end|>take<|end|>", 1: "go<|end|>"} and "taken" in asked[0]

    judge, asked = saying('Spans: -"o"')
    batch = played([EPISODE], {"spans": rewards.span_judge}, judge, prompt)
    assert np.flatnonzero(batch.extras["in_part"]).tolist() == [np.flatnonzero(batch.mask)[-2]] and "taken" in asked[0]


def derived(recipe, batch, name):
    """An array after the recipe's stages, under a policy that equals its reference and a critic of zeros."""
    zeros = np.zeros(batch.mask.shape, np.float32)
    arrays = one_turn(batch.named()) | batch.named() | dict(logprobs=zeros, ref_logprobs=zeros, memory=1.0)
    for key, node in recipe.derive.items():
        if key.startswith("raw_advantages"):
            break
        result = jax.jit(rljax.config.Stage.of(node))(arrays)
        arrays[key.split(",")[0]] = result[0][0] if "," in key else result
    return [np.asarray(row)[mask].round(3).tolist() for row, mask in zip(arrays[name][0], batch.mask[0], strict=True)]


def test_ppr_pays_a_turn_with_the_sign_of_the_outcome_and_an_unreadable_episode_the_least():
    judge, _ = saying("Score: 10", "Score: 4", "Score: 10", "Score: 4", "Score: 10", "Hm")
    won, lost = ([("a", "x", 0.0), ("b", "y", 0.0), ("c", "", outcome)] for outcome in (1.0, 0.0))
    functions = {"turns": weighted(rewards.turn_judge, last=False)}
    batch = played([won, lost, won], functions, judge, collect=recipes.with_part_verdicts)
    expected = [[0, 1, 0, 1 / 3, 0, 1], [0, 0, 0, -2 / 3, 0, 0], [0, -1, 0, -1, 0, 0]]
    np.testing.assert_allclose(derived(recipes.ppr(), batch, "token_rewards"), expected, atol=1e-3)


def test_ppr_does_not_pay_the_last_step_though_a_stop_token_follows_it():
    functions = {
        "right": lambda completions: [1.0],
        "steps": lambda completions: [Parts.of_steps("a b", [0.5, 1], " ")],
    }
    batch = collected(["a b"], functions, collect=recipes.with_part_verdicts)
    assert derived(recipes.ppr(), batch, "token_rewards") == [[0, 0.5, 0, 1]]


def test_a_column_is_not_mistaken_for_a_setting():
    judge, _ = saying("Steps: right")
    batch = collected(["a"], {"steps": rewards.step_judge}, judge=judge, row={"prompt": CHAT, "temperature": 21})
    assert batch.rewards.tolist() == [[1]]
    form = rljax.bind(rewards.step_form, template="{reasoning} {responses}")
    stage = rljax.config.Stage.of(weighted(rewards.step_judge, form=form))
    with pytest.raises(UsageError, match="also a parameter"):
        stage.fn.check_rows([{"reasoning": "So."}], **stage.settings)


def test_text2grad_pays_each_token_once():
    functions = {"plain": lambda completions: [5.0], "spans": quoting(("ab", 1), ("c", -1))}
    assert derived(recipes.text2grad(), collected(["ab c"], functions), "token_rewards") == [[1, 1, 0, -1, 5]]


def test_tp_grpo_agrees_with_a_loop():
    rng = np.random.default_rng(0)
    correct, valid = rng.random((2, 6, 4)) < [[[0.5]], [[0.9]]]
    scores = rng.choice([0.0, 0.5, 1.0], (6, 4, 3))
    in_part, mask = rng.random((2, 6, 4, 3)) < 0.8
    expected = np.zeros(scores.shape)
    for p, g, t in np.argwhere(mask & valid[..., None]):
        group = correct[p, valid[p]].astype(float)
        outcome = (correct[p, g] - group.mean()) / group.std(ddof=1) if np.ptp(group) else 0.0
        faults = [u for u in range(3) if mask[p, g, u] and in_part[p, g, u] and scores[p, g, u] == 0]
        if correct[p, g]:
            expected[p, g, t] = outcome - 2 * group.mean() * (t in faults)
        elif t in faults or not faults or not in_part[p, g, t]:
            expected[p, g, t] = outcome
    found = jax.jit(advantages.tp_grpo)(correct * 1.0, correct, scores, in_part, mask, valid, alpha=2.0)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert recipes.tp_grpo().derive.advantages.fn is advantages.tp_grpo


def half(completions):
    return [0.5] * len(completions)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"half": half}, "every reward gave plain numbers"),
        ({"spans": quoting(("a", 1)), "half": half}, "List the reward of the outcome first"),
        ({"half": half, "spans": weighted(quoting(("a", 1)), 0.0)}, "its weight must be 1"),
        ({"half": half, "spans": quoting(("a", -1))}, "one score from 0 to 1, and got -1"),
        ({"half": weighted(half, 4.0), "spans": quoting(("a", 1))}, "from 0 to 1, and got 2"),
        ({"half": half, "spans": lambda completions: [Parts.of_spans("a b", [(0, 1, 1)])]}, "not stripped or changed"),
        ({"half": half, "turns": lambda completions: [Parts.of_turns([1, 1])]}, "scored turn 1"),
        ({"half": half, "spans": weighted(rewards.span_judge, form=rewards.step_form)}, "scores each span"),
        ({"half": half, "steps": weighted(rewards.step_judge, total="sum")}, "total"),
        ({"half": half, "steps": weighted(rewards.step_judge, separator="")}, "must not be empty"),
    ],
)
def test_what_would_be_wrong_is_refused(functions, message):
    with pytest.raises(UsageError, match=message):
        collected(["a b "], functions, collect=functools.partial(recipes.with_part_verdicts, bounded=True))


def test_malformed_parts_are_errors():
    for make in (
        lambda: Parts.of_spans("ab", [(1, 3, 1.0)]),
        lambda: Parts.of_spans("ab", [(0, 1, np.nan)]),
        lambda: Parts.of_steps("a\n\nb", [1.0]),
    ):
        with pytest.raises(ValueError, match=r"span|finite|steps"):
            make()
    fields = dataclasses.asdict(Parts.of_spans("ab", np.array([[0, 1, 1]])).parts[0])
    assert json.loads(json.dumps(fields)) == {"score": 1, "text": "a", "followed_by": 1, "turn": -1}


def quote_letters(question, rng):
    letters = re.findall("[a-z]", question.partition("<response>")[2].partition("</response>")[0])
    return "Spans: " + (", ".join(f'{rng.choice("+-")}"{letter}"' for letter in letters) or "none")


def scripted():
    return ScriptedJudge(quote_letters)


def test_the_page_runs_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("questions.jsonl").write_text("".join(f'{{"question": "Why {i}?"}}\n' for i in range(20)))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        assert block.count("\n") < 40
        exec(block, names)
    assert marked(collected(["so so good"], {"stutters": names["no_stutters"]})) == {-1: "so"}

    config = names["get_config"]("smoke")
    config.needs.judge = rljax.bind(scripted)
    config.recipe.minibatches = 1
    rljax.train(config, "whole")
    with rljax.Run(config, "parted") as run:
        next(run)
    rljax.train(config, "parted")
    assert untimed("parted") == untimed("whole")
    assert all(line["parts/covered"] > 0 for line in lines("whole") if "reward/mean" in line)
    assert any(
        row["scored_parts"]["critique"] and "Spans" in row["judge_wrote"] for row in lines("whole", "samples.jsonl")
    )
