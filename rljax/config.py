"""Config nodes that hold a function with its settings, and reading, changing and recording configs."""

import ast
import copy
import dataclasses
import functools
import inspect
import math
import os
import pathlib
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from rljax import redaction
from rljax.errors import UsageError, require, unknown

__all__ = ["Stage", "at_least", "bind", "leaves", "node", "override", "use"]

# Keys under these nodes are not known in advance: they belong to a chat template, a kind of model or an environment.
_ENV_ARGS = ("env.args.", "eval.args.")
_OPEN_NODES = ("model.template_args", "env.args", "eval.args", "model.args")
_OPEN_IN_DEPTH = ("model.scratch.", "model.image_args.")  # the same, with sections such as vision_config
_SHARES = "data.shares."  # what follows is the name of a data set, which may have dots in it
_SETS_OF_A_REWARD = re.compile(r"(rewards\.[^.]+)\.sets")  # any reward may get this key
_PATHS = ("data.path", "data.eval_path")  # several are kept as one text, with commas
_PACKAGE = str(pathlib.Path(__file__).parent) + os.sep


class _Node(ConfigDict):
    """The ConfigDict that `node` makes. Each dict that is put into it becomes one too."""

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, dict | ConfigDict) and not isinstance(value, _Node):
            fields = value
            value = _Node(sort_keys=False, allow_dotted_keys=key == "shares")  # ConfigDict would sort it
            for name, item in fields.items():
                value[name] = item
        super().__setitem__(key, value)


def node(**fields: Any) -> ConfigDict:
    """Makes a ConfigDict that keeps its order, and that of any dict put into it. A recipe's stages run in order."""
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
    """Makes a config node that holds `fn` and all its keyword-only settings, defaults included.

    The settings can then be changed like any other key. The other parameters are inputs, which are supplied by name
    when the function is called; give one `use(name)` to have it supplied under another name.
    """
    parameters = inspect.signature(fn).parameters
    result = node(fn=fn)
    for name, parameter in parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        require(name not in ("fn", "inputs"), f"{function_name(fn)} may not have a setting named {name!r}.")
        value = settings.pop(name, parameter.default)
        # A ConfigDict refuses a float in place of an int, so `beta: float = 1` must be stored as a float.
        if type(value) is int and parameter.annotation in (float, "float"):
            value = float(value)
        if value is not parameter.empty:
            result[name] = value

    # What is left of `settings` can only rewire inputs.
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
        if _is_shipped(self.fn) and all(map(_is_plain, self.settings.values())):
            identity: Hashable = (self.fn, repr(self.inputs), repr(self.settings))
        else:
            identity = object()
        object.__setattr__(self, "_identity", identity)

    @classmethod
    def of(cls, bound: ConfigDict | Callable[..., Any]) -> "Stage":
        """Makes the stage of a node from `bind`, or of a bare function with its default settings."""
        if not isinstance(bound, ConfigDict):
            bound = bind(bound)
        rewired = bound.get("inputs", {})
        inputs = {}
        settings = {}
        for name, parameter in inspect.signature(bound.fn).parameters.items():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                inputs[name] = rewired.get(name, name)
            elif parameter.kind is parameter.KEYWORD_ONLY and name in bound:
                settings[name] = bound[name]
        return cls(bound.fn, inputs, settings)

    @property
    def needs(self) -> set[str]:
        """The names of the values that it is called with."""
        return set(self.inputs.values())

    def check(self, known: set[str]) -> None:
        """Refuses a stage that needs a value whose name is not `known`."""
        missing = self.needs - known
        if missing:
            raise unknown(f"input of {function_name(self.fn)}", min(missing), known)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            arguments = [values[name] for name in self.inputs.values()]
        except KeyError:
            self.check(set(values))
            raise
        return self.fn(*arguments, **self.settings)

    def call_on(self, **arguments: object) -> Any:
        """Calls it with `arguments` by position, and its settings. The names are only for the error."""
        try:
            inspect.signature(self.fn).bind(*arguments.values(), **self.settings)
        except TypeError as error:
            raise UsageError(
                f"{function_name(self.fn)} must be a function of ({', '.join(arguments)}), but is not: {error}."
            ) from error
        return self.fn(*arguments.values(), **self.settings)


def _is_shipped(fn: Callable[..., object]) -> bool:
    """Whether it is a function of rljax's own, under none but rljax's decorators, that holds nothing of a user's."""
    inner = inspect.unwrap(fn)
    in_package = [inspect.isfunction(each) and each.__code__.co_filename.startswith(_PACKAGE) for each in (fn, inner)]
    return all(in_package) and not inner.__closure__


