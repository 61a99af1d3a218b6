"""Reads a row's tests without running them: what they ask of a reply, what must be called, and what is amiss."""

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
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rljax.errors import UsageError, require

_BUILTINS = frozenset(dir(builtins))
_TYPING = frozenset(typing.__all__) - {"Counter", "OrderedDict"}  # Those two are meant to come from `collections`.
# Modules whose functions a test is likely to use by their bare names.
_COMMON = ("bisect", "cmath", "collections", "copy", "decimal", "fractions", "functools", "heapq", "itertools", "math")
_CATCH_ASSERTS = ("AssertionError", "Exception", "BaseException")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class TestFunction(NamedTuple):
    name: str
    takes_candidate: bool
    must_return: bool  # It ends by returning its verdict, so None is no pass.


@dataclasses.dataclass(frozen=True)
class Tests:
    """A row's tests, ready to run."""

    given_stub: str  # which a function's body can go on from
    stub: str  # as a whole program
    source: str
    own: tuple[str, ...]  # the functions and classes that a reply must define; the first is the `candidate`
    guessed: bool  # the tests seem to ask for a function with a builtin's name
    shared: tuple[str, ...]  # the other classes of the stub and the tests
    classes: tuple[str, ...]  # the source of the tests' among them, and of their imports
    supplied: str  # imports that the tests lack
    imports: tuple[str, ...]  # all that they need
    functions: tuple[TestFunction, ...]  # to call once the source has run
    test_classes: tuple[str, ...]


def has_tests(row: Mapping[str, Any]) -> bool:
    """A row of another task has none of these cells, or has them empty."""
    cells = (row.get(column) for column in ("test", "test_list", "entry_point"))
    return any(cell is not None and not (isinstance(cell, str) and not cell) for cell in cells)


def tests_of(row: Mapping[str, Any]) -> Tests:
    """Raises a UsageError if they cannot run, or could not tell right code from wrong."""
    return _read(*texts_of(row))


def texts_of(row: Mapping[str, Any]) -> tuple[str, str, str]:
    """A row's stub, its tests as one program, and its entry point."""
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
    return stub, source, entry_point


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
        _whole(text)
    except UsageError:
        return False
    return True


def parts(row: Mapping[str, Any], column: str) -> list[str]:
    """The pieces of code in a cell: a text, a list of them, or such a list as a table writes it."""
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
def _read(given_stub: str, source: str, entry_point: str) -> Tests:
    stub = _Code(_whole(given_stub), "stub")
    tests = _Code(source, "tests")
    functions = tuple(_functions_to_call(tests, entry_point))
    takes_candidate = any(function.takes_candidate for function in functions)

    undefined = tests.free - stub.defined - _BUILTINS - {entry_point}
    modules = sorted(undefined & tests.dotted & sys.stdlib_module_names)
    annotations = sorted((undefined & _TYPING) - tests.called)
    supplied = [f"import {name}" for name in modules] + [f"from typing import {name}" for name in annotations]
    undefined = undefined.difference(modules, annotations, ["candidate"])

    left_blank = [node.name for node in stub.definitions if _is_blank(node)]
    own = [entry_point] if entry_point else []
    own += [name for name in left_blank if name != entry_point and (not entry_point or name in tests.free)]
    if not own:
        own = _asked_for(undefined, tests)
    guessed = not own
    if guessed:
        own = _builtin_under_test(tests)
    missing = sorted(undefined.difference(own))
    require(
        not missing or tests.imports_unknown_names or stub.imports_unknown_names,
        f"The tests use {', '.join(missing)}, which nothing defines or imports.",
    )
    require(
        own and (entry_point or len(own) == 1 or not takes_candidate),
        "The tests do not show which function they are for. Name it in `entry_point`.",
    )
    require(
        takes_candidate or not tests.free.isdisjoint([*own, "candidate"]),
        f"The tests never call {own[0]}. They must use it by its name, or define check(candidate).",
    )
    _check_they_can_fail(tests, stub, functions)

    classes = [node for node in tests.of_type(ast.ClassDef) if not _holds_tests(node) and node.name not in own]
    shared = [node.name for node in (*stub.of_type(ast.ClassDef), *classes) if node.name not in own]
    return Tests(
        given_stub=given_stub,
        stub=stub.source,
        source=source,
        own=tuple(own),
        guessed=guessed,
        shared=tuple(shared),
        classes=(*supplied, *tests.imports, *map(ast.unparse, classes)) if classes else (),
        supplied="\n".join(supplied),
        imports=(*stub.imports, *supplied, *tests.imports),
        functions=functions,
        test_classes=tuple(x.name for x in tests.definitions if isinstance(x, ast.ClassDef) and _holds_tests(x)),
    )


