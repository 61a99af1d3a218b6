"""Making a report, and showing or saving it."""

import contextlib
import dataclasses
import html
import json
import os
import pathlib
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from rljax.errors import require
from rljax.reporting import _curves, _page
from rljax.reporting._configs import settings_of
from rljax.reporting._findings import KINDS, Finding, findings_of
from rljax.reporting._gallery import galleries_of
from rljax.reporting._levels import Level, held_out_scores
from rljax.reporting._payload import Payload
from rljax.reporting._phase_samples import samples_of
from rljax.reporting._pictures import pictures_of
from rljax.reporting._runs import ReportedRun, find_runs
from rljax.reporting._samples import Group
from rljax.reporting._selection import Source, add_replies
from rljax.signed_files import SignedFile

_MOST_BYTES = 19_000_000
_MARGIN = 100_000  # for what the page says of the replies that were kept
_GALLERIES_SHARE = 0.5  # of the room that the curves leave, at most

# A report has this near its top, so that a new one can replace it without asking.
_SIGNATURE = "Written by rljax report"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The report of some runs. As the last value of a notebook's cell, it shows itself.

    Attributes:
      html: the whole page.
      findings: a sentence or two on each thing that deserves a look, as the page's first screen has them.
    """

    html: str
    findings: tuple[str, ...]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> pathlib.Path:
        """Writes the page to a local .html file, and returns its path.

        An earlier report is replaced. Any other file is only replaced with `overwrite`.
        """
        return output_file(path, overwrite).write(self.html.encode())

    def __repr__(self) -> str:
        return f"<Report: {len(self.html) / 1e6:.1f} MB; findings: {len(self.findings)}>"

    def _repr_html_(self) -> str:
        # Without `allow-same-origin`, the page can reach nothing of the notebook's.
        style = "width: 100%; height: 720px; border: 1px solid #8884; resize: vertical"
        source = html.escape(self.html)
        return f'<iframe title="rljax report" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def output_file(path: str | os.PathLike[str], overwrite: bool) -> SignedFile:
    """Checks that a report may be written to a path."""
    return SignedFile.checked(path, (".html", ".htm"), _SIGNATURE, overwrite)


def report(*workdirs: epath.PathLike, trust: bool = False, config: ConfigDict | None = None) -> Report:
    """Returns a page with the findings, curves, configs and replies of some runs, which may still be training.

    It needs no server and no network, and is under 20 MB. If the replies do not all fit, it says what it left out.

    Args:
      *workdirs: runs, or folders of them.
      trust: whether to run the code that another person's workdir names, for pictures of a control agent.
      config: for those pictures, the config of a control run that was started from Python with code of your own.
    """
    require(workdirs, "Name a workdir to report on.")
    runs = find_runs(workdirs)
    with contextlib.ExitStack() as stack:
        samples = [stack.enter_context(samples_of(run.logged)) for run in runs]
        sources = list(map(Source, runs, samples, map(findings_of, runs, samples)))
        findings = _by_title(sources)
        most_points = _curves.points_of_a_curve(runs)
        values = {
            "signature": _SIGNATURE,
            "runs": runs,
            "scores": list(map(_first_and_last_scores, runs)),
            "findings": findings,
            "settings": settings_of(runs),
            "pictures": pictures_of(runs, trust, config),
            "most_points": most_points if _curves.longest(runs) > most_points else None,
        }
        # The replies get all the room that the rest of the page leaves.
        empty_page = _page.render(**values, payload="", counts=[])
        payload = Payload(_MOST_BYTES - _MARGIN - len(empty_page.encode()))
        overview = _overview(runs, most_points)
        room = payload.room - len(json.dumps(overview))
        payload.add(overview | {"galleries": galleries_of(runs, int(_GALLERIES_SHARE * room))})
        kept = add_replies(payload, sources)

    counts = [_Counts.of(source, kept) for source in sources]
    page = _page.render(**values, payload=payload.encoded(), counts=counts)
    return Report(page, tuple(_sentences(findings, runs)))


def _by_title(sources: Sequence[Source]) -> list[list[tuple[int, Finding]]]:
    """Returns each finding with its run's index, the gravest first. The same finding in several runs is one list."""
    found = [(run_index, finding) for run_index, source in enumerate(sources) for finding in source.findings]
    by_title: dict[str, list[tuple[int, Finding]]] = {}
    for run_index, finding in sorted(found, key=lambda pair: KINDS.index(pair[1].kind)):
        by_title.setdefault(finding.title, []).append((run_index, finding))
    return list(by_title.values())


def _sentences(findings: list[list[tuple[int, Finding]]], runs: Sequence[ReportedRun]) -> list[str]:
    return [f"{runs[index].name}: {finding.title}. {finding.evidence}" for same in findings for index, finding in same]


def _first_and_last_scores(run: ReportedRun) -> list[Level]:
    scores = held_out_scores(run.phases[-1] if run.phases else run)
    return scores[:1] + scores[1:][-1:]


def _overview(runs: Sequence[ReportedRun], most_points: int) -> dict[str, object]:
    """Returns the payload's first record: the runs and their curves."""
    shown_runs = [
        {
            "name": run.name,
            "colour": run.colour,
            "isControl": run.is_control,
            "isDenoiser": run.is_denoiser,
            "things": run.things,
            "sets": run.sets,
            "phases": list(run.logged.phase_starts.items()),
            "curves": _curves.shown_curves(run, most_points),
        }
        for run in runs
    ]
    return {"runs": shown_runs, "firstMetrics": _curves.first_metrics(runs)}


@dataclasses.dataclass(frozen=True)
class _Counts:
    """How much of a run's samples.jsonl a report has."""

    run: ReportedRun
    saved: int
    kept: int
    saved_steps: int
    kept_steps: int
    damaged_lines: int

    @classmethod
    def of(cls, source: Source, all_kept: set[Group]) -> "_Counts":
        saved = source.samples.groups
        kept = [group for group in saved if group in all_kept]
        return cls(
            run=source.run,
            saved=sum(len(group.offsets) for group in saved),
            kept=sum(len(group.offsets) for group in kept),
            saved_steps=len({group.step for group in saved}),
            kept_steps=len({group.step for group in kept}),
            damaged_lines=source.samples.damaged_lines,
        )
