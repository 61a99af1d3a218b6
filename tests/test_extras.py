"""What happens on a Python for which gymnax and TFDS are not installed."""

import sys

import pytest

import rljax
from rljax.control.simulators.making import make_simulator


def simulator(name):
    return make_simulator(rljax.control_config(settings={"env.name": name}).env)


def test_without_gymnax_only_its_own_environments_are_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    assert simulator("gymnasium:CartPole-v1").spec.discrete
    with pytest.raises(rljax.UsageError, match=r"needs gymnax.*gymnasium:CartPole-v1"):
        simulator("CartPole-v1")


def test_without_tfds_the_error_says_what_to_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(rljax.UsageError, match=r"needs tensorflow_datasets.*data\.path"):
        rljax.data.from_tfds("train", name="gsm8k")