def _whole(stub: str) -> str:
    """A stub as a program. A signature alone is not yet one."""
    with contextlib.suppress(UsageError):
        check_syntax(stub)
        return stub
    whole = f"{stub}\n{' ' * 32}pass"
    check_syntax(whole, "stub")
    return whole


class _Code:
    """The syntax tree of a stub or of tests, and the names in it."""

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
        self.imports = [ast.unparse(x) for x in self.of_type(ast.Import, ast.ImportFrom) if id(x) not in optional]
        starred = [node.module for node in self.of_type(ast.ImportFrom) if node.names[0].name == "*"]
        self.imports_unknown_names = not set(starred) <= {*_COMMON, "typing"}

        symbols = list(_global_symbols(scope))
        self.defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
        self.defined.update(*(_names_in(module) for module in starred if module in (*_COMMON, "typing")))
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
                nodes += [x for x in value if type(x) is not ast.Constant and isinstance(x, ast.AST)]
            elif field != "ctx" and type(value) is not ast.Constant and isinstance(value, ast.AST):
                nodes.append(value)
    return nodes


def _statements(block: Any) -> Iterator[ast.stmt]:
    """Those of a module's or a function's own scope, under an `if` or a loop too."""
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
    names = vars(importlib.import_module(module))
    return frozenset(names.get("__all__") or (name for name in names if not name.startswith("_")))


def _is_blank(definition: Any) -> bool:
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
            for name in _names_in(module).intersection(names):
                raise UsageError(
                    f"The tests call {name}, which may be the reply's or that of the module {module}. Import it, or "
                    "name the reply's function in `entry_point`."
                )
    return names


def _builtin_under_test(tests: _Code) -> list[str]:
    """The builtin that every assert calls, if there is just one: MBPP asks for a function named `sum`."""
    names = tests.called & _BUILTINS
    for statement in tests.of_type(ast.Assert):
        names &= {node.id for node in _walk(statement) if isinstance(node, ast.Name)}
    return list(names) if len(names) == 1 else []


def _functions_to_call(tests: _Code, entry_point: str) -> Iterator[TestFunction]:
    """`check`, and each function whose name starts with "test". Any other function with an assert must be used."""
    top_level = {id(node) for node in tests.definitions}
    methods = {id(node) for cls in tests.of_type(ast.ClassDef) for node in cls.body}
    for node in tests.of_type(ast.FunctionDef, ast.AsyncFunctionDef):
        positional = [argument.arg for argument in (*node.args.posonlyargs, *node.args.args)]
        required = positional[: len(positional) - len(node.args.defaults)]
        is_test = node.name.startswith("test")
        if id(node) in methods:
            require(
                not is_test or len(required) <= 1 or node.name in {x.attr for x in tests.of_type(ast.Attribute)},
                f"The test {node.name} takes arguments, and nothing gives them.",
            )
        elif id(node) in top_level and node.name == "check" and _is_main_check(required, tests, entry_point):
            last = node.body[-1]
            must_return = isinstance(last, ast.Return) and last.value is not None and ast.unparse(last.value) != "None"
            yield TestFunction(node.name, bool(required) or positional[:1] == ["candidate"], must_return)
        elif id(node) in top_level and is_test and required in ([], ["candidate"], [entry_point]):
            yield TestFunction(node.name, bool(required), must_return=False)
        elif node.name not in tests.used and (is_test or not node.decorator_list) and _is_about_the_reply(node):
            raise UsageError(
                f"The tests define {node.name}, and nothing calls it. Only check(candidate), unittest's cases and "
                "functions named test... that need no other argument are called for them."
            )


def _is_main_check(required: list[str], tests: _Code, entry_point: str) -> bool:
    """Whether `check` is HumanEval's, and not a helper to which the tests give values of their own."""
    if len(required) != 1:
        return not required
    calls = [node for node in tests.of_type(ast.Call) if isinstance(node.func, ast.Name) and node.func.id == "check"]
    given = [argument for call in calls for argument in call.args]
    return all(isinstance(x, ast.Name) and (x.id == entry_point or x.id in tests.free) for x in given)


def _is_about_the_reply(function: _Function) -> bool:
    """Whether it is a test, as against a helper that happens to go unused."""
    if function.name.startswith("test"):
        return True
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
    caught = {
        id(node)
        for attempt in tests.of_type(ast.Try)
        if any(handler.type is None or ast.unparse(handler.type) in _CATCH_ASSERTS for handler in attempt.handlers)
        for statement in attempt.body
        for node in _walk(statement)
    }
    checks = (*tests.of_type(ast.Assert, ast.Raise, ast.Call), *stub.of_type(ast.Assert, ast.Raise))
    returns_verdict = bool(functions) and any(node.value for node in tests.of_type(ast.Return))
    require(
        returns_verdict or any(_can_fail(node) and id(node) not in caught for node in checks),
        "The tests cannot fail: they have no assert, or catch every one, and return no verdict.",
    )
