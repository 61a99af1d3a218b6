"""Several data sets in one run: their names, held-out rows, shares and order. No model runs here."""

import collections
import itertools
import json
import math
import random

import numpy as np
import pytest

import rljax
from rljax import UsageError
from rljax.config import node, override, record
from rljax.data import loading, set_paths, sets, streams, tokenized
from rljax.data.order import Apportioner, Order
from rljax.data.tasks import encode_tasks


def numbers(prefix, count, **columns):
    return [{"prompt": f"{prefix}{i}"} | columns for i in range(count)]


def write(folder, files):
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))


def config_of(changes=None, **arguments):
    return override(rljax.text_config(rewards=len, **arguments), changes or {})


def sizes(rows):
    return {name: len(own) for name, own in sets.rows_by_set(rows).items()}


def order_of(config):
    """Each character is a token."""
    splits = loading.load_rows(config.data)

    def encode(rows):
        return [list(row["prompt"].encode()) for row in rows]

    return Order(config, encode_tasks(splits.train, encode, 20, "training", lazy=True), splits.endless)


def prompts(order, cursor, count):
    return [task.row["prompt"] for task in order.draw(cursor, count).items]


def two_sources(a=100, b=20):
    return {
        "a": lambda split: numbers("a", a) if split == "train" else numbers("A", 5),
        "b": lambda split: numbers("b", b) if split == "train" else numbers("B", 5),
    }


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("files", "path", "names"),
    [
        ("math.jsonl code.csv", "math.jsonl, code.csv,", "math code"),
        ("math.jsonl code.jsonl", "*.jsonl", "code math"),
        ("gsm8k/train.jsonl math_train.jsonl.gz", "gsm8k/train.jsonl,math_train.jsonl.gz", "gsm8k math"),
        ("a/rows.csv b/rows.csv", "a/rows.csv,b/rows.csv", "a/rows b/rows"),
        ("s/data/train-00000-of-00002-9f.pq s/data/train-00001-of-00002-c1.pq", "s/data/*", "s s"),
        ("v2/rows9.csv v2/rows10.csv", "v2/*", "rows rows"),
        ("aime24.csv aime25.csv", "aime24.csv,aime25.csv", "aime24 aime25"),
        ("a.csv b.csv c.csv", "a.csv,b.csv,y=c.csv", "a b y"),
        ("a.csv b.csv", "openai/gsm8k=*.csv", "openai/gsm8k openai/gsm8k"),
        ("dapo,smoke/seed=0/x.csv b.csv", "dapo,smoke/seed=0/x.csv,y=b.csv", "x y"),
        ("", "hf:openai/gsm8k:main:train,hf:c/mmlu:law:dev,hf:c/mmlu:art:dev", "openai/gsm8k c/mmlu/law c/mmlu/art"),
    ],
)
def test_a_set_is_named_after_its_file(files, path, names, here):
    write(here, dict.fromkeys(files.split(), ""))
    assert [part.name for part in set_paths.parts_of(path)] == names.split()
    elsewhere = set_paths.from_directory(str(here), path)
    assert elsewhere.count(str(here)) == len(set_paths.entries(path)) or path.startswith("hf:")
    assert [part.name for part in set_paths.parts_of(elsewhere)] == names.split()


def test_files_of_different_layouts_each_get_held_out_rows_and_a_test_file_finds_its_set(here):
    verl = [{"data_source": "openai/gsm8k", "prompt": [{"role": "user", "content": f"v{i}"}]} for i in range(40)]
    table = "Ask;Data Source\n" + "".join(f"t{i};{' law ' if i < 10 else ''}\n" for i in range(30))
    files = {"verl.jsonl": verl, "quiz.csv": table, "sums/train.jsonl": numbers("s", 20)}
    write(here, files | {"sums/test.jsonl": numbers("S", 3), "exam/test.jsonl": numbers("s", 2)})
    paths = {"data.path": list(files), "data.eval_path": "sums/test.jsonl,exam/test.jsonl"}
    config = config_of(paths | {"data.columns": "prompt=Ask"}, format=lambda row: {"prompt": row["prompt"]})
    splits = loading.load_rows(config.data)
    assert sizes(splits.held_out) == {"openai/gsm8k": 4, "law": 1, "quiz": 2, "sums": 3, "exam": 2}
    assert sizes(splits.train) == {"openai/gsm8k": 36, "law": 9, "quiz": 18, "sums": 18}  # two are in the exam
    with pytest.raises(UsageError, match="names 'glod', which no set has"):
        loading.load_rows(override(config, {"data.columns": "prompt=Ask,answer=Glod"}).data)


