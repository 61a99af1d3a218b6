"""What a run in phases checks before it trains: the phases that it has finished, and those that are still to come."""

import contextlib
import logging
import pathlib
import tempfile
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from rljax import hosts
from rljax.config import override, record
from rljax.data import loading, trained_before
from rljax.errors import require
from rljax.learners import TextLearner
from rljax.learners.learner import START
from rljax.learners.sources import Replayed, Written
from rljax.learners.sources.source import TextSource
from rljax.runtime import _needs, phases
from rljax.runtime._phase_overlap import Overlap
from rljax.runtime.trained import acts_with_a_head, learner_from, what_it_trains
from rljax.runtime.workdir import kept, phase_list
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir
from rljax.runtime.workdir.phase_list import Phase

log = logging.getLogger("rljax")

_OF_THE_MODEL = ("name", "make", "scratch", "alphabet", "words", "args", "process", "shape")  # of `config.model`

Runs = Mapping[str, ConfigDict]  # the config of each phase, by name


def check_handovers(runs: Runs) -> None:
    """Refuses phases that cannot pass one model on."""
    names = list(runs)
    for index, name in enumerate(names):
        with phases.naming(name):
            _check_needed(runs[name], names[:index])
    first, *later = names
    for name in later:
        kinds = [what_it_trains(runs[each]) for each in (first, name)]
        require(kinds[0] == kinds[1], f"All phases train one model, but {first} has {kinds[0]} and {name} {kinds[1]}.")
        for key in _OF_THE_MODEL:
            ours = record(runs[name].model.get(key))
            theirs = record(runs[first].model.get(key))
            require(
                ours == theirs,
                f"All phases train one model, but model.{key} is {theirs!r} in {first} and {ours!r} in {name}.",
            )
        earlier = phases.start_phase(runs[name])
        if not earlier:
            require(
                not runs[first].branch_from and not runs[name].branch_from,
                f"The phase {name} starts from no earlier one, so this run cannot have branch_from. Use init_from.",
            )
            require(
                START not in runs[first].needs or START in runs[name].needs or runs[name].init_from,
                f"The phase {name} starts where {first} does, but only {first} has needs.start. Use init_from.",
            )
            continue
        require(
            runs[name].recipe.scorer or not runs[earlier].recipe.scorer,
            f"The phase {earlier} trains a reward model, so the language model of {name} cannot start from it.",
        )
        for key in phases.OF_THE_FIRST:
            require(not runs[name][key], f"The phase {name} starts from {earlier}, so it cannot have {key}.")
        require(
            not acts_with_a_head(record(runs[earlier].recipe)),
            f"The model of the phase {earlier} acts with a head of its own, so {name} cannot start from it.",
        )


def _check_needed(config: ConfigDict, earlier: Sequence[str]) -> None:
    for key, needed in _needs.phases_needed(config).items():
        require(
            needed in earlier,
            f"{key} is the model of a phase named {needed!r}, but no earlier phase has that name. "
            f"The earlier ones: {', '.join(earlier) or 'none'}.",
        )


def take_up(runs: Runs, workdir: Workdir) -> Phase:
    """Checks all the phases, records their names in the workdir, and returns the one that the run goes on with.

    It gives each of `runs` that has not begun the marks of the held-out prompts that an earlier phase trains on.
    """
    hosts.on_leader(lambda: _check_finished(runs, workdir))
    phase = phase_list.begun(workdir)[-1]
    if not phase.run.has_trained():
        first = next(iter(runs))
        phase = Phase(first, Workdir(workdir.path / first))
    elif phase.name != list(runs)[-1] and _has_ended(phase, runs[phase.name]):
        # There is no need to read its data and to load its weights and its judges, only to close it again.
        settings = runs[phase.name].checkpoint
        Checkpoints(phase.run.path).finish_saving(settings.keep, settings.best)
        name = list(runs)[list(runs).index(phase.name) + 1]
        phase = Phase(name, Workdir(workdir.path / name), phase.steps_before + phase.run.header()["config"]["steps"])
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


def _has_ended(phase: Phase, config: ConfigDict) -> bool:
    """Whether a phase has taken, logged and saved all its steps. If its config has changed, that is refused."""
    saved = phase.run.header()["config"]
    key = "epochs" if config.epochs else "steps"
    if saved[key] != config[key] or not hosts.on_leader(phase.run.has_finished):
        return False
    with phases.naming(phase.name):
        hosts.on_leader(lambda: phase.run.check_same_config(config))
    checkpoints = Checkpoints(phase.run.path)
    if checkpoints.latest() != saved["steps"]:  # the last one is damaged
        return False
    return hosts.on_leader(lambda: checkpoints.progress(saved["steps"])["unlogged"] is None)


def _check_coming(runs: Runs, workdir: Workdir, present: Phase) -> None:
    """Makes the learner of each phase that has not begun, which checks its config and its data. It loads no weights."""
    names = list(runs)
    begun = names.index(present.name) + present.run.has_trained()
    assets: dict[str, pathlib.Path] = {}
    overlap = Overlap(workdir, names[:begun])
    with tempfile.TemporaryDirectory(prefix="rljax-") as folder:
        for name in names[begun:]:
            log.info(f"Checking the phase {name}")
            config = runs[name]
            earlier = phases.start_phase(config)
            if earlier and earlier not in assets:
                assets[earlier] = Workdir(workdir.path / earlier).assets
            template = earlier and runs[earlier].model.get("chat_template")
            if template and config.model.chat_template == template:  # the earlier phase's tokenizer has it
                config = override(config, {"model.chat_template": ""})
            with phases.naming(name):
                source = config.branch_from or config.init_from
                if source:
                    learner = learner_from(kept.find(source).run, config)
                else:
                    learner = config.recipe.learner(config, assets[earlier] if earlier else None)
                with contextlib.closing(learner):
                    _needs.check_paths(config, workdir.path, learner)
                    assets[name] = pathlib.Path(folder, name)
                    assets[name].mkdir()
                    learner.save_assets(assets[name])
                    if isinstance(learner, TextLearner) and not isinstance(learner.source, Replayed):
                        _keep_apart(name, runs[name], learner.source, overlap)
    hosts.on_leader(overlap.save)


def _keep_apart(name: str, config: ConfigDict, source: TextSource, overlap: Overlap) -> None:
    """Marks in a phase's config the held-out prompts that it must leave out. Its workdir then records them."""
    if config.env.make:  # a prompt does not identify an environment's task
        return
    held_out = list(source.held_out.rows)
    if isinstance(source, Written) and source.prompts:  # on which it is scored by its samples
        held_out += source.prompts.rows
    train = list(source.tasks.rows)
    if config.data.get("recast"):  # a judge's questions quote the prompts of the rows that they were made from
        train += loading.before_recasting(config.data, source.encoder.takes_chats).train
    seen = overlap.add(name, train, held_out)
    if seen:
        config.data[trained_before.KEY] = seen
