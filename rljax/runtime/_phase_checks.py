"""What a run in phases checks before it trains: the phases that it has finished, and those that are still to come."""

import contextlib
import logging
import pathlib
import tempfile
from collections.abc import Mapping

from ml_collections import ConfigDict

from rljax import hosts
from rljax.config import override, record
from rljax.errors import require
from rljax.runtime import _needs, phases
from rljax.runtime.trained import acts_with_a_head, learner_from, what_it_trains
from rljax.runtime.workdir import kept, phase_list
from rljax.runtime.workdir.folder import Workdir
from rljax.runtime.workdir.phase_list import Phase

log = logging.getLogger("rljax")

_OF_THE_MODEL = ("name", "make", "scratch", "alphabet", "words", "args", "process", "shape")  # of `config.model`

Runs = Mapping[str, ConfigDict]  # the config of each phase, by name


def check_handovers(runs: Runs) -> None:
    """Refuses phases that cannot pass one model on."""
    first, *later = runs
    for earlier, name in zip(runs, later, strict=False):
        kinds = [what_it_trains(runs[each]) for each in (first, name)]
        require(kinds[0] == kinds[1], f"All phases train one model, but {first} has {kinds[0]} and {name} {kinds[1]}.")
        for key in _OF_THE_MODEL:
            ours = record(runs[name].model.get(key))
            theirs = record(runs[first].model.get(key))
            require(
                ours == theirs,
                f"All phases train one model, but model.{key} is {theirs!r} in {first} and {ours!r} in {name}.",
            )
        for key in phases.OF_THE_FIRST:
            require(not runs[name][key], f"The phase {name} starts from {earlier}, so it cannot have {key}.")
        require(
            not acts_with_a_head(record(runs[earlier].recipe)),
            f"The model of the phase {earlier} acts with a head of its own, so {name} cannot start from it.",
        )


def take_up(runs: Runs, workdir: Workdir) -> Phase:
    """Checks all the phases, records their names in the workdir, and returns the one that the run goes on with."""
    hosts.on_leader(lambda: _check_finished(runs, workdir))
    phase = phase_list.begun(workdir)[-1]
    if not phase.run.has_trained():
        first = next(iter(runs))
        phase = Phase(first, Workdir(workdir.path / first))
    _check_coming(runs, workdir, phase)
    hosts.gather(None)  # so that every process has read the old list
    hosts.on_leader(lambda: phase_list.write(workdir, list(runs)))
    return phase


def _check_finished(runs: Runs, workdir: Workdir) -> None:
    """Refuses a workdir that holds something else, and any change to a phase that another has gone on from."""
    if not phase_list.names(workdir):
        require(
            not (workdir.path / "config.json").exists(),
            f"{workdir.path} holds a run without phases. Choose a new workdir; to start it from this run's weights, "
            f"add --config.init_from={workdir.path}.",
        )
        workdir.check_unused()
        for name in runs:
            require(
                not (workdir.path / name / "config.json").exists(),
                f"{workdir.path / name} holds another run, in the place of the phase {name}. Choose a new workdir.",
            )
        return
    begun = phase_list.begun(workdir)
    if not begun[-1].run.has_trained():
        return
    names = [phase.name for phase in begun]
    require(
        names == list(runs)[: len(names)],
        f"{workdir.path} has trained the phases {', '.join(names)}, and this config has {', '.join(runs)}. "
        "Phases may only be added at the end. Choose a new workdir.",
    )
    for phase in begun[:-1]:
        config = runs[phase.name]
        with phases.naming(phase.name):
            phase.run.check_same_config(config)
        saved = phase.run.header()["config"]
        key = "epochs" if config.epochs else "steps"
        require(
            saved[key] == config[key],
            f"The phase {phase.name} has ended with {key}={saved[key]}, and {names[-1]} has gone on from there, so it "
            f"cannot have {key}={config[key]}. To make the run longer, set phases.{list(runs)[-1]}.steps.",
        )


def _check_coming(runs: Runs, workdir: Workdir, present: Phase) -> None:
    """Makes the learner of each phase that has not begun, which checks its config and its data. It loads no weights."""
    names = list(runs)
    coming = names[names.index(present.name) :]
    assets = None
    template = ""
    if present.run.has_trained():
        assets = present.run.assets
        template = runs[coming.pop(0)].model.get("chat_template", "")
    with tempfile.TemporaryDirectory(prefix="rljax-") as folder:
        for name in coming:
            log.info(f"Checking the phase {name}")
            config = runs[name]
            if template and config.model.chat_template == template:  # the earlier phase's tokenizer has it
                config = override(config, {"model.chat_template": ""})
            with phases.naming(name):
                source = config.branch_from or config.init_from
                learner = (
                    learner_from(kept.find(source).run, config) if source else config.recipe.learner(config, assets)
                )
                with contextlib.closing(learner):
                    _needs.check_paths(config, workdir.path, learner)
                    assets = pathlib.Path(folder, name)
                    assets.mkdir()
                    learner.save_assets(assets)
            template = runs[name].model.get("chat_template", "")
