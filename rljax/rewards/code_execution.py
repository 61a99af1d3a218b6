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
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rljax.data.json_rows import Row
from rljax.data.values import Text
from rljax.errors import UsageError, require
from rljax.marks import checked_by, checks_rows
from rljax.rewards import _code_link, _code_runner, _code_values
from rljax.rewards._reply_text import answer_text
from rljax.rewards._sandbox_supervisor import TOO_MANY_FILES
from rljax.rewards.code_tests import Tests, check_syntax, has_tests, tests_of, texts_of
from rljax.rewards.sandbox import CORES, WORKERS, Sandbox

# How many different tests set-up looks at closely. Reading one takes half a millisecond, and running one a tenth of a
# second or more. The others get the same checks when a reply meets them.
_READ_AT_SET_UP = 20_000
_RUN_AT_SET_UP = 16
_TOO_LONG = "it took too long"
# Why a reply failed, by the exit status of the tests' process. Any other status means that a test did not pass.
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
_known_to_fail_wrong_code: set[int] = set()  # the hashes of such tests
_Result = TypeVar("_Result")


class _Outcome(NamedTuple):
    reason: str  # why the code did not pass; empty if it did
    was_called: bool  # the tests got as far as calling it


def _check(seconds: float, megabytes: int, unsafe: bool) -> None:
    Sandbox(seconds, megabytes, unsafe).check()


def _check_rows(rows: Sequence[Row], *, seconds: float = 10.0, megabytes: int = 512, unsafe: bool = False) -> None:
    tested = [row for row in rows if has_tests(row)]
    require(tested, "unit_tests needs the column `test` or `test_list`, and no row has either.")
    check_tests(tested, Sandbox(seconds, megabytes, unsafe))


