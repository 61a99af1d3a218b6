"""Each finding appears when it should, and stays away when it should."""

import pytest
from made_up_runs import held_out, row, training, write_run

from rljax.reporting._findings import findings_of
from rljax.reporting._runs import find_runs
from rljax.reporting._samples import Samples, View

# The curves of `rljax train --config=toy`, every 25 steps.
HEALTHY = held_out(0.011, 0.041, 0.147, 0.475, 0.802, 0.906, 0.985) | {
    "reward/mean": training(0.01, 0.027, 0.129, 0.426, 0.844, 0.926, 0.984),
    "rewards/right_ending": training(0.01, 0.027, 0.129, 0.426, 0.844, 0.926, 0.984),
    "entropy": training(1.77, 1.605, 1.353, 0.829, 0.4, 0.167, 0.067, noise=0.01),
    "length/truncated": training(0.35, 0.348, 0.258, 0.023, 0.008, 0.004, 0.0, noise=0.003),
    "reward/errors": training(0, noise=0),
}
FLAT = held_out(0.3, 0.31, 0.29, 0.3)
RISING = training(0.2, 0.9)
COLLAPSING = training(1.5, 0.1, 0.05, 0.05, noise=0.005)


@pytest.fixture
def find(tmp_path):
    def find(curves, rows=(), **more):
        folder = write_run(tmp_path / "run", curves, rows, **more)
        return findings_of(find_runs([folder])[0], Samples(folder / "samples.jsonl"))

    return find


QUIET = {
    "healthy": HEALTHY,
    "healthy, evaluated twice": {name: curve for name, curve in HEALTHY.items() if "eval" not in name}
    | held_out(0.011, 0.985),
    "solved early": held_out(0.1, 0.97, 0.99, 0.98) | {"rewards/style": RISING, "entropy": COLLAPSING},
    "both rise": held_out(0.2, 0.3, 0.4, 0.5) | {"rewards/style": RISING},
    "both level off": held_out(0.2, 0.6, 0.6, 0.6) | {"rewards/style": training(0.2, 0.9, 0.9, 0.9)},
    "the reward is noise": FLAT | {"rewards/style": training(0.5, noise=0.3)},
    "too few tasks to show the rise": held_out(0.3, 0.38, error=0.05) | {"rewards/right_ending": training(0.3, 0.42)},
    "a dip within the noise": held_out(0.2, 0.5, 0.44, error=0.03),
    "never right, by chance once": held_out(0.011, 0.003, 0.0, error=0.002),
    "surer as it learns": held_out(0.1, 0.3, 0.45, 0.6) | {"entropy": COLLAPSING, "reward/mean": training(0.1, 0.6)},
    "always right": held_out(0.1, 0.99) | {"groups/no_signal": training(1, noise=0)},
    "learns to stop": {"length/truncated": training(0.9, 0.0, 0.0, noise=0)},
    "no evaluation yet": {"rewards/style": RISING},
    "nothing logged": {},
}


@pytest.mark.parametrize("name", QUIET)
def test_there_is_no_false_alarm(name, find):
    assert find(QUIET[name]) == []


ALARMING = {
    "a flat score": ("hacking", "“style” rises", FLAT | {"rewards/style": RISING, "rewards/other": training(0.5)}),
    "a score that levels off": ("hacking", "From step 50", held_out(0.1, 0.5, 0.5, 0.5) | {"rewards/style": RISING}),
    "right by chance": ("hacking", "barely", held_out(0.01, 0.05, error=0.004) | {"rewards/style": RISING}),
    "overfitting": ("hacking", "does not carry over", FLAT | {"rewards/right_ending": RISING}),
    "a fall": ("peak", "0.8 ± 0.015 at step 50, and is 0.3 ± 0.015", held_out(0.1, 0.8, 0.5, 0.3)),
    "stuck": ("entropy", "0.3 ± 0.015 at step 0, and is 0.3", FLAT | {"entropy": COLLAPSING}),
    "stuck after some gain": (
        "entropy",
        "training reward was",
        held_out(0.1, 0.4) | {"entropy": COLLAPSING, "reward/mean": training(0.1, 0.4, 0.4, 0.4, 0.4)},
    ),
    "rambling": ("cut_off", "40% of replies", {"length/truncated": training(0, 0, 0.4, 0.4, noise=0)}),
    "rambling offline": ("cut_off", "last evaluation", {"eval/length/truncated": {0: 0.0, 9: 0.5}}),
    "never right": ("no_signal", "100% of the groups", held_out(0, 0) | {"groups/no_signal": training(1, noise=0)}),
    "errors": ("failures", "environment failed: 7.", {"reward/errors": {1: 3, 2: 0, 3: 4}}),
    "an outage": ("failures", "was unavailable: 2.", {"eval/unavailable": {0: 2}}),
    "not finite": ("skipped", "first at step 2", {"skipped_updates": {1: 0, 2: 1}}),
}


