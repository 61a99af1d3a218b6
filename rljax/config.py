"""Config nodes that hold a function with its settings, and reading, changing and recording configs."""

import ast
import copy
import dataclasses
import functools
import inspect
import math
import os
import pathlib
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from rljax import redaction
from rljax.errors import UsageError, require, unknown

__all__ = ["bind", "leaves", "node", "override", "use"]

# Keys under these nodes are not known in advance: they belong to a chat template, a model family or an environment.
_OPEN_NODES = ("model.template_args", "model.scratch", "env.args")
_PACKAGE = str(pathlib.Path(__file__).parent) + os.sep


class _Node(ConfigDict):
    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, dict | ConfigDict) and not isinstance(value, _Node):
            value = node(**dict(value.items()))  # ConfigDict would sort it
        super().__setitem__(key, value)


def node(**fields: Any) -> ConfigDict:
    """A ConfigDict that keeps its order, and that of any dict put into it. The stages of a recipe depend on that."""
    result = _Node(sort_keys=False)
    for key, value in fields.items():
        result[key] = value
    return result


@dataclasses.dataclass(frozen=True)
class _Use:
    name: str


def use(name: str) -> _Use:
    """Rewires a stage's input: `bind(fn, old_logprobs=use("sampler_logprobs"))`."""
    return _Use(name)


def bind(fn: Callable[..., Any], /, **settings: Any) -> ConfigDict:
    """A config node that holds `fn` and all its keyword-only settings, defaults included."""
    parameters = inspect.signature(fn).parameters
    result = node(fn=fn)
    for name, parameter in parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            require(name not in ("fn", "inputs"), f"{function_name(fn)} may not have a setting named {name!r}.")
            value = settings.pop(name, parameter.default)
            if value is not parameter.empty:
                # A ConfigDict refuses a float in place of an int, so `beta: float = 1` must be stored as a float.
                result[name] = (
                    float(value) if type(value) is int and parameter.annotation in (float, "float") else value
                )
    for name, value in settings.items():
        if name not in parameters:
            raise unknown(f"setting of {function_name(fn)}", name, parameters)
        require(
            isinstance(value, _Use),
            f"{name!r} is an input of {function_name(fn)}, not a setting. Settings come after `*` in its signature.",
        )
    if settings:
        result.inputs = node(**{name: value.name for name, value in settings.items()})
    return result


@dataclasses.dataclass(frozen=True)
class Stage:
    """A bound function, ready to be called on named values.

    Equal stages share compiled programs. Two are equal only if they hold a function of rljax's own with the same plain
    settings: a user's function may read a global that has changed since it was last traced.
    """

    fn: Callable[..., Any] = dataclasses.field(compare=False)
    inputs: dict[str, str] = dataclasses.field(compare=False)  # parameter -> the name that supplies it
    settings: dict[str, Any] = dataclasses.field(compare=False)
    _identity: Hashable = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        ours = inspect.isfunction(self.fn) and self.fn.__code__.co_filename.startswith(_PACKAGE)
        if ours and not self.fn.__closure__ and all(map(_is_plain, self.settings.values())):
            identity: Hashable = (self.fn, repr(self.inputs), repr(self.settings))
        else:
            identity = object()
        object.__setattr__(self, "_identity", identity)

    @classmethod
    def of(cls, bound: ConfigDict | Callable[..., Any]) -> "Stage":
        if not isinstance(bound, ConfigDict):
            bound = bind(bound)
        rewired = bound.get("inputs", {})
        inputs = {}
        settings = {}
        for name, parameter in inspect.signature(bound.fn).parameters.items():
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                inputs[name] = rewired.get(name, name)
            elif parameter.kind is parameter.KEYWORD_ONLY and name in bound:
                settings[name] = bound[name]
        return cls(bound.fn, inputs, settings)

    @property
    def needs(self) -> set[str]:
        return set(self.inputs.values())

    def check(self, known: set[str]) -> None:
        for name in sorted(self.needs - known):
            raise unknown(f"input of {function_name(self.fn)}", name, known)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            arguments = [values[name] for name in self.inputs.values()]
        except KeyError:
            self.check(set(values))
            raise
        return self.fn(*arguments, **self.settings)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def function_name(fn: Any) -> str:
    """`module:qualname`, however the file was run. For one of rljax's own, the module is its top package."""
    if isinstance(fn, functools.partial):
        return function_name(fn.func)
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    module = named.__module__ or ""
    if module == "__main__":
        module = pathlib.Path(getattr(sys.modules[module], "__file__", module)).stem
    if module.startswith("rljax.experiments."):
        module = module.removeprefix("rljax.experiments.")
    elif module.startswith("rljax."):
        module = ".".join(module.split(".")[:2])
    return f"{module}:{named.__qualname__}"