@checked_by(_check)
@checks_rows(_check_rows)
def unit_tests(
    completions: Sequence[Text],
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
    **_: object,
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
      seconds: the time limit for all of a reply's tests.
      megabytes: the limit on each process's memory.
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

    def score(reply: Text, tests: Tests | None, cancelled: threading.Event) -> float | None:
        if tests is None:
            return None
        reason = failure(answer_text(reply), tests, sandbox, cancelled)
        return 0.0 if reason else 1.0

    return _in_parallel(score, list(zip(completions, tests, strict=True)))


def check_tests(rows: Sequence[Row], sandbox: Sandbox) -> None:
    """Refuses tests that cannot run, or cannot fail.

    All are checked for syntax. Of a large set, only a sample is analysed, and a smaller one is run on wrong code.
    """
    distinct = {}
    for row in rows:
        with _naming_row(row):
            distinct[texts_of(row)] = row
    to_run = _evenly_spaced(len(distinct), _RUN_AT_SET_UP)
    to_read = _evenly_spaced(len(distinct), _READ_AT_SET_UP) | to_run

    imports: dict[str, None] = {}  # an ordered set
    to_try = []
    for i, (texts, row) in enumerate(distinct.items()):
        with _naming_row(row):
            if i not in to_read:
                check_syntax(texts.source)
                continue
            tests = tests_of(row)
        imports |= dict.fromkeys(tests.imports)
        if i in to_run or tests.guessed:
            to_try.append((tests, row))
    if imports:
        works, output = dataclasses.replace(sandbox, seconds=120).run(_IMPORTER.format(statements=list(imports)))
        require(works, f"The tests need an import that the sandbox's Python lacks: {output[-500:]}.")

    def attempt(tests: Tests, row: Row, cancelled: threading.Event) -> None:
        with _naming_row(row):
            _check_wrong_code_fails(tests, sandbox, cancelled)

    _in_parallel(attempt, to_try)


def failure(reply: str, tests: Tests, sandbox: Sandbox, cancelled: threading.Event | None = None) -> str:
    """Returns why a reply does not pass, or "" if it does. Raises a UsageError if the tests are at fault."""
    code = code_in(reply, tests.own)
    if _defines(code, tests.own):
        outcome = _run(tests.stub, code, tests, sandbox, cancelled)
    else:  # it is a function's body, which goes on from the stub
        outcome = _run("", tests.given_stub + code, tests, sandbox, cancelled)
    if not outcome.reason:
        _check_wrong_code_fails(tests, sandbox, cancelled)  # a pass counts only if these tests can fail
    return outcome.reason


def code_in(reply: str, names: Sequence[str]) -> str:
    """Picks the last block of Python that defines one of `names`, or else the last block, or else the whole reply."""
    fenced = re.findall(r"```(\w*)[ \t]*\r?\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    blocks = [text for tag, text in fenced if tag.lower() in ("", "py", "python", "python3")]
    for block in reversed(blocks):
        if _defines(textwrap.dedent(block), names):
            return textwrap.dedent(block)
    return blocks[-1] if blocks else reply


def _defines(code: str, names: Sequence[str]) -> bool:
    """Whether the code has a top-level function, class or lambda with one of these names."""
    name = "|".join(names)
    return bool(re.search(rf"^(?:(?:async def|def|class) +(?:{name})\b|(?:{name}) *= *lambda\b)", code, re.MULTILINE))


def _check_wrong_code_fails(tests: Tests, sandbox: Sandbox, cancelled: threading.Event | None) -> None:
    """Raises a UsageError if the tests cannot run, or pass whatever the reply returns."""
    if hash(tests) in _known_to_fail_wrong_code:
        return

    def passes(definition: str) -> bool:
        code = "\n".join(definition.format(name=name) for name in tests.own)
        outcome = _run(tests.stub, code, tests, sandbox, cancelled)
        if outcome.reason == _TOO_LONG and not outcome.was_called:
            raise UsageError(f"The tests do not reach {tests.own[0]} in {sandbox.seconds:g} seconds.")
        return not outcome.reason

    if tests.guessed and passes("{name} = {name}"):  # the builtin itself
        raise UsageError(
            "The tests call nothing but Python's own functions. Name the reply's function in `entry_point`."
        )
    if passes("def {name}(*_, **__): return None") and passes("def {name}(*_, **__): return True"):
        raise UsageError(f"The tests pass whatever {tests.own[0]} returns.")
    if not (cancelled and cancelled.is_set()):
        _known_to_fail_wrong_code.add(hash(tests))


def _run(stub: str, code: str, tests: Tests, sandbox: Sandbox, cancelled: threading.Event | None) -> _Outcome:
    """Runs the code in one sandbox and its tests in another, with a socket between them."""
    with CORES, contextlib.ExitStack() as stack:
        reply_end, tests_end = socket.socketpair()
        with reply_end, tests_end:  # closed here once both have started, so that each sees when the other has gone
            reply_program = _program_calling(
                _code_link.serve_reply,
                fd=reply_end.fileno(),
                classes=tests.classes,
                stub=stub,
                code=code,
                reply_names=tests.own,
                shared=tests.shared,
            )
            tests_program = _program_calling(
                _code_runner.run_tests,
                fd=tests_end.fileno(),
                stub=tests.stub,
                source=tests.source,
                reply_names=tests.own,
                shared=tests.shared,
                supplied=tests.supplied,
                functions=[tuple(function) for function in tests.functions],
                test_classes=tests.test_classes,
            )
            solution = stack.enter_context(sandbox.started(reply_program, reply_end.fileno()))
            runner = stack.enter_context(sandbox.started(tests_program, tests_end.fileno()))
        status = runner.wait(sandbox.seconds, cancelled)
        report = runner.printed()
        made_too_many_files = solution.stop() == TOO_MANY_FILES
    was_called = report.startswith(_code_runner.CALLED)
    require(status != _code_runner.BROKEN, f"The tests cannot be used: {report.removeprefix(_code_runner.CALLED)}.")
    if made_too_many_files:
        return _Outcome("it made too many files", was_called)
    return _Outcome(_REASONS.get(status, "a test did not pass"), was_called)


def _program_calling(function: Callable[..., object], **arguments: object) -> str:
    """Writes a program that calls one of our functions in a sandbox. The arguments must be Python literals."""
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


def _in_parallel(function: Callable[..., _Result], calls: Sequence[tuple[object, ...]]) -> list[_Result]:
    """Returns `function(*arguments, cancelled)` for each of `calls`.

    The event is set after an error or an interrupt, so that the programs that are still running stop.
    """
    cancelled = threading.Event()
    pool = concurrent.futures.ThreadPoolExecutor(WORKERS)
    try:
        return list(pool.map(lambda arguments: function(*arguments, cancelled), calls))
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _evenly_spaced(count: int, most: int) -> set[int]:
    """Picks at most `most` evenly spaced numbers below `count`."""
    return {i * count // most for i in range(most)}


@contextlib.contextmanager
def _naming_row(row: Row) -> Iterator[None]:
    """Says in a refusal which row it is about."""
    try:
        yield
    except UsageError as error:
        name = next((row[key] for key in ("task_id", "entry_point", "test_list", "test", "prompt") if row.get(key)), "")
        raise UsageError(f"In the row of {name!r:.100}: {error}") from error
