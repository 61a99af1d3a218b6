import pathlib
import shutil
import sys

from helpers import command, lines, run

ROOT = pathlib.Path(__file__).parents[1]


def test_a_wheel_has_every_module_and_runs_a_shipped_experiment_outside_the_checkout(tmp_path, monkeypatch):
    source = tmp_path / "source"
    site = tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "runs", "build", "exported", "stored", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignored)
    offline = ["--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    run([sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *offline, "--target", site, source])
    shutil.rmtree(source)
    assert [path for path in ROOT.glob("rljax/**/*.py") if not (site / path.relative_to(ROOT)).exists()] == []
    assert (site / "bin/rljax").exists()

    argv = command("train", "--config=gsm8k:smoke", "--config.steps=1", "--workdir=run")
    argv[2] = f"import rljax; assert rljax.__file__.startswith({str(site)!r}); {argv[2]}"
    argv[2] += f"; import rljax.experiments.gsm8k as m; assert m.__file__.startswith({str(site)!r})"
    monkeypatch.delenv("GLIBC_TUNABLES")  # so that the command sets its own, and starts afresh
    run(argv, {"PYTHONPATH": str(site)}, cwd=tmp_path)
    assert "eval/score" in lines(tmp_path / "run")[-1]
