"""A reward from unit tests.

The model's code and the tests run in two sandboxes, and only data passes between them. So nothing that the code
prints, patches or exits with can make the tests pass.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import re
import socket
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rljax.errors import UsageError, require
from rljax.marks import checked_by, checks_rows
from rljax.rewards import _code_link, _code_runner, _code_values
from rljax.rewards._sandbox_supervisor import TOO_MANY_FILES
from rljax.rewards._text import answer_text
from rljax.rewards.code_tests import Tests, check_syntax, has_tests, tests_of, texts_of
from rljax.rewards.sandbox import CORES, WORKERS, Sandbox

# How many different tests set-up looks at closely. Reading one takes half a millisecond, and running one a tenth of a
# second or more. The others get the same checks when a reply meets them.
_READ_AT_SET_UP = 20_000
_RUN_AT_SET_UP = 16
_TOO_LONG = "it took too long"
_REASONS = {_code_runner.PASSED: "", _code_link.LOST: "it stopped without giving a value", None: _TOO_LONG}
# Gives a sandbox the modules that it needs of rljax, which is not installed there.
_LOADER = """
import sys, types
for name, source in {modules!r}:
    sys.modules[name] = types.ModuleType(name)
    exec(source, vars(sys.modules[name]))
sys.modules[{module!r}].{function}(**{arguments!r})
"""
_IMPORTER = """
for statement in {statements!r}:
    try:
        exec(statement, {{}})
    except Exception as error:
        raise SystemExit(f"`{{statement}}` fails there with {{error!r}}")
