"""A workdir's config.json, read as resuming, `rljax eval` and `load_agent` read it.

The seeds are the workdirs in tests/stored, and today's records of some experiments. No workdir is trusted, so one may
name only the functions of a shipped experiment. Those are looked up, and never called.
"""

import functools
import json
import pathlib
import tempfile

from hypothesis import strategies as st
from ml_collections import ConfigDict

from fuzzing import mutations
from fuzzing.harness import Case
from rljax import UsageError, experiment_files
from rljax.config import leaves, record
from rljax.runtime import phases, saved_config
from rljax.runtime.trained import is_control
from rljax.runtime.workdir import formats
from rljax.runtime.workdir.folder import Workdir, config_changes

_STORED = pathlib.Path(__file__).parents[3] / "tests/stored/format_1"
_OF_FORMAT_1 = ("text", "lora", "second_model", "episodes", "control", "sac")
_OF_TODAY = (("toy", "grpo"), ("control", "ppo"), ("digits", ""))
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def _default(experiment: str, variant: str) -> ConfigDict:
    return phases.run_named(experiment_files.load(experiment)(variant))


@functools.cache
def _headers() -> list[formats.Header]:
    headers = [json.loads((_STORED / name / "config.json").read_bytes()) for name in _OF_FORMAT_1]
    for experiment, variant in _OF_TODAY:
        versions = {"format": formats.FORMAT, "first_format": formats.FORMAT}
        origin = {"experiment": experiment, "variant": variant, "overrides": {}}
        headers.append(headers[0] | versions | origin | {"config": record(_default(experiment, variant))})
    for header in headers:  # so that importing what they name is not counted against an input
        formats.header_of(header)
        _default(header["experiment"], header["variant"])
    return headers


@st.composite
def cases(draw: st.DrawFn) -> Case:
    """A header with a mutated value anywhere, a mutated section, or mutated text."""
    headers = _headers()
    seed = mutations.pick(draw, range(len(headers)))
    header = headers[seed]
    how = mutations.pick(draw, ["anywhere", "anywhere", "section", "section", "top", "text"])
    if how == "text":
        return {"text": mutations.text(draw, json.dumps(header), edits=1), "seed": seed}
    if how == "anywhere":
        mutated = mutations.value(draw, header, headers)
    elif how == "section":
        key = mutations.pick(draw, list(header["config"]))
        section = mutations.value(draw, header["config"][key], [other["config"].get(key) for other in headers])
        mutated = header | {"config": header["config"] | {key: section}}
    else:
        top = mutations.value(draw, header | {"config": None, "environment": {}, "phase": ""})
        mutated = top | {"config": top.get("config") or header["config"]} if isinstance(top, dict) else top
    return {"text": mutations.as_json(mutated), "seed": seed}


def check(text: str, seed: int) -> bool:
    """Each reader returns, or raises UsageError. The input counts as refused unless its config is rebuilt."""
    text = text.replace("*", "").replace("://", "")  # no path may search this machine's folders, or name a host
    (pathlib.Path(_FOLDER.name) / "config.json").write_text(text, encoding="utf-8")
    original = _headers()[seed]
    default = _default(original["experiment"], original["variant"])
    is_unchanged = text == json.dumps(original)  # as values, True would equal 1
    workdir = Workdir(_FOLDER.name)
    try:
        header = workdir.header()
    except UsageError as error:
        assert _FOLDER.name in str(error), f"a refusal does not name the workdir: {error}"
        return False
    formats.must_have_saved(header, logged_step=1)

    readers = [functools.partial(workdir.check_same_config, default)]
    if is_control(header["config"]):
        readers.append(functools.partial(saved_config.for_acting, _FOLDER.name, trusted=False, with_env=True))
    for read in readers:
        try:
            read()
        except UsageError as error:
            assert str(error)

    try:
        config = saved_config.revived(_FOLDER.name, trusted=False)
        rebuilt = dict(leaves(record(config)))
        saved_config.for_this_machine(config)
    except UsageError as error:
        assert not is_unchanged, f"an unchanged header is refused: {error}"
        return False
    for key, value in leaves(config):
        assert not callable(value) or _is_shipped(value), f"{key} is {value}, which is not rljax's"
    if is_unchanged:
        changes = config_changes(dict(leaves(header["config"])), rebuilt, lambda key: False)
        assert not changes, f"an unchanged config is rebuilt as another: {changes}"
    return True


def _is_shipped(function: object) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return function.__module__.startswith("rljax.")
