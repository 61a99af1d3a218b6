"""Which rows are trained on and which are held out, and large sets."""

import shutil

import pytest
from helpers import Counter, lines, playing, smoke, untimed

import rljax
from rljax import UsageError
from rljax.data import digests, loading, tokenized
from rljax.data.examples import as_group
from rljax.experiments import maze


def length(completions):
    return [len(set(reply)) for reply in completions]


def config_of(source, method="grpo", **changes):
    return rljax.config.override(rljax.text_config(f"{method},smoke", source=source, rewards=length), changes)


def splits(config, column="prompt"):
    learner = config.recipe.learner(config)
    return [{row[column] for row in tasks.rows} for tasks in (learner.source.tasks, learner.source.held_out)]


def test_a_source_that_ignores_the_split_has_a_share_held_out():
    train, held_out = splits(config_of(lambda split: [f"Line {n}" for n in range(50)]))
    assert (len(train), len(held_out), train & held_out) == (45, 5, set())


def test_a_training_row_with_a_held_out_prompt_is_taken_out_and_counted(messages):
    def source(split):
        return [{"prompt": f"Line {n}", "id": f"{split}{n}"} for n in (range(8) if split == "train" else range(6, 9))]

    assert splits(config_of(source)) == [{f"Line {n}" for n in numbers} for numbers in (range(6), range(6, 9))]
    assert any(line.startswith("Took 2 of 8 rows out of training") for line in messages)


def test_an_environments_tasks_are_told_apart_by_more_than_their_prompt():
    class Levels(Counter):
        def tasks(self, split):
            return [{"level": n} for n in range(20)]

    train, held_out = splits(playing(env=Levels), "level")
    assert (len(train), len(held_out), train & held_out) == (18, 2, set())


def test_a_game_with_one_task_says_that_it_is_evaluated_on_that(tmp_path, messages):
    rljax.train(playing(changes={"steps": 0}), tmp_path)
    assert lines(tmp_path)[0]["eval/trained_on"] == 1
    assert any("training tasks" in line for line in messages) and not any("held-out" in line for line in messages)


def many(split):
    """A large set, in which every third row is too long."""
    count = tokenized.LARGE + 1 if split == "train" else 4
    return [{"prompt": f"{split} {n}" + "." * 40 * (n % 3 == 2), "completion": "yes"} for n in range(count)]


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_large_set_is_tokenised_as_needed_and_resumes_exactly(method, tmp_path):
    config = config_of(many, method, **{"data.max_prompt_tokens": 30, "data.max_tokens": 30, "checkpoint.every": 2})
    assert len(config.recipe.learner(config).source.tasks.first) < 1000
    rljax.train(config, tmp_path)
    unbroken = untimed(tmp_path)
    assert sum(line["data/skipped"] for line in unbroken[1:]) > 0
    assert not any("..." in sample["prompt"] for sample in lines(tmp_path, "samples.jsonl"))
    shutil.rmtree(tmp_path / "checkpoints/3")
    rljax.train(config, tmp_path)
    assert untimed(tmp_path) == unbroken


def test_every_row_of_a_large_set_has_its_shape_checked_at_the_start():
    config = config_of(lambda split: [*many(split), {"prompt": None}])
    with pytest.raises(UsageError, match=f"Row {tokenized.LARGE + 2} of the train split"):
        config.recipe.learner(config)


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_published_game_is_scored_on_all_its_tasks(method):
    config = smoke({}, maze, method)
    learner = config.recipe.learner(config)
    assert len(learner.source.held_out) == 25 and learner.source.trained_on == 1


def test_a_clone_is_not_trained_on_what_the_run_that_starts_from_it_holds_out():
    class Levels(Counter):
        def tasks(self, split):
            return [{"level": n} for n in range(40)]

        def demonstrate(self, state, rng):
            return "a"

    held_out = splits(playing(env=Levels), "level")[1]
    cloned, evaluated = splits(playing("sft", {"data.source.episodes": 25}, Levels), "level")
    assert evaluated == held_out and not cloned & held_out