def test_one_file_and_its_test_file_are_one_set_whatever_their_names(here):
    write(here, {"mine.jsonl": numbers("a", 9), "other.jsonl": numbers("b", 3)})
    config = config_of({"data.path": "mine.jsonl", "data.eval_path": "other.jsonl"})
    splits = loading.load_rows(config.data)
    assert (splits.train, splits.held_out) == (numbers("a", 9), numbers("b", 3))
    write(here, {"mine.jsonl": numbers("a", 9, data_source=7)})
    assert sizes(loading.load_rows(config.data).held_out) == {"7": 3}
    write(here, {"mine.jsonl": numbers("a", 9, data_source=7) + numbers("c", 9, data_source=8)})
    splits = loading.load_rows(config.data)
    assert (sizes(splits.train), sizes(splits.held_out)) == ({"7": 9, "8": 9}, {"other": 3})
    write(here, {"other.jsonl": numbers("b", 3, data_source="other")})
    assert sizes(loading.load_rows(config.data).held_out) == {"7": 1, "8": 1, "other": 3}


def test_a_named_test_file_is_evaluated_beside_the_sources_own(here):
    write(here, {"other.jsonl": numbers("b", 3)})
    config = config_of({"data.eval_path": "exam=other.jsonl"}, source=two_sources()["a"])
    splits = loading.load_rows(config.data)
    assert (sizes(splits.train), sizes(splits.held_out)) == ({"test_sets": 100}, {"test_sets": 5, "exam": 3})


def test_names_that_are_nearly_the_same_are_warned_of(messages):
    sets.warn_of_similar(["law", "v1.5", "v15", "Law.", "law"])
    assert messages == ["'law' and 'Law.' are taken as two sets. If they are one, spell them alike."]


def test_an_accent_names_one_set_however_it_was_saved(here):
    typed = "g\u00e9o"
    saved_on_a_mac = "ge\u0301o"
    cells = numbers("a", 10, data_source=typed) + numbers("b", 10, data_source=saved_on_a_mac)
    write(here, {"cells.jsonl": cells, f"{saved_on_a_mac}.jsonl": numbers("c", 10)})
    splits = loading.load_rows(config_of({"data.path": "*.jsonl"}).data)
    assert sizes([*splits.train, *splits.held_out]) == {typed: 30}


def test_shares_take_any_name_and_survive_being_recorded():
    changes = {"data.shares.openai/gsm8k": "0.7", "data.shares.v1": 1, "data.shares.v1.5": "2"}
    config = override(config_of(settings=changes), {"data.shares.v1": "0.5"})
    expected = {"openai/gsm8k": 0.7, "v1": 0.5, "v1.5": 2}
    assert dict(node(**record(config)).data.shares.items()) == expected


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, {"a": 0.6, "b": 0.3, "c": 0.1}),
        ({"a": 0.2}, {"a": 0.2, "b": 0.6, "c": 0.2}),
        ({"a": 1, "b": 3, "c": 0}, {"a": 0.25, "b": 0.75}),
        ({"aa": 1}, "Did you mean 'a'"),
        ({"a": -0.1}, "from 0 up"),
        ({"a": "70%"}, "from 0 up"),
        ({"a": math.nan}, "from 0 up"),
        ({"a": 2}, "less than nothing for b, c"),
        ({"a": 0, "b": 0, "c": 0}, "all 0"),
    ],
)
def test_shares(asked, expected):
    rows = {"a": 60, "b": 30, "c": 10}
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            sets.shares_of(asked, rows, ())
    else:
        assert sets.shares_of(asked, rows, ()) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(4))
def test_every_batch_has_each_share_to_the_nearest_place_and_no_error_builds_up(seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(2 + 2 * seed, 0.5))
    size = int(rng.integers(1, 20))
    apportioner = Apportioner(shares, size)
    places = [apportioner(position) for position in range(100 * size)]
    counts = np.array([np.bincount(batch, minlength=len(shares)) for batch in np.array(places)[:, 0].reshape(-1, size)])
    assert (abs(counts - shares * size) < 1).all()
    assert (abs(counts.sum(0) - 100 * shares * size) < 2).all()
    for index, total in enumerate(counts.sum(0)):
        assert [earlier for own, earlier in places if own == index] == list(range(total))
    assert apportioner(37) == places[37] == Apportioner(shares, size)(37)


