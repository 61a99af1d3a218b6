"""Data files in each format, with rows of each layout, read as each kind of rows and as they are."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import pathlib
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any

import openpyxl
import pyarrow
import pyarrow.parquet
from hypothesis import strategies as st

from fuzzing import mutations
from fuzzing.harness import Case
from rljax import UsageError, data
from rljax.data import examples, rankings, shapes
from rljax.data.digests import digest
from rljax.data.json_rows import Row

_FOLDER = tempfile.TemporaryDirectory()
_USER = {"role": "user", "content": "Is it wet?"}
_YES = {"role": "assistant", "content": "Yes, it is."}
_NO = {"role": "assistant", "content": "No.", "reasoning_content": "Look."}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "day": {"anyOf": [{"type": "null"}]}}}
_TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": _SCHEMA}}]
_CALL = {"id": "c1", "type": "function", "function": {"name": "rain", "arguments": {"city": "Oslo", "day": None}}}
_CALLING = [
    _USER | {"tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "3 mm"},
    _YES,
]
_SHAREGPT = [
    {"from": "human", "value": "Is it wet?"},
    {"from": "function_call", "value": '<tool_call>{"name": "rain", "arguments": {}}</tool_call>'},
    {"from": "tool", "value": "<tool_response>3 mm</tool_response>"},
    {"from": "gpt", "value": "Yes."},
]
_BLOCKS = [
    {"role": "user", "content": [{"type": "text", "text": "Is it wet?"}]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "rain"}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "3 mm"}]},
    {"role": "assistant", "content": "", "function_calls": 'rain(city="Oslo")'},
]
_RANKED = "prompts chats pairs labels rankings ratings steps"
_LAYOUTS: list[tuple[str, Row]] = [  # each with the kinds that it can be read as
    ("prompts", {"prompt": "2 + 2?", "answer": "4", "data_source": "sums", "chat_template_kwargs": {"short": True}}),
    ("prompts", {"prompt": [_USER], "reward_model": {"ground_truth": "4"}, "tools": json.dumps(_TOOLS)}),
    ("prompts chats", {"question": "Pick: up or down?", "choices": ["up", "down"], "context": "Café.", "answer": "up"}),
    (
        "prompts chats",
        {"instruction": "Add.", "input": "2, 2", "output": "4", "history": [["Hi", "Ho"]], "system": "S"},
    ),
    ("chats", {"text": 'A "whole" text,\nin two lines.'}),
    ("prompts chats ratings", {"messages": _CALLING, "tools": _TOOLS}),
    ("prompts chats", {"conversations": _SHAREGPT, "functions": [_TOOLS[0]["function"]]}),
    ("prompts chats", {"messages": _BLOCKS}),
    (_RANKED, {"prompt": "Q?", "chosen": "Good.", "rejected": "Bad.", "margin": 0.5}),
    (_RANKED, {"chosen": [_USER, _YES], "rejected": [_USER, _NO], "score_chosen": 9, "score_rejected": "1,5"}),
    (_RANKED, {"chosen": "Human: Hi\n\nAssistant: Hello", "rejected": "Human: Hi\n\nAssistant: Go"}),
    (_RANKED, {"input": {"messages": [_USER]}, "preferred_output": [_YES], "non_preferred_output": [_NO]}),
    ("chats labels steps", {"prompt": "Q?", "completion": "A.", "label": True}),
    ("chats pairs labels rankings", {"prompt": "Q?", "responses": ["a", "b", "c"], "scores": [1, 0.5, 0]}),
    ("pairs labels rankings", {"prompt": "Q?", "responses": ["a", "b"], "ranks": [2, 1], "comparisons": [[1, 0]]}),
    ("pairs rankings", {"prompt": "Q?", "response_1": "a", "response_2": "b", "score_1": 1, "score_2": 2}),
    ("steps", {"prompt": "Q?", "completions": ["a", "b"], "labels": [True, False], "final_answer_correct": False}),
    ("steps", {"problem": "Q?", "steps": ["a", "b"], "label": -1}),
    ("episodes", {"prompt": "Go.", "observations": ["a", "b"], "actions": ["x"], "turn_rewards": [1], "reward": 2}),
    ("pairs", {"problem": "Q?", "eval_solution": ["a", "b"], "solution_type": "chosen"}),
    (
        "prompts",
        {
            "prompt": "<image> What is it?",
            "image": "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw==",
        },
    ),
]
_ROWS = [row for _, row in _LAYOUTS]


def _cells(rows: list[Row]) -> list[list[str]]:
    """A header, and each row's cells as text."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name, "") for name in names] for row in rows]
    return [names, *([cell if isinstance(cell, str) else mutations.as_json(cell) for cell in row] for row in cells)]


