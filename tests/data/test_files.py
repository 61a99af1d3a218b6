"""Containers, tables that could be read in two ways, and limits."""

import bz2
import gzip
import json
import lzma

import datasets
import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from rljax import UsageError, data

ROWS = [{"question": f"Is {n}, é?", "answer": str(n)} for n in range(30)]
TEXT = "\n".join(map(json.dumps, ROWS)).encode()


def as_workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Question", "Answer"])
    for row in ROWS:
        book.active.append([row["question"], int(row["answer"])])
    book.create_sheet("Empty")
    book.save(path)


SAVERS = {
    "gzip": lambda path: path.write_bytes(gzip.compress(TEXT)),
    "bz2": lambda path: path.write_bytes(bz2.compress(TEXT)),
    "xz": lambda path: path.write_bytes(lzma.compress(TEXT)),
    "parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
    "arrow": lambda path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), path),
    "xlsx": as_workbook,
    "Dataset": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path, num_shards=2),
    "DatasetDict": lambda path: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_container_gives_the_same_rows_and_has_the_same_limits(name, tmp_path):
    SAVERS[name](tmp_path / "rows")
    assert data.read(tmp_path / "rows", max_rows=30) == ROWS
    with pytest.raises(UsageError, match=r"more than 29 rows.*data\.max_rows"):
        data.read(tmp_path / "rows", max_rows=29)
    with pytest.raises(UsageError, match=r"more than 400 bytes once unpacked.*data\.max_bytes"):
        data.read(tmp_path / "rows", max_bytes=400)


@pytest.mark.parametrize("name", ["gzip", "bz2", "xz", "parquet", "arrow", "xlsx"])
def test_a_file_that_was_cut_short_is_refused(name, tmp_path):
    SAVERS[name](tmp_path / "rows")
    (tmp_path / "rows").write_bytes((tmp_path / "rows").read_bytes()[:-40])
    with pytest.raises(UsageError, match=r"Cannot read|not a whole"):
        data.read(tmp_path / "rows")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        ('question\tanswer\n"Go, she said. Words?\t3\nSky?\tblue\nA foot is 12"\t12\n', "line 2 opens a quote"),
        ("Sky?,blue\nGrass?,green\nquestion,answer\nSnow?,white\n", "no 'prompt' column"),
    ],
    ids=["pointer", "stray quotes", "rows above the header"],
)
def test_what_would_lose_rows_is_refused(content, message, tmp_path):
    (tmp_path / "rows").write_text(content)
    with pytest.raises(UsageError, match=message):
        data.read(tmp_path / "rows", "prompts")


def test_a_lone_quote_in_tsv_is_text(tmp_path):
    (tmp_path / "rows").write_text('question\tanswer\n"Go, she said. Words?\t3\nSky?\tblue\n')
    assert [row["answer"] for row in data.read(tmp_path / "rows")] == ["3", "blue"]
