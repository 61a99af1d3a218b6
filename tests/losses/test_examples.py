"""The examples in the docstrings of `rljax.losses` and `rljax.advantages`, whose results were worked by hand."""

import doctest
import importlib
import inspect
import pathlib
import pkgutil
import re

import jax.numpy as jnp
import pytest
from formulas import compiled

from rljax import advantages, losses

PACKAGES = (advantages, losses)
MODULES = [
    importlib.import_module(module.name)
    for package in PACKAGES
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
]
PAGE = pathlib.Path(__file__).parents[2] / "docs/formulas.md"
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


class ToThreeDecimals(doctest.OutputChecker):
    """Compares numbers to within a thousandth, and all else but white space exactly."""

    def check_output(self, want, got, optionflags):
        if "".join(NUMBER.sub("#", want).split()) != "".join(NUMBER.sub("#", got).split()):
            return False
        wanted = [float(number) for number in NUMBER.findall(want)]
        return [float(number) for number in NUMBER.findall(got)] == pytest.approx(wanted, abs=1e-3)


def public_functions(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public_functions(value) if inspect.ismodule(value) else [value]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__.removeprefix("rljax."))
def test_each_example_gives_the_result_that_it_shows(module):
    runner = doctest.DocTestRunner(ToThreeDecimals(), verbose=False)
    for examples in doctest.DocTestFinder().find(module, extraglobs={"jnp": jnp}):
        name = examples.name.rpartition(".")[2]
        if re.fullmatch(r"rljax\.\w+\._\w+", module.__name__) and inspect.isfunction(examples.globs.get(name)):
            examples.globs[name] = compiled(examples.globs[name])
        runner.run(examples)
    assert runner.failures == 0


def test_every_public_function_has_an_example_that_calls_it():
    def has_example(fn):
        examples = doctest.DocTestParser().get_examples(fn.__doc__)
        return any(f"{fn.__name__}(" in x.source for x in examples) and any(x.want for x in examples)

    assert [fn.__name__ for package in PACKAGES for fn in public_functions(package) if not has_example(fn)] == []


def test_the_page_lists_every_function_and_its_examples_run():
    text = PAGE.read_text()
    for package in PACKAGES:
        section = text.split(f"## `{package.__name__}`")[1].split("\n## ")[0]
        assert sorted(re.findall(r"`(\w+)`", section)) == sorted(set(package.__all__) - {"control"})
    results = doctest.DocTestRunner(verbose=False).run(doctest.DocTestParser().get_doctest(text, {}, "page", None, 0))
    assert results.attempted and not results.failed


@pytest.mark.parametrize(
    ("got", "accepted"),
    [("[ 0.33333334 -1e-08]\n", True), ("[0.335 0.]", False), ("[-0.333 0.]", False), ("[[0.333 0.]]", False),
     ("[0.333 nan]", False)],
)  # fmt: skip
def test_the_checker_forgives_only_rounding(got, accepted):
    assert ToThreeDecimals().check_output("[0.333 0.]", got, 0) == accepted
