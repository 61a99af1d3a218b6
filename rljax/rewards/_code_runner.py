"""The tests' process: runs every test that a row has against the reply's process, and exits with the verdict.

It runs in a sandbox, where there is only the standard library.
"""

import os
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from rljax.rewards._code_link import Link

# Exit statuses. Those of the tests' own exits, 0 among them, must not be taken for a pass.
PASSED = 42
FAILED = 1
BROKEN = 4  # whatever the reply is, and the report says why
CALLED = "[called]"  # in the report, once the tests have reached the reply's code


class _Report:
    """What this process prints. The tests' own output is dropped, so that no amount of it fails them."""

    def __init__(self) -> None:
        self.fd = os.dup(1)
        self.called = False
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)

    def note_call(self) -> None:
        if not self.called:
            self.called = True
            os.write(self.fd, CALLED.encode())

    def broken(self, why: str) -> NoReturn:
        os.write(self.fd, why[:500].encode(errors="replace"))
        os._exit(BROKEN)

    def failed(self, error: BaseException) -> NoReturn:
        lacks_something = isinstance(error, NameError | ImportError) and not hasattr(error, "is_remote")
        if lacks_something or not self.called:
            self.broken(f"they raise {error!r} by themselves")
        os._exit(FAILED)


class _Unittest:
    """Sees that every `TestCase` is run and that no failure is overlooked, wherever and however the tests run them."""

    def __init__(self, report: _Report):
        import unittest

        self.unittest = unittest
        self.waiting: list[type] = []
        prepare = vars(unittest.TestCase)["__init_subclass__"].__func__
        run = unittest.TestCase.run

        def defined(cls: type) -> None:
            prepare(cls)
            if cls.__module__ == "__main__":
                self.waiting.append(cls)

        def running(case: Any, result: Any = None) -> Any:
            if type(case) in self.waiting:
                self.waiting.remove(type(case))
            return run(case, result)

        def failing(result: Any, test: Any, error: Any) -> None:
            report.failed(error[1])

        def subtest_ended(result: Any, test: Any, subtest: Any, error: Any) -> None:
            if error is not None:
                report.failed(error[1])

        _patch(unittest.TestCase, __init_subclass__=classmethod(defined), run=running)
        _patch(unittest.TestResult, addError=failing, addFailure=failing, addSubTest=subtest_ended)
        _patch(unittest, main=lambda *_, **__: types.SimpleNamespace(result=self.run_the_rest()))

    def run_the_rest(self) -> Any:
        result = self.unittest.TestResult()
        while self.waiting:
            self.unittest.defaultTestLoader.loadTestsFromTestCase(self.waiting.pop(0)).run(result)
        return result


def _patch(target: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def run_tests(
    fd: int,
    stub: str,
    source: str,
    own: list[str],
    shared: list[str],
    supplied: str,
    functions: list[tuple[str, bool, bool]],
    test_classes: list[str],
) -> NoReturn:
    """The arguments after `fd`, which is the socket, are the fields of a `_code_tests.Tests`."""
    report = _Report()
    module = sys.modules["__main__"] = sys.modules["stub"] = types.ModuleType("stub")
    names = vars(module)
    link = Link(fd, module, own, shared, is_tests=True)
    link.on_ask = report.note_call
    theirs = {name: link.referred("mine", number) for number, name in enumerate(own)}
    candidate = theirs[own[0]]
    try:
        cases = _Unittest(report) if "unittest" in stub + source + supplied else None
        exec(compile(stub, "stub.py", "exec"), names)
        exec(supplied, names)
        names |= {"candidate": candidate} | theirs
        names["__name__"] = "__main__"  # Asserts may stand under a test of that.
        _completed(lambda: exec(compile(source, "tests.py", "exec"), names), report)
        for name, takes_candidate, must_return in functions:
            result = _completed(names[name], report, *([candidate] if takes_candidate else []))
            if name == "check" and result is not None and not _is_boolean(result):
                report.broken(f"check returned a {type(result).__name__}, and must return True, False or nothing")
            _require_passed(result, must_return)
        for name in test_classes:
            if not hasattr(names[name], "assertEqual"):
                _run_class(names[name], report)
        if cases:
            cases.run_the_rest()
    except BaseException as error:
        report.failed(error)
    if not report.called:
        report.broken(f"they never call {own[0]}")
    os._exit(PASSED)


def _completed(function: Callable[..., Any], report: _Report, *arguments: Any) -> Any:
    """Calls a test and runs it to its end. One that exits with status 0 has passed, and the others must still run."""
    try:
        result = function(*arguments)
    except SystemExit as stop:
        if stop.code:
            raise
        return None
    if isinstance(result, types.GeneratorType):
        report.broken(f"{function.__name__} yields, so its body is never run")
    if isinstance(result, types.CoroutineType):
        import asyncio

        return asyncio.run(result)
    return result


def _run_class(cls: Any, report: _Report) -> None:
    """Runs a class of tests in pytest's style, with a new instance for each."""
    if hasattr(cls, "setup_class"):
        cls.setup_class()
    for name in dir(cls):
        if not name.startswith("test") or not callable(getattr(cls, name)):
            continue
        instance = cls()
        test = getattr(instance, name)
        if setup := getattr(instance, "setup_method", None):
            setup(*([test] if setup.__code__.co_argcount > 1 else []))
        _require_passed(_completed(test, report), must_return=False)


def _is_boolean(value: Any) -> bool:
    return type(value).__name__ in ("bool", "bool_")  # NumPy's too


def _require_passed(result: Any, must_return: bool) -> None:
    if (_is_boolean(result) and not result) or (result is None and must_return):
        raise AssertionError(f"a test returned {result}")
