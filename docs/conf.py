"""Sphinx's settings for the manual's site, which `scripts/docs` builds.

The source folder is the repository's root, so that pages link to the changelog and to source files as they do on a git
host. A linked file that is not a page is copied into the site.
"""

from sphinx.application import Sphinx

# The sidebar. A page that is in neither table, nor in docs/api, is an error.
SECTIONS = {
    "Getting started": [
        "Overview <../README>",
        "getting-started",
        "tutorial",
        "from-trl",
        "experiments",
        "report",
        "samples",
        "checkpoints",
    ],
    "Guides": [
        "Your data <data>",
        "Your reward <rewards>",
        "Your model <models>",
        "An agent <agents>",
        "Longer runs <phases>",
        "Images <vision>",
        "Denoisers <denoisers>",
        "Control <control>",
        "A GPU <gpus>",
        "A pod <scaling>",
    ],
    "Methods and evidence": ["methods", "claims", "formulas"],
    "Reference": ["configs", "extending", "architecture", "reliability", "api/README", "contributing", "../CHANGELOG"],
}
SUBPAGES = {
    "docs/data": ["datasets", "chat", "preferences"],
    "docs/rewards": ["math-checker", "tasks", "judges", "judging-parts", "reward-models"],
    "docs/models": ["own", "parts"],
    "docs/agents": ["environments", "existing", "roles", "forks"],
    "docs/phases": ["task-pool", "search"],
    "docs/control": ["control-environments", "using-agents", "control-*"],
    "docs/gpus": ["long-replies", "performance"],
    "docs/scaling": ["launch"],
    "docs/methods": [
        "methods-online",
        "methods-preferences",
        "methods-rewards",
        "methods-agents",
        "methods-reasoning",
        "methods-vision",
        "methods-denoisers",
        "methods-control",
    ],
    "docs/api/README": ["rljax", "*"],
}

project = "rljax"
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md"]
exclude_patterns = [".*", "build", "runs"]  # large folders, which Sphinx would otherwise walk

extensions = ["myst_parser"]
myst_heading_anchors = 6
highlight_language = "none"
smartquotes = False  # it would turn --flag into a dash
suppress_warnings = ["misc.highlighting_failure"]  # a signature in the reference is not whole Python

html_theme = "furo"
html_title = "rljax"
html_static_path = ["_site/static"]
html_css_files = ["manual.css"]
html_extra_path = ["_site/index.html"]
html_copy_source = False
html_use_index = False
html_show_copyright = False


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Appends Sphinx's `toctree` to a page as it is read, so that the files stay plain Markdown."""
    if page == root_doc:
        for caption, entries in SECTIONS.items():
            source[0] += _toctree(f":caption: {caption}", entries)
    if page in SUBPAGES:
        source[0] += _toctree(":glob:", SUBPAGES[page])


def _toctree(option: str, entries: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", option, "", *entries, "```", ""])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
