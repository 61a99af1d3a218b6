"""The benchmark that checks that every method resumes exactly."""

import pathlib
import runpy

import jax.numpy as jnp

from rljax.learners.state import ActorState, Trained
from rljax.training import TrainState
from rljax.types import RunState

SMOKE_RUNS = pathlib.Path(__file__).parents[2] / "experiments/benchmarks/smoke_runs.py"


def test_the_weights_that_it_compares_are_those_of_the_runs_state():
    weights_of = runpy.run_path(str(SMOKE_RUNS))["_weights"]
    params = {"kernel": jnp.arange(3.0)}
    policy = TrainState(params, optimizer=(), frozen={}, reference={}, delayed={}, memory={})
    for state in (RunState(Trained(policy), ActorState()), RunState({"agent": params}, None)):
        assert [array.tolist() for array in weights_of(state)] == [[0, 1, 2]]
