"""Say whether an experiment fits this machine, some GPUs or a TPU slice, by compiling it. It needs no weights.

Change any setting with --config.KEY=VALUE. A folder with only a config.json will do for --config.model.name.
In a run in phases, each phase that samples gets its own answer.
"""

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

from rljax import experiment_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="NAME[:VARIANT] of a shipped experiment, or FILE.py[:VARIANT]")
    parser.add_argument("--topology", required=True, help="local, or such as gpu:L4, gpu:H100x8, v5e:4x4, v5p:2x2x4")
    parser.add_argument("--prompt_tokens", type=int, default=0, help="the longest prompt; data.max_prompt_tokens if 0")
    parser.add_argument("--json", action="store_true", help="print one JSON object, or one a line for phases")


def run(arguments: argparse.Namespace) -> None:
    if arguments.topology != "local":
        os.environ["JAX_PLATFORMS"] = "cpu"  # any real accelerator may be busy
    from rljax import planning
    from rljax.runtime import phases
    from rljax.runtime.logs import display

    display.show_messages()
    experiment, variant = experiment_files.split(arguments.config)
    settings = phases.override(experiment_files.load(experiment)(variant), arguments.overrides)
    runs = phases.runs_of(settings)
    sampling = {name: run for name, run in runs.items() if run.recipe.kind == "prompts" and not run.recipe.scorer}
    for name, config in (sampling or runs).items():  # with none, the planner says what it covers
        with phases.naming(name):
            result = planning.plan(config, arguments.topology, prompt_tokens=arguments.prompt_tokens)
        if name:
            result = {"phase": name} | result
        print(json.dumps(result) if arguments.json else "\n".join(_report(result)))


def _report(plan: dict[str, Any]) -> Iterator[str]:
    """Yields the lines of the report for people."""
    if "phase" in plan:
        yield f"\nPhase {plan['phase']}"
    verdict = "Fits" if plan["fits"] else "Does not fit"
    need = f"{_size(plan['bytes_per_device'])} of {_size(plan['capacity_bytes'])}"
    if not plan["exact"]:
        need = f"at least {need}"
    devices = "the one device" if plan["devices"] == 1 else f"each of {plan['devices']} devices"
    yield f"{verdict} {plan['topology']}: {need} on {devices},"
    yield f"in {plan['dtype']}, with prompts of {plan['prompt_tokens']} tokens and every response at full length."

    for phase, parts in plan["memory"].items():
        mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"][phase].items())
        yield f"\n{phase.capitalize()} ({mesh}): {_size(sum(parts.values()))}"
        for name, size in parts.items():
            yield f"  {name:32}{_size(size):>11}"

    if any(program["collectives"] for program in plan["programs"].values()):
        yield "\nCollectives (a loop's body counts once), with the largest array of each:"
    for name, program in plan["programs"].items():
        for kind, collective in program["collectives"].items():
            yield f"  {name:11}{collective['count']:5} {kind:20}{_size(collective['largest_bytes']):>11}"
    if plan["advice"]:
        yield f"\n{plan['advice']}"


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
