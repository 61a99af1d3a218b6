"""One training step: collecting and then updating, or collecting a later batch during the update."""

import concurrent.futures
import dataclasses
import time

from rljax.runtime.process import release_memory
from rljax.types import Batch, Learner, Memory, Metrics, State

QUEUE = "queue"  # the key of the state that holds the waiting batches


@dataclasses.dataclass(frozen=True)
class Queued:
    """A batch that waits for its step."""

    batch: Batch
    updates: int  # the steps that its policy had been trained for


class FailedAhead(Exception):
    """Collecting a later batch failed, with the error that is its cause. The step's own update is whole."""

    def __init__(self, result: tuple[State, Batch, Metrics]):
        self.result = result


def run_step(learner: Learner, state: State, step: int) -> tuple[State, Batch, Metrics]:
    started = time.perf_counter()
    state, batch = _collect(learner, state, step)
    state, metrics = learner.update(state, batch.data, step)
    return state, batch, _described(batch, metrics | {"staleness": 0}, started)


def run_step_ahead(learner: Learner, state: State, step: int, ahead: int) -> tuple[State, Batch, Metrics]:
    """Trains on the oldest waiting batch. Meanwhile, the weights from before sample that of `step + ahead`.

    Which weights sample which batch never depends on timing, so a run repeats and resumes exactly.
    """
    started = time.perf_counter()
    queue = list(state[QUEUE].value["batches"] if QUEUE in state else ())
    while len(queue) < ahead:
        state, batch = _collect(learner, state, step + len(queue))
        queue.append(Queued(batch, step - 1))
    oldest = queue.pop(0)
    copy = learner.for_collecting(state)
    with concurrent.futures.ThreadPoolExecutor(1, "rljax-update") as pool:
        updating = pool.submit(learner.update, state, oldest.batch.data, step)

        def finished() -> tuple[State, Batch, Metrics]:
            updated, metrics = updating.result()
            metrics = _described(oldest.batch, metrics | {"staleness": step - 1 - oldest.updates}, started)
            return updated | {QUEUE: Memory({"batches": queue})}, oldest.batch, metrics

        try:
            changed, batch = _collect(learner, copy, step + ahead)  # here, since rewards may need the main thread
        except (Exception, SystemExit) as error:
            raise FailedAhead(finished()) from error
        queue.append(Queued(batch, step - 1))
        state, batch, metrics = finished()
    return state | {key: value for key, value in changed.items() if value is not copy[key]}, batch, metrics


def _collect(learner: Learner, state: State, step: int) -> tuple[State, Batch]:
    started = time.perf_counter()
    result = learner.collect(state, step)
    if time.perf_counter() - started > 1:  # a tiny model would only have to fault the memory in again
        release_memory()
    return result


def _described(batch: Batch, metrics: Metrics, started: float) -> Metrics:
    seconds = time.perf_counter() - started
    times = {"time/step": seconds}
    if "trained_tokens" in metrics:
        times["time/tokens_per_second"] = batch.metrics.get("sampled_tokens", metrics["trained_tokens"]) / seconds
    elif "env/steps" in metrics:
        times["time/env_steps_per_second"] = metrics["env/steps"] / seconds
    return batch.metrics | metrics | times
