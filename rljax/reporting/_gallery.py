"""A denoiser's held-out samples at its first evaluation and at later ones. page/gallery.js draws them.

Every evaluation of a run, or of a phase, samples the same tasks from the same noise, so samples can be compared by
their places.
"""

import base64
import collections
import io
import json
from collections.abc import Sequence

from etils import epath
from PIL import Image

from rljax.reporting._replies import Shown, picture_file, point_of, shown_scores
from rljax.reporting._runs import ReportedRun
from rljax.reporting._samples import Group, Row, Samples
from rljax.reporting._selection import evenly_spread

_MOST_TASKS = 16  # as many as an evaluation follows. It also saves its best and its worst, which are no fair sample.
_MOST_EVALUATIONS = 16
_COLUMNS = 8
_FEWEST_LINES = 6  # of a grid. With fewer prompts, each gets several.
_MOST_POINTS = 256  # of a prompt
_LONGEST_SIDE = 128  # pixels


def galleries_of(runs: Sequence[ReportedRun], room: int) -> list[Shown]:
    """Returns a gallery for each denoiser's run, or each of its phases. Their samples share `room` bytes equally."""
    parts = [(index, part) for index, run in enumerate(runs) for part in run.phases or [run] if part.is_denoiser]
    galleries = []
    for index, part in parts:
        # Its own file, since that of the whole run lacks a later phase's first evaluation.
        with Samples.of(part.logged.path) as samples:
            gallery = _gallery(part, samples, room // len(parts))
        galleries.append({"run": index, "phase": part.name if part.is_phase else ""} | gallery)
    return galleries


def _gallery(run: ReportedRun, samples: Samples, room: int) -> Shown:
    """Returns the `evaluations` that fit, in order of step; or the `problem` for which there are none."""
    followed = _followed(samples)
    if not followed:
        if any(group.split == "eval" for group in samples.groups):
            return {
                "problem": "No task was saved whole at both the first and the last evaluation. Raise log.sample_bytes."
            }
        return {"problem": "No held-out samples have been saved."}
    first = _by_prompt(samples, followed[min(followed)])
    rows = [row for own in first.values() for row in own]
    if any(map(picture_file, rows)):
        most = _COLUMNS * max(_FEWEST_LINES // len(first), 1)
    elif any(map(point_of, rows)):
        most = _MOST_POINTS
    else:
        return {"problem": "Its samples are neither pictures nor points in a plane, so they are not drawn."}

    def evaluation(step: int, most: int) -> Shown:
        prompts = _by_prompt(samples, followed[step])
        shown = [{"prompt": text, "samples": [_shown(run, row) for row in own[:most]]} for text, own in prompts.items()]
        return {"step": run.logged.steps_before + step, "prompts": shown}

    steps = evenly_spread(sorted(followed))[:_MOST_EVALUATIONS]
    while most:
        evaluations = [evaluation(step, most) for step in steps[:2]]  # the last and the first
        if _size(evaluations) <= room:
            break
        most //= 2
    else:
        return {"problem": "The report has no room for these samples. Name fewer runs."}
    room -= _size(evaluations)
    for step in steps[2:]:
        between = evaluation(step, most)
        room -= _size(between)
        if room < 0:
            break
        evaluations.append(between)
    return {"evaluations": sorted(evaluations, key=lambda shown: shown["step"])}


def _followed(samples: Samples) -> dict[int, list[Group]]:
    """Returns, by step, the groups of the tasks that both the first and the last evaluation have saved whole."""
    held_out = [group for group in samples.groups if group.split == "eval"]
    whole = max((len(group.offsets) for group in held_out), default=0)
    by_step: dict[int, dict[int, Group]] = {group.step: {} for group in held_out}
    for group in held_out:
        if group.task is not None and len(group.offsets) == whole:
            by_step[group.step][group.task] = group
    if not by_step:
        return {}
    tasks = sorted(by_step[min(by_step)].keys() & by_step[max(by_step)].keys())[:_MOST_TASKS]
    complete = [step for step, groups in by_step.items() if tasks and groups.keys() >= set(tasks)]
    return {step: [by_step[step][task] for task in tasks] for step in complete}


def _by_prompt(samples: Samples, groups: Sequence[Group]) -> dict[str, list[Row]]:
    rows = collections.defaultdict(list)
    for group in groups:
        for row in samples.rows(group):
            rows[str(row.get("prompt") or "")].append(row)
    return rows


def _shown(run: ReportedRun, row: Row) -> Shown:
    file = picture_file(row)
    if file:
        return shown_scores(row, run.has_verdicts) | {"picture": _url(epath.Path(run.logged.path, file))}
    return {"point": point_of(row)}


def _url(path: epath.Path) -> str | None:
    """Returns the `data:` URL of a picture, or of a smaller copy of it; None if its file is lost or damaged."""
    try:
        content = path.read_bytes()
        picture = Image.open(io.BytesIO(content))
        if max(picture.size) > _LONGEST_SIDE:
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            smaller = io.BytesIO()
            picture.save(smaller, "WEBP")
            content = smaller.getvalue()
    except OSError:
        return None
    return f"data:image/webp;base64,{base64.b64encode(content).decode()}"


def _size(shown: object) -> int:
    return len(json.dumps(shown))
