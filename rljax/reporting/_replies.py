"""Turning a row of samples.jsonl into what the page shows of it. page/reply.js draws the result."""

import json
import math
from collections.abc import Collection
from typing import Any

from rljax.chat.messages import reasoning_of
from rljax.chat.replies import read_text
from rljax.reporting._samples import Row
from rljax.runtime.logs import sample_images

Shown = dict[str, Any]  # JSON for the page

# Any other key of a row is a column that a reward function has logged.
_KNOWN_KEYS = {
    "step", "split", "prompt", "completion", "reward", "finished", "task", "group", "rewards", "correct", "length",
    "data_source", "answer", "failure", "score", "extreme", "advantage", "tokens", "logprobs", "token_advantages",
    "token_turns", "parsed", "observations", "actions", "turn_rewards", sample_images.COLUMN,
}  # fmt: skip


def shown_reply(row: Row) -> Shown:
    """Returns a language model's reply or episode. Names are in lists of pairs, since they may be any text."""
    shown = {
        "reward": _number(row.get("reward")),
        "rewards": _rewards(row),
        "advantage": _number(row.get("advantage")),
        "length": _number(row.get("length")),
        "correct": row.get("correct"),
        "finished": row.get("finished"),
        "extreme": row.get("extreme"),
        "failure": _text(row["failure"]) if row.get("failure") else None,
        "answer": _text(row["answer"]) if "answer" in row else None,
        "columns": [[key, _text(value)] for key, value in row.items() if key not in _KNOWN_KEYS] or None,
        "prompt": _messages(row.get("prompt"), "prompt", image_files(row)),
        "turns": _turns(row),
    }
    return {key: value for key, value in shown.items() if value is not None}


def shown_episode(row: Row) -> Shown:
    """Returns a control agent's episode, without any recorded observations and actions."""
    return {
        "reward": _number(row.get("reward")),
        "length": _number(row.get("length")),
        "seed": _number(row.get("seed")),
        "terminated": bool(row.get("terminated")),
        "rewards": [],
        "prompt": [],
        "turns": [],
    }


def shown_sample(row: Row, has_verdicts: bool) -> Shown:
    """Returns a denoiser's sample. `has_verdicts` is whether its run tells right from wrong."""
    file = picture_file(row)
    text = _text(row.get("completion") or "")
    part = {"kind": "image", "text": "", "file": file} if file else {"kind": "text", "text": text}
    shown = shown_reply({key: value for key, value in row.items() if key not in ("sample", "correct")})
    return shown | shown_scores(row, has_verdicts) | {"turns": [{"role": "sample", "parts": [part], "own": True}]}


def shown_scores(row: Row, has_verdicts: bool) -> Shown:
    """Returns what each reward has given to a denoiser's sample, and any verdict."""
    verdict = {"correct": row["correct"]} if has_verdicts and "correct" in row else {}
    return {"rewards": _rewards(row)} | verdict


def picture_file(row: Row) -> str:
    """Returns the file of a denoiser's sample, or "" if that is no picture."""
    mention = sample_images.MENTION.fullmatch(str(row.get("completion")))
    return mention[1] if mention and mention[1] in image_files(row) else ""


def point_of(row: Row) -> list[float | None] | None:
    """Returns a denoiser's sample if it is two finite numbers."""
    sample = row.get("sample")
    point = list(map(_number, sample)) if isinstance(sample, list) else []
    return point if len(point) == 2 and None not in point else None


def image_files(row: Row) -> list[str]:
    """Returns the files of a row's images. They can only be in its run's folder of those."""
    files = row.get(sample_images.COLUMN)
    if not isinstance(files, list):
        return []
    return [file for file in files if isinstance(file, str) and sample_images.FILE.fullmatch(file)]


def _rewards(row: Row) -> list[list[object]]:
    return [[name, _number(score)] for name, score in (row.get("rewards") or {}).items()]