@pytest.mark.parametrize("further", [0, 3, 72])
def test_further_draws_do_not_take_a_small_sets_places_in_the_steps(further):
    order = order_of(config_of({"data.shares.b": 0.025}, source=two_sources()))  # one place in five steps
    cursor = 0
    counts = []
    for step in range(1, 21):
        tasks, cursor, _ = order.draw_step(cursor, step)
        counts.append(sum(task.row["data_source"] == "b" for task in tasks))
        assert len(tasks) == 8 and (further or cursor == 8 * step)
        cursor = order.draw(cursor, further).cursor
    assert sum(counts) == 4 and max(counts) == 1


def test_an_epoch_meets_every_row_of_every_set_once():
    order = order_of(config_of({"epochs": 1}, source=two_sources()))
    assert order.steps == 15
    assert sorted(prompts(order, 0, 120)) == sorted(row["prompt"] for row in order.tasks.rows)


def test_whichever_of_steps_and_epochs_is_set_later_holds():
    by_epochs = config_of(settings={"epochs": 2}, source=two_sources())
    assert order_of(override(by_epochs, {"epochs": "0.5"})).steps == 8
    assert order_of(override(by_epochs, {"steps": 5})).steps == 5
    assert rljax.text_config("smoke", rewards=len, settings={"epochs": 2}).epochs == 0
    with pytest.raises(UsageError, match="not both"):
        override(by_epochs, {"epochs": 1, "steps": 5})


