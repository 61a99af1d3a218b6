"""A column that changes a row's meaning is used, or the file is refused with the setting that would explain it."""

import json
import math

import pyarrow
import pyarrow.parquet
import pytest
from helpers import smoke

from rljax import UsageError, data
from rljax.data.examples import as_group
from rljax.data.rankings import comparisons
from rljax.experiments import arithmetic, gsm8k
from rljax.learners import TextLearner


@pytest.fixture
def read(tmp_path):
    """Of a file with this text, or with these rows as JSON Lines."""

    def read(content, kind, **options):
        return data.read(saved(tmp_path, content), kind, **options)

    return read


def saved(folder, content):
    (folder / "rows").write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    return str(folder / "rows")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(("good", "bad"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("yes", "no")])
def test_sft_leaves_out_rows_that_are_labelled_bad_and_counts_them(good, bad, read, messages):
    rows = read(f"prompt,completion,label\nSky?,blue,{good}\nGrass?,red,{bad}\n", "chats")
    assert len(rows) == 1 and "red" not in str(rows)
    assert "In 2 rows, left out 1 rows that are labelled bad." in messages


@pytest.mark.parametrize(
    ("content", "setting"),
    [
        ("prompt,response_1,response_2,victor\nSky?,red,blue,2\n", "best=victor"),
        ([{"prompt": "Sky?", "response_0": "red", "response_1": "blue", "better_id": 1}], "best=better_id"),
        ([{"prompt": "Sky?", "responses": ["red", "blue"], "pick": 1}], "best=pick"),
        ([{"prompt": "Sky?", "responses": ["red", "blue"], "stars": [1, 5]}], "scores=stars"),
        ("prompt,response_1,response_2\nSky?,red,blue\n", "chosen=response_2,rejected=response_1"),
    ],
)
def test_responses_need_a_known_order(content, setting, read):
    with pytest.raises(UsageError, match=r"data\.columns.*best="):
        read(content, "pairs")
    (pair,) = read(content, "pairs", columns=setting)
    assert (pair["chosen"], pair["rejected"]) == ("blue", "red")


def test_a_list_of_responses_beside_nothing_that_could_rank_it_is_best_first(read):
    (pair,) = read([{"id": 1, "prompt": "Sky?", "responses": ["blue", "red"]}], "pairs")
    assert pair["chosen"] == "blue"


def test_a_score_stays_with_its_own_response_whichever_cells_are_empty(read):
    header = "prompt,response_1,response_2,response_3,score_1,score_2,score_3\n"
    rows = read(header + "a,,fair,unrated,0,3,\nb,good,,poor,5,,1\n", "rankings")
    assert [dict(zip(row["responses"], row["scores"], strict=True)) for row in rows] == [
        {"": 0, "fair": 3},
        {"good": 5, "poor": 1},
    ]


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("prompt,completion\n\"[{'role': 'user', 'content': 'a'} {'role': 'user', 'content': 'b'}]\",c\n", "chats"),
        ('prompt,completion\n"[{""role"": ""user"", ""content"": ""cut sh",c\n', "chats"),
        ("prompt,completions,final_answer_correct\na,\"['first' 'second']\",true\n", "steps"),
    ],
    ids=["an array of messages", "a chat that was cut", "an array of steps"],
)
def test_a_list_that_a_table_has_spoilt_is_refused(content, kind, read):
    with pytest.raises(UsageError, match=r"line 2.*JSON Lines or Parquet"):
        read(content, kind)


def test_nan_is_a_missing_value(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "completion": [math.nan]}), tmp_path / "rows")
    with pytest.raises(UsageError, match=r"row 1.*completion"):
        data.read(tmp_path / "rows", "chats")


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": "When?", "context": "In May.", "response": "May"}, [user("When?\n\nIn May.")]),
        ({"instruction": "When?", "context": "", "response": "May"}, [user("When?")]),
        ({"instruction": "When?", "input": "In May.", "output": "May"}, [user("When?\n\nIn May.")]),
        (
            {"instruction": "When?", "output": "May", "history": [["Hi", "Hello"]]},
            [user("Hi"), assistant("Hello"), user("When?")],
        ),
        (
            {"system_prompt": "Be brief.", "question": "When?", "response": "May"},
            [{"role": "system", "content": "Be brief."}, user("When?")],
        ),
        ({"conversations": [{"from": "human", "value": "When?"}, {"from": "gpt", "value": "May"}]}, [user("When?")]),
        ({"messages": [user("When?"), assistant("May")]}, [user("When?")]),
    ],
    ids=["Dolly", "Dolly without context", "Alpaca", "Alpaca with history", "OpenOrca", "ShareGPT", "OpenAI"],
)
def test_the_whole_prompt_of_a_well_known_layout_is_read(row, messages, read):
    (chat,) = read([row], "chats")
    assert (chat.get("messages") or chat["prompt"] + chat["completion"]) == [*messages, assistant("May")]
    assert read([row], "prompts")[0]["prompt"] == messages


