import importlib.metadata
import os
import pathlib
import re
import shutil
import subprocess

import jupyter_client
import nbclient
import nbformat
import pytest
from helpers import lines
from jupyter_core.utils import run_sync

import rljax

ROOT = pathlib.Path(__file__).resolve().parents[1]
NOTEBOOKS = {path.stem: nbformat.read(path, 4) for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
# The figures that it draws, the runs that it leaves, and something that it prints.
EXPECTED = {
    "1_grpo": (1, 1, r"Right on held-out sums: \d"),
    "2_new_method": (2, 2, r"The likeliest reply: \[2 0 1\]"),
    "3_preferences": (2, 2, r"After: \d+ of 16 replies"),
    "4_agent": (1, 2, r"After GRPO: held-out score \d.*\nHow many \w+ are left\? -> "),
    "5_control": (2, 1, r"Last returns: median \d"),
    "6_vision": (2, 1, r"Right on held-out pictures: \d"),
    "7_denoiser": (2, 2, r"Ink: \d"),
}
# transformers would spend longer on importing torch than a notebook takes.
WITHOUT_TORCH = """
import gc
from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args, **kwargs: None if name == "torch" else find_spec(name, *args, **kwargs)
gc.set_threshold(50_000, 20, 100)
"""


# The notebooks share a kernel, to import everything once. Each begins with no names, in a folder of its own.
AFRESH = """
%reset -f
__import__("os").chdir({folder!r})
__import__("logging").getLogger("rljax").setLevel("INFO")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    home = tmp_path_factory.mktemp("kernel")
    folders = {key: str(home / key) for key in ("HF_HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR")}
    manager = jupyter_client.AsyncKernelManager()
    run_sync(manager.start_kernel)(env=os.environ | folders | {"RLJAX_SMOKE": "1", "HF_HUB_OFFLINE": "1"})
    execute(manager, [f"exec({WITHOUT_TORCH!r}, {{}})"])  # with names of its own, which %reset leaves alone
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


def execute(kernel, sources):
    """Runs cells with these sources, and returns them with their outputs."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = nbclient.NotebookClient(notebook, km=kernel, timeout=600)
    try:
        return client.execute().cells
    finally:
        client.kc.stop_channels()


def code(name):
    return [cell for cell in NOTEBOOKS[name].cells if cell.cell_type == "code"]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_with_every_cell_run_twice(name, kernel, tmp_path):
    figures, runs, printed = EXPECTED[name]
    sources = [cell.source for cell in code(name) for _ in range(2)]
    _, *executed = execute(kernel, [AFRESH.format(folder=str(tmp_path)), *sources])

    for cells in (executed[0::2], executed[1::2]):
        outputs = [output for cell in cells for output in cell.outputs]
        text = "".join(x.get("text") or x.data["text/plain"] for x in outputs)
        assert not re.search("warn|traceback|error", text, re.IGNORECASE), text
        assert re.search(printed, text) and len(text) < 10_000, text
        assert sum("image/png" in x.get("data", {}) for x in outputs) == figures
    workdirs = [file.parent for file in tmp_path.glob("runs/**/metrics.jsonl")]
    assert len(workdirs) == runs
    for first, *trained in map(lines, workdirs):
        assert [line["step"] for line in trained] == [1, 2, 3]
        assert first["eval/score"] is not None and trained[-1]["eval/score"] is not None
        assert any(line["grad_norm"] > 0 for line in trained)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_has_no_outputs_the_same_first_cell_and_only_public_names(name):
    nbformat.validate(NOTEBOOKS[name])
    assert NOTEBOOKS[name].metadata.kernelspec.name == "python3"
    assert not any(cell.outputs or cell.execution_count for cell in code(name))
    assert code(name)[0].source == code("1_grpo")[0].source
    text = "\n".join(cell.source for cell in NOTEBOOKS[name].cells)
    for first, second in re.findall(r"\brljax\.(?!experiments )(\w+)(?:\.(\w+))?", text):
        assert first in rljax.__all__ and (not second or second in getattr(rljax, first).__all__)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Runs the first cell where rljax is missing, with a stand-in for pip. Returns "INSTALLED -REMOVED"."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)

    def install(source="", gpu=False, failure=b"", installed=()):
        asked = []

        def pip(argv, **_):
            asked.append(argv[1:])
            return subprocess.CompletedProcess(argv, bool(failure), b"", failure)

        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", lambda name: [name] if name in installed else [])
            patch.setattr(shutil, "which", lambda _: gpu)
            patch.setattr(subprocess, "run", pip)
            patch.setattr(subprocess, "check_call", pip)
            exec(code("1_grpo")[0].source.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        *removals, installation = asked
        assert installation[:-1] == ["-m", "pip", "install"]
        assert all(words[2] == "uninstall" for words in removals)
        return " ".join([installation[-1], *(f"-{word}" for words in removals for word in words if word in installed)])

    return install


def test_the_first_cell_installs_a_url_a_wheel_or_the_checkout_around_it(install, tmp_path, monkeypatch):
    assert install("git+file://localhost/a.git@main", gpu=True) == "rljax[cuda] @ git+file://localhost/a.git@main"
    (tmp_path / "a b.whl").touch()
    assert install("a b.whl") == f"rljax @ {tmp_path.as_uri()}/a%20b.whl"
    monkeypatch.chdir(ROOT / "notebooks")
    assert install() == f"rljax @ {ROOT.as_uri()}"
    with pytest.raises(RuntimeError, match="No space left"):
        install(failure=b"No space left")


@pytest.mark.parametrize("gpu", [False, True])
def test_the_first_cell_leaves_one_cuda_plugin_and_upgrades_it_with_jax(install, gpu):
    url = "git+file://localhost/a.git"
    old = "jax-cuda12-plugin"
    new = "jax-cuda13-plugin"
    assert install(url, gpu, installed=[old]) == f"rljax[cuda12] @ {url}"  # as on Colab
    assert install(url, gpu, installed=[new]) == f"rljax[cuda] @ {url}"
    assert install(url, gpu, installed=[old, new]) == f"rljax[cuda12] @ {url} -{new}"


@pytest.mark.parametrize("source", ["", "rljax", "missing.whl"])
def test_the_first_cell_never_installs_by_name(install, source):
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        install(source)
