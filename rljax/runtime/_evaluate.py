"""Evaluating a run's latest checkpoint."""

import dataclasses
import os
from collections.abc import Collection

from etils import epath
from ml_collections import ConfigDict

from rljax import hosts
from rljax.collection.transcripts import without_tokens
from rljax.config import leaves, override
from rljax.data.shapes import Conventions
from rljax.errors import require
from rljax.learners.state import REWARD_HISTORY
from rljax.runtime._cluster import failing_together
from rljax.runtime._memory import advising
from rljax.runtime._needs import lend_all
from rljax.runtime.logs.records import json_line
from rljax.runtime.process import prepare_process
from rljax.runtime.trained import is_control, learner_from
from rljax.runtime.workdir import format_1_data, formats
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir

# The parts of a checkpoint that an evaluation reads. The optimiser's state, which is the largest, is not among them.
_EVALUATED = ("params", "reference", "delayed", "cursor", "agent", "scales", "env_steps", "frozen", REWARD_HISTORY)
_FILES_OF_A_RUN = ("config.json", "metrics.jsonl", "samples.jsonl")


def evaluate(
    config: ConfigDict,
    workdir: epath.PathLike,
    *,
    gif: str = "",
    record: str = "",
    overwrite: bool = False,
    swapped: Collection[str] = (),
) -> dict[str, float]:
    """Evaluates a run's latest checkpoint as `config` says. The result has "score" and "step".

    Args:
      config: the run's config, perhaps with other settings under `eval` and `env`.
      workdir: the run's folder.
      gif: a file in which to save a film of one of a control agent's episodes.
      record: a file for all that was played or written, as JSON Lines. Offline methods can learn from its episodes.
      overwrite: whether `gif` and `record` may replace files.
      swapped: keys such as "needs.judge.path", whose models are taken as they are today, and not as the run used them.
        So is any model with another path than the run's.
    """
    run = Workdir(workdir)
    control = is_control(config)
    require(not gif or control, "Only a control agent's episodes can be saved as a GIF.")
    for file in (gif, record):
        if file:
            _check_output(file, overwrite)

    header = run.header()
    config = format_1_data.with_conventions(formats.with_kept_defaults(config, header), header)
    if record and control:
        config = override(config, {"eval.record": True})
    if not control and not _has_same_path(config, header, "data.eval_path"):
        # Nothing is trained here, so a file that is named for this evaluation is scored whole.
        config.data.conventions = dataclasses.replace(Conventions.of(config.data), separates=False)

    prepare_process(config)  # not with the workdir's compiled programs, which are code
    with failing_together(), advising(config):
        learner = learner_from(run, config)
        checkpoints = Checkpoints(run.path)
        step = checkpoints.latest()
        if not control and learner.evaluates_with_others:
            used = hosts.on_leader(lambda: checkpoints.progress(step))["needs"]
            pinned = {
                key: version
                for key, version in used.items()
                if key not in swapped and _has_same_path(config, header, key)
            }
            lend_all(config, run.path, learner, pinned)
        like = learner.stored(learner.abstract_state())
        state = learner.restored(checkpoints.restore(step, {key: like[key] for key in _EVALUATED if key in like}))
        if gif:
            learner.film(state, gif)
        result = learner.evaluate(state, step)

    if not control and not _has_same_path(config, header, "data.path"):
        result.metrics.pop("trained_on", None)  # these are not the rows that it was trained on
    if record and hosts.is_leader():
        lines = [json_line(without_tokens(row)) + "\n" for row in result.samples]
        epath.Path(os.path.expanduser(record)).write_text("".join(lines))
    return result.metrics | {"step": step}


def _check_output(file: str, overwrite: bool) -> None:
    path = epath.Path(os.path.expanduser(file))
    require(path.parent.is_dir() and not path.is_dir(), f"{file} must name a file in a folder that exists.")
    belongs_to_a_run = path.name in _FILES_OF_A_RUN and (path.parent / "checkpoints").exists()
    require(not belongs_to_a_run, f"{file} belongs to a run. Name another file.")
    require(overwrite or not path.exists(), f"{file} exists. Name another file, or add --overwrite.")


def _has_same_path(config: ConfigDict, header: formats.Header, key: str) -> bool:
    """Whether the path at `key` is the run's own, either as it was given or seen from where the run was started."""
    given = dict(leaves(config)).get(key) or ""
    recorded = dict(leaves(header["config"])).get(key) or ""
    return given in (recorded, os.path.join(header.get("directory", ""), recorded))
