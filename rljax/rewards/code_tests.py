"""Static analysis of a row's unit tests: what a reply must define, which tests must be called, and what is amiss."""

import ast
import builtins
import contextlib
import dataclasses
import functools
import importlib
import json
import re
import symtable
import sys
import typing
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from rljax.data.json_rows import Row
from rljax.errors import UsageError, require

_BUILTINS = frozenset(dir(builtins))
_TYPING = frozenset(typing.__all__) - {"Counter", "OrderedDict"}  # Those two are meant to come from `collections`.
# Modules whose functions a test is likely to use by their bare names.
_COMMON = ("bisect", "cmath", "collections", "copy", "decimal", "fractions", "functools", "heapq", "itertools", "math")
_CATCH_ASSERTS = ("AssertionError", "Exception", "BaseException")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Texts(NamedTuple):
    """A row's code, before any analysis."""

    stub: str
    source: str  # its tests, as one program
    entry_point: str


class TestFunction(NamedTuple):
    """A function of the tests that nothing in them calls, so that the runner must."""

    name: str
    takes_candidate: bool  # its argument is the reply's function
    must_return: bool  # it ends by returning its verdict, so None is no pass


@dataclasses.dataclass(frozen=True)
class Tests:
    """A row's tests, ready to run."""

    given_stub: str  # as the row has it, so that a function's body can go on from it
    stub: str  # completed to a whole program
    source: str  # of the tests
    own: tuple[str, ...]  # the functions and classes that a reply must define; the first is the `candidate`
    guessed: bool  # the tests seem to ask for a function with a builtin's name
    shared: tuple[str, ...]  # the other classes of the stub and the tests
    classes: tuple[str, ...]  # the source of the tests' shared classes, after the imports that those may need
    supplied: str  # imports that the tests leave out, and that are run for them
    imports: tuple[str, ...]  # all the import statements that the stub and the tests need
    functions: tuple[TestFunction, ...]  # to call once the source has run
    test_classes: tuple[str, ...]  # in unittest's style or pytest's


def has_tests(row: Row) -> bool:
    """Whether a row is a coding task. One of another task has none of these cells, or has them empty."""
    for column in ("test", "test_list", "entry_point"):
        cell = row.get(column)
        is_empty = cell is None or (isinstance(cell, str) and not cell)
        if not is_empty:
            return True
    return False


def tests_of(row: Row) -> Tests:
    """Analyses a row's tests. Raises a UsageError if they cannot run, or could not tell right code from wrong."""
    return _analyse(*texts_of(row))


def texts_of(row: Row) -> Texts:
    """Collects a row's code from its columns."""
    columns = ("test_imports", "test_setup_code", "test_list", "test")
    source = "\n".join(part for column in columns for part in parts(row, column))
    stub = row.get("stub") or ""
    entry_point = row.get("entry_point") or ""
    if not source.strip():
        raise UsageError("It has no tests. Give it `test` or `test_list`.")
    if not isinstance(stub, str):
        raise UsageError(f"`stub` must be text, not {stub!r:.80}.")
    if not isinstance(entry_point, str) or (entry_point and not entry_point.isidentifier()):
        raise UsageError(f"`entry_point` must be the name of a function or a class, not {entry_point!r:.80}.")
    return Texts(stub, source, entry_point)


def check_syntax(source: str, what: str = "tests") -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as those for "\d" in a string
            compile(source, what, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"There is a syntax error in the {what}: {error}.") from error


def is_stub(text: str) -> bool:
    """Whether a prompt is the start of a program, and not a task in words."""
    if not re.search(r"^(?:async def|def|class) ", text, re.MULTILINE):
        return False
    try:
        _completed(text)
    except UsageError:
        return False
    return True


def parts(row: Row, column: str) -> list[str]:
    """Returns the pieces of code in a cell: a text, a list of them, or such a list as a table writes it."""
    cell = row.get(column)
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                cell = parse(cell.strip())
                break
    if cell is None:
        return []
    if isinstance(cell, str):
        return [cell] if cell.strip() else []
    if not isinstance(cell, list | tuple) or not all(isinstance(part, str) for part in cell):
        raise UsageError(f"`{column}` must be Python code or a list of asserts, not {cell!r:.80}.")
    return [part.strip() for part in cell]


