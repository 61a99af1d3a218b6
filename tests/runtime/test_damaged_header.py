"""A config.json that is damaged, or was edited wrongly."""

import json
import math
import pathlib

import pytest

from rljax import UsageError
from rljax.runtime import saved_config

STORED = pathlib.Path(__file__).parents[1] / "stored/format_1"
MISSING = object()


def revived(folder, run, key, value):
    header = json.loads((STORED / run / "config.json").read_bytes())
    *path, last = key.split("/")
    parent = header
    for name in path:
        parent = parent[name]
    parent[last] = value
    if value is MISSING:
        del parent[last]
    (folder / "config.json").write_text(json.dumps(header))
    return saved_config.revived(str(folder), trusted=True)


@pytest.mark.parametrize(
    ("run", "key", "value", "cause"),
    [
        ("text", "config/recipe", MISSING, "it has no config.recipe"),
        ("text", "variant", 1, "variant must be text"),
        ("text", "first_format", "1", "first_format must be a number"),
        ("text", "config/env", "maze", "config.env must be an object"),
        ("text", "config/seed", json.loads("[" * 40 + "]" * 40), "nested more than 32 deep"),
        ("text", "config/data/path", 1, "data.path must be a path"),
        ("text", "config/data/source/fn", [1], r"The run used \[1\]"),
        pytest.param("text", "config/data/source/fn", "rljax" + ".a" * 900 + ":f", "The run used", id="dots"),
        ("text", "config/a.b", 1, "is damaged"),
        ("sac", "config/env/name", None, "config.env.name must be text"),
    ],
)
def test_the_entry_that_is_wrong_is_named(run, key, value, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        revived(tmp_path, run, key, value)


def test_an_infinity_among_numbers_is_a_number_again(tmp_path):
    assert revived(tmp_path, "text", "config/data/source/ending", [0, "inf"]).data.source.ending == (0, math.inf)
    assert revived(tmp_path, "text", "config/model/words", ["a", "inf"]).model.words == ("a", "inf")
