"""Calls between the tests' process and the reply's, over a socket.

It runs in a sandbox, where there is only the standard library. The tests' end trusts nothing that it receives.

Data is copied (see `_code_values`). Any other object is lent: it stays in its process, and the other process gets a
`Remote` proxy for it, whose operations are sent back as requests.
"""

import io
import operator
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any

from rljax.rewards._code_values import Exchange, exception_class

LOST = 3  # the exit status when the other end stops making sense


def _awaited(awaitable: Any) -> Any:
    import asyncio

    return asyncio.run(awaitable)


# All that the reply may do with the tests' functions and iterators. Their attributes would lead to the verdict.
_CALLBACKS: dict[str, Callable[..., Any]] = {"call": operator.call, "iter": iter, "next": next}
_ONE_OBJECT: dict[str, Callable[..., Any]] = {
    "bool": bool, "len": len, "str": str, "repr": repr, "hash": hash, "int": int, "float": float, "abs": abs,
    "neg": operator.neg, "getattr": getattr, "getitem": operator.getitem, "setitem": operator.setitem,
    "delitem": operator.delitem,
}  # fmt: skip
# Only between two of the reply's objects. One that saw the value that a test expects could claim to equal it.
_TWO_OBJECTS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "add", "sub", "mul", "truediv")}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_CALLBACKS,
    **_ONE_OBJECT,
    **_TWO_OBJECTS,
    "setattr": setattr,
    "isinstance": isinstance,
    "await": _awaited,
    "send": types.GeneratorType.send,
}


class Remote:
    """Stands for an object that stays in the other process, such as a function or an instance of the reply's class."""

    _remote_link: "Link"
    _remote_number: int

    def __init__(self, link: "Link", number: int):
        vars(self).update(_remote_link=link, _remote_number=number)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remote_link.ask("setattr", self, name, value)

    def __instancecheck__(self, instance: Any) -> bool:
        return type(instance) is Remote and self._remote_link.ask("isinstance", instance, self)

    def __await__(self) -> Generator[None, None, Any]:
        yield from ()  # makes this a generator, which never suspends
        return self._remote_link.ask("await", self)


def _forwarded(operation: str) -> Callable[..., Any]:
    """Makes the special method of `Remote` that asks the other process for this operation."""

    def method(self: Remote, /, *arguments: Any, **keywords: Any) -> Any:
        if operation in _TWO_OBJECTS and type(arguments[0]) is not Remote:
            return NotImplemented
        if operation == "getattr" and arguments[0].startswith("__array"):  # NumPy would read memory where it points.
            raise AttributeError(arguments[0])
        return self._remote_link.ask(operation, self, *arguments, **keywords)

    return method


for _operation in (*_CALLBACKS, *_ONE_OBJECT, *_TWO_OBJECTS):
    setattr(Remote, f"__{_operation}__", _forwarded(_operation))