@functools.lru_cache(4096)
def _analyse(given_stub: str, source: str, entry_point: str) -> Tests:
    stub = _Code(_completed(given_stub), "stub")
    tests = _Code(source, "tests")
    functions = tuple(_functions_to_call(tests, entry_point))
    takes_candidate = any(function.takes_candidate for function in functions)

    # Tests often use `math` or `List` without importing it, since the reference solution did.
    undefined = tests.free - stub.defined - _BUILTINS - {entry_point}
    modules = sorted(undefined & tests.dotted & sys.stdlib_module_names)
    annotations = sorted((undefined & _TYPING) - tests.called)
    supplied = [f"import {name}" for name in modules] + [f"from typing import {name}" for name in annotations]
    undefined = undefined.difference(modules, annotations, ["candidate"])

    reply_names = _reply_names(stub, tests, entry_point, undefined)
    guessed = not reply_names
    if guessed:
        reply_names = _builtin_under_test(tests)
    missing = sorted(undefined.difference(reply_names))
    require(
        not missing or tests.imports_unknown_names or stub.imports_unknown_names,
        f"The tests use {', '.join(missing)}, which nothing defines or imports.",
    )
    candidate_is_ambiguous = takes_candidate and not entry_point and len(reply_names) > 1
    require(
        reply_names and not candidate_is_ambiguous,
        "The tests do not show which function they are for. Name it in `entry_point`.",
    )
    require(
        takes_candidate or not tests.free.isdisjoint([*reply_names, "candidate"]),
        f"The tests never call {reply_names[0]}. They must use it by its name, or define check(candidate).",
    )
    _check_they_can_fail(tests, stub, functions)

    stub_classes = [node for node in stub.of_type(ast.ClassDef) if node.name not in reply_names]
    helper_classes = [
        node for node in tests.of_type(ast.ClassDef) if node.name not in reply_names and not _holds_tests(node)
    ]
    test_classes = [node for node in tests.definitions if isinstance(node, ast.ClassDef) and _holds_tests(node)]
    return Tests(
        given_stub=given_stub,
        stub=stub.source,
        source=source,
        own=tuple(reply_names),
        guessed=guessed,
        shared=tuple(node.name for node in stub_classes + helper_classes),
        classes=(*supplied, *tests.imports, *map(ast.unparse, helper_classes)) if helper_classes else (),
        supplied="\n".join(supplied),
        imports=(*stub.imports, *supplied, *tests.imports),
        functions=functions,
        test_classes=tuple(node.name for node in test_classes),
    )


def _reply_names(stub: "_Code", tests: "_Code", entry_point: str, undefined: set[str]) -> list[str]:
    """Works out which functions and classes a reply must define."""
    left_blank = [node.name for node in stub.definitions if _is_blank(node)]
    if entry_point:
        return [entry_point, *(name for name in left_blank if name != entry_point and name in tests.free)]
    return left_blank or _asked_for(undefined, tests)


def _completed(stub: str) -> str:
    """Makes a whole program of a stub that may end with a bare signature."""
    with contextlib.suppress(UsageError):
        check_syntax(stub)
        return stub
    whole = f"{stub}\n{' ' * 32}pass"  # indented more deeply than any signature is
    check_syntax(whole, "stub")
    return whole


