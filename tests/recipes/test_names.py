"""The names of methods, and those under which their formulas have been stored."""

import importlib

import pytest

from rljax import UsageError, recipes
from rljax.runtime.workdir import function_names
from rljax.runtime.workdir._renamed import RENAMED


def test_each_method_is_the_public_function_of_its_name():
    for name, method in recipes.METHODS.items():
        assert name in recipes.__all__
        assert getattr(recipes, name) is method.recipe
        assert method.recipe.__name__ == name


@pytest.mark.parametrize("make", [recipes.text_config, recipes.denoiser_config])
@pytest.mark.parametrize("arguments", [dict(method="gpro"), dict(method_settings={"gpro": {"steps": 1}})])
def test_a_misspelt_method_is_refused(make, arguments):
    with pytest.raises(UsageError, match="Did you mean 'grpo'"):
        make(**arguments)


def test_each_renamed_function_is_found_and_is_not_a_method():
    methods = {method.recipe for method in recipes.METHODS.values()}
    for stored, today in RENAMED.items():
        found = function_names.resolve(stored)
        assert found and found not in methods, stored
        assert found.__name__ == today.partition(":")[2]


def test_no_name_that_was_given_up_is_in_use_again():
    """A run that stored the new function would be given the old one."""
    for stored in RENAMED:
        package, _, name = stored.partition(":")
        if package.startswith("rljax."):
            importlib.import_module(package)
            assert function_names._defined_under(package, name) == [], stored