def test_a_file_that_is_named_for_an_evaluation_is_scored_whole(tmp_path):
    config = config_of(lambda split: [f"{split} {n}" for n in range(8)], **{"steps": 0, "eval.tasks": 0})
    rljax.train(config, tmp_path / "run")
    (tmp_path / "rows.csv").write_text("prompt\n" + "".join(f"Other {n}\n" for n in range(20)))
    both = dict.fromkeys(["data.path", "data.eval_path"], str(tmp_path / "rows.csv"))
    result = rljax.evaluate(rljax.config.override(config, both), tmp_path / "run")
    assert result["tasks"] == 20 and "trained_on" not in result


@pytest.mark.parametrize(
    "prompt",
    [
        "plain",
        [{"role": "system", "content": 'é "a"\n'}, {"role": "user", "content": "\U0001f600\\"}],
        [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "c"}],
    ],
)
def test_the_quick_digest_of_a_prompt_is_the_usual_one(prompt):
    assert digests.chat_digest(prompt) == digests.digest(prompt)


def chat_of(n):
    return [{"role": "user", "content": f"Line {n}"}, {"role": "assistant", "content": "a"}]


def loaded(rows, kind, **settings):
    config = rljax.text_config("sft", source=lambda split: rows if split == "train" else None)
    return loading.load_rows(rljax.config.override(config.data, settings), kind)


def test_the_system_prompt_reaches_messages_that_have_a_prompt_beside_them():
    rows = [{"prompt": f"Line {n}", "messages": chat_of(n)} for n in range(4)]
    (learnt,) = as_group(loaded(rows, "chats", system_prompt="Be brief.").train[0])["responses"]
    assert learnt[0] == {"role": "system", "content": "Be brief."}
    rows = [{"prompt": f"Line {n}", "text": f"Line {n}: a"} for n in range(4)]
    assert loaded(rows, "chats", system_prompt="Be brief.").train[0]["text"].startswith("Be brief.")


@pytest.mark.parametrize(
    ("columns", "settings"), [({}, {"chat": True}), ({"system": "S"}, {}), ({}, {"chat": True, "system_prompt": "S"})]
)
def test_sft_and_rl_hold_out_the_same_rows_of_messages_with_a_prompt_beside_them(columns, settings):
    rows = [{"n": n, "prompt": f"Line {n}", "messages": chat_of(n), **columns} for n in range(50)]
    sft, rl = ([row["n"] for row in loaded(rows, kind, **settings).held_out] for kind in ("chats", "prompts"))
    assert sft == rl


def test_sft_and_rl_hold_out_the_same_rows_of_messages_with_a_question_beside_them():
    system = {"role": "system", "content": "S"}
    rows = [{"n": n, "question": f"Line {n}", "messages": [system, *chat_of(n)]} for n in range(50)]
    sft, rl = (loaded(rows, kind).held_out for kind in ("chats", "prompts"))
    assert [row["n"] for row in sft] == [row["n"] for row in rl]
    assert as_group(sft[0])["responses"] == [rows[sft[0]["n"]]["messages"]]


def test_an_offline_run_samples_on_no_prompt_that_it_trains_on():
    rows = [{"n": n, "prompt": f"Line {n}", "completion": "a", "label": n % 2 == 1} for n in range(100)]
    config = config_of(lambda split: rows if split == "train" else None, "sft", **{"eval.reward": "length"})
    source = config.recipe.learner(config).source
    sampled, held_out = ({row["n"] for row in tasks.rows} for tasks in (source.prompts, source.held_out))
    trained = {row["n"] for row in source.tasks.rows}
    assert trained & {row["n"] for row in loaded(rows, "prompts").held_out}  # the two readings disagree
    assert held_out <= sampled and not sampled & trained
