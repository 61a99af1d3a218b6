"""Reading a run's metrics.jsonl."""

import json
from typing import Any

from etils import epath

from rljax.errors import UsageError


def read(workdir: epath.Path) -> list[dict[str, Any]]:
    """Returns the lines that a run has logged so far. A number that is not finite is None."""
    file = workdir / "metrics.jsonl"
    content = file.read_bytes() if file.exists() else b""
    whole_lines = content.split(b"\n")[:-1]  # a live run may be in the middle of its last
    lines = []
    for number, text in enumerate(whole_lines, 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text, parse_constant=lambda _: None)
        except ValueError as error:
            raise UsageError(f"Line {number} of {file} is damaged: it is not JSON.") from error
        if not isinstance(line, dict) or "step" not in line:
            raise UsageError(f"Line {number} of {file} is damaged: it has no step.")
        lines.append(line)
    return lines
