"""Damaged files, and rows with columns or cells that must not be misread."""

import io
import json
import struct
import zipfile

import openpyxl
import pyarrow
import pytest

from rljax import UsageError, data
from rljax.data.examples import as_group

PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
USER = {"role": "user", "content": "Q"}
DEEP = "[" * 500 + "]" * 500


@pytest.fixture
def read(tmp_path):
    def read(content, kind):
        (tmp_path / "rows").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return data.read(tmp_path / "rows", kind)

    return read


@pytest.mark.parametrize("kind", ["pairs", "rankings"])
@pytest.mark.parametrize(
    "more", [{"responses": ["x", "y", "z"]}, {"comparisons": "none"}, {"score_chosen": None, "score_rejected": None}]
)
def test_another_column_does_not_take_the_place_of_a_pairs_own(kind, more, read):
    (group,) = map(as_group, read(PAIR | more, kind))
    assert (group["responses"], group["scores"]) == (["good", "bad"], [1.0, 0.0])
    assert group.get("comparisons") in (None, [[0, 1]])


def test_comparisons_that_a_table_holds_as_floats_are_indices(read):
    (pair,) = read({"prompt": "Q", "responses": ["bad", "good"], "comparisons": [[1.0, 0.0]]}, "pairs")
    assert pair == PAIR


def test_a_long_ranking_gives_labels_but_no_pairs(read):
    row = {"prompt": "Q", "responses": ["a", "b", "c"] * 200, "scores": [2, 1, 0] * 200}
    assert [(each["completion"], each["label"]) for each in read(row, "labels")] == [("a", True), ("c", False)] * 200
    with pytest.raises(UsageError, match="ranks 600 responses"):
        read(row, "pairs")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "system": [USER]}, "'system' must be text"),
        ({"prompt": [USER | {"name": "\ud800"}]}, "surrogate"),
        ({"prompt": [USER], "tools": DEEP}, "nested more than 32 deep"),
        ({"prompt": [USER], "tools": [{"name": "f", "parameters": {"properties": [1]}}]}, "must be an object"),
        ({"messages": DEEP}, "not a whole list"),
    ],
)
def test_a_cell_that_no_prompt_can_hold_is_refused_with_its_line(row, cause, read):
    with pytest.raises(UsageError, match=f"line 1: .*{cause}"):
        read(row, "prompts")


@pytest.mark.parametrize(
    ("old", "new"), [(struct.pack("<3i", 0, 5, 10), struct.pack("<3i", 0, 2**30, 10)), (b"hello", b"\xffello")]
)
def test_a_damaged_arrow_file_is_refused_and_does_not_crash_the_process(old, new, read):
    table = pyarrow.table({"prompt": ["hello", "there"]})
    file = io.BytesIO()
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(UsageError, match="not a whole Arrow file"):
        read(file.getvalue().replace(old, new), "prompts")


def test_an_arrow_file_that_claims_a_huge_batch_is_refused(read):
    table = pyarrow.table({"prompt": ["x" * 1000]})
    file = io.BytesIO()
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    body_length = struct.pack("<q", 1008)
    with pytest.raises(UsageError, match="does not fit in memory"):
        read(file.getvalue().replace(body_length, struct.pack("<q", 2**60)), "prompts")


def test_a_workbook_with_damaged_xml_is_refused(read):
    book = openpyxl.Workbook()
    book.active.append(["prompt"])
    saved = io.BytesIO()
    book.save(saved)
    damaged = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(damaged, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b'<row r="1"', b'<row r="x"'))
    with pytest.raises(UsageError, match="not a whole workbook"):
        read(damaged.getvalue(), "prompts")