def test_a_large_set_keeps_its_share_and_its_curriculum_though_most_rows_are_too_long(monkeypatch):
    monkeypatch.setattr(tokenized, "LARGE", 100)
    monkeypatch.setattr(tokenized, "_SAMPLE", 50)
    long = [{"prompt": f"a{i}" + "." * 30 * bool(i % 3), "level": i // 100} for i in range(200)]
    short = [{"prompt": f"b{i}", "level": 5 + i % 2} for i in range(20)]
    source = {"a": lambda split: long * (split == "train"), "b": lambda split: short * (split == "train")}
    order = order_of(config_of({"data.shares.a": 0.75, "data.curriculum": "level", "steps": 10}, source=source))
    assert order.tasks.lazy
    for step in range(10):
        drawn = order.draw(8 * step, 8)
        levels = collections.Counter(task.row["level"] for task in drawn.items)
        assert levels == {step // 5: 6, 5 + step // 5: 2} and drawn.cursor == 8 * step + 8


@pytest.fixture
def few_first_rows(monkeypatch):
    monkeypatch.setattr(streams, "FIRST_ROWS", 40)
    monkeypatch.setattr(streams, "HELD_OUT_ROWS", 10)
    monkeypatch.setattr(streams, "_MOST_KEPT", 20)


def counting(split):
    """It is the same for both splits, comes round again, and has rows that are too long."""
    for i in itertools.count():
        yield {"prompt": f"c{i % 100}" + "." * 30 * (i % 10 == 6)}


def test_an_endless_set_never_gives_a_held_out_task_and_is_found_again_at_any_position(few_first_rows):
    source = {"c": counting, "b": two_sources()["b"]}
    config = config_of({"data.max_rows": 50, "data.shares.c": 0.75}, source=source)
    order = order_of(config)
    drawn = order.draw(0, 400).items
    own = [task.row["prompt"] for task in drawn if task.row["data_source"] == "c"]
    assert own == [f"c{i % 100}" for i in range(500) if i % 100 >= 10 and i % 10 != 6][:300]
    assert [order.set_of(task.id) for task in drawn] == [task.row["data_source"] for task in drawn]
    assert len({task.id for task in drawn if task.row["data_source"] == "c"}) == 300
    assert order_of(config).draw(304, 8) == order.draw(304, 8) and order.draw(304, 8).items == drawn[304:312]

    for changes, message in [({"epochs": 1}, "epochs needs all"), ({"data.curriculum": "x"}, "curriculum needs all")]:
        with pytest.raises(UsageError, match=message):
            order_of(override(config, changes))
    with pytest.raises(UsageError, match=r"Set data\.shares\.c"):
        order_of(config_of({"data.max_rows": 50}, source=source))


def test_a_marked_source_is_not_counted_and_may_name_its_own_sets(few_first_rows):
    made = []

    @rljax.data.endless
    def source(split):
        for i in itertools.count() if split == "train" else ():
            made.append(i)
            yield {"prompt": f"{'xyy'[i % 3]}{i}", "data_source": "xyy"[i % 3]}

    order = order_of(config_of({"data.shares.x": 0.75}, source=source))
    assert collections.Counter(prompt[0] for prompt in prompts(order, 0, 80)) == {"x": 60, "y": 20}
    assert max(made) < 200


def test_a_long_generator_that_ends_is_read_like_a_list(few_first_rows):
    rows = two_sources()["a"]
    assert prompts(order_of(config_of(source=lambda split: iter(rows(split)))), 0, 100) == prompts(
        order_of(config_of(source=rows)), 0, 100
    )


def test_an_endless_source_that_could_not_resume_is_warned_of(few_first_rows, messages):
    rng = random.Random(0)
    order_of(config_of(source=rljax.data.endless(lambda split: (f"{rng.random():.9f}" for _ in itertools.count()))))
    assert any("will not be able to resume" in line for line in messages)


@pytest.mark.parametrize("test_set", [{}, {"data_source": "rare"}, {"data_source": "exam"}])
def test_a_small_set_that_is_wholly_held_out_is_not_trained_on(test_set, here, messages):
    train = numbers("a", 20, data_source="large") + numbers("r", 1, data_source="rare")
    write(here, {"mine.jsonl": train, "other.jsonl": numbers("r", 1, **test_set)})
    splits = loading.load_rows(config_of({"data.path": "mine.jsonl", "data.eval_path": "other.jsonl"}).data)
    assert list(sizes(splits.train)) == ["large"] and not splits.trained_on
    assert any("rare equal held-out ones, so that set is not trained on" in line for line in messages)


def test_rows_that_share_their_prompt_are_held_out_under_any_sets_name(here):
    rows = [{"prompt": "Go on.", "n": n} for n in range(6)]
    write(here, {"a.jsonl": rows[:3], "b.jsonl": rows[3:], "exam.jsonl": rows[2:4]})
    splits = loading.load_rows(config_of({"data.path": "a.jsonl,b.jsonl", "data.eval_path": "exam.jsonl"}).data)
    assert [row["n"] for row in splits.train] == [0, 1, 4, 5]


def test_a_lone_glob_of_test_files_is_the_test_of_the_whole_run(here):
    write(here, {"mine.jsonl": numbers("a", 20), "t/easy.jsonl": numbers("e", 3), "t/hard.jsonl": numbers("h", 2)})
    config = config_of({"data.path": "mine.jsonl", "data.eval_path": "t/*.jsonl"})
    splits = loading.load_rows(config.data)
    assert (len(splits.train), sizes(splits.held_out)) == (20, {"easy": 3, "hard": 2})
    splits = loading.load_rows(override(config, {"data.path": "mine.jsonl,t/easy.jsonl"}).data)
    assert sizes(splits.held_out)["mine"] == 2  # one of the files is of a trained set


def test_a_validation_file_and_a_test_file_are_not_joined_in_silence(here, messages):
    write(here, {f"d/{split}.jsonl": numbers(split, 3) for split in ("train", "val", "test")})
    config = config_of({"data.path": "d/train.jsonl", "data.eval_path": "d/val.jsonl,final=d/test.jsonl"})
    assert sizes(loading.load_rows(config.data).held_out) == {"d": 3, "final": 3} and not messages
    loading.load_rows(override(config, {"data.eval_path": "d/val.jsonl,d/test.jsonl"}).data)
    assert "NAME=d/test.jsonl" in messages[0]


def test_a_column_that_names_a_set_for_each_row_is_refused_with_a_way_out(here, messages):
    write(here, {"mine.jsonl": [{"prompt": f"p{i}", "data_source": f"page {i}"} for i in range(10)]})
    config = config_of({"data.path": "mine.jsonl"})
    with pytest.raises(UsageError, match="notes=data_source"):
        loading.load_rows(config.data)
    assert not messages
    assert len(loading.load_rows(override(config, {"data.columns": "notes=data_source"}).data).train) == 9


def test_a_step_that_spans_batches_does_not_count_the_run_again(monkeypatch):
    order = order_of(config_of({"data.shares.b": 0.3}, source=two_sources()))
    cursor = order.draw_step(8 * 100 + 3, 1).cursor
    counted = []
    counts = Apportioner._counts
    monkeypatch.setattr(Apportioner, "_counts", lambda self: counted.append(self) or counts(self))
    order.draw_step(cursor, 2)
    assert len(counted) < 10