def _turns(row: Row) -> list[Shown]:
    """Returns all that follows the prompt: the model's replies, and in an episode what it observed before each."""
    is_episode = "actions" in row
    texts = row["actions"] if is_episode else [row.get("completion") or ""]
    observations = row.get("observations") or []
    turn_rewards = row.get("turn_rewards") or []
    parsed = row.get("parsed") or []
    files = image_files(row)
    turns = _messages(observations[0], "environment", files) if observations else []
    for turn, text in enumerate(texts):
        message = parsed[turn] if turn < len(parsed) else _read(text, row)
        reply = {"role": "model", "parts": _parts(message), "own": True}
        if is_episode:
            reply["turn"] = turn + 1
        if turn < len(turn_rewards):
            reply["reward"] = _number(turn_rewards[turn])
        if row.get("tokens"):
            reply["tokens"] = _tokens(row, turn)
        turns.append(reply)
        if turn + 1 < len(observations):
            turns += _messages(observations[turn + 1], "environment", files)
    return turns


def _read(text: object, row: Row) -> dict[str, Any]:
    """Returns a reply that has no `parsed` as a message. Release 0.1.0 saved none, so its tags are read here."""
    if "rewards" in row or not isinstance(text, str):
        return {"content": text}
    return read_text(text).message()


def _messages(value: object, role: str, files: Collection[str]) -> list[Shown]:
    """Returns a prompt or an observation as messages. `role` is for one that is plain text."""
    if not value:
        return []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        return [{"role": role, "parts": _parts({"content": value}, files)}]
    return [{"role": _text(message.get("role", role)), "parts": _parts(message, files)} for message in value]


def _parts(message: dict[str, Any], files: Collection[str] = ()) -> list[Shown]:
    """Returns a message's reasoning, its text with the images of `files`, and its tool calls, in that order."""
    parts = []
    if reasoning_of(message):
        parts.append({"kind": "reasoning", "text": reasoning_of(message)})
    content = message.get("content")
    for piece in content if isinstance(content, list) else [content]:
        if isinstance(piece, dict) and "type" in piece:
            piece = piece.get("text", f"[{piece['type']}]")  # a picture, say
        if piece not in (None, ""):
            parts += _texts_and_images(_text(piece), files)
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        parts.append({"kind": "call", "text": f"{function.get('name')}({_text(function.get('arguments', ''))})"})
    return parts


def _texts_and_images(text: str, files: Collection[str]) -> list[Shown]:
    """Cuts a text where it mentions one of the files. Any other such words are a user's own, and stay text."""
    parts: list[Shown] = []
    start = 0
    for mention in sample_images.MENTION.finditer(text):
        if mention[1] in files:
            parts.append({"kind": "text", "text": text[start : mention.start()]})
            parts.append({"kind": "image", "text": "[image]", "file": mention[1]})
            start = mention.end()
    parts.append({"kind": "text", "text": text[start:]})
    return [part for part in parts if part["text"]]


def _tokens(row: Row, turn: int) -> Shown:
    """Returns the tokens of one turn.

    They are one text and each token's length, which compresses well beside the reply's own text. Lists of numbers are
    texts too, which the browser need not parse until it shows them.
    """
    token_turns = row.get("token_turns") or [0] * len(row["tokens"])
    places = [place for place, token_turn in enumerate(token_turns) if token_turn == turn]
    texts = [row["tokens"][place] for place in places]
    tokens = {"text": "".join(texts), "lengths": " ".join([str(len(text)) for text in texts])}
    for name, key, spec in (("logprobs", "logprobs", ".2f"), ("advantages", "token_advantages", ".3g")):
        values = row.get(key)
        if values:
            tokens[name] = " ".join(["?" if values[place] is None else format(values[place], spec) for place in places])
    return tokens


def _number(value: object) -> float | None:
    """Returns a finite number to six digits, and None for anything else."""
    if isinstance(value, int | float) and math.isfinite(value):
        return float(f"{value:.6g}")
    return None


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
