"""Writes the reference, docs/api/, from the docstrings: `python scripts/reference.py`.

There is a page for each public module, with an entry for each name of its `__all__`. griffe finds where each name is
defined, without importing anything. Signatures and fields are quoted from the source, so that the comments which give
their shapes stay, and so that no version of Python or of a library changes the pages.

What the pages show is promised to users. To keep a method off them, begin its docstring with "Internal:". For a field,
begin the comment beside it with "internal".
"""

import ast
import dataclasses
import pathlib
import re
import textwrap
from collections.abc import Iterator

import griffe

import rljax

ROOT = pathlib.Path(__file__).parents[1]
FOLDER = ROOT / "docs/api"
# The second line keeps ruff from formatting the pages' code.
NOTICE = "<!-- Written by scripts/reference.py. Edit the docstrings, and run that. -->\n<!-- fmt:off -->"
INTRODUCTION = """\
Every public name of rljax, with its docstring. [The manual](../index.md) explains how they fit together, and
[Extending rljax](../extending.md) has worked examples.

Shapes are in square brackets. A batch of text has P prompts, G completions of each, T tokens and K turns in a
completion, and V tokens in the vocabulary. In control, T counts time steps and E environments. The examples assume
`import jax.numpy as jnp`.

The names, parameters, fields and methods on these pages [keep working](../contributing.md#what-may-not-break) in later
releases. Pass the fields of a dataclass by keyword, since their order may change."""

_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: .*)?\n)+)", re.MULTILINE)
_SHOWN_DECORATORS = ("property", "cached_property", "classmethod", "staticmethod")

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclasses.dataclass(frozen=True)
class Name:
    """A public name, and the function, class or value that it stands for."""

    module: str
    name: str
    target: griffe.Object

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def link(self) -> str:
        return f"{file_of(self.module)}#{self.path.replace('.', '').lower()}"


@dataclasses.dataclass(frozen=True)
class Page:
    """A public module, and the functions, classes and values that it offers."""

    module: griffe.Module
    names: list[Name]


def file_of(module: str) -> str:
    return module.removeprefix("rljax.") + ".md"


def public_pages() -> list[Page]:
    """The top level, each module of its `__all__`, and each module of theirs."""
    package = griffe.load("rljax", search_paths=[ROOT], allow_inspection=False)
    assert isinstance(package, griffe.Module)
    # The top level loads its names on first use, so its source does not import them.
    offered = {name: package[name] for name in rljax._SUBPACKAGES}
    offered |= {name: package[home][name] for name, home in rljax._HOMES.items()}
    return list(_pages_under(package, offered))


def _pages_under(module: griffe.Module, offered: dict[str, griffe.Object | griffe.Alias]) -> Iterator[Page]:
    targets = {name: _resolved(offered[name]) for name in sorted(offered, key=str.lower)}
    yield Page(module, [Name(module.path, name, target) for name, target in targets.items() if not target.is_module])
    for target in targets.values():
        if isinstance(target, griffe.Module):
            yield from _pages_under(target, {str(name): target[str(name)] for name in target.exports or ()})


