"""Times whole steps of rljax, as speed.py's contestant. It needs third_party/ on the module path."""

import functools

import driver  # First, because it starts the set-up clock.

# isort: split

import random
from typing import Any

import floor
import jax
from ml_collections import ConfigDict

import rljax
from rljax.runtime import pipeline, process

_COMPILING = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


def make_config(job: driver.Job) -> ConfigDict:
    rng = random.Random(job.seed)
    settings: dict[str, Any] = {
        "seed": job.seed,
        "data.max_prompt_tokens": 1 << 20,
        "rollout.prompts": len(job.batches[0]),
        "rollout.group_size": job.group_size,
        "optimizer.learning_rate": job.learning_rate,
    }
    if not job.written:
        settings |= {"rollout.max_new_tokens": job.max_new_tokens, "rollout.stop_ids": job.stop_ids}
    if isinstance(job.model, str):
        settings["model.name"] = job.model
    else:
        settings |= {"model.name": "scratch", "model.dtype": "bfloat16"}
        settings |= {f"model.scratch.{key}": value for key, value in job.model.items()}
    rows = job.written or [{"prompt": prompt} for prompt in job.prompts]
    return rljax.text_config(
        job.method,
        source=lambda split: rows if split == "train" else [rows[0] | {"prompt": "Held out."}],
        rewards={"random": lambda completions: [rng.random() for _ in completions]},
        settings=settings | job.settings["config"],
    )


def compile_times() -> list[float]:
    """Returns a list that grows by the seconds of each compilation from now on."""
    seconds: list[float] = []

    def note(event: str, duration_secs: float, **_: object) -> None:
        if event.endswith(_COMPILING):
            seconds.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note)
    return seconds


def main() -> None:
    job = driver.read_job({"config": {}})
    config = make_config(job)
    process.prepare_process(config)
    learner = config.recipe.learner(config)
    # In the job's order, as the peers take them.
    learner.source.order.draw = functools.partial(learner.source.tasks.draw, lambda position: position)
    state = learner.init()
    jax.block_until_ready(state.train)
    driver.report_ready(["rljax", "jax", "flax"])

    timer = driver.StepTimer()
    sampled_steps = []
    compiling = compile_times()
    for step in range(1, len(job.batches) + 1):
        timer.start_step()
        compiling.clear()
        state, batch, metrics = pipeline.run_step(learner, state, step)
        assert batch.data
        timer.add_sampling(metrics.get("time/sample", 0), batch.data.mask.sum(-1).ravel().tolist())
        memory = jax.local_devices()[0].memory_stats() or {}
        more = {} if job.written else {"logprob_gap": metrics["logprob_gap"]}
        timer.end_step(memory.get("peak_bytes_in_use"), compile_seconds=sum(compiling), **more)
        if not job.written:
            work = floor.work(learner.policy.model, batch.data)
            sampled_steps.append((work, metrics["time/sample"], metrics["time/update"]))

    del state
    timer.start_step()  # waits for its turn, since measuring the hardware needs all of it
    model = learner.policy.model
    peak = floor.measure(model.dtype, small=jax.default_backend() == "cpu", tiny=model.architecture.small)
    hardware = {"device": jax.devices()[0].device_kind, "peak_flops": peak.flops, "peak_bytes_per_second": peak.bytes}
    floors = [floor.compare(work, peak, sampling, updating) for work, sampling, updating in sampled_steps]
    driver.report(hardware=hardware, steps=floors)


if __name__ == "__main__":
    main()
