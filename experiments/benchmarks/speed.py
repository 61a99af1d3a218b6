"""Times whole steps of GRPO, SFT, DPO, best-of-N or a control agent, for rljax and its peers. Run it from a checkout.

Each contestant is a process of its own. On a CPU, they take turns step by step, so that a noisy machine treats
them alike. Tunix runs afterwards, since it needs most of the memory, and so does each contestant on an accelerator.
"""

import dataclasses
import importlib.util
import json
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
from typing import Any

import workloads
from absl import app, flags, logging

from rljax.cli.entry import HUGE_PAGES

ROOT = pathlib.Path(__file__).resolve().parents[2]
THIRD_PARTY = ROOT / "third_party"
_DRIVERS = dict(grpo="grpo", sft="offline", dpo="offline", search="search", ppo="control", sac="control")

FLAGS = flags.FLAGS
flags.DEFINE_enum("workload", "short", [*workloads.WORKLOADS, *workloads.CONTROL], "What to time.")
flags.DEFINE_bool("json", False, "Print the result as one JSON object, on the last line.")
flags.DEFINE_integer("steps", 5, "Timed steps, after a first one that is reported apart.", lower_bound=1)
flags.DEFINE_list("contestants", None, "Whom to run; by default rljax and the workload's peers.")
flags.DEFINE_integer("prompts_times", 1, "Multiplies the prompts of a step.", lower_bound=1)
flags.DEFINE_integer("length_times", 1, "Multiplies the longest response.", lower_bound=1)
flags.DEFINE_integer("envs", None, "Environments of the workloads ppo and sac.", lower_bound=1)
flags.DEFINE_bool("tiny", None, "Shrink a GPU workload; by default, where there is no accelerator.")
flags.DEFINE_string("settings", "{}", 'Changes to settings, as JSON: {"trl": {"micro_batch": 8}}.')
flags.DEFINE_string("gsm8k", str(ROOT.parent / "shared/data/gsm8k/train.jsonl"), "GSM8K rows; from TFDS if absent.")
flags.DEFINE_string("environments", "~/.cache/rljax/peers", "Where the peers are installed.")


def interpreter(name: str) -> str:
    """The Python that runs a contestant, with the peer installed on first use."""
    if name == "rljax" or (name == "transformers" and importlib.util.find_spec("torch")):
        return sys.executable
    name = "trl" if name == "transformers" else name  # TRL's environment has it
    folder = pathlib.Path(FLAGS.environments).expanduser() / name
    wanted = THIRD_PARTY / f"requirements-{name}.txt"
    python = folder / "bin/python"
    installed = folder / "requirements.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing {name} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", wanted], check=True, stdout=sys.stderr)
        installed.write_text(wanted.read_text())
    return str(python)