def _resolved(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def homes_of(pages: list[Page]) -> dict[str, Name]:
    """Where each object is described, by the path of its definition. Any other name of it links there.

    That is the top level if it has the object, or else the package that defines it, or else the first that has it.
    """
    names = [name for page in pages for name in page.names]
    homes: dict[str, Name] = {}
    for name in sorted(names, key=lambda name: not name.target.path.startswith(name.module + ".")):
        homes.setdefault(name.target.path, name)
    return homes


def render(pages: list[Page]) -> dict[str, str]:
    """The text of every file of the reference, by its name."""
    homes = homes_of(pages)
    rows = [(page.module.path, file_of(page.module.path), _summary(page.module)) for page in pages]
    files = {"README.md": ["# API reference", INTRODUCTION, _table("Module", rows)]}
    for page in pages:
        rows = [(name.name, "#" + name.link.partition("#")[2], _summary(name.target)) for name in page.names]
        parts = [f"# `{page.module.path}`", markdown(_docstring(page.module)), "[All modules](README.md)"]
        parts.append(_table("Name", rows))
        for name in page.names:
            parts += [f"## `{name.path}`", *_entry(name, homes)]
        files[file_of(page.module.path)] = parts
    return {file: "\n\n".join(filter(None, [NOTICE, *parts])) + "\n" for file, parts in files.items()}


def _table(title: str, rows: list[tuple[str, str, str]]) -> str:
    lines = [f"| {title} | Summary |", "|---|---|"]
    for name, link, summary in rows:
        lines.append(f"| [`{name}`]({link}) | " + summary.replace("|", r"\|") + " |")
    return "\n".join(lines)


def _entry(name: Name, homes: dict[str, Name]) -> list[str]:
    """The paragraphs under a name's heading."""
    target = name.target
    home = homes[target.path]
    if home.path != name.path:
        return [f"The same as [`{home.path}`]({home.link})."]
    if isinstance(target, griffe.Class):
        return _class_entry(name, target, homes)
    lines = target.source.splitlines()
    if target.is_function:
        code = _signature(_parsed(target), lines)
    elif len(lines) > 3:  # a long table
        code = f"{name.name} = ..."
    else:
        code = target.source
    return [_fenced(code), markdown(_docstring(target))]


def _class_entry(name: Name, target: griffe.Class, homes: dict[str, Name]) -> list[str]:
    """A class with its fields or its constructor, then its docstring, and then its methods."""
    lines = target.source.splitlines()
    node = _parsed(target)
    # A base class that has no entry of its own shows its fields here.
    hidden_bases = [base for base in reversed(target.mro()) if base.path not in homes]
    outline = [field for owner in (*hidden_bases, target) for field in _fields(owner)]
    described = []
    undescribed = []
    for member in node.body:
        if not isinstance(member, Function) or not _is_public(member.name):
            continue
        signature = _signature(member, lines)
        docstring = ast.get_docstring(member)
        is_override = any(member.name in base.members for base in target.mro())
        if docstring and docstring.startswith("Internal:"):
            continue
        if docstring:
            described += [f"### `{name.name}.{member.name}`", _fenced(signature), markdown(docstring)]
        elif member.name == "__init__":
            outline.append(signature)
        elif not is_override:  # which its base class describes
            undescribed.append(signature)

    code = _class_header(name, target, node)
    if outline:
        code += ":\n" + textwrap.indent("\n".join(outline), "    ")
    parts = [_fenced(code), markdown(_docstring(target))]
    bases = [homes[base.path] for base in target.mro() if base.path in homes]
    if bases:
        parts.append(f"It extends [`{bases[0].path}`]({bases[0].link}).")
    parts += described
    if undescribed:
        title = "Other methods" if described else "Methods"
        parts += [f"### {title} of `{name.name}`", _fenced("\n".join(undescribed))]
    return parts


def _class_header(name: Name, target: griffe.Class, node: Function | ast.ClassDef) -> str:
    """The first line of a class. It names only bases from outside rljax, such as `NamedTuple`."""
    header = f"class {name.name}"
    if target.bases and not target.mro():
        header += f"({', '.join(map(str, target.bases))})"
    if any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list):
        return f"@dataclass\n{header}"
    return header


def _parsed(target: griffe.Object) -> Function | ast.ClassDef:
    node = ast.parse(target.source).body[0]
    assert isinstance(node, Function | ast.ClassDef)
    return node


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in ("__init__", "__call__")


def _fields(target: griffe.Class) -> list[str]:
    """The source of each public field of a class, and of the `_: KW_ONLY` after which they go by name."""
    lines = target.source.splitlines()
    fields = []
    for member in _parsed(target).body:
        if not isinstance(member, ast.AnnAssign):
            continue
        name = ast.unparse(member.target)
        source = _with_comments(member, lines)
        if (_is_public(name) or name == "_") and "  # internal" not in source:
            fields.append(source)
    return fields