class _Code:
    """The syntax tree of a stub or of tests, and the names in it.

    Attributes:
      definitions: the functions and classes of the module's own scope.
      used: the names that are read anywhere.
      called: those that are called, as in `name()`.
      dotted: those whose attributes are used, as in `name.attribute`.
      imports: the import statements, but for those under a `try`.
      imports_unknown_names: whether a star import may define names that cannot be listed.
      defined: the global names that it assigns or imports.
      free: the global names that it uses and does not define.
    """

    def __init__(self, source: str, what: str):
        self.source = source
        check_syntax(source, what)
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(source)
            scope = symtable.symtable(source, what, "exec")
        self.nodes: dict[type, list[Any]] = {}
        for node in _walk(self.tree):
            self.nodes.setdefault(type(node), []).append(node)
        statements = list(_statements(self.tree))
        self.definitions = [node for node in statements if isinstance(node, _Function | ast.ClassDef)]
        self.used = {node.id for node in self.of_type(ast.Name) if isinstance(node.ctx, ast.Load)}
        self.called = {node.func.id for node in self.of_type(ast.Call) if isinstance(node.func, ast.Name)}
        self.dotted = {node.value.id for node in self.of_type(ast.Attribute) if isinstance(node.value, ast.Name)}

        optional = {id(node) for attempt in self.of_type(ast.Try) for node in _walk(attempt)}
        imports = self.of_type(ast.Import, ast.ImportFrom)
        self.imports = [ast.unparse(node) for node in imports if id(node) not in optional]
        starred = [node.module for node in self.of_type(ast.ImportFrom) if node.names[0].name == "*"]
        known_starred = set(starred) & {*_COMMON, "typing"}
        self.imports_unknown_names = known_starred != set(starred)

        symbols = list(_global_symbols(scope))
        self.defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
        for module in known_starred:
            self.defined |= _names_in(module)
        self.free = {symbol.get_name() for symbol in symbols if symbol.is_referenced()} - self.defined

    def of_type(self, *types: type) -> list[Any]:
        return [node for kind in types for node in self.nodes.get(kind, ())]


def _walk(root: ast.AST) -> list[ast.AST]:
    """As `ast.walk`, without the constants that make up most of a test, and so in a fraction of the time."""
    nodes = [root]
    for node in nodes:
        for field in node._fields:
            value = getattr(node, field, None)
            if type(value) is list:
                nodes += [item for item in value if type(item) is not ast.Constant and isinstance(item, ast.AST)]
            elif field != "ctx" and type(value) is not ast.Constant and isinstance(value, ast.AST):
                nodes.append(value)
    return nodes


def _statements(block: ast.AST) -> Iterator[ast.stmt]:
    """Yields the statements of a module's own scope, including those under an `if` or a loop."""
    for field in ("body", "orelse", "finalbody"):
        for node in getattr(block, field, ()):
            yield node
            if not isinstance(node, _Function | ast.ClassDef):
                yield from _statements(node)