def _table(rows: list[Row], separator: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(_cells(rows))
    return text.getvalue()


def _columnar(rows: list[Row], form: str) -> bytes:
    table = pyarrow.Table.from_pylist(rows)
    file = io.BytesIO()
    if form == "parquet":
        pyarrow.parquet.write_table(table, file, compression="none")
    else:
        new_writer = pyarrow.ipc.new_file if form == "arrow" else pyarrow.ipc.new_stream
        with new_writer(file, table.schema) as writer:
            writer.write_table(table)
    return file.getvalue()


def _workbook(draw: st.DrawFn, rows: list[Row]) -> bytes:
    """A workbook in which one of the XML files may be mutated. Damage to its bytes would only fail a checksum."""
    book = openpyxl.Workbook()
    for cells in _cells(rows):
        book.active.append(cells)
    saved = io.BytesIO()
    book.save(saved)
    changed = mutations.pick(draw, ["", "sheet1.xml", "sheet1.xml", "workbook.xml", "styles.xml"])
    result = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(set(source.namelist()) - {"docProps/core.xml"}):  # which has the time of day
            xml = source.read(name).decode()
            if name.rpartition("/")[2] == changed:
                xml = mutations.text(draw, xml, edits=1)
            archive.writestr(zipfile.ZipInfo(name), xml, zipfile.ZIP_DEFLATED)
    return result.getvalue()


_TEXT_FORMS: dict[str, Callable[[list[Row]], str]] = {
    "jsonl": lambda rows: "".join(mutations.as_json(row) + "\n" for row in rows),
    "array": lambda rows: mutations.as_json(rows, indent=1),
    "wrapped": lambda rows: mutations.as_json({"data": rows}),
    "csv": lambda rows: _table(rows, ","),
    "tsv": lambda rows: _table(rows, "\t"),
}
_FORMS = ["jsonl"] * 8 + ["csv"] * 3 + [*_TEXT_FORMS, "parquet", "parquet", "arrow", "stream", "xlsx"]
_COMPRESSORS = [lambda content: gzip.compress(content, mtime=0), bz2.compress, lambda x: lzma.compress(x, preset=0)]


@st.composite
def cases(draw: st.DrawFn) -> Case:
    """A file of two rows, of which one is mutated; or a file whose text or bytes are mutated."""
    kinds, row = mutations.pick(draw, _LAYOUTS)
    kind = mutations.pick(draw, kinds.split() if mutations.pick(draw, range(6)) else shapes.KINDS)
    damages_file = not mutations.pick(draw, range(3))
    mutated = (
        row if damages_file else mutations.value(draw, row, _ROWS, edits=mutations.pick(draw, [0, 1, 1, 1, 1, 2, 3]))
    )
    other = row | {"solution_type": "rejected"} if "solution_type" in row else row
    rows = [mutated if isinstance(mutated, dict) else {"prompt": mutated}, other]
    form = mutations.pick(draw, _FORMS)
    if form not in _TEXT_FORMS:
        try:
            content = _workbook(draw, rows) if form == "xlsx" else _columnar(rows, form)
        except Exception:  # the library cannot write these rows in this format
            form = "jsonl"
    if form in _TEXT_FORMS:
        text = _TEXT_FORMS[form](rows)
        content = (mutations.text(draw, text, edits=1) if damages_file else text).encode(errors="replace")
    is_compressed = not mutations.pick(draw, range(10))
    if is_compressed:
        content = mutations.pick(draw, _COMPRESSORS)(content)
    if damages_file and content and (is_compressed or form not in _TEXT_FORMS):
        place = mutations.pick(draw, range(len(content)))
        rest = mutations.pick(draw, [content[place + 1 :]] * 5 + [b""])
        content = content[:place] + draw(st.binary(min_size=1, max_size=1)) + rest
    return {
        "content": content,
        "kind": kind,
        "chat": draw(st.booleans()),
        "is_intact": not damages_file and form == "jsonl",
    }


def check(content: bytes, kind: str, chat: bool, is_intact: bool) -> bool:
    """Reading gives rows that training can use, or raises a UsageError that names the file."""
    file = pathlib.Path(_FOLDER.name, "rows")
    file.write_bytes(content)
    try:
        if is_intact and content.startswith(b"{"):
            written = [json.loads(line, parse_constant=lambda _: None) for line in _lines(file)]
            assert data.read(file) == [row for row in written if row], "JSON Lines are read as other rows"
        rows = data.read(file, kind, chat=chat)
    except UsageError as error:
        assert str(file) in str(error), f"a refusal does not name the file: {error}"
        return False
    rows = rows[:100]  # a long ranking makes very many
    digest(rows)  # as the choice of the held-out rows needs
    for row in rows:
        _check_row(row, kind)
    return True


def _lines(file: pathlib.Path) -> list[bytes]:
    data.read(file)  # refuses rows that are nested too deeply for `json.loads`
    return file.read_bytes().splitlines()


def _check_row(row: Row, kind: str) -> None:
    """Checks that a row has the standard shape of its kind."""
    if kind == "prompts":
        _check_text(row["prompt"])
    elif kind == "steps":
        _check_text(row["prompt"])
        assert len(row["completions"]) == len(row["labels"]) and set(row["labels"]) <= {True, False, None}
    elif kind == "episodes":
        assert len(row["actions"]) == len(row["turn_rewards"]) == len(row["observations"]) - 1
        assert all(map(math.isfinite, row["turn_rewards"])), row["turn_rewards"]
    else:
        group = examples.as_group(row)
        _check_text(group["prompt"])
        for response in group["responses"]:
            _check_text(response)
            assert isinstance(response, str) == isinstance(group["prompt"], str), "text is mixed with messages"
        assert len(group["scores"]) == len(group["responses"]) and all(map(math.isfinite, group["scores"]))
        if kind in ("pairs", "rankings"):
            for winner, loser in rankings.comparisons(group):
                assert group["responses"][winner] is not None and group["responses"][loser] is not None


def _check_text(text: Any) -> None:
    """A tokenizer takes only text that can be encoded."""
    if not isinstance(text, str):
        assert all(isinstance(message["role"], str) and isinstance(message["content"], str) for message in text)
    json.dumps(text, ensure_ascii=False, default=str).encode()