def test_openais_preferences_are_read(read):
    row = {"input": {"messages": [user("Sky?")]}}
    row |= {"preferred_output": [assistant("blue")], "non_preferred_output": [assistant("red")]}
    (pair,) = read([row], "pairs")
    assert (pair["prompt"], pair["chosen"]) == ([user("Sky?")], [assistant("blue")])


@pytest.mark.parametrize(
    ("row", "kind", "column"),
    [
        ({"prompt": "What is this?", "video": "cat.mp4", "answer": "cat"}, "prompts", "video"),
        ({"prompt": "What is this?", "audios": [{"path": "a"}], "completion": "cat"}, "chats", "audios"),
        ({"question": "Which is blue?", "choices": ["sky", "grass"], "answer": "A"}, "prompts", "choices"),
        ({"prompt": "When?", "context": "In May.", "completion": "May"}, "chats", "context"),
        ({"ask": "What colour is the sky?", "chosen": "blue", "rejected": "red"}, "pairs", "ask"),
    ],
)
def test_a_column_that_the_model_would_not_see_is_refused_until_it_is_explained(row, kind, column, read):
    with pytest.raises(UsageError, match=f"notes={column}"):
        read([row], kind)
    assert read([row], kind, columns=f"notes={column}")[0]["notes"] == row[column]


@pytest.mark.parametrize(
    "layout",
    [
        lambda text, gold: {"prompt": [user(text)], "reward_model": {"style": "rule", "ground_truth": gold}},
        lambda text, gold: {"problem": text, "answer": gold},
        lambda text, gold: {"Query": text, "Answer": gold},
        lambda text, gold: {"prompt": text, "answer": gold},
        lambda text, gold: {"problem": text, "solution": f"So \\boxed{{{gold}}}."},
    ],
    ids=["verl", "problem", "query", "prompt", "solution"],
)
def test_the_maths_experiment_takes_the_usual_layouts(layout, tmp_path):
    path = saved(tmp_path, [layout(f"What is {n} + 100?", str(n + 100)) for n in range(10)])
    for task in TextLearner(smoke({"data.path": path}, gsm8k)).source.tasks:
        (message,) = task.row["prompt"]
        assert str(int(message["content"].split()[2]) + 100) in task.row["answer"]


@pytest.mark.parametrize(
    ("column", "changes", "shown"),
    [
        ("question", {}, "user: Why 1?<|end|>assistant: "),
        ("prompt", {}, "Why 1?"),
        ("prompt", {"data.system_prompt": "Hm."}, "system: Hm.<|end|>user: Why 1?<|end|>assistant: "),
        ("question", {"data.columns": "prompt=question"}, "Why 1?"),
    ],
)
def test_a_question_is_a_users_message_and_a_prompt_stays_plain(column, changes, shown, tmp_path):
    path = saved(tmp_path, f"{column},answer\n" + "".join(f"Why {n}?,{n}\n" for n in range(10)))
    learner = TextLearner(smoke({"data.path": path} | changes, arithmetic))
    assert shown in [
        learner.policy.tokenizer.decode(task.tokens) for task in (*learner.source.tasks, *learner.source.held_out)
    ]


@pytest.mark.parametrize("kind", ["chats", "pairs", "labels", "rankings"])
def test_a_null_in_a_column_that_only_other_rows_use_changes_nothing(kind, read):
    rows = [
        {"prompt": "Sky?", "chosen": "blue", "rejected": "red"},
        {"prompt": "Grass?", "responses": ["red", "green"], "ranks": [2, 1]},
        {"prompt": "Snow?", "responses": ["red", "white"], "scores": [0, 1], "comparisons": [[1, 0]]},
    ]
    nulls = dict.fromkeys(["label", "completion", "messages", *(name for row in rows for name in row)])

    def groups(rows):
        found = map(as_group, read(rows, kind))
        return [(row["prompt"], row["responses"], row["scores"], comparisons(row)) for row in found]

    expected = groups(rows)
    assert len(expected) == (6 if kind == "labels" else 3)
    assert groups([nulls | row for row in rows]) == expected


def solution(problem, side, *steps):
    return {"problem": problem, "answer": "2", "eval_solution": list(steps), "solution_type": side, "id": len(steps)}


def test_rewardmaths_solutions_are_gathered_by_problem(read):
    rows = [
        solution("1+1?", "rejected", "3"),
        solution("1+1?", "chosen", "1+1=2", "2"),
        solution("1+1?", " Rejected", "4"),
    ]
    (problem,) = read(rows, "rankings")
    assert (problem["prompt"], problem["responses"]) == ("1+1?", ["1+1=2\n2", "3", "4"])
    assert sorted(map(tuple, comparisons(problem))) == [(0, 1), (0, 2)]
    assert read(rows, "") == rows
    with pytest.raises(UsageError, match="line 4: its problem needs a chosen and a rejected"):
        read([*rows, solution("4-2?", "chosen", "2")], "rankings")
    with pytest.raises(UsageError, match="line 1: each 'solution_type'"):
        read([solution("4-2?", "good", "2")], "rankings")
