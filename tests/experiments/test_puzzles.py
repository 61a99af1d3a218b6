import ast
import collections
import importlib.metadata
import importlib.util
import json
import sys

import pytest
from helpers import run_forked

import rljax
from rljax.data.loading import load_rows
from rljax.experiments import puzzles
from rljax.rewards import puzzle_answer
from rljax.rewards import puzzles as puzzles_lib
from rljax.rewards.scorer import Scorer, TrainerState

needs_gym = pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="needs the puzzles extra")
EVALUATING = [
    "countdown", "puzzle24", "simple_integration", "intermediate_integration", "polynomial_multiplication",
    "binary_matrix", "n_queens", "spiral_matrix", "string_insertion",
]  # fmt: skip


def one(task):
    return puzzles_lib.make_puzzles(task, 0, 1, 0)[0]


def score(row, answer, reply="So <answer>{}</answer>", **settings):
    return puzzle_answer([reply.format(answer)], [row["task"]], [row["level"]], [row["entry"]], **settings)[0]


def scores_of_solutions(config):
    """Goes the way that a run does, from the config to rewards."""
    splits = load_rows(config.data)
    rows = splits.train + splits.held_out
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    replies = [[{"role": "assistant", "content": text}] for text in columns["solution"]]
    columns |= {"prompts": columns.pop("prompt"), "completions": replies}
    return set(Scorer(config.rewards, set(columns))(columns, TrainerState(0, 1, 0)).values["puzzle_answer"].tolist())


def test_without_reasoning_gym_smoke_works_and_the_default_says_what_to_install(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    monkeypatch.setattr(puzzles_lib, "_check_version", puzzles_lib._check_version.__wrapped__)
    assert scores_of_solutions(puzzles.get_config("smoke")) == {1}
    with pytest.raises(rljax.UsageError, match="extra `puzzles`"):
        load_rows(puzzles.get_config().data)


@needs_gym
def test_a_mixture_with_levels_can_be_set_as_text():
    settings = {"tasks": "chain_sum:3, countdown", "size": "48", "levels": "0,1"}
    config = rljax.config.override(puzzles.get_config(), {"data": {"source": settings}})
    splits = load_rows(config.data)
    rows = splits.train + splits.held_out
    counts = collections.Counter((row["task"], row[config.data.curriculum]) for row in rows)
    assert counts == {("chain_sum", 0): 18, ("chain_sum", 1): 18, ("countdown", 0): 6, ("countdown", 1): 6}
    assert json.loads(json.dumps(rows)) == rows and scores_of_solutions(config) == {1}


@needs_gym
def test_a_higher_level_is_harder():
    def length(level):
        return sum(len(row["question"]) for row in puzzles_lib.make_puzzles("chain_sum", level, 30, 0))

    assert length(0) < length(3)


@needs_gym
def test_no_settings_train_on_a_held_out_puzzle():
    def questions(split, seed):  # a task with so few puzzles that they recur
        return {row["question"] for row in puzzles.puzzles(split, tasks="tower_of_hanoi,gcd", size=300, seed=seed)}

    assert questions("test", 0) and not questions("test", 0) & (questions("train", 0) | questions("train", 1))
    for n in range(50):
        wordings = (f"Make 100 from 4, 25, {n}.", f"Using {n}, 25, 4, reach 100.")
        assert len({puzzles._is_held_out({"task": "countdown", "question": text}) for text in wordings}) == 1


@needs_gym
def test_rows_are_the_same_in_another_process():
    settings = {"tasks": "countdown,list_functions,word_ladder,family_relationships,knight_swap", "size": 15}
    code = f"import json, rljax.experiments.puzzles as m; print(json.dumps(m.puzzles('train', **{settings})))"
    output = run_forked([sys.executable, "-c", code]).stdout  # its server has another hash seed than this process
    assert json.loads(output) == puzzles.puzzles("train", **settings)


@needs_gym
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": "countdwn"}, "Did you mean 'countdown'"),
        ({"tasks": "codeio"}, "model-written programs"),
        ({"tasks": "modulo_grid", "levels": (1,)}, "cannot set up modulo_grid at level 1"),
        ({"tasks": "maze:0"}, "must be like"),
        ({"tasks": "maze:x"}, "must be like"),
        ({"tasks": ""}, "must be like"),
        ({"tasks": "maze,maze"}, "twice"),
        ({"levels": (-1,)}, "whole numbers"),
        ({"size": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(rljax.UsageError, match=message):
        puzzles.puzzles("train", **settings)


@needs_gym
def test_the_last_tagged_answer_goes_to_the_tasks_scorer():
    row = {"task": "countdown", "level": 0, "entry": repr({"metadata": {"numbers": [2, 3, 4], "target": 14}})}
    assert score(row, "2 + 3*4") == score(row, "\n2*(4 + 3)\n", "<answer>1</answer> No: <answer>{}</answer>.") == 1
    assert score(row, "2 + 3 + 4") == score(row, "14") == 0.05
    assert score(row, "2 + 3*4", "{}") == score(row, "2 + 3*4", "<answer>{}") == score(row, " ") == 0
    assert score(row, "2**3 + 4") == score(row, "4//3 + 2") == 0
    assert score(row | {"entry": None}, "1") is None


@needs_gym
@pytest.mark.parametrize("task", EVALUATING)
def test_an_answer_is_never_run_as_code(task, tmp_path):
    row, mark = one(task), tmp_path / "ran"
    assert score(row, row["solution"], "{}") == 1
    assert score(row, f"open({str(mark)!r}, 'w')") == score(row, f'S(\'open("{mark}", "w")\')') == 0
    assert not mark.exists()


@needs_gym
def test_a_list_still_earns_its_partial_credit():
    row = one("string_insertion")
    assert score(row, list(puzzles_lib.tagged_answer(row["solution"]))) == 0.1


@needs_gym
@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ("puzzle24", "4*3*2*1"),
        ("game_of_life_halting", "maybe"),
        ("coin_flip", "0"),
        ("complex_arithmetic", "nan"),
        ("prime_factorization", "two"),  # its scorer raises
    ],
)
def test_a_wrong_answer_that_trips_a_scorer_earns_nothing(task, answer):
    row = one(task)
    assert (score(row, row["solution"], "{}"), score(row, answer)) == (1, 0)


@needs_gym
def test_a_premise_is_no_conclusion():
    row = one("propositional_logic")
    assert {score(row, premise) for premise in ast.literal_eval(row["entry"])["metadata"]["premises"]} == {0}


@needs_gym
def test_an_answer_that_stalls_scores_nothing_and_the_next_is_scored():
    row, logged = one("polynomial_multiplication"), {}
    assert score(row, "9**9**9", time_limit=0.2, log_metric=logged.__setitem__) == 0
    assert logged == {"puzzle_answer/timeouts": 1} and score(row, row["solution"], "{}") == 1
