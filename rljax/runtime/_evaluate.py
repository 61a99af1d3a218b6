"""Evaluating a run's latest checkpoint."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from rljax import hosts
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
from rljax.runtime.workdir import formats
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir

_EVALUATED = ("params", "reference", "delayed", "cursor", "agent", "scales", "env_steps", "frozen", REWARD_HISTORY)


def _has_same_path(config: ConfigDict, header: dict[str, Any], key: str) -> bool:
    theirs = dict(leaves(header["config"])).get(key) or ""
    return (dict(leaves(config)).get(key) or "") in (theirs, os.path.join(header.get("directory", ""), theirs))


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
      config: the run's, perhaps with other settings under `eval` and `env`.
      workdir: the run's.
      gif: a file for a film of one of a control agent's episodes.
      record: a file for all that was played or written, as JSON Lines. Offline methods can learn from its episodes.
      overwrite: whether those two may replace files.
      swapped: keys such as "needs.judge.path", whose models are taken as they are today, and not as the run used them.
        So is any with another path than the run's.
    """
    run = Workdir(workdir)
    require(not gif or is_control(config), "Only a control agent's episodes can be saved as a GIF.")
    for file in filter(None, (gif, record)):
        at = epath.Path(os.path.expanduser(file))
        require(at.parent.is_dir() and not at.is_dir(), f"{file} must name a file in a folder that exists.")
        own = at.name in ("config.json", "metrics.jsonl", "samples.jsonl") and (at.parent / "checkpoints").exists()
        require(not own, f"{file} belongs to a run. Name another file.")
        require(overwrite or not at.exists(), f"{file} exists. Name another file, or add --overwrite.")
    header = run.header()
    config = formats.with_conventions(formats.with_kept_defaults(config, header), header)
    config = override(config, {"eval.record": True} if record and is_control(config) else {})
    if not is_control(config) and not _has_same_path(config, header, "data.eval_path"):
        # Nothing is trained here, so a file that is named for this evaluation is scored whole.
        config.data.conventions = dataclasses.replace(Conventions.of(config.data), separates=False)
    prepare_process(config)  # not with the workdir's compiled programs, which are code
    with failing_together(), advising(config):
        learner = learner_from(run, config)
        checkpoints = Checkpoints(run.path)
        step = checkpoints.latest()
        if not is_control(config) and learner.evaluates_with_others:
            noted = hosts.on_leader(lambda: checkpoints.progress(step))["needs"]
            same = {key: x for key, x in noted.items() if key not in swapped and _has_same_path(config, header, key)}
            lend_all(config, run.path, learner, same)
        like = learner.stored(learner.abstract_state())
        state = learner.restored(checkpoints.restore(step, {key: like[key] for key in _EVALUATED if key in like}))
        if gif:
            learner.film(state, gif)
        result = learner.evaluate(state, step)
    if not is_control(config) and not _has_same_path(config, header, "data.path"):
        result.metrics.pop("trained_on", None)  # these are not the rows that it was trained on
    if record and hosts.is_leader():
        epath.Path(os.path.expanduser(record)).write_text("".join(json_line(row) + "\n" for row in result.samples))
    return result.metrics | {"step": step}
