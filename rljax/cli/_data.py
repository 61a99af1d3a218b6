"""Print a file's rows as they will be read, as JSON Lines, with a summary on standard error."""

import argparse
import collections
import itertools
import json
import os
import sys
from typing import Any

from rljax.cli._sample import read_template_flag
from rljax.errors import UsageError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file, a glob in quotes, hf:NAME[:SUBSET][:SPLIT] or tfds:NAME[:SPLIT]")
    parser.add_argument("--kind", default="prompts", help="prompts, chats, pairs, labels, rankings, steps or episodes")
    parser.add_argument("--columns", default="", help="other names of columns, such as 'prompt=Ask,chosen=Good'")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--chat", action="store_true", help="turn plain text into messages")
    parser.add_argument("--tokens", action="store_true", help="add each response's tokens, and which are trained on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokens those are")
    parser.add_argument("--chat_template", default="", help="Jinja text or a file, in place of the model's own")
    parser.add_argument("--template_args", default="{}", help='for the template, such as {"enable_thinking": true}')
    parser.add_argument("--separator", default="\n\n", help="what follows each of the steps; \\n is a newline")
    parser.add_argument("--max_rows", type=int, help="the most rows to accept; 0 for any")
    parser.add_argument("--max_bytes", type=int, help="the most bytes, once unpacked; 0 for any")
    parser.add_argument("--limit", type=int, help="print only this many rows; all are checked")


def run(arguments: argparse.Namespace) -> None:
    from rljax.data import loading
    from rljax.data.files import Limits
    from rljax.data.shapes import Shaper

    a = arguments
    require(not (a.tokens and a.kind == "episodes"), "--tokens does not show episodes.")
    shaper = Shaper(a.kind, a.columns, a.chat)
    if a.tokens:
        from rljax.chat.jinja import set_chat_template
        from rljax.models.hf import model_files
        from rljax.models.scratch import describe_scratch

        template_args = read_template_flag(a.template_args)
        scratch = a.model == "scratch"
        model = describe_scratch("", {}) if scratch else model_files.describe_with_tokenizer(a.model)
        set_chat_template(model[1], a.chat_template)
        shaper.questions_as_chats = bool(model[1].chat_template)
    limits = Limits(**{key: x for key in ("max_rows", "max_bytes") if (x := getattr(a, key)) is not None})
    rows = loading.shaped(loading.located(a.file, a.encoding, shaper, limits), shaper)
    separator = a.separator.replace("\\n", "\n")
    shown = _with_tokens(rows[: a.limit], a.kind, *model, separator, template_args) if a.tokens else rows[: a.limit]
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.stdout.writelines(f"{encode(row)}\n" for row in shown)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    columns = collections.Counter(itertools.chain.from_iterable(rows))
    chats = sum(isinstance(row.get("prompt", row.get("messages")), list) for row in rows)
    listed = ", ".join(name if count == len(rows) else f"{name} (in {count})" for name, count in columns.items())
    print(f"{len(rows)} rows of {a.kind}: {chats} chat, {len(rows) - chats} plain. Columns: {listed}.", file=sys.stderr)
    if shaper.plain_questions:
        print("A model that has a chat template gets each question as a user's message.", file=sys.stderr)


def _with_tokens(
    rows: list[dict[str, Any]], kind: str, architecture: Any, tokenizer: Any, separator: str, args: dict[str, Any]
) -> Any:
    from rljax.chat import Template
    from rljax.data.examples import Writer, as_group
    from rljax.data.step_rows import StepWriter, as_solution
    from rljax.data.tasks import encode_prompts

    template = Template.of_model(tokenizer, args, architecture.stop_ids)

    def spans(ids: list[int], trained: list[bool]) -> list[dict[str, Any]]:
        runs = [
            (on, [i for i, _ in run]) for on, run in itertools.groupby(zip(ids, trained, strict=True), lambda x: x[1])
        ]
        return [{"trained": on, "text": tokenizer.decode(part), "ids": part} for on, part in runs]

    def tokens(row: dict[str, Any]) -> list[Any]:
        if kind == "prompts":
            (ids,) = encode_prompts(template, [row])
            return [spans(ids, [False] * len(ids))]
        if kind == "steps":  # a label is learned at its step's last token
            (x,) = StepWriter.of(template, separator)(as_solution(row, separator))
            read = len(x.tokens) + x.ends[0][[label is not None for label in x.row["labels"][0]]]
            ids = [*x.tokens.tolist(), *x.responses[0].tolist()]
            return [spans(ids, [i in read for i in range(len(ids))])]
        return [
            spans([*x.tokens.tolist(), *ids.tolist()], [False] * len(x.tokens) + mask.tolist())
            for x in Writer(template)(as_group(row))
            for ids, mask in zip(x.responses, x.masks, strict=True)
        ]

    for number, row in enumerate(rows, 1):
        try:
            yield row | {"tokens": tokens(row)}
        except UsageError as error:
            raise UsageError(f"Row {number}: {error}") from error
