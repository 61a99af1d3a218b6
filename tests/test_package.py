import pathlib
import shutil
import sys

from helpers import lines, run

ROOT = pathlib.Path(__file__).parents[1]


def test_a_wheel_runs_a_shipped_experiment_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "exported", "*.egg-info"))
    run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source])
    shutil.rmtree(source)
    check = "import rljax.experiments.gsm8k as m, rljax.cli; assert 'site' in m.__file__; rljax.cli.main()"
    argv = [sys.executable, "-c", check, "train", "--config=gsm8k:smoke", "--workdir=run"]
    run(argv, {"PYTHONPATH": str(site)}, cwd=tmp_path)
    assert "eval/score" in lines(tmp_path / "run")[-1]
    assert (site / "bin/rljax").exists()