def _with_comments(node: ast.stmt, lines: list[str]) -> str:
    """A statement's source, with the comments above it and beside it."""
    first = node.lineno - 1
    while lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return _without_directives(textwrap.dedent("\n".join(lines[first : node.end_lineno])))


def _signature(node: Function | ast.ClassDef, lines: list[str]) -> str:
    """A function's source up to its body, with those decorators that change how it is called."""
    body = node.body[0]
    header = [*lines[node.lineno - 1 : body.lineno - 1], lines[body.lineno - 1][: body.col_offset]]
    source = textwrap.dedent("\n".join(line for line in header if not line.lstrip().startswith("#")))
    decorators = [ast.unparse(decorator).rpartition(".")[2] for decorator in node.decorator_list]
    shown = [f"@{decorator}" for decorator in decorators if decorator in _SHOWN_DECORATORS]
    return "\n".join([*shown, _without_directives(source).rstrip().removesuffix(":")])


def _without_directives(source: str) -> str:
    return re.sub(r" +# (type: ignore|noqa|fmt:).*", "", source)


def _fenced(code: str, language: str = "py") -> str:
    """The manual's blocks of `python` are programs, which its tests run. A signature is not, so it is marked `py`."""
    return f"```{language}\n{code}\n```"


def _docstring(target: griffe.Object) -> str:
    return target.docstring.value if target.docstring else ""


def _summary(target: griffe.Object) -> str:
    """The first paragraph of a docstring. A value that has none may have a comment beside it."""
    if target.is_attribute and not target.docstring:
        return _prose(target.source.partition("\n")[0].partition("  # ")[2])
    return _prose(_docstring(target).partition("\n\n")[0])


def markdown(docstring: str) -> str:
    """Converts a docstring in Google's style."""
    before, *sections = _SECTION.split(docstring + "\n")
    parts = _paragraphs(before)
    for title, indented, after in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        body = textwrap.dedent(indented).strip()
        if title.startswith("Example"):
            parts.append(_fenced(body, "pycon"))
        elif title in ("Returns", "Yields"):
            parts.append(f"**{title}:** {_prose(body)}")
        else:
            items = [item.partition(":") for item in re.split(r"\n(?=\S)", body)]
            parts += [f"**{title}:**", "\n".join(f"- `{name}`: {_prose(text)}" for name, _, text in items)]
        parts += _paragraphs(after)
    return "\n\n".join(parts)


def _paragraphs(text: str) -> list[str]:
    """Each paragraph as prose or as a list. A doctest, or what is indented like a formula, stays as it is."""
    paragraphs = []
    for paragraph in filter(None, text.strip("\n").split("\n\n")):
        if paragraph.startswith(">>>"):
            paragraphs.append(_fenced(paragraph, "pycon"))
        elif paragraph.startswith(" "):
            paragraphs.append(_fenced(textwrap.dedent(paragraph), "text"))
        else:
            paragraphs.append("\n".join(map(_prose, re.split(r"\n(?=- )", paragraph))))
    return paragraphs


def _prose(text: str) -> str:
    """Text on one line, with nothing outside its backticks that Markdown would take for a tag or for emphasis."""
    pieces = re.split("(`[^`]*`)", " ".join(text.split()))
    for i in range(0, len(pieces), 2):
        escaped = re.sub(r"[\\*<$~]|(?<!\w)_|(?<=\])\(", r"\\\g<0>", pieces[i])
        pieces[i] = re.sub(r"\bdocs/([\w-]+\.md)", r"[\g<0>](../\1)", escaped)
    return "".join(pieces)


def main() -> None:
    files = render(public_pages())
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.glob("*.md"):
        if path.name not in files and path.read_text(encoding="utf-8").startswith(NOTICE):
            path.unlink()
    for name, text in files.items():
        (FOLDER / name).write_text(text, encoding="utf-8")
    print(f"Wrote {len(files)} pages in {FOLDER}")


if __name__ == "__main__":
    main()
