"""Filling in the page's template, with its scripts and its style inside it."""

import base64
import dataclasses
import functools
import hashlib
import importlib.resources
import json

import jinja2
import markupsafe
import plotly.offline

from rljax.reporting._levels import shown

# In the order in which they run. Each says at its top what it does.
_SCRIPTS = (
    "dom.js", "data.js", "tokens.js", "reply.js", "state.js", "views.js", "controls.js", "curves.js", "gallery.js",
    "main.js",
)  # fmt: skip


def render(**values: object) -> str:
    """Returns page/report.html, filled in with the values. All are escaped."""
    scripts = list(map(_page_file, _SCRIPTS))
    html = _template().render(
        style=markupsafe.Markup(_page_file("report.css")),
        scripts=[markupsafe.Markup(script) for script in scripts],
        plotly=markupsafe.Markup(plotly.offline.get_plotlyjs()),
        policy=_content_security_policy(scripts),
        **values,
    )
    return html.encode("utf-8", "backslashreplace").decode("utf-8")  # a lone surrogate is spelt out


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = shown
    environment.filters["thousands"] = "{:,}".format
    environment.filters["as_json"] = functools.partial(json.dumps, default=dataclasses.asdict)
    return environment.from_string(_page_file("report.html"))


def _page_file(name: str) -> str:
    return (importlib.resources.files("rljax.reporting") / "page" / name).read_text(encoding="utf-8")


def _content_security_policy(scripts: list[str]) -> str:
    """Returns the rules by which a browser makes no request for the page, and runs no script but these.

    They may also run a blob, which only they can make. That is how Plotly is loaded.
    """
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {allowed} blob:; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