def _is_plain(value: object) -> bool:
    """Whether a value's `repr` says all that there is to it."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def function_name(fn: Any) -> str:
    """Returns the `module:qualname` under which a function is recorded, whether its file was run or imported.

    For one of rljax's own, the module is its package, such as "rljax.losses", so that it may move between files.
    """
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
    """Yields each dotted key of a config, or of its record, with its value."""
    for key, value in config.items():
        if isinstance(value, dict | ConfigDict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def record(value: Any) -> Any:
    """Returns a config as JSON values, as a workdir stores it: with functions by name, and secrets hidden."""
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
    if isinstance(value, pathlib.PurePath):
        return str(value)
    return function_name(value)


def override(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with dotted keys changed. Text is read as the type that the key already has.

    When `env.name` changes in a control experiment, each setting that is still at the old environment's default takes
    the new environment's. A run's length is `steps` or `epochs`, so setting the first clears the second.
    """
    config = _copy(config)
    current = dict(leaves(config))
    changes = dict(leaves(changes))
    if callable(current.get("env.defaults")):
        env_name = changes.get("env.name", current["env.name"])
        if env_name != current.get("env.defaults_for", env_name):
            changes = _switch_environment(config, env_name) | changes
    for key, value in changes.items():
        path, _, last = key.rpartition(".")
        reward = _SETS_OF_A_REWARD.fullmatch(key)
        if key.startswith(_SHARES) and "shares" in config.get("data", ()):
            path = _SHARES.rstrip(".")
            last = key.removeprefix(_SHARES)
            value = _literal(value) if isinstance(value, str) else value
        elif reward and f"{reward[1]}.fn" in current:
            value = listed(value)
        elif key in _PATHS and key in current and _is_list(value):
            value = ",".join(listed(value))
        elif key not in current and key.startswith(_OPEN_IN_DEPTH):
            _add_sections(config, path)
            value = _parse(key, value, None) if isinstance(value, str) else value
        elif key not in current and path not in _OPEN_NODES:
            raise unknown("config key", key, current)
        elif isinstance(value, str):
            value = _parse(key, value, current.get(key))
        elif key == "epochs" and type(value) is int and isinstance(current[key], float):
            value = float(value)  # or a flag could not make it a fraction later
        parent = config[path] if path else config
        with parent.ignore_type():
            parent[last] = value
    if "steps" in changes and "epochs" in current:
        require(
            "epochs" not in changes or not config.epochs, "Give a run's length as `steps` or as `epochs`, not both."
        )
        config.epochs = 0.0
    return config


def _add_sections(config: ConfigDict, path: str) -> None:
    """Makes any nodes along a dotted path that the config lacks."""
    for name in path.split("."):
        if name not in config:
            config[name] = _Node(sort_keys=False)
        config = config[name]
        require(isinstance(config, ConfigDict), f"{path} cannot have keys, since {name} is set to {config!r}.")


def listed(value: object) -> tuple[str, ...]:
    """Reads names or paths that are given as a list, as a list's text, or as one text with commas."""
    if isinstance(value, str):
        value = _literal(value) if _is_list(value) else value.split(",")
    items = value if isinstance(value, tuple | list) else [value]
    return tuple(str(item).strip() for item in items if str(item).strip())


def _is_list(value: object) -> bool:
    """Whether it is a list, or the text of one."""
    if isinstance(value, str) and value.startswith(("(", "[")):
        value = _literal(value)
    return isinstance(value, tuple | list)


def _switch_environment(config: ConfigDict, env_name: str) -> dict[str, Any]:
    """Returns the changes that bring in another environment's defaults. Deletes the old one's arguments in place."""
    current = dict(leaves(config))
    old_defaults = dict(leaves(config.env.defaults(config.env.defaults_for)))
    new_defaults = dict(leaves(config.env.defaults(env_name)))
    untouched = {key for key in old_defaults | new_defaults if old_defaults.get(key) == current.get(key)}
    for key in untouched - new_defaults.keys():
        if key.startswith(_ENV_ARGS):
            del config[key]
    settable = {key for key in untouched if key in current or key.startswith(_ENV_ARGS)}
    return {key: value for key, value in new_defaults.items() if key in settable and value != old_defaults.get(key)}


def _copy(config: ConfigDict) -> ConfigDict:
    """Copies a config, but not its callables: a reward function may be an object that holds a model or a connection."""
    result = _Node(sort_keys=False, allow_dotted_keys=config.allow_dotted_keys)
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            result[key] = _copy(value)
        elif callable(value):
            result[key] = value
        else:
            result[key] = copy.copy(value)
    return result


def _parse(key: str, text: str, old: object) -> object:
    """Reads the text of a flag as a value of the same type as the key's `old` one."""
    if isinstance(old, str):
        return text
    require(not callable(old), f"{key} is a function. Change it in an experiment file.")
    value = _literal(text)
    if old is None:
        return value
    if isinstance(old, tuple | list):
        if isinstance(value, tuple | list):
            return tuple(value)
        # A lone item. Where the items may be text, one that looks like a number stays text.
        holds_text = not old or isinstance(old[0], str)
        if holds_text and not isinstance(value, str):
            return (text,)
        return (value,)
    if isinstance(old, bool):
        require(isinstance(value, int | float) and value in (0, 1), f"{key} must be True or False, not {text!r}.")
        return bool(value)
    is_number = type(value) in (int, float)
    if isinstance(old, int):
        require(is_number and float(value).is_integer(), f"{key} must be a whole number, not {text!r}.")
        return int(value)
    if isinstance(old, float):
        require(is_number, f"{key} must be a number, not {text!r}.")
        return float(value)
    raise UsageError(f"{key} must be {type(old).__name__}, not {text!r}.")


def _literal(text: str) -> Any:
    """Returns the Python literal that `text` spells, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "inf": "1e999"}.get(text.lower(), text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def at_least(config: ConfigDict, least: float, *keys: str) -> None:
    """Refuses a config in which any of these dotted keys is below `least`."""
    for key in keys:
        require(config[key] >= least, f"{key} must be at least {least}, not {config[key]}.")