"""
_discerning: set[int] = set()  # the hashes of tests that have been seen to fail wrong code


def _check(seconds: float, megabytes: int, unsafe: bool) -> None:
    Sandbox(seconds, megabytes, unsafe).check()


def _check_rows(rows: Sequence[Mapping[str, Any]], **settings: Any) -> None:
    tested = [row for row in rows if has_tests(row)]
    require(tested, "unit_tests needs the column `test` or `test_list`, and no row has either.")
    check_tests(tested, Sandbox(**settings))


@checked_by(_check)
@checks_rows(_check_rows)
def unit_tests(
    completions: Sequence[Any],
    test: Sequence[str | Sequence[str] | None] | None = None,
    entry_point: Sequence[str | None] | None = None,
    stub: Sequence[str | None] | None = None,
    test_list: Sequence[Sequence[str] | None] | None = None,
    test_setup_code: Sequence[str | None] | None = None,
    test_imports: Sequence[Sequence[str] | None] | None = None,
    *,
    seconds: float = 10.0,
    megabytes: int = 512,
    unsafe: bool = False,
    **_: Any,
) -> list[float | None]:
    """1 for a reply whose code passes its tests, in HumanEval's form or MBPP's. None for a row of another task.

    Args:
      completions: code, or text whose last fenced block is code. A function's body alone goes on from the stub.
      test: asserts, as a text or a list; `check(candidate)`; unittest's cases; or functions named `test...`.
      entry_point: the function's name. Without it, the reply must define what the tests call and do not define.
      stub: imports, helpers, and the function's signature and docstring.
      test_list: a list of asserts.
      test_setup_code: runs before the tests.
      test_imports: a list of imports, which run before that.
      seconds: for all of a reply's tests.
      megabytes: of memory.
      unsafe: runs the code without a sandbox, with all your rights.
    """
    require(test is not None or test_list is not None, "unit_tests needs the column `test` or `test_list`.")
    columns = {
        "test": test,
        "entry_point": entry_point,
        "stub": stub,
        "test_list": test_list,
        "test_setup_code": test_setup_code,
        "test_imports": test_imports,
    }
    given = {name: cells for name, cells in columns.items() if cells is not None}
    rows = [dict(zip(given, cells, strict=True)) for cells in zip(*given.values(), strict=True)]
    tests = [tests_of(row) if has_tests(row) else None for row in rows]
    sandbox = Sandbox(seconds, megabytes, unsafe)

    def score(reply: Any, tests: Tests | None, cancelled: threading.Event) -> float | None:
        return None if tests is None else float(not failure(answer_text(reply), tests, sandbox, cancelled))

    return _in_parallel(score, list(zip(completions, tests, strict=True)))


def check_tests(rows: Sequence[Mapping[str, Any]], sandbox: Sandbox) -> None:
    """Refuses tests that cannot run, or cannot fail."""
    distinct = {}
    for row in rows:
        with _naming(row):
            distinct[texts_of(row)] = row
    to_run = _spread(len(distinct), _RUN_AT_SET_UP)
    to_read = _spread(len(distinct), _READ_AT_SET_UP) | to_run
    imports: dict[str, None] = {}
    to_try = []
    for i, ((_, source, _), row) in enumerate(distinct.items()):
        with _naming(row):
            if i not in to_read:
                check_syntax(source)
                continue
            tests = tests_of(row)
        imports |= dict.fromkeys(tests.imports)
        if i in to_run or tests.guessed:
            to_try.append((tests, row))
    if imports:
        works, output = dataclasses.replace(sandbox, seconds=120).run(_IMPORTER.format(statements=list(imports)))
        require(works, f"The tests need an import that the sandbox's Python lacks: {output[-500:]}.")

    def attempt(tests: Tests, row: Mapping[str, Any], cancelled: threading.Event) -> None:
        with _naming(row):
            _try_wrong_code(tests, sandbox, cancelled)

    _in_parallel(attempt, to_try)


def failure(reply: str, tests: Tests, sandbox: Sandbox, cancelled: threading.Event | None = None) -> str:
    """Why a reply does not pass; or nothing, if it does. Raises a UsageError if the tests are at fault."""
    code = _code_in(reply, tests.own)
    if _defines(code, tests.own):
        reason, _ = _run(tests.stub, code, tests, sandbox, cancelled)
    else:
        reason, _ = _run("", tests.given_stub + code, tests, sandbox, cancelled)
    if not reason:
        _try_wrong_code(tests, sandbox, cancelled)
    return reason


def _code_in(reply: str, names: Sequence[str]) -> str:
    """The last block of Python that defines what is asked for, or else the last block, or else the whole reply."""
    fenced = re.findall(r"```(\w*)[ \t]*\r?\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    blocks = [text for tag, text in fenced if tag.lower() in ("", "py", "python", "python3")]
    for block in reversed(blocks):
        if _defines(textwrap.dedent(block), names):
            return textwrap.dedent(block)
    return blocks[-1] if blocks else reply


def _defines(code: str, names: Sequence[str]) -> bool:
    name = "|".join(names)
    return bool(re.search(rf"^(?:(?:async def|def|class) +(?:{name})\b|(?:{name}) *= *lambda\b)", code, re.MULTILINE))


def _try_wrong_code(tests: Tests, sandbox: Sandbox, cancelled: threading.Event | None) -> None:
    """Raises a UsageError if the tests cannot run, or pass whatever the reply returns."""
    if hash(tests) in _discerning:
        return

    def passes(definition: str) -> bool:
        code = "\n".join(definition.format(name=name) for name in tests.own)
        reason, called = _run(tests.stub, code, tests, sandbox, cancelled)
        require(called or reason != _TOO_LONG, f"The tests do not reach {tests.own[0]} in {sandbox.seconds:g} seconds.")
        return not reason

    require(
        not (tests.guessed and passes("{name} = {name}")),
        "The tests call nothing but Python's own functions. Name the reply's function in `entry_point`.",
    )
    require(
        not all(passes(f"def {{name}}(*_, **__): return {value}") for value in (None, True)),
        f"The tests pass whatever {tests.own[0]} returns.",
    )
    if not (cancelled and cancelled.is_set()):
        _discerning.add(hash(tests))


def _run(stub: str, code: str, tests: Tests, sandbox: Sandbox, cancelled: threading.Event | None) -> tuple[str, bool]:
    """Why the code does not pass, if it does not; and whether the tests got as far as calling it."""
    names = {"own": tests.own, "shared": tests.shared}
    with CORES, contextlib.ExitStack() as stack:
        reply_end, tests_end = socket.socketpair()
        with reply_end, tests_end:
            arguments = names | {"fd": reply_end.fileno(), "classes": tests.classes, "stub": stub, "code": code}
            solution = stack.enter_context(
                sandbox.started(_call(_code_link.serve_reply, arguments), reply_end.fileno())
            )
            arguments = names | {
                "fd": tests_end.fileno(),
                "stub": tests.stub,
                "source": tests.source,
                "supplied": tests.supplied,
                "functions": [tuple(function) for function in tests.functions],
                "test_classes": tests.test_classes,
            }
            runner = stack.enter_context(sandbox.started(_call(_code_runner.run_tests, arguments), tests_end.fileno()))
        status = runner.wait(sandbox.seconds, cancelled)
        report = runner.printed()
        made_too_many_files = solution.stop() == TOO_MANY_FILES
    called = report.startswith(_code_runner.CALLED)
    require(status != _code_runner.BROKEN, f"The tests cannot be used: {report.removeprefix(_code_runner.CALLED)}.")
    if made_too_many_files:
        return "it made too many files", called
    return _REASONS.get(status, "a test did not pass"), called


def _call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """A program that calls one of our functions in a sandbox."""
    modules = _sources_up_to(function.__module__)
    return _LOADER.format(modules=modules, module=function.__module__, function=function.__name__, arguments=arguments)


@functools.cache
def _sources_up_to(name: str) -> list[tuple[str, str]]:
    sources = []
    for module in (_code_values, _code_link, _code_runner):  # Each imports those before it.
        sources.append((module.__name__, inspect.getsource(module)))
        if module.__name__ == name:
            break
    return sources


def _in_parallel(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Each call is also given an event, which is set after an error or an interrupt so that its programs stop."""
    cancelled = threading.Event()
    pool = concurrent.futures.ThreadPoolExecutor(WORKERS)
    try:
        return list(pool.map(lambda arguments: function(*arguments, cancelled), calls))
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _spread(count: int, most: int) -> set[int]:
    """At most so many of the numbers below `count`, evenly spaced."""
    return {i * count // most for i in range(most)}


@contextlib.contextmanager
def _naming(row: Mapping[str, Any]) -> Iterator[None]:
    """Says in a refusal which row it is about."""
    try:
        yield
    except UsageError as error:
        name = next((row[key] for key in ("task_id", "entry_point", "test_list", "test", "prompt") if row.get(key)), "")
        raise UsageError(f"In the row of {name!r:.100}: {error}") from error
