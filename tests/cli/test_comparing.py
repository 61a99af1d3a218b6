import numpy as np
import pytest
from helpers import lines, smoke

import rljax
from rljax.cli import main
from rljax.runtime.logs import history
from rljax.runtime.workdir.folder import Workdir


def test_the_interquartile_mean_ignores_the_extremes():
    middle, low, high = history.interquartile([0, 1, 2, 3, 100])
    assert middle == 2 and low < 2 < high
    np.testing.assert_array_equal(history.interquartile([0.5]), 0.5)


def test_a_sweep_resumes_and_is_plotted(tmp_path, capsys):
    sweep = ["sweep", "--config=toy:smoke", "--vary=optimizer.learning_rate=0,1e-2", f"--workdir={tmp_path / 'sweep'}"]
    main([*sweep, "--methods=grpo", "--seeds=1", "--metric=entropy"])
    first = tmp_path / "sweep/grpo,smoke/optimizer.learning_rate=0/seed=0"
    before = lines(first)
    capsys.readouterr()
    main([*sweep, "--methods=grpo", "--seeds=2", "--metric=entropy"])
    assert lines(first) == before  # with its timings, so it did not run again
    mean = (before[-1]["entropy"] + lines(first.with_name("seed=1"))[-1]["entropy"]) / 2
    assert f"| grpo,smoke optimizer.learning_rate=0 | {mean:.3f} |" in capsys.readouterr().out

    groups = history.grouped(history.find([str(tmp_path)]))
    assert {label: len(runs) for label, runs in groups.items()} == {
        f"grpo,smoke optimizer.learning_rate={rate}": 2 for rate in (0.0, 0.01)
    }
    main(["plot", str(tmp_path), f"--output={tmp_path / 'plot.svg'}"])
    assert "pass@k" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(SystemExit, match="Did you mean 'entropy'"):
        main(["plot", str(tmp_path), "--metric=entropi"])


def test_runs_from_python_are_read_and_named_by_their_folders(tmp_path):
    for name, method in (("plain", "grpo"), ("$mine$", "rloo")):
        for seed in range(2):
            (workdir := tmp_path / name / f"seed{seed}").mkdir(parents=True)
            Workdir(workdir).write_header(smoke({"seed": seed}, method=method), {}, resuming=False)
            logged = f'{{"step": 0, "loss": null}}\n{{"step": 1, "loss": {seed}}}\n{{"step": 2, "lo'  # a live run
            (workdir / "metrics.jsonl").write_text(logged)
    np.testing.assert_array_equal(rljax.runtime.metrics(workdir)["loss"], [[1], [1]])
    figure = rljax.plot(tmp_path)
    assert [text.get_text() for text in figure.legends[0].texts] == ["$mine$ (2 seeds)", "plain (2 seeds)"]
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 0.5]]
    assert not figure.legends[0].texts[0].get_parse_math()


def test_a_misspelt_method_stops_a_sweep_before_any_run(tmp_path):
    with pytest.raises(SystemExit, match="Did you mean 'gspo'"):
        main(["sweep", "--config=toy", "--methods=grpo,gsppo", f"--workdir={tmp_path}"])
    assert not any(tmp_path.iterdir())