def leaves(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value of a config, or of its record, with its dotted key."""
    for key, value in config.items():
        if isinstance(value, dict | ConfigDict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def record(value: Any) -> Any:
    """The config as JSON values, with its secrets hidden."""
    return redaction.in_record(_as_json(value))


def _as_json(value: Any) -> Any:
    if isinstance(value, dict | ConfigDict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return str(value) if isinstance(value, pathlib.PurePath) else function_name(value)


def override(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with dotted keys changed. Text is read as the type that the key already has.

    In a control experiment, the settings that are still at their defaults follow `env.name` to its own.
    """
    config = _copy(config)
    current = dict(leaves(config))
    changes = dict(leaves(changes))
    name = changes.get("env.name", current.get("env.name"))
    if callable(current.get("env.defaults")) and name != current["env.defaults_for"]:
        old, new = (dict(leaves(config.env.defaults(x))) for x in (current["env.defaults_for"], name))
        kept = {key for key in (*old, *new) if old.get(key) == current.get(key)}
        for key in (x for x in kept - new.keys() if x.startswith("env.args.")):
            del config[key]  # an argument of the other environment
        settable = {key for key in kept if key in current or key.startswith("env.args.")}
        changes = {key: x for key, x in new.items() if key in settable and x != old.get(key)} | changes
    for key, value in changes.items():
        path, _, last = key.rpartition(".")
        if key not in current and path not in _OPEN_NODES:
            raise unknown("config key", key, current)
        parent = functools.reduce(lambda at, name: at[name], path.split(".") if path else [], config)
        with parent.ignore_type():
            parent[last] = _parse(key, value, current.get(key)) if isinstance(value, str) else value
    return config


def _copy(config: ConfigDict) -> ConfigDict:
    # Not deepcopy: a reward function may be an object that holds a model or a connection.
    return node(**{k: _copy(v) if isinstance(v, ConfigDict) else v if callable(v) else copy.copy(v)
                   for k, v in config.items()})  # fmt: skip


def _parse(key: str, text: str, old: Any) -> Any:
    if isinstance(old, str):
        return text
    require(not callable(old), f"{key} is a function. Change it in an experiment file.")
    try:
        value = ast.literal_eval({"true": "True", "false": "False", "inf": "1e999"}.get(text.lower(), text))
    except (ValueError, SyntaxError):
        value = text
    if old is None:
        return value
    if isinstance(old, tuple | list):
        if isinstance(value, tuple | list):
            return tuple(value)
        return (value,) if isinstance(value, str) or (old and not isinstance(old[0], str)) else (text,)
    if isinstance(value, int | float) and isinstance(old, int | float):
        fits = value in (0, 1) if isinstance(old, bool) else not isinstance(value, bool)
        if fits and (isinstance(old, float) or float(value).is_integer()):
            return type(old)(value)
    kind = {bool: "True or False", int: "a whole number", float: "a number"}.get(type(old), type(old).__name__)
    raise UsageError(f"{key} must be {kind}, not {text!r}.")


def at_least(config: ConfigDict, least: float, *keys: str) -> None:
    for key in keys:
        require(config[key] >= least, f"{key} must be at least {least}, not {config[key]}.")