@pytest.mark.parametrize("name", ALARMING)
def test_the_alarm_is_raised_with_its_evidence(name, find):
    kind, words, curves = ALARMING[name]
    (finding,) = find(curves)
    assert finding.kind == kind and words in f"{finding.title} {finding.evidence}"


@pytest.mark.parametrize(("weight", "curve", "expected"), [(0, RISING, 0), (-1, RISING, 0), (-1, training(9, 2), 1)])
def test_only_a_reward_that_training_improves_can_be_hacked(weight, curve, expected, find):
    found = find(FLAT | {"rewards/style": curve}, config={"rewards": {"style": {"weight": weight}}})
    assert ["penalty “style” falls" in finding.title for finding in found] == [True] * expected


SETS = held_out(0.2, 0.5) | held_out(0.2, 0.8, data_set="sums") | held_out(0.2, 0.2, data_set="code")
SETS |= held_out(0.1, 0.1, data_set="only evaluated")
SETS |= dict.fromkeys(("rewards/right_ending", "reward/mean/sums"), RISING)


@pytest.mark.parametrize("sets", [[], ["code"]])
def test_the_hacked_set_is_named_and_its_nearest_wrong_replies_are_linked(sets, find):
    curves = SETS | dict.fromkeys(("rewards/style", "reward/mean/code"), RISING)
    rows = [row(148, data_source="code"), row(149, data_source="code", correct=True), row(150, data_source="sums")]
    (finding,) = find(curves, rows, config={"rewards": {"right_ending": {}, "style": {"sets": sets}}})
    assert "“style” rises on “code”" in finding.title
    assert finding.links[0].view == View(148, "train", "code", only="wrong", sort="rewards/style")


@pytest.mark.parametrize("more", [{}, {"rewards/style": RISING}])
def test_a_set_that_is_not_learned_is_not_blamed_for_anothers_rise(more, find):
    assert find(SETS | more | {"reward/mean/code": training(0.2)}) == []


def test_a_small_set_that_is_learned_by_heart_is_named(find):
    (finding,) = find(SETS | {"reward/mean/code": RISING})
    assert "“right_ending” rises on “code”" in finding.title and finding.metrics[0] == "reward/mean/code"


def test_the_best_checkpoint_is_offered_if_it_is_kept(find, tmp_path):
    (finding,) = find(held_out(0.1, 0.8, 0.3))
    assert "No checkpoint of step 75" in finding.evidence
    (tmp_path / "run/checkpoints/75").mkdir(parents=True)
    (tmp_path / "run/checkpoints/75/progress.json").touch()
    (finding,) = findings_of(find_runs([tmp_path])[0], Samples(tmp_path / "none"))
    assert "--step=best" in finding.evidence


def test_the_commonest_error_is_quoted(find):
    rows = [row(1, failure="KeyError"), row(2, failure="Timeout"), row(3, failure="Timeout")]
    (finding,) = find({"reward/errors": {1: 1, 2: 1, 3: 1}}, rows)
    assert finding.evidence.endswith("in 2 of 3 saved failures, is: Timeout") and finding.links[0].view.only == "failed"


def test_a_control_agent_that_explores_less_and_less_raises_no_alarm(find):
    curves = {"eval/score": {0: 20, 50: 500, 100: 500, 150: 500}, "reward/mean": training(20, 480, noise=10)}
    assert find(curves | {"entropy": COLLAPSING}, is_control=True) == []
