"""Runs the notebooks' install cell among Colab's package versions, and checks that it leaves one CUDA plugin.

    python3.13 experiments/benchmarks/colab.py pip-freeze.gpu.txt

That file is in https://github.com/googlecolab/backend-info; run this with the Python that it names. Colab's pip is
installed. Each other package is a stand-in with a name and a version, which pip keeps or replaces with a real one.
"""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[2]
_SHOWN = re.compile(r"jax|jaxlib|jax-cuda.*|rljax|nvidia-.*")


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _stand_in(site: pathlib.Path, name: str, version: str) -> None:
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")


def _after_the_cell(pins: dict[str, str], home: pathlib.Path) -> dict[str, str]:
    """Returns the version of every package."""
    python = home / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"pip=={pins['pip']}"], check=True)
    (site,) = home.glob("venv/lib/*/site-packages")
    for name, version in pins.items():
        if name != "pip":
            _stand_in(site, name, version)
    (home / "venv/bin/nvidia-smi").touch(mode=0o755)

    checkout = home / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "tests", "runs", "build", "__pycache__"))
    cells = json.loads((ROOT / "notebooks/1_grpo.ipynb").read_bytes())["cells"]
    cell = next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([python, "-c", cell], cwd=checkout / "notebooks", env=environment, check=True)
    installed = [folder.stem.split("-") for folder in site.glob("*.dist-info")]
    return {_canonical(name): version for name, version in installed}


def main(pins_file: str) -> None:
    lines = re.findall(r"^([\w.-]+)==(\S+)$", pathlib.Path(pins_file).read_text(), re.MULTILINE)
    before = {_canonical(name): version for name, version in lines}
    with tempfile.TemporaryDirectory() as home:
        after = _after_the_cell(before, pathlib.Path(home))
    for name in sorted(filter(_SHOWN.fullmatch, before | after)):
        if before.get(name) != after.get(name):
            print(f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}")
    plugins = {name: version for name, version in after.items() if re.fullmatch(r"jax-cuda\d+-pjrt", name)}
    if list(plugins.values()) != [after["jaxlib"]]:
        sys.exit(f"With jaxlib {after['jaxlib']}, the CUDA plugins are {plugins}.")
    print(f"One CUDA plugin is left, of jaxlib's version: {plugins}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