class Contestant:
    """A driver's process, and what it has reported."""

    def __init__(self, name: str, job: dict[str, Any], folder: pathlib.Path):
        self.name = name
        self.settings = job["settings"]
        self.log = folder / f"{name}.log"
        self.steps: list[dict[str, Any]] = []
        self.failure = ""
        (folder / f"{name}.json").write_text(json.dumps(job))
        kind = _DRIVERS[job["method"]]
        ours = pathlib.Path(__file__).with_name(f"rljax_{'steps' if kind in ('grpo', 'offline') else kind}.py")
        script = ours if name == "rljax" else THIRD_PARTY / f"{name}_{kind}.py"
        path = os.pathsep.join(filter(None, [str(THIRD_PARTY), os.environ.get("PYTHONPATH")]))
        try:
            with self.log.open("w") as log:
                self.process = subprocess.Popen(
                    [interpreter(name), script, folder / f"{name}.json"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    env=HUGE_PAGES | os.environ | {"PYTHONPATH": path},  # as `rljax train` has, so for all
                )
            if sys.platform == "linux" and isinstance(job.get("model"), str):  # fail by itself, and spare the machine
                memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
                resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (memory, memory))
        except subprocess.CalledProcessError:
            self.failure = "it could not be installed"
        self.ready = self.report(ask=False)

    def report(self, ask: bool = True) -> dict[str, Any]:
        if self.failure:
            return {}
        assert self.process.stdin and self.process.stdout
        if ask and self.process.poll() is None:
            print(file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("@@ "):
                return json.loads(line[3:])
        code = self.process.wait()
        log = self.log.read_text().strip()
        print(log[-3000:], file=sys.stderr)
        self.failure = "killed, most likely for lack of memory" if code == -9 else log.split("\n")[-1][:300] or "exited"
        return {}

    def step(self) -> None:
        if report := self.report():
            self.steps.append(report)
            parts = f"sampling {report['sample_seconds']:.2f} s, {report['reply_tokens']:.0f} tokens a response"
            parts = f"{report['env_steps']:.0f} environment steps" if "env_steps" in report else parts
            print(f"{self.name} step {len(self.steps)}: {report['seconds']:.2f} s ({parts})", file=sys.stderr)

    def close(self) -> None:
        if not self.failure:
            self.process.kill()
            self.process.wait()

    def median(self, key: str) -> float:
        return statistics.median(step[key] for step in self.steps[1:])


def race(jobs: dict[str, dict[str, Any]], folder: pathlib.Path) -> tuple[list[Contestant], dict[str, Any]]:
    """Runs contestants in turn, step by step. Also returns what rljax measured of the hardware."""
    contestants = [Contestant(name, job, folder) for name, job in jobs.items()]
    measured = {}
    try:
        for _ in range(FLAGS.steps + 1):
            for contestant in contestants:
                contestant.step()
        for contestant in sorted(contestants, key=lambda c: c.name == "rljax"):
            if contestant.name == "rljax" and (measured := contestant.report()):
                for step, floor in zip(contestant.steps, measured.pop("steps"), strict=False):
                    step |= floor
            contestant.close()
    finally:
        for contestant in contestants:
            contestant.close()
    return contestants, measured


def summarise(contestants: list[Contestant]) -> dict[str, Any]:
    columns = {
        "seconds_per_step": lambda c: c.median("seconds"),
        "sample_share": lambda c: statistics.median(s["sample_seconds"] / s["seconds"] for s in c.steps[1:]),
        "update_share": lambda c: statistics.median(s["update_seconds"] / s["seconds"] for s in c.steps[1:]),
        "setup_seconds": lambda c: c.ready["setup_seconds"],
        "first_step_seconds": lambda c: c.steps[0]["seconds"],
        "peak_memory_gb": lambda c: c.steps[-1]["peak_bytes"] / 1e9,
        "reply_tokens": lambda c: statistics.mean(step["reply_tokens"] for step in c.steps[1:]),
    }
    if FLAGS.workload in workloads.CONTROL:
        columns = {key: column for key, column in columns.items() if not key.endswith(("_share", "_tokens"))}
        columns["env_steps_per_second"] = lambda c: c.median("env_steps") / c.median("seconds")
    result: dict[str, Any] = {
        key: {c.name: None if c.failure else round(column(c), 3) for c in contestants}
        for key, column in columns.items()
    }
    peers = [c.median("seconds") for c in contestants if c.name != "rljax" and not c.failure]
    for ours in (c for c in contestants if c.name == "rljax" and not c.failure):
        result["speedup"] = min(peers) / ours.median("seconds") if peers else None
        result |= {
            key: ours.median(key)
            for key in ("floor_seconds", "decode_bandwidth_share", "update_flops_share", "logprob_gap")
            if key in ours.steps[0]
        }
        result["compile_seconds"] = [round(step["compile_seconds"], 1) for step in ours.steps]
        if "floor_seconds" in result:
            result["times_the_floor"] = statistics.median(x["seconds"] / x["floor_seconds"] for x in ours.steps[1:])
    return result | {
        "every_step": {c.name: [round(step["seconds"], 2) for step in c.steps] for c in contestants},
        "failures": {c.name: c.failure for c in contestants if c.failure},
        "settings": {c.name: c.settings for c in contestants},
        "versions": {c.name: c.ready.get("versions") for c in contestants},
    }


def has_accelerator() -> bool:
    # In another process, so that this one does not hold the device.
    asked = subprocess.run(
        [sys.executable, "-c", "import jax; print(jax.default_backend())"], capture_output=True, check=True
    )
    return asked.stdout.strip() != b"cpu"


def chosen_work() -> tuple[dict[str, Any], dict[str, dict[str, Any]], bool]:
    """The job, each peer's settings for it, and whether it has been shrunk."""
    if (name := FLAGS.workload) in workloads.CONTROL:
        return workloads.control_job(name, FLAGS.steps + 1, FLAGS.envs), workloads.CONTROL_PEERS[name], False
    workload = workloads.WORKLOADS[name]
    tiny = bool(workload.shape) and (not has_accelerator() if FLAGS.tiny is None else FLAGS.tiny)
    workload = workloads.shrunk(workload) if tiny else workload
    workload = dataclasses.replace(
        workload, prompts=workload.prompts * FLAGS.prompts_times, new_tokens=workload.new_tokens * FLAGS.length_times
    )
    return workloads.job(workload, FLAGS.steps + 1, pathlib.Path(FLAGS.gsm8k)), workload.peers, tiny


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    job, peers, tiny = chosen_work()
    settings = {"rljax": dict[str, Any]()} | peers
    changes = json.loads(FLAGS.settings)
    if unknown := {*(FLAGS.contestants or ()), *changes} - set(settings):
        raise app.UsageError(f"This workload has no contestant {', '.join(unknown)}. It has: {', '.join(settings)}.")
    jobs = {name: job | {"settings": settings[name] | changes.get(name, {})} for name in FLAGS.contestants or settings}
    for_accelerator = isinstance(job.get("model"), dict)
    if not for_accelerator and ("model" in job or len(jobs) > 1):
        os.environ["JAX_PLATFORMS"] = "cpu"  # where the peers' drivers run

    contestants = []
    result = {"workload": FLAGS.workload, "tiny": tiny, "cores": os.cpu_count()}
    with tempfile.TemporaryDirectory() as folder:
        together = {} if for_accelerator else {name: job for name, job in jobs.items() if name != "tunix"}
        for heat in [together, *({name: job} for name, job in jobs.items() if name not in together)]:
            finished, measured = race(heat, pathlib.Path(folder))
            contestants += finished
            result |= measured
    result = summarise(contestants) | result
    print(json.dumps(result) if FLAGS.json else "\n".join(f"{key:24}{value}" for key, value in result.items()))


if __name__ == "__main__":
    app.run(main)