class _DataOnly(pickle.Unpickler):
    """An unpickler that loads no class or function, so that a message cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("only data may be sent")


class Link:
    """One end of the socket.

    Args:
        fd: The socket.
        module: Where this end's classes are defined.
        reply_names: The names that the tests ask the reply for. They are the first objects that the reply's end lends.
        shared: The names of the classes that both ends define.
        is_tests: Which end this is.
    """

    def __init__(
        self, fd: int, module: types.ModuleType, reply_names: Collection[str], shared: Collection[str], is_tests: bool
    ):
        self.reader = open(fd, "rb", closefd=False)  # noqa: SIM115 (it lasts as long as the process)
        self.writer = open(fd, "wb", closefd=False)  # noqa: SIM115
        self.lock = threading.RLock()
        self.module = module
        self.reply_names = reply_names
        self.shared = shared
        self.is_tests = is_tests
        self.classes: dict[str, type] = {}  # shared ones that have been sent, which a function may have defined
        self.lent: list[object] = [] if is_tests else [getattr(module, name) for name in reply_names]
        self.lent_numbers = {id(value): number for number, value in enumerate(self.lent)}
        self.borrowed: dict[int, object] = {}  # the proxies for what the other end has lent, by its numbers
        self.on_ask: Callable[[], None] = lambda: None

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Has the other end carry out an operation, and meanwhile serves what that end asks in turn."""
        with self.lock:
            exchange = Exchange(self)
            request = exchange.pack((operation, arguments, tuple(keywords.items())))
            self.on_ask()
            try:
                self._send(("request", request))
                value, raised = exchange.unpack(*self.serve())
                error = None if raised is None else self._rebuild_exception(operation, *raised)
            except BaseException:
                os._exit(LOST)  # and not an exception, which a test might expect
        if error is not None:
            raise error
        return value

    def serve(self) -> Any:
        """Answers requests until an answer comes, and returns that."""
        while True:
            size = int.from_bytes(self.reader.read(8))
            kind, message = _DataOnly(io.BytesIO(self.reader.read(size))).load()
            if kind == "answer":
                return message
            exchange = Exchange(self)
            operation, arguments, keywords = exchange.unpack(*message)
            self._send(("answer", exchange.pack(self._perform(operation, arguments, dict(keywords)))))

    def _send(self, message: Any) -> None:
        data = pickle.dumps(message)
        self.writer.write(len(data).to_bytes(8) + data)
        self.writer.flush()

    def _perform(self, operation: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Carries out the other end's request. Returns (the result, None), or (None, what was raised, as data)."""
        try:
            if self.is_tests and (operation not in _CALLBACKS or id(arguments[0]) not in self.lent_numbers):
                raise AttributeError("a function or an iterator of the tests can only be called or iterated")
            return _OPERATIONS[operation](*arguments, **keywords), None
        except Exception as error:
            ancestors = tuple((cls.__module__, cls.__name__) for cls in type(error).__mro__)
            return None, (ancestors, error.args)

    def _rebuild_exception(self, operation: str, ancestors: Any, arguments: tuple[Any, ...]) -> Exception:
        """Makes an exception like the other end's, of the nearest of its ancestors that this end knows."""
        known = (
            exception_class(self.module.__name__ if name in self.shared else module, name) for module, name in ancestors
        )
        cls = next(filter(None, known))
        if issubclass(cls, StopIteration) and operation == "call":
            cls = RuntimeError  # It would quietly end a `map` over the test cases.
        error = cls.__new__(cls)
        error.args = arguments
        error.is_remote = True  # type: ignore[attr-defined]
        return error

    def is_by_reference(self, cls: type) -> bool:
        if cls is Remote:
            return True
        return not self.is_tests and cls.__name__ in self.reply_names and self._is_local(cls)

    def is_shared(self, cls: type) -> bool:
        if cls.__name__ not in self.shared or not self._is_local(cls):
            return False
        self.classes[cls.__name__] = cls
        return True

    def _is_local(self, cls: type) -> bool:
        return cls.__module__ in (self.module.__name__, "stub")

    def shared_class(self, name: str) -> Any:
        if name not in self.shared:
            raise KeyError(name)
        return self.classes.get(name) or getattr(self.module, name)

    def encode_reference(self, value: Any) -> tuple[Any, ...]:
        """Encodes a value as (its kind, a detail). "mine" and "yours" are as the sender sees them."""
        if type(value) is Remote:
            return "yours", value._remote_number
        is_function = callable(value) and not isinstance(value, type)
        if self.is_tests and not is_function and not isinstance(value, Iterator):
            return "pickled", pickle.dumps(value)  # the reply's end may trust the tests, though not the reverse
        if id(value) not in self.lent_numbers:
            self.lent_numbers[id(value)] = len(self.lent)
            self.lent.append(value)
        kind = "generator" if isinstance(value, types.GeneratorType) else "mine"
        return kind, self.lent_numbers[id(value)]

    def decode_reference(self, kind: str, detail: Any) -> Any:
        if kind == "yours":
            return self.lent[detail]
        if kind == "pickled" and not self.is_tests:
            return pickle.loads(detail)
        if detail not in self.borrowed:
            remote = Remote(self, detail)
            self.borrowed[detail] = self._generator(remote) if kind == "generator" else remote
        return self.borrowed[detail]

    def _generator(self, remote: Remote) -> Generator[Any, Any, None]:
        """A true generator, for a test that checks the type. `yield from` would send a request when it is collected."""
        sent = None
        while True:
            try:
                item = self.ask("next", remote) if sent is None else self.ask("send", remote, sent)
            except StopIteration:
                return
            sent = yield item


def serve_reply(fd: int, classes: list[str], stub: str, code: str, reply_names: list[str], shared: list[str]) -> None:
    """The reply's process: runs its code after the tests' `classes` and the `stub`, and then does as the tests ask."""
    module = types.ModuleType("solution")
    sys.modules["solution"] = module
    for source in classes:
        try:
            exec(source, vars(module))
        except Exception:  # It needs more of the tests. Its instances can still carry their attributes.
            continue
    exec(compile(stub, "stub.py", "exec"), vars(module))
    exec(compile(code, "solution.py", "exec"), vars(module))
    for name in shared:
        vars(module).setdefault(name, type(name, (), {"__module__": "solution"}))
    Link(fd, module, reply_names, shared, is_tests=False).serve()
