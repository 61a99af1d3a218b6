"""Copies values between the tests' process and the reply's, as data in which no code can hide.

It runs in a sandbox, where there is only the standard library. A value is encoded as itself if it is an atom, and
otherwise as a tuple that starts with its kind.
"""

import builtins
import collections
import marshal
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

_ATOMS = {type(None), bool, int, float, str, bytes}
_TYPES = ("bool", "bytes", "complex", "dict", "float", "frozenset", "int", "list", "set", "str", "tuple")
# Subclasses come before their bases.
_CONTAINERS: dict[str, Any] = {
    "list": list,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
    "dict": dict,
    "set": set,
    "deque": collections.deque,
    "bytearray": bytearray,
}
# Classes whose instances are made again from these arguments. An instance of a subclass loses its own methods.
_CONSTRUCTOR_ARGUMENTS: dict[str, Callable[[Any], Iterable[Any]]] = {
    "builtins.int": lambda value: [int(value)],
    "builtins.float": lambda value: [float(value)],
    "builtins.str": lambda value: [str.__str__(value)],
    "builtins.bytes": lambda value: [bytes(value)],
    "builtins.complex": lambda value: [float(value.real), float(value.imag)],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.slice": lambda value: [value.start, value.stop, value.step],
    "array.array": lambda value: [value.typecode, tuple(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "decimal.Decimal": lambda value: [str(value)],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    "datetime.date": lambda value: [value.year, value.month, value.day],
    "datetime.time": lambda value: [value.hour, value.minute, value.second, value.microsecond, value.tzinfo],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
}


class Side(Protocol):
    """What differs between the two processes."""

    def is_by_reference(self, cls: type) -> bool:
        """Whether the tests ask the reply for this class, so that its instances must stay where they are."""

    def is_shared(self, cls: type) -> bool:
        """Whether both processes define this class."""

    def shared_class(self, name: str) -> type:
        """Returns this process's version of a class that both define."""

    def encode_reference(self, value: object) -> tuple[str, object]:
        """Encodes a value that cannot be copied."""

    def decode_reference(self, kind: str, detail: object) -> object:
        """Decodes what the other process's `encode_reference` gave."""


class Exchange:
    """The mutable objects of one request and its answer, by number.

    The answer carries the new contents of those that the request brought, so a change to an argument is seen by the
    caller. Numbers also keep cycles whole, and let a long linked list pass without recursion.
    """

    def __init__(self, side: Side):
        self.side = side
        self.objects: list[Any] = []
        self.kinds: list[str] = []
        self.numbers: dict[int, int] = {}  # by `id`
        self.received: dict[int, bytes] = {}  # what each held on arrival

    def pack(self, value: Any) -> tuple[Any, ...]:
        """Encodes a value as (the kinds of the new objects, the contents of new or changed ones, the value itself)."""
        known = len(self.objects)
        root = self._encode(value)
        changed = {}
        for number, item in enumerate(self.objects):  # which grows as more are found
            contents = self._contents(item, self.kinds[number])
            if number not in self.received or self.received[number] != _snapshot(contents):
                changed[number] = contents
        return self.kinds[known:], changed, root

    def unpack(self, new_kinds: list[str], changed: dict[int, Any], root: Any) -> Any:
        """Decodes what the other process's `pack` gave. Objects that this process already has are changed in place."""
        is_request = not self.objects
        for kind in new_kinds:
            empty = _CONTAINERS[kind]() if kind in _CONTAINERS else object.__new__(self.side.shared_class(kind))
            self._number(empty, kind)
        # Instances come first, and inner ones before outer, since a set or a dict may hash them by their attributes.
        for number in sorted(changed, key=lambda number: (self.kinds[number] in _CONTAINERS, -number)):
            self._fill(self.objects[number], self.kinds[number], *changed[number])
            if is_request:
                self.received[number] = _snapshot(changed[number])
        return self._decode(root)

    def _number(self, value: Any, kind: str) -> int:
        """Returns an object's number in this exchange, and gives it one if it is new."""
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
            self.kinds.append(kind)
        return self.numbers[id(value)]

    def _encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in _ATOMS:
            return value
        if cls is tuple:
            return "tuple", self._encode_all(value)
        if self.side.is_by_reference(cls):
            return self.side.encode_reference(value)
        for kind, container in _CONTAINERS.items():
            if issubclass(cls, container):
                return "object", self._number(value, kind)
        if issubclass(cls, type):
            if value.__module__ == "builtins" and value.__name__ in _TYPES:
                return "type", value.__name__
            return ("class", value.__name__) if self.side.is_shared(value) else self.side.encode_reference(value)
        if issubclass(cls, tuple):
            if hasattr(cls, "_fields"):
                return "namedtuple", cls.__name__, list(cls._fields), self._encode_all(value)
            return "tuple", self._encode_all(value)
        if issubclass(cls, frozenset):
            return "frozenset", self._encode_all(value)
        if cls.__name__ in ("dict_keys", "odict_keys", "dict_items", "odict_items"):
            return cls.__name__.removeprefix("o"), self._encode_all(value)
        if cls.__module__ == "numpy" and hasattr(value, "tolist"):
            return "numpy", self._encode(value.tolist()), str(value.dtype)
        if self.side.is_shared(cls) and hasattr(cls, "__members__"):
            return "enum", cls.__name__, self._encode(value.value)
        for base in cls.__mro__:
            name = f"{base.__module__}.{base.__name__}"
            if name in _CONSTRUCTOR_ARGUMENTS:
                return "value", name, self._encode_all(_CONSTRUCTOR_ARGUMENTS[name](value))
        if self.side.is_shared(cls) and not issubclass(cls, BaseException):
            return "object", self._number(value, cls.__name__)
        return self.side.encode_reference(value)

    def _decode(self, code: Any) -> Any:
        if type(code) in _ATOMS:
            return code
        match code:
            case "object", number:
                return self.objects[number]
            case "tuple", items:
                return tuple(self._decode_all(items))
            case "frozenset", items:
                return frozenset(self._decode_all(items))
            case "dict_keys", items:
                return dict.fromkeys(self._decode_all(items)).keys()
            case "dict_items", items:
                return dict(self._decode_all(items)).items()
            case "namedtuple", name, fields, items:
                return collections.namedtuple(name, fields, rename=True)(*self._decode_all(items))
            case "type", name if name in _TYPES:
                return getattr(builtins, name)
            case "class", name:
                return self.side.shared_class(name)
            case "enum", name, value:
                return self.side.shared_class(name)(self._decode(value))
            case "value", name, arguments if name in _CONSTRUCTOR_ARGUMENTS:
                module, _, cls = name.partition(".")
                return getattr(__import__(module), cls)(*self._decode_all(arguments))
            case "numpy", items, dtype:
                return __import__("numpy").array(self._decode(items), dtype)[()]
        return self.side.decode_reference(*code)

    def _encode_all(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        return values if set(map(type, values)) <= _ATOMS else [self._encode(value) for value in values]

    def _decode_all(self, codes: list[Any]) -> list[Any]:
        return codes if set(map(type, codes)) <= _ATOMS else [self._decode(code) for code in codes]

    def _contents(self, value: Any, kind: str) -> tuple[list[Any], list[Any], Any]:
        """Encodes a mutable object as (its keys if it has any, its items, whatever else it takes to make it)."""
        if kind not in _CONTAINERS:
            value = _attributes(value)
        if isinstance(value, dict):
            factory = self._encode(value.default_factory) if isinstance(value, collections.defaultdict) else None
            return self._encode_all(value), self._encode_all(value.values()), factory
        return [], self._encode_all(value), value.maxlen if kind == "deque" else None

    def _fill(self, target: Any, kind: str, keys: list[Any], items: list[Any], extra: Any) -> None:
        """Replaces what an object holds with what `_contents` encoded."""
        keys = self._decode_all(keys)
        items = self._decode_all(items)
        if kind not in _CONTAINERS:
            _set_attributes(target, dict(zip(keys, items, strict=True)))
            return
        target.clear()
        if isinstance(target, dict):
            for key, item in zip(keys, items, strict=True):
                target[key] = item
            if isinstance(target, collections.defaultdict):
                target.default_factory = self._decode(extra)
        elif kind == "deque":
            collections.deque.__init__(target, items, extra)
        elif kind == "set":
            target.update(items)
        else:
            target.extend(items)


def exception_class(module: str, name: str) -> type[Exception] | None:
    """The exception of that name in a module that is already loaded, unless a test runner would take it for a skip."""
    if module.partition(".")[0] in ("unittest", "_pytest"):
        return None
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def _snapshot(contents: Any) -> bytes:
    return marshal.dumps(contents, 2)  # Equal contents give equal bytes, and 1 differs from 1.0.


def _attributes(instance: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dict or {}) | (in_slots or {})


def _set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    for name in _attributes(instance).keys() - attributes.keys():
        object.__delattr__(instance, name)
    for name, value in attributes.items():
        # The other process may not replace a method, such as one with which the tests compare.
        if not name.startswith("__") and not callable(getattr(type(instance), name, None)):
            object.__setattr__(instance, name, value)
