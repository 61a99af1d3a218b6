"""Files as people save them, the shapes of their rows, and the tokens that are trained on."""

import csv
import gzip
import io
import json
import time

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from rljax import UsageError, data, models
from rljax.chat import Template
from rljax.cli import main
from rljax.data.examples import Writer, as_group

ROWS = [
    {"prompt": 'Say "007", then; stop', "chosen": "007", "rejected": "None", "note": "1/2"},
    {"prompt": "Two\nlines, café", "chosen": " NaN", "rejected": "=1+1", "note": "true"},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
USER, REPLY, OTHER = ({"role": r, "content": x} for r, x in (("user", "Q"), ("assistant", "A"), ("assistant", "B")))


def table(separator=",", header=tuple(ROWS[0])):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def parquet():
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), content)
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, kind="pairs", **options):
        path = tmp_path / "rows.txt"
        content = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return data.read(path, kind, **options)

    return read


FORMS = {
    "lines": LINES,
    "array": json.dumps(ROWS, indent=2),
    "comment_and_fence": f"// exported in May\n```jsonl\n{LINES}```\n",
    "wrapped": json.dumps({"data": ROWS}),
    "csv": table(),
    "tsv": table("\t"),
    "semicolons_and_bom": "\ufeff" + table(";"),
    "header_case": table(header=(" Prompt", "CHOSEN ", "Rejected", "Note")),
    "title_and_empty_rows": f"Our ratings, May,,\r\n,,,\r\n{table()},,,\r\n\r\n",
    "gzip": gzip.compress(table().encode()),
    "parquet": parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_with_text_as_typed(form, read):
    assert read(FORMS[form]) == ROWS


def test_spaces_after_separators_go_only_if_the_header_has_them_too(read):
    rows = 'Q,"a, b", c\nR, d, e\n'
    assert [row["rejected"] for row in read(f"prompt, chosen, rejected\n{rows}")] == ["c", "e"]
    assert [row["rejected"] for row in read(f"prompt,chosen,rejected\n{rows}")] == [" c", " e"]


@pytest.mark.parametrize("kind", ["pairs", "rankings"])
def test_the_shortcut_for_plain_pairs_gives_the_rows_of_the_general_path(kind, read, monkeypatch):
    fast = read(LINES, kind)
    monkeypatch.setattr("rljax.data._kinds.is_plain_pair", lambda _: False)
    assert fast == read(LINES, kind)


def test_a_null_prompt_is_what_the_responses_share_or_else_refused(read):
    assert read({"prompt": None, "chosen": "It is a", "rejected": "It is b"})[0]["prompt"] == "It is"
    with pytest.raises(UsageError, match="line 1: 'prompt' is null"):
        read({"prompt": None, "chosen": "a", "rejected": "b"})


def test_encodings_columns_and_globs(read, tmp_path):
    for encoding in ("cp1252", "utf-16"):
        assert read(table().encode(encoding), encoding=encoding) == ROWS
        with pytest.raises(UsageError, match=r"rows.txt.* is not UTF-8.*data.encoding"):
            read(table().encode(encoding))
    assert (
        read(table(header=("Ask", "Good one", "Bad", "note")), columns="prompt=Ask,chosen=Good one,rejected=Bad")
        == ROWS
    )
    assert read(table().split("\r\n", 1)[1], columns="prompt=1,chosen=2,rejected=3,note=4") == ROWS
    (tmp_path / "a.txt").write_text(LINES)
    read(table())
    assert data.read(tmp_path / "*.txt", "pairs") == ROWS * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,chosen,rejected\nq,a,b\nq,a, or so,b\n", "line 3 has 4 cells"),
        ('prompt,chosen,rejected\nq,a,b\nq,"a,b\n', "line 3 has a quote that is not closed"),
        ("prompt,chosen,Chosen\nq,a,b\n", "two columns named 'chosen'"),
        ("prompt,chosen,rejected\nq,,b\n", "line 2: 'chosen' must be text"),
        ("prompt,chosen\nq,a\n", "line 2 has no 'rejected' column.*'rejected=NAME'"),
        (json.dumps(ROWS)[:-1], "without closing its array"),
        (parquet()[:-9], "not a whole Parquet file"),
        (gzip.compress(LINES.encode())[:-9], "Cannot read"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested more than 32 deep"),
        ({"prompt": "x" * (1 << 22)}, "longer than 4,194,304 characters"),
        ({"chosen": [USER, REPLY], "rejected": [USER | {"content": "R"}, OTHER]}, "must be the same up to a reply"),
        ({"prompt": "Q", "responses": ["a", "b"], "scores": [1]}, "2 responses and 1 scores"),
        ({"prompt": "Q", "responses": ["a", "b"], "scores": ["1,234", 1]}, "must be a number"),
    ],
    ids=range(13),
)
def test_a_broken_or_ambiguous_file_is_refused_with_the_cause(content, message, read):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_misspelt_name_in_data_columns_is_blamed_on_that_setting(read):
    with pytest.raises(UsageError, match=r"has no 'bda' column\. It has: .*bad.* Check that name in data\.columns"):
        read("prompt,chosen,bad\nq,a,b\n", columns="rejected=bda")


