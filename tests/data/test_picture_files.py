"""Folders and tables of pictures. Each picture is one shade of grey, by which a test knows it."""

import io
import json
import os

import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from ml_collections import ConfigDict

from rljax.data.picture_files import has_splits, read_pictures
from rljax.errors import UsageError

DATA = {"encoding": "utf-8", "columns": "", "image_folder": "", "image_urls": False, "max_rows": 0, "max_bytes": 0}


def png(shade):
    file = io.BytesIO()
    PIL.Image.new("L", (2, 2), shade).save(file, "PNG")
    return file.getvalue()


def write(folder, contents):
    """Writes a picture for a number, and otherwise the text or the bytes."""
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = png(content) if isinstance(content, int) else content
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def read(path, **settings):
    return read_pictures(str(path), ConfigDict(DATA | settings))


def shade(image):
    return image.getpixel((0, 0))[0]


def seen(path, **settings):
    return [(row["prompt"], shade(row["image"])) for row in read(path, **settings)]


def test_a_flat_folder_is_read_in_order_without_its_litter(tmp_path, caplog):
    litter = [".DS_Store", "Thumbs.db", "._a.png", "__MACOSX/._b.PNG", ".ipynb_checkpoints/a-checkpoint.png"]
    folder = write(tmp_path / "photos [old], 2", {"b.PNG": 2, "a.png": 1, **dict.fromkeys(litter, b"\0")})
    (folder / "c.jpg").symlink_to(write(tmp_path, {"blob": 3}) / "blob")
    assert seen(folder) == [("", 1), ("", 2), ("", 3)]
    assert not caplog.text


def test_whatever_else_is_left_out_is_named(tmp_path, caplog):
    write(tmp_path, {"cat/a.png": 1, "README.md": "Cats", "cat/.b.png": 2})
    (tmp_path / "dog").mkdir()
    assert seen(tmp_path) == [("cat", 1)]
    assert "README.md, cat/.b.png, dog," in caplog.text


def test_the_first_subfolder_is_the_label_but_a_wrapper_is_none(tmp_path):
    write(tmp_path / "pets/pets", {"e\u0301meu/2020/may/a.png": 3, "cat/b.png": 2, "3/c.png": 1})
    assert seen(tmp_path) == [("3", 1), ("cat", 2), ("\u00e9meu", 3)]


def test_a_glob_of_images_is_read(tmp_path):
    write(tmp_path, {"a.png": 1, "b.png": 2, "c.jpg": 3})
    assert seen(tmp_path / "*.png") == [("", 1), ("", 2)]


@pytest.mark.parametrize("held_out", ["test", "val", "Valid", "validation"])
def test_splits_are_not_labels(tmp_path, held_out):
    write(tmp_path / "set", {"train/cat/a.png": 1, "train/dog/b.png": 2, f"{held_out}/dog/c.png": 3})
    train, test = has_splits(str(tmp_path))
    assert (seen(train), seen(test)) == ([("cat", 1), ("dog", 2)], [("dog", 3)])
    with pytest.raises(UsageError, match="holds splits"):
        read(tmp_path)


def test_train_is_a_label_among_others_and_none_alone(tmp_path):
    assert seen(write(tmp_path, {"train/a.png": 1})) == [("", 1)]
    assert seen(write(tmp_path, {"bus/a.png": 2})) == [("bus", 2), ("train", 1)]
    assert has_splits(str(tmp_path)) is None
    assert has_splits(str(tmp_path / "bus/a.png")) is None


def test_metadata_gives_the_labels_and_other_columns(tmp_path, caplog):
    table = "File Name;Caption;Age\r\nx\\b.png; a dog ;4\r\n\u00e9.png;;5\r\n"
    write(tmp_path, {"metadata.csv": table, "e\u0301.png": 1, "x/b.png": 2, "c.png": 3})
    assert [row["age"] for row in read(tmp_path)] == ["4", "5"]
    assert seen(tmp_path) == [("a dog", 2), ("", 1)]
    assert "left out c.png, for having no row" in caplog.text


