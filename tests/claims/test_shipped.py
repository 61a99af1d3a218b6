"""The claims in experiments/papers/, their stored results, and the pages that are written from those."""

import json
import pathlib
import runpy

import pytest

from rljax import claim_files
from rljax.claims import Trial, _trials
from rljax.cli import main
from rljax.recipes import FROM_DESCRIPTION, METHODS
from rljax.recipes.control_defaults import CONTROL
from rljax.recipes.denoiser_defaults import DENOISER_METHODS
from rljax.runtime import phases
from rljax.runtime.trained import is_control
from rljax.training import Objective

ROOT = pathlib.Path(__file__).parents[2]
ALL_METHODS = {*METHODS, *DENOISER_METHODS, *(f"control:{name}" for name in CONTROL)}


def with_used(arms):
    for arm in arms:
        yield arm
        yield from with_used(arm.uses.values())


@pytest.mark.parametrize("name", claim_files.shipped())
def test_its_configs_are_built_and_its_result_is_of_this_claim(name, tmp_path):
    claim = claim_files.load(name)
    assert set(claim.methods) <= ALL_METHODS
    for arm in with_used(claim.arms):
        if arm.config:
            trial = Trial(7, tmp_path, dict.fromkeys(arm.uses, "a/run"), "", searching=False, smoke=False)
            config = _trials.config_of(arm, trial, 1e-3)
            runs = list(phases.runs_of(config).values())
            given = list(config.phases.values()) if phases.has_phases(config) else runs
            assert [run.seed for run in given] == [90000] * arm.shared_phases + [7] * (len(runs) - arm.shared_phases)
            assert runs[-1].optimizer.learning_rate == 1e-3
            assert all(is_control(run) or Objective.of_config(run).loss.terms for run in runs)

    record = claim_files.results().get(name)
    if record:
        stated = (claim.paper, claim.statement, list(claim.methods), [arm.name for arm in claim.arms])
        assert (record["paper"], record["claim"], record["methods"], [arm["name"] for arm in record["arms"]]) == stated
        assert claim.rule([arm["figures"] for arm in record["arms"]]).holds is record["holds"]


def test_every_method_has_a_claim():
    named = {method for name in claim_files.shipped() for method in claim_files.load(name).methods}
    assert named == ALL_METHODS and FROM_DESCRIPTION < ALL_METHODS
    assert set(claim_files.results()) <= set(claim_files.shipped())


def test_the_pages_of_methods_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/methods.py"))
    stale = [path.name for path, text in script["pages"]().items() if path.read_text() != text]
    assert not stale, "Run python scripts/methods.py."


def test_a_claims_entry_shows_the_arms_that_are_not_judged():
    page = (ROOT / "docs/methods-online.md").read_text()
    assert "| GRPO (not judged) | 0.671 ± " in page.partition("### `sws`")[2].partition("###")[0]


def test_the_list_has_every_claim_as_last_measured(capsys):
    main(["reproduce", "--list", "--json"])
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    stored = claim_files.results()["ghpo"]
    assert list(rows) == claim_files.shipped()
    assert rows["ghpo"] == {"name": "ghpo", "paper": "GHPO", "holds": stored["holds"], "minutes": stored["minutes"]}


@pytest.mark.parametrize(("given", "claim"), [("psr", "nsr"), ("control:sac", "control_sac"), ("crt", "curiosity")])
def test_a_claim_is_found_by_its_method_or_its_paper(given, claim):
    assert claim_files.resolve(given) == claim


# Most of these share their compiled programs, and so take a second each. One test, so that one worker has them all.
SMOKED = ["max_rl", "pass_at_k", "nsr", "w_reinforce", "mgpo", "asymre", "tis", "self", "prefix_rl", "starc"]


def test_ten_claims_run(tmp_path, capsys):
    for name in SMOKED:
        main(["reproduce", name, "--smoke", "--seeds=0", f"--workdir={tmp_path}", "--json"])
        result = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert result["paper"] == claim_files.load(name).paper
        assert len(result["method"]) == len(result["baseline"]) == 1 and not result["holds"]
        assert (tmp_path / f"{name}-smoke.png").exists()
    assert len(list((tmp_path / "shared").iterdir())) == 1  # the programmer, whom all but the last start from