CHAT_PAIR = {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]}
RANKED = {"prompt": "Q", "responses": ["a", "b"]}


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("prompts", {"prompt": [USER], "answer": "7"}, None),
        ("prompts", {"messages": [USER, REPLY]}, {"prompt": [USER], "solution": "A"}),
        ("chats", {"text": "All of it."}, None),
        ("chats", {"messages": [USER, REPLY]}, None),
        ("chats", {"prompt": "Q", "completion": " A"}, None),
        ("chats", {"prompt": [USER], "completion": [REPLY]}, None),
        ("chats", {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
         {"messages": [USER, REPLY]}),
        ("chats", {"instruction": "Q", "input": "x", "output": "A"},
         {"messages": [USER | {"content": "Q\n\nx"}, REPLY]}),
        ("pairs", CHAT_PAIR, None),
        ("pairs", {"chosen": [USER, REPLY], "rejected": [USER, OTHER]}, CHAT_PAIR),
        ("pairs", {"prompt": "Q", "chosen": [USER, REPLY], "rejected": [USER, OTHER]}, CHAT_PAIR),
        ("pairs", {"chosen": "It is blue.", "rejected": "It is black."},
         {"prompt": "It is", "chosen": " blue.", "rejected": " black."}),
        ("labels", {"prompt": "Q", "completion": "A", "label": "No"},
         {"prompt": "Q", "completion": "A", "label": False}),
        ("rankings", {"prompt": "Q", "response_1": "a", "response_2": "b", "rank_1": 2, "rank_2": 1},
         RANKED | {"scores": [0, 1]}),
        ("rankings", RANKED | {"comparisons": [[1, 0]]}, RANKED | {"scores": [-1, 1], "comparisons": [[1, 0]]}),
        ("steps", {"prompt": "Q", "completions": ["a", "b"], "labels": [True, None]}, None),
        ("steps", {"problem": "Q", "steps": ["a", "b", "c"], "label": "1"},
         {"prompt": "Q", "completions": ["a", "b", "c"], "labels": [True, False, None]}),
        ("steps", {"problem": "Q", "steps": ["a"], "label": -1, "final_answer_correct": "no"},
         {"prompt": "Q", "completions": ["a"], "labels": [True], "final_answer_correct": False}),
        ("steps", {"prompt": "Q", "completion": "A", "label": 1},
         {"prompt": "Q", "completions": ["A"], "labels": [None], "final_answer_correct": True}),
    ],
)  # fmt: skip
def test_row_shapes(kind, row, expected, read):
    assert read(row | {"id": "01"}, kind) == [(expected or row) | {"id": "01"}]


def test_a_hub_data_set_is_read_from_its_parquet_files(tmp_path, monkeypatch):
    (tmp_path / "easy/test").mkdir(parents=True)
    (tmp_path / "easy/test/0000.parquet").write_bytes(parquet())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    assert data.read("hf:some/set:easy:test", "pairs") == ROWS
    with pytest.raises(UsageError, match="no split 'train'"):
        data.read("hf:some/set")


def test_loading_takes_time_in_proportion_to_the_rows(read):
    def seconds(count):
        started = time.process_time()
        assert len(read(LINES * count)) == 2 * count
        return time.process_time() - started

    assert seconds(20_000) < 30 * seconds(2000)


def test_the_command_prints_rows_and_their_trained_tokens(tmp_path, capsys):
    (tmp_path / "chats").write_text(json.dumps({"messages": [USER, REPLY, USER, OTHER], "id": 7}))
    main(["data", str(tmp_path / "chats"), "--kind=chats", "--tokens", "--model=scratch"])
    out, err = capsys.readouterr()
    (spans,) = json.loads(out)["tokens"]
    assert [x["text"] for x in spans if x["trained"]] == ["A<|end|>", "B<|end|>"] and json.loads(out)["id"] == 7
    assert "1 rows of chats" in err


def test_no_token_is_lost_where_the_prompt_and_an_answer_would_merge():
    merging = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate([*"$: abQ", " a"])}, [(" ", "a")]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=merging, eos_token="$")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + (': ' if loop.first else '$') }}{% endfor %}"
    chats = {"prompt": [USER], "responses": [[REPLY | {"content": x}] for x in ("ab", "b")]}
    for row in ({"prompt": "Q: ", "responses": ["ab", "b"]}, chats):
        (example,) = Writer(Template(tokenizer, stop_ids=(0,)))(row)
        assert [x.tolist() for x in (example.tokens, *example.responses)] == [[5, 1, 2], [3, 4, 0], [4, 0]]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_context():
    tokenizer = models.from_scratch()[1]
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content if loop.last else m.content.removeprefix('hmm ') }}<|end|>{% endfor %}"
    )
    chat = [USER, REPLY | {"content": "hmm A"}, USER, OTHER]
    examples = Writer(Template(tokenizer, stop_ids=(0,)))(as_group({"messages": chat}))
    found = [[tokenizer.decode(ids).replace("<|end|>", ".") for ids in (x.tokens, *x.responses)] for x in examples]
    assert found == [["Q.", "hmm A."], ["Q.A.Q.", "B."]]