def _global_symbols(scope: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _global_symbols(inner)


@functools.cache
def _names_in(module: str) -> frozenset[str]:
    """The names that `from module import *` defines."""
    names = vars(importlib.import_module(module))
    return frozenset(names.get("__all__") or (name for name in names if not name.startswith("_")))


def _is_blank(definition: _Function | ast.ClassDef) -> bool:
    """Whether a stub leaves this function, or a method of this class, for the reply to write."""
    if isinstance(definition, ast.ClassDef):
        return any(_is_blank(node) for node in definition.body if isinstance(node, _Function))
    return all(
        isinstance(node, ast.Pass)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        or (isinstance(node, ast.Raise) and "NotImplementedError" in ast.unparse(node))
        for node in definition.body
    )


def _holds_tests(definition: ast.ClassDef) -> bool:
    if any("TestCase" in ast.unparse(base) for base in definition.bases):
        return True
    has_test = any(isinstance(node, _Function) and node.name.startswith("test") for node in definition.body)
    return has_test and "Test" in definition.name


def _asked_for(undefined: set[str], tests: _Code) -> list[str]:
    """Without an entry point, the reply must define whatever the tests call and do not define."""
    names = sorted(undefined & tests.called)
    if len(names) > 1:
        for module in _COMMON:
            ambiguous = _names_in(module).intersection(names)
            if ambiguous:
                raise UsageError(
                    f"The tests call {min(ambiguous)}, which may be the reply's or that of the module {module}. "
                    "Import it, or name the reply's function in `entry_point`."
                )
    return names


def _builtin_under_test(tests: _Code) -> list[str]:
    """The builtin that every assert calls, if there is just one: MBPP asks for a function named `sum`."""
    names = tests.called & _BUILTINS
    for statement in tests.of_type(ast.Assert):
        names &= {node.id for node in _walk(statement) if isinstance(node, ast.Name)}
    return list(names) if len(names) == 1 else []


def _functions_to_call(tests: _Code, entry_point: str) -> Iterator[TestFunction]:
    """Yields `check`, and each function whose name starts with "test". Refuses any other test that would not run."""
    top_level = {id(node) for node in tests.definitions}
    methods = {id(node) for cls in tests.of_type(ast.ClassDef) for node in cls.body}
    attributes = {node.attr for node in tests.of_type(ast.Attribute)}
    for node in tests.of_type(ast.FunctionDef, ast.AsyncFunctionDef):
        positional = [argument.arg for argument in (*node.args.posonlyargs, *node.args.args)]
        required = positional[: len(positional) - len(node.args.defaults)]
        is_test = node.name.startswith("test")
        if id(node) in methods:
            needs_arguments = len(required) > 1  # besides `self`
            if is_test and needs_arguments and node.name not in attributes:
                raise UsageError(f"The test {node.name} takes arguments, and nothing gives them.")
        elif id(node) in top_level and node.name == "check" and _is_main_check(required, tests, entry_point):
            takes_candidate = bool(required) or positional[:1] == ["candidate"]
            yield TestFunction(node.name, takes_candidate, must_return=_ends_by_returning(node))
        elif id(node) in top_level and is_test and required in ([], ["candidate"], [entry_point]):
            yield TestFunction(node.name, takes_candidate=bool(required), must_return=False)
        elif node.name not in tests.used and _looks_like_a_test(node):
            raise UsageError(
                f"The tests define {node.name}, and nothing calls it. Only check(candidate), unittest's cases and "
                "functions named test... that need no other argument are called for them."
            )


def _ends_by_returning(function: _Function) -> bool:
    last = function.body[-1]
    return isinstance(last, ast.Return) and last.value is not None and ast.unparse(last.value) != "None"


def _is_main_check(required: list[str], tests: _Code, entry_point: str) -> bool:
    """Whether `check` is HumanEval's, and not a helper to which the tests give values of their own."""
    if len(required) != 1:
        return not required

    def names_the_reply(argument: ast.expr) -> bool:
        return isinstance(argument, ast.Name) and (argument.id == entry_point or argument.id in tests.free)

    calls = [node for node in tests.of_type(ast.Call) if isinstance(node.func, ast.Name) and node.func.id == "check"]
    return all(names_the_reply(argument) for call in calls for argument in call.args)


def _looks_like_a_test(function: _Function) -> bool:
    """Whether it is a test, as against a helper that happens to go unused."""
    if function.name.startswith("test"):
        return True
    if function.decorator_list:  # the decorator may call it
        return False
    nodes = _walk(function)
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return len(parameters) <= 1 and any(map(_can_fail, nodes))


def _can_fail(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return name.startswith(("assert", "fail")) or name in ("exit", "raises")
    return isinstance(node, ast.Assert | ast.Raise)


def _check_they_can_fail(tests: _Code, stub: _Code, functions: tuple[TestFunction, ...]) -> None:
    for node in tests.tree.body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            raise UsageError(f"The test {ast.unparse(node)[:80]} checks nothing. Put `assert` before it.")
    caught: set[int] = set()  # the ids of the nodes whose failure a `try` would swallow
    for attempt in tests.of_type(ast.Try):
        if any(handler.type is None or ast.unparse(handler.type) in _CATCH_ASSERTS for handler in attempt.handlers):
            for statement in attempt.body:
                caught.update(map(id, _walk(statement)))
    checks = (*tests.of_type(ast.Assert, ast.Raise, ast.Call), *stub.of_type(ast.Assert, ast.Raise))
    returns_verdict = bool(functions) and any(node.value for node in tests.of_type(ast.Return))
    require(
        returns_verdict or any(_can_fail(node) and id(node) not in caught for node in checks),
        "The tests cannot fail: they have no assert, or catch every one, and return no verdict.",
    )
