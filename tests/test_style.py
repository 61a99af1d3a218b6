"""The rules of docs/contributing.md that no linter holds."""

import ast
import pathlib

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = [path for folder in ("rljax", "experiments") for path in sorted((ROOT / folder).rglob("*.py"))]


def package_of(path):
    top, *rest = path.relative_to(ROOT).with_suffix("").parts
    return rest[0] if top == "rljax" else top


def private_imports(source, package):
    """What `source`, a file of that package, imports from another's modules or names that have an underscore."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    ours = [name for name in names if name.startswith("rljax.") and "._" in name]
    return [name for name in ours if name.split(".")[1] != package]


def test_the_check_tells_private_imports_from_allowed_ones():
    source = "from rljax.data import _hub, files\nimport rljax.models._layers\nfrom rljax.chat._forms import Forms"
    assert private_imports(source, "chat") == ["rljax.data._hub", "rljax.models._layers"]


def test_no_package_imports_anothers_private_module():
    found = {path: private_imports(path.read_text(), package_of(path)) for path in SOURCES}
    assert {name: imports for name, imports in found.items() if imports} == {}


def test_under_two_in_a_hundred_assignments_are_paired():
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    paired = [x for x in assignments if isinstance(x.targets[0], ast.Tuple) and isinstance(x.value, ast.Tuple)]
    assert len(paired) < 0.02 * len(assignments)


def test_no_interface_has_any_in_its_signatures():
    """Every protocol, and the classes that users' own parts plug into."""
    public = [path for path in SOURCES if path.name == "_run.py" or not path.name.startswith("_")]
    classes = [x for path in public for x in ast.parse(path.read_text()).body if isinstance(x, ast.ClassDef)]
    named = {"Agent", "Field", "Net", "Objective", "Optimizer", "Run", "RunState", "TrainState", "Trainer", "Wrapper"}
    interfaces = [x for x in classes if x.name in named or any("Protocol" in ast.unparse(base) for base in x.bases)]
    assert {"Learner", "Policy", "Simulator", "Source", *named} <= {x.name for x in interfaces}
    loose = [x.name for x in interfaces if any(isinstance(y, ast.Name) and y.id == "Any" for y in ast.walk(x))]
    assert loose == []
