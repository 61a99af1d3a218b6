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
        """Exits, blaming the tests."""
        os.write(self.fd, why[:500].encode(errors="replace"))
        os._exit(BROKEN)

    def failed(self, error: BaseException) -> NoReturn:
        """Exits after an exception. The reply is blamed, unless the tests have raised it by themselves."""
        lacks_something = isinstance(error, NameError | ImportError) and not hasattr(error, "is_remote")
        if lacks_something or not self.called:
            self.broken(f"they raise {error!r} by themselves")
        os._exit(FAILED)


class _Unittest:
    """Sees that every `TestCase` is run and that no failure is overlooked, wherever and however the tests run them."""

    def __init__(self, report: _Report):
        import unittest

        self.unittest = unittest
        self.waiting: list[type] = []  # the classes of cases that have been defined and not yet run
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
    reply_names: list[str],
    shared: list[str],
    supplied: str,
    functions: list[tuple[str, bool, bool]],
    test_classes: list[str],
) -> NoReturn:
    """Runs the tests, and exits with the verdict.

    `fd` is the socket to the reply's process. The rest come from a `code_tests.Tests`; `reply_names` is its `own`.
    """
    report = _Report()
    module = types.ModuleType("stub")
    sys.modules["stub"] = module
    sys.modules["__main__"] = module
    names = vars(module)
    link = Link(fd, module, reply_names, shared, is_tests=True)
    link.on_ask = report.note_call
    proxies = {name: link.decode_reference("mine", number) for number, name in enumerate(reply_names)}
    candidate = proxies[reply_names[0]]
    try:
        cases = _Unittest(report) if "unittest" in stub + source + supplied else None
        exec(compile(stub, "stub.py", "exec"), names)
        exec(supplied, names)
        names |= {"candidate": candidate} | proxies
        names["__name__"] = "__main__"  # Asserts may stand under `if __name__ == "__main__"`.
        _run_test(lambda: exec(compile(source, "tests.py", "exec"), names), report)
        for name, takes_candidate, must_return in functions:
            arguments = [candidate] if takes_candidate else []
            result = _run_test(names[name], report, *arguments)
            if name == "check" and result is not None and not _is_boolean(result):
                report.broken(f"check returned a {type(result).__name__}, and must return True, False or nothing")
            _require_passed(result, must_return)
        for name in test_classes:
            if not hasattr(names[name], "assertEqual"):  # unittest's own cases are run below
                _run_class(names[name], report)
        if cases:
            cases.run_the_rest()
    except BaseException as error:
        report.failed(error)
    if not report.called:
        report.broken(f"they never call {reply_names[0]}")
    os._exit(PASSED)


def _run_test(function: Callable[..., Any], report: _Report, *arguments: Any) -> Any:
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
        setup = getattr(instance, "setup_method", None)
        if setup and setup.__code__.co_argcount > 1:
            setup(test)
        elif setup:
            setup()
        _require_passed(_run_test(test, report), must_return=False)


def _is_boolean(value: Any) -> bool:
    return type(value).__name__ in ("bool", "bool_")  # NumPy's too


def _require_passed(result: Any, must_return: bool) -> None:
    if (_is_boolean(result) and not result) or (result is None and must_return):
        raise AssertionError(f"a test returned {result}")
