import importlib.util
import json
import sys

import pytest

import rljax
from rljax.data.loading import load_rows
from rljax.experiments import instructions
from rljax.rewards import follows_instructions
from rljax.rewards import instructions as instructions_lib
from rljax.rewards.instructions_kinds import CHECKERS, NEED_DETECTOR, detector

HAS_DETECTOR = importlib.util.find_spec("py3langid") is not None
ENGLISH = "the weather is fine today and we would like to go for a walk in the hills"
GERMAN = "das wetter ist heute schön und wir möchten in den bergen spazieren gehen"

# A kind, its kwargs, a reply that passes, and replies that fail.
CASES = [
    ("keywords:existence", {"keywords": ["cat", "C++"]}, "Cats like c++.", "Cats like C."),
    ("keywords:frequency", {"keyword": "go", "relation": "at least", "frequency": 2}, "Go, go!", "Go."),
    ("keywords:frequency", {"keyword": "go", "relation": "less than", "frequency": 2}, "Go.", "Go, go!"),
    ("keywords:forbidden_words", {"forbidden_words": ["cat", "dog"]}, "A catalogue.", "A Dog."),
    ("keywords:letter_frequency", {"letter": "a", "let_relation": "less than", "let_frequency": 2}, "Al", "Anna"),
    ("keywords:letter_frequency", {"letter": "#", "let_relation": "at least", "let_frequency": 2}, "#a #b", "#a b"),
    ("language:response_language", {"language": "de"}, GERMAN, ENGLISH, "12345"),
    (
        "length_constraints:number_sentences", {"relation": "less than", "num_sentences": 3},
        "1. Dr. Li paid 2.50, e.g. in coins.\n2. Why?", 'He said "Go." She went! Why',
    ),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "a\n***\nb", "a\n\nb", "a***b***c", "a*** ***b"),
    ("length_constraints:number_words", {"relation": "at least", "num_words": 3}, "One, two, three.", "One - two."),
    (
        "length_constraints:nth_paragraph_first_word", {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'A\nb.\n\n"So, c."', "So a.\n\nB.", "A.\n\nSoon b.", "A.\n\nSo b.\n\nC.", "So a.",
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[name] of [town]", "[name] of []"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "Hi.\np. s. Bye.", "Hi. Bye.", "Hi.\nP.S."),
    ("detectable_content:postscript", {"postscript_marker": "P.P.S"}, "Hi.\nP.P.S. Bye.", "Hi.\nP.S. Bye."),
    ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "*A*\n* a\n---\n  - b", "* a", "* a\n* b\n* c"),
    ("detectable_format:constrained_response", {}, "My answer is no.", "No.", "My answer is no. My answer is yes."),
    ("detectable_format:number_highlighted_sections", {"num_highlights": 3}, "*a* **b** *c d*", "**a** and **b** * *"),
    (
        "detectable_format:multiple_sections", {"section_spliter": "Day", "num_sections": 2},
        "Day 1\na\nDay 2\nb", "Day 1\na\nDay 1\nb", "DAY 1\na\nDAY 2\nb",
    ),
    ("detectable_format:json_format", {}, '```JSON\n{"a": [1]}\n```', 'Here: {"a": 1}', "[" * 9999 + "1"),
    ("detectable_format:title", {}, "<<A day>>\nText", "<A day>", "<< >> Text"),
    ("combination:two_responses", {}, "a\n******\nb", "a\n******\na", "a ******", "a******b******c"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi."}, "say hi. Hi!", "Sure. Say hi. Hi!", "Say hi."),
    ("startend:end_checker", {"end_phrase": "Any more?"}, '"Done. Any more?"\n', "Any more? Done."),
    ("startend:quotation", {}, ' "Hi."\n', '"Hi," I said.'),
    (
        "change_case:capital_word_frequency", {"capital_relation": "at least", "capital_frequency": 2},
        "GO home NOW.", "A-OK, Bob 12.",
    ),
    ("change_case:english_capital", {}, ENGLISH.upper(), ENGLISH.title(), GERMAN.upper()),
    ("change_case:english_lowercase", {}, ENGLISH, ENGLISH.capitalize(), GERMAN),
    ("punctuation:no_comma", {}, "Yes and no.", "Yes, and no."),
]  # fmt: skip


def score(reply, row, **settings):
    return follows_instructions([reply], [row["instruction_id_list"]], [row["kwargs"]], **settings)[0]


def from_file(tmp_path, *rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    splits = load_rows(rljax.config.override(instructions.get_config(), {"data.path": str(path)}).data)
    return splits.train, splits.held_out


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_each_kind_passes_and_fails(case):
    kind, kwargs, good, *bad = case
    if kind in NEED_DETECTOR and not HAS_DETECTOR:
        pytest.skip("needs the instructions extra")
    row = {"instruction_id_list": [kind], "kwargs": [kwargs]}
    assert score(good, row) == score([{"role": "assistant", "content": good}], row) == 1
    for reply in (*bad, "", " \n", '"."'):
        assert score(reply, row) == score(reply, row, partial_credit=True) == 0, reply


def test_all_25_kinds_are_tested_and_drawn():
    drawn = {kind for row in instructions.requests("test") for kind in row["instruction_id_list"]}
    assert {case[0] for case in CASES} == drawn == set(CHECKERS) and len(drawn) == 25


def test_all_constraints_must_hold_unless_credit_is_partial():
    row = {"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "kwargs": [{}, None]}
    assert (score('"Hi"', row), score("Hi", row), score("Hi", row, partial_credit=True)) == (1, 0, 0.5)
    assert follows_instructions(["Hi"], [None], [None]) == [None]


def test_a_file_may_give_unused_kwargs_as_none(tmp_path):
    kwargs = [{"num_bullets": 1, "relation": None, "keywords": None}]
    row = {"instruction_id_list": ["detectable_format:number_bullet_lists"], "kwargs": kwargs}
    (train,), (held_out,) = from_file(tmp_path, row | {"prompt": "A"}, row | {"prompt": "B"})
    assert train["prompt"][0]["role"] == "user" and (score("* a", train), score("a", held_out)) == (1, 0)


@pytest.mark.parametrize(
    ("kinds", "kwargs", "message"),
    [
        (["punctuation:no_commas"], [{}], "Did you mean 'punctuation:no_comma'"),
        (["punctuation:no_comma"], [], "same length"),
        ([], [], "not empty"),
        (["punctuation:no_comma"], ["x"], "must be a dict"),
        (["keywords:existence"], [{"keywords": None}], r"takes the kwargs \['keywords'\]"),
        (["keywords:existence"], [{"keywords": "cat"}], "a list of words"),
        (["length_constraints:number_words"], [{"relation": "at most", "num_words": 3}], "'less than' or 'at least'"),
        (["length_constraints:number_words"], [{"relation": "at least", "num_words": "3"}], "a whole number"),
        pytest.param(
            ["language:response_language"],
            [{"language": "German"}],
            "Unknown language",
            marks=pytest.mark.skipif(not HAS_DETECTOR, reason="needs the instructions extra"),
        ),
    ],
)
def test_a_bad_row_is_refused_at_set_up(tmp_path, kinds, kwargs, message):
    with pytest.raises(rljax.UsageError, match=rf"rows\.jsonl.*{message}"):
        from_file(tmp_path, {"prompt": "A", "instruction_id_list": kinds, "kwargs": kwargs})


def test_without_a_detector_smoke_loads_and_the_default_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "py3langid", None)
    detector.cache_clear()
    instructions_lib._languages.cache_clear()
    assert load_rows(instructions.get_config("smoke").data).held_out
    with pytest.raises(rljax.UsageError, match="extra `instructions`"):
        load_rows(instructions.get_config().data)


def test_rows_follow_the_seed_and_the_splits_share_no_request():
    train, held_out = instructions.requests("train"), instructions.requests("test")
    assert json.loads(json.dumps(held_out)) == instructions.requests("test") != instructions.requests("test", seed=1)
    assert not {row["prompt"].split("\n")[0] for row in train} & {row["prompt"].split("\n")[0] for row in held_out}
    assert {len(row["kwargs"]) for row in train} == {1, 2, 3}
    with pytest.raises(rljax.UsageError, match="Did you mean 'startend:quotation'"):
        instructions.requests("train", kinds=("startend:quote",))


def reply_to(row):
    """Builds a reply that keeps a made row's constraints."""
    kinds = {kind.split(":")[1] for kind in row["instruction_id_list"]}
    given = {name: value for kwargs in row["kwargs"] for name, value in kwargs.items()}
    by_kind = dict(zip(row["instruction_id_list"], row["kwargs"], strict=True))
    words = ["this is the story of the old house on the hill", *given.get("keywords", [])]
    words += [given.get("keyword")] * given.get("frequency", 0) + ["LOUD"] * given.get("capital_frequency", 0)
    words += ["[name]"] * given.get("num_placeholders", 0) + ["*this*"] * given.get("num_highlights", 0)
    words += ["<<the title>>"] * ("title" in kinds) + ["My answer is yes."] * ("constrained_response" in kinds)
    if given.get("let_relation") == "at least":
        words.append(given["letter"] * given["let_frequency"])
    if by_kind.get("length_constraints:number_words", {}).get("relation") == "at least":
        words += ["and then the other"] * (given["num_words"] // 4)
    if by_kind.get("length_constraints:number_sentences", {}).get("relation") == "at least":
        words += ["and that is so."] * given["num_sentences"]
    text = " ".join(words) + "\n* that" * given.get("num_bullets", 0) + "\n******\nor not" * ("two_responses" in kinds)
    text += "".join(f"\n{given['section_spliter']} {i + 1} here" for i in range(given.get("num_sections", 0)))
    paragraphs = [text] + ["and so on"] * (given.get("num_paragraphs", 1) - 1)
    if "first_word" in given:
        paragraphs[given["nth_paragraph"] - 1] = f"{given['first_word']} {paragraphs[given['nth_paragraph'] - 1]}"
    text = ("\n\n" if "first_word" in given else "\n***\n").join(paragraphs)
    text += f"\n{given['postscript_marker']} hello" if "postscript" in kinds else "\n" + given.get("end_phrase", "")
    text = given.get("prompt_to_repeat", "") + (text.upper() if "english_capital" in kinds else text)
    return f'"\n{text}"' if "quotation" in kinds else json.dumps([text]) if "json_format" in kinds else text


def test_the_constraints_of_a_made_row_can_all_be_kept():
    left_out = ["language:response_language"] if HAS_DETECTOR else NEED_DETECTOR  # that one comes alone
    kinds = [kind for kind in CHECKERS if kind not in left_out]
    for row in instructions.requests("train", size=1500, kinds=kinds, max_constraints=7):
        assert score(reply_to(row), row) == 1, row["prompt"]