def test_one_metadata_file_may_serve_all_splits(tmp_path):
    table = "file_name,label\ntrain/a.png,cat\ntest/b.png,dog\n"
    write(tmp_path, {"metadata.csv": table, "train/a.png": 1, "test/b.png": 2})
    assert list(map(seen, has_splits(str(tmp_path)))) == [[("cat", 1)], [("dog", 2)]]


def test_a_number_is_one_label_however_it_is_written(tmp_path, caplog):
    labels = [3, "3", 3.0, "3.0", " 3", "3.00E+00", "\uff13", 0, None, float("nan"), 3.5, "007"]
    lines = [json.dumps({"file_name": "a.png", "label": label}) for label in labels]
    write(tmp_path, {"metadata.jsonl": "\n".join(lines), "a.png": 1})
    assert [row["prompt"] for row in read(tmp_path)] == ["3"] * 7 + ["0", "", "", "3.5", "007"]
    assert "2 of 12 rows have no label" in caplog.text


def test_parquet_as_on_the_hub(tmp_path, caplog):
    rows = [{"img": {"bytes": png(number), "path": None}, "label": number} for number in (0, 7)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    assert seen(tmp_path / "*.parquet") == [("0", 0), ("7", 7)]
    assert seen(tmp_path / "train.parquet", columns="digit=label") == [("", 0), ("", 7)]
    assert "'prompt=digit'" in caplog.text


def test_preferences_and_prompts_alone(tmp_path):
    tables = {"pairs.csv": "Breed,Good,Bad\ncat,a.png,b.png\n", "prompts.txt": "cat\ndog\n"}
    write(tmp_path, tables | {"pictures/a.png": 1, "pictures/b.png": 2})
    columns = "prompt=Breed,chosen=Good,rejected=Bad"
    (row,) = read(tmp_path / "pairs.csv", columns=columns, image_folder=str(tmp_path / "pictures"))
    assert (row["prompt"], shade(row["chosen"]), shade(row["rejected"])) == ("cat", 1, 2)
    assert read(tmp_path / "prompts.txt", columns="prompt=1") == [{"prompt": "cat"}, {"prompt": "dog"}]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({".DS_Store": ""}, "is empty"),
        ({"rows.parquet": ""}, "no images, only rows.parquet"),
        ({"a.png": 1, "b.png": png(2)[:40]}, "b.png is broken"),
        ({"a.png": 1, "b.HEIC": b"\0\0\0\x18ftypheic" + bytes(20)}, "b.HEIC is HEIC"),
        ({"a.png": 1, "cat/b.png": 2}, r"labels \(cat/b.png\), and outside them \(a.png\)"),
        ({"metadata.csv": "file_name,label\nb.png,cat\n"}, "line 2: The image .*b.png does not exist"),
        ({"metadata.csv": "file_name,label\n,cat\n"}, "line 2: 'file_name' must hold one image"),
        ({"metadata.csv": "file_name\n../a.png\n"}, "outside the data's folder"),
        ({"metadata.csv": "photo,breed\na.png,cat\n"}, "has no 'image' column. It has: photo, breed"),
        ({"metadata.csv": "chosen,label\na.png,cat\n", "a.png": 1}, "has no 'rejected' column"),
        ({"metadata.csv": "label\ncat\n", "a.png": 1}, "names no images"),
        ({"metadata.jsonl": '{"image": "a.png", "text": ["a", "b"]}', "a.png": 1}, "one label or caption"),
        ({"metadata.jsonl": '{"image": "a.png"}\n{"label": 1}', "a.png": 1}, "line 2 has another number of images"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, contents, message):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path, contents))


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [("b.png", "gone", "b.png does not exist"), ("dog", "gone", "link to nothing"), ("up", "..", "that contains it")],
)
def test_a_bad_link_is_refused(tmp_path, name, target, message):
    write(tmp_path, {"cat/a.png": 1})
    os.symlink(target, tmp_path / "cat" / name)
    with pytest.raises(UsageError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("limit", ["max_rows", "max_bytes"])
def test_a_limit_is_refused_before_any_image_is_opened(tmp_path, limit):
    write(tmp_path, dict.fromkeys(["a.png", "b.png", "c.png"], "broken"))
    with pytest.raises(UsageError, match=f"raise data.{limit}"):
        read(tmp_path, **{limit: 2})
