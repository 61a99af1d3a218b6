"""One training step: collecting and then updating, or collecting a later batch during the update."""

import concurrent.futures
import dataclasses
import time
from typing import NamedTuple

from rljax.runtime.process import release_memory
from rljax.types import Batch, Learner, Metrics, Queued, RunState


class Stepped(NamedTuple):
    """The outcome of a step."""

    state: RunState
    batch: Batch  # that was trained on
    metrics: Metrics


class FailedAhead(Exception):
    """Collecting a later batch failed, with the error that is its cause. The step's own update is whole."""

    def __init__(self, result: Stepped):
        self.result = result


def run_step(learner: Learner, state: RunState, step: int) -> Stepped:
    """Collects a batch, and then trains on it."""
    started = time.perf_counter()
    state, batch = collect(learner, state, step)
    train, metrics = learner.update(state.train, batch.data, step)
    return Stepped(state.replace(train=train), batch, _line(batch, metrics | {"staleness": 0}, started))


def run_step_ahead(learner: Learner, state: RunState, step: int, ahead: int) -> Stepped:
    """Trains on the oldest waiting batch. Meanwhile, the weights from before sample that of `step + ahead`.

    Which weights sample which batch never depends on timing, so a run repeats and resumes exactly.
    """
    started = time.perf_counter()
    while len(state.queue) < ahead:
        state, batch = collect(learner, state, step + len(state.queue))
        state = _with_waiting(state, batch, step)
    oldest = state.queue[0]
    state = state.replace(queue=state.queue[1:])
    weights = learner.snapshot(state.train, copied=True)
    with concurrent.futures.ThreadPoolExecutor(1, "rljax-update") as pool:
        updating = pool.submit(learner.update, state.train, oldest.batch.data, step)

        def finished(state: RunState) -> Stepped:
            train, metrics = updating.result()
            metrics = _line(oldest.batch, metrics | {"staleness": step - 1 - oldest.updates}, started)
            return Stepped(state.replace(train=train), oldest.batch, metrics)

        try:  # in this thread, since rewards may need the main one
            state, batch = _collect_with(learner, weights, state, step + ahead)
        except (Exception, SystemExit) as error:
            raise FailedAhead(finished(state)) from error
        return finished(_with_waiting(state, batch, step))


def collect(learner: Learner, state: RunState, step: int) -> tuple[RunState, Batch]:
    """The batch of a step, from the state's present weights."""
    return _collect_with(learner, learner.snapshot(state.train), state, step)


def _collect_with(learner: Learner, weights: object, state: RunState, step: int) -> tuple[RunState, Batch]:
    started = time.perf_counter()
    actor, batch = learner.collect(weights, state.actor, step)
    if time.perf_counter() - started > 1:  # a tiny model would only have to fault the memory in again
        release_memory()
    return dataclasses.replace(state, actor=actor), batch


def _with_waiting(state: RunState, batch: Batch, step: int) -> RunState:
    return state.replace(queue=(*state.queue, Queued(batch, updates=step - 1)))


def _line(batch: Batch, metrics: Metrics, started: float) -> Metrics:
    """All of a step's metrics, with its speed."""
    seconds = time.perf_counter() - started
    times = {"time/step": seconds}
    if "trained_tokens" in metrics:
        times["time/tokens_per_second"] = batch.metrics.get("sampled_tokens", metrics["trained_tokens"]) / seconds
    elif "env/steps" in metrics:
        times["time/env_steps_per_second"] = metrics["env/steps"] / seconds
    return batch.metrics | metrics | times
