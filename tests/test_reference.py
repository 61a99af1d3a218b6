"""docs/api/ is what scripts/reference.py makes of today's docstrings, and it says what they say."""

import collections
import html
import importlib
import inspect
import pathlib
import re
import runpy

import markdown_it
import pytest

import rljax

ROOT = pathlib.Path(__file__).parents[1]
FOLDER = ROOT / "docs/api"
SCRIPT = runpy.run_path(str(ROOT / "scripts/reference.py"))


@pytest.fixture(scope="module")
def pages():
    return SCRIPT["public_pages"]()


@pytest.fixture(scope="module")
def files(pages):
    return SCRIPT["render"](pages)


def test_the_pages_are_up_to_date(files):
    written = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.iterdir()}
    stale = sorted(name for name in files | written if files.get(name) != written.get(name))
    assert stale == [], "Run python scripts/reference.py"


def test_the_pages_have_the_names_that_python_finds(pages):
    assert {"rljax", "rljax.losses.control"} < {page.module.path for page in pages}
    for page in pages:
        module = importlib.import_module(page.module.path)
        names = {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
        assert {name.name for name in page.names} == names


def test_every_public_module_function_and_class_has_a_docstring(pages):
    undescribed = [page.module.path for page in pages if not page.module.docstring]
    for page in pages:
        undescribed += [name.path for name in page.names if not (name.target.is_attribute or name.target.docstring)]
    assert undescribed == []


def test_every_link_leads_to_one_heading(files):
    anchors = {}
    for file, text in files.items():
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors[file] = collections.Counter(re.sub(r"[^\w -]", "", title.lower()) for title in titles)
    for file, text in files.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
            if path.startswith("../"):
                assert (FOLDER / path).resolve().exists(), path
            else:
                assert (path or file) in files and (not anchor or anchors[path or file][anchor] == 1), (path, anchor)


def test_markdown_shows_every_character_of_every_docstring(pages):
    """So no shape becomes a link, no product becomes emphasis, and no <think> becomes a tag."""
    renderer = markdown_it.MarkdownIt()

    def characters(text):
        text = re.sub(r"^ *(- |Examples?:$)", "", text, flags=re.MULTILINE)
        return re.sub(r"[\s`]", "", text)

    for name in SCRIPT["homes_of"](pages).values():
        if name.target.docstring:
            docstring = name.target.docstring.value
            shown = html.unescape(re.sub(r"<[^>]*>", "", renderer.render(SCRIPT["markdown"](docstring))))
            assert characters(shown) == characters(docstring), name.path


def test_an_entry_has_the_signature_the_shapes_and_the_example(files):
    entry = files["losses.md"].partition("## `rljax.losses.reinforce`")[2].partition("\n## ")[0]
    assert "```py\ndef reinforce(logprobs: ArrayLike, advantages: ArrayLike) -> jax.Array\n```" in entry
    assert "\n- `advantages`: broadcastable to [..., T].\n" in entry
    assert "```pycon\n>>> print(reinforce([-1.0, -2.0], 0.5))\n[0.5 1.]\n```" in entry


def test_a_class_has_its_fields_and_methods_but_not_the_internal_ones(files):
    assert "\n    tokens: np.ndarray  # [P, G, T]\n" in files["types.md"] and "### `Rollouts.join`" in files["types.md"]
    assert "### `Sampler.__call__`" in files["sampling.md"]
    assert hasattr(rljax.sampling.Sampler, "prompt_sizes") and "prompt_sizes" not in files["sampling.md"]
    assert "config_json" not in files["models.md"]
