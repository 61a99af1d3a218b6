"""Choosing the replies that fit in a report.

Groups are put in order of importance, and added until the report is full. So a group is whole or left out.
"""

import base64
import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from rljax.reporting._findings import Finding
from rljax.reporting._payload import Payload
from rljax.reporting._replies import Shown, image_files, shown_episode, shown_reply, shown_sample
from rljax.reporting._runs import ReportedRun
from rljax.reporting._samples import Group, Row, Samples

_MOST_REPLIES = 40_000  # more would be slow to open and to search, however short they are
_EPISODE_BYTES = 200  # of a control episode, whose recorded observations are left out
_GROUPS_OF_A_LINK = 24  # a link to all steps, as to the failures, may choose very many
_ROOM_FOR_IMAGES = 200_000  # bytes. With less left, no more files are read, since few of thousands would fit.


@dataclasses.dataclass(frozen=True)
class Source:
    """A run with its samples and its findings."""

    run: ReportedRun
    samples: Samples
    findings: list[Finding]


def add_replies(payload: Payload, sources: Sequence[Source]) -> set[Group]:
    """Adds as many groups as fit to the payload, and returns those."""
    kept: set[Group] = set()
    replies = 0
    added_files: set[str] = set()  # of images. One that many groups have is in the payload once.
    for run_index, group in _by_importance(sources):
        source = sources[run_index]
        # A group takes less room in the report than in its file, so one that is skipped need not be read.
        most_bytes = _EPISODE_BYTES * len(group.offsets) if source.run.is_control else group.size
        if group in kept or most_bytes > payload.room or replies + len(group.offsets) > _MOST_REPLIES:
            continue
        rows = source.samples.rows(group)
        new_files = {file for row in rows for file in image_files(row)} - added_files
        if new_files and payload.room < _ROOM_FOR_IMAGES:
            continue
        urls = _image_urls(source.run, new_files)
        if most_bytes + sum(map(len, urls.values())) > payload.room:
            continue
        added_files.update(urls)
        record = {
            "run": run_index,
            "step": group.step,
            "split": group.split,
            "set": group.data_set,
            "task": _task_key(source, group),
            "replies": [_shown(source.run, row) for row in rows],
        }
        if urls:
            record["images"] = urls
        payload.add(record)
        kept.add(group)
        replies += len(group.offsets)
    return kept


def _shown(run: ReportedRun, row: Row) -> Shown:
    if run.is_control:
        return shown_episode(row)
    return shown_sample(row, run.has_verdicts) if run.is_denoiser else shown_reply(row)


def _task_key(source: Source, group: Group) -> str | None:
    """Returns the key by which the page follows a held-out task; None for any other group."""
    if group.split != "eval" or source.run.is_control:
        return None
    if source.run.is_denoiser:  # many of its tasks have one prompt, and each has its own noise
        return f"{group.text}-sample-{group.task}"
    return source.samples.task_key(group)


def _image_urls(run: ReportedRun, files: Iterable[str]) -> dict[str, str]:
    """Returns the `data:` URL of each of a run's images that is still there. Each phase has its own folder."""
    urls = {}
    for file in sorted(files):
        for logged in run.logged.phases.values() or [run.logged]:
            path = epath.Path(logged.path, file)
            if path.exists():
                urls[file] = f"data:image/webp;base64,{base64.b64encode(path.read_bytes()).decode()}"
                break
    return urls


def _by_importance(sources: Sequence[Source]) -> Iterator[tuple[int, Group]]:
    """Yields each group with its run's index: first those that findings point to, and then all."""
    linked = [(run_index, _linked(source)) for run_index, source in enumerate(sources)]
    yield from _in_equal_shares(linked)
    queues = []
    for run_index, source in enumerate(sources):
        for split in ("eval", "train"):
            queues.append((run_index, _spread([group for group in source.samples.groups if group.split == split])))
    yield from _in_equal_shares(queues)


def _linked(source: Source) -> list[Group]:
    """Returns the groups that a run's findings point to: one for each link, then a second for each, and so on."""
    ranked: list[tuple[int, Group]] = []
    for finding in source.findings:
        for link in finding.links:
            shown = _spread([group for group in source.samples.groups if group.is_in(link.view)])
            ranked += enumerate(shown[:_GROUPS_OF_A_LINK])
    return [group for _, group in sorted(ranked, key=lambda pair: pair[0])]


def _in_equal_shares(queues: list[tuple[int, list[Group]]]) -> Iterator[tuple[int, Group]]:
    """Merges queues of groups, so that wherever the result is cut, each has had as many bytes or is done."""
    merged = []
    for run_index, groups in queues:
        bytes_before = 0
        for group in groups:
            merged.append((bytes_before, run_index, group))
            bytes_before += group.size
    for _, run_index, group in sorted(merged, key=lambda entry: entry[0]):
        yield run_index, group


def _spread(groups: list[Group]) -> list[Group]:
    """Orders groups by step so that any first few cover the run evenly."""
    by_step = collections.defaultdict(list)
    for group in groups:
        by_step[group.step].append(group)
    return [group for step in evenly_spread(sorted(by_step)) for group in by_step[step]]


def evenly_spread(steps: list[int]) -> list[int]:
    """Reorders sorted steps: the last, the first, the middle, the quarters, and so on."""
    order = steps[-1:] + steps[:-1][:1]
    gaps = collections.deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            order.append(steps[middle])
            gaps += [(low, middle), (middle, high)]
    return order
