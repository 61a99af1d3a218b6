"""Checks rljax's kernels on the card at hand, and times whole steps of GRPO there, beside TRL. Run it from a checkout.

It downloads and installs nothing, and ends within 9 minutes. Each part is a process of its own, with a share of the
time that is left. Results are printed as they come, and a part that fails does not stop the others. Without a card it
runs at a tiny size, and its timings mean nothing.
"""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from typing import Any

import card_workloads
import workloads
from absl import app, flags

HERE = pathlib.Path(__file__).resolve().parent
THIRD_PARTY = HERE.parents[1] / "third_party"
# The parts in their order, with about the seconds that each should take. Most of that is compiling.
PARTS = dict(kernels=45, dense=75, peer=100, hybrid=60, experts=50, lora=50, long=70, deterministic=70)
OVERRUN = 1.5  # how far a part may exceed its share, since one that is stopped early shows nothing
BANDWIDTH_AIM = 0.7
RATE_AIM = 0.5
SPEEDUP_AIM = 3
TOLERANCE = 0.03  # the relative error of a kernel in bfloat16, which has 8 bits
_PEER_PACKAGES = {
    "TRL with vLLM": {"torch", "transformers", "trl", "datasets", "accelerate", "vllm"},
    "TRL": {"torch", "transformers", "trl", "datasets", "accelerate"},
    "transformers": {"torch", "transformers"},
}

FLAGS = flags.FLAGS
flags.DEFINE_list("parts", list(PARTS), "The parts to run. They share the whole time.")
flags.DEFINE_float("seconds", 525, "The time for all parts.", lower_bound=1)
flags.DEFINE_integer("steps", 2, "Timed steps of each part, after a first one that compiles.", lower_bound=1)
flags.DEFINE_enum("size", None, [size.name for size in card_workloads.SIZES], "By default, by the card's memory.")
flags.DEFINE_bool("peer_compile", False, "Compile TRL's sampling, with a static KV cache. That takes minutes.")
flags.DEFINE_string("peer_python", sys.executable, "The Python that has TRL, if that is another.")

Report = dict[str, Any]


class Failed(Exception):
    """A part could not finish, for the reason given."""


def say(part: str, text: str) -> None:
    print(f"{part:14}{text}", flush=True)


def reports(command: list[str], job: Report, deadline: float, env: dict[str, str]) -> Generator[Report, None, None]:
    """Runs a driver (see third_party/driver.py), and yields what it reports. It is killed when the caller stops."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = pathlib.Path(name)
        (folder / "job.json").write_text(json.dumps(job))
        path = os.pathsep.join(filter(None, [str(THIRD_PARTY), os.environ.get("PYTHONPATH")]))
        # Offline, transformers fails on the kernels that it takes from the Hub, unless the user has them cached.
        env = {"USE_HUB_KERNELS": "NO"} | os.environ | {"PYTHONPATH": path, "TMPDIR": name, "HF_HUB_OFFLINE": "1"} | env
        # Files, since reading a pipe could block beyond the deadline.
        with (folder / "out").open("w") as out, (folder / "log").open("w") as log:
            argv = [*command, str(folder / "job.json")]
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=out, stderr=log, env=env, start_new_session=True
            )
        try:
            yield from _follow(process, folder, deadline)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any workers of its own
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)  # until the card is free again


def _follow(process: subprocess.Popen[bytes], folder: pathlib.Path, deadline: float) -> Iterator[Report]:
    seen = 0
    while True:
        status = process.poll()
        whole_lines = (folder / "out").read_text(errors="replace").split("\n")[:-1]
        yield from (json.loads(line[3:]) for line in whole_lines[seen:] if line.startswith("@@ "))
        seen = len(whole_lines)
        if status == 0:
            return
        if status is not None:
            last_lines = (folder / "log").read_text(errors="replace").strip().split("\n")[-12:]
            raise Failed("\n    ".join([f"it ended with status {status}", *(line[:300] for line in last_lines)]))
        if time.monotonic() > deadline:
            raise Failed("it ran out of time")
        time.sleep(0.1)


@dataclasses.dataclass
class Benchmark:
    """The parts, and what earlier ones have found."""

    card: Report = dataclasses.field(default_factory=dict)
    dense_seconds: float | None = None  # of rljax's step
    deadline: float = math.inf  # of the part that is running

    @property
    def size(self) -> card_workloads.Size:
        if self.card["platform"] == "cpu":
            return card_workloads.TINY
        named = {size.name: size for size in card_workloads.SIZES}
        return named.get(FLAGS.size) or card_workloads.size_for(self.card["memory_gb"])

    def kernels(self) -> None:
        """Measures the card, which every other part needs, and checks the kernels if that is asked for."""
        command = [sys.executable, str(HERE / "rljax_kernels.py")]
        wrong = []
        for report in reports(command, {"check": "kernels" in FLAGS.parts}, self.deadline, {}):
            if "kernel" not in report:
                self.card = report
                self._describe_card()
            elif not _show_kernel(report):
                wrong.append(report["kernel"])
        if wrong:
            raise Failed(f"{'; '.join(wrong)}. Train with RLJAX_KERNELS=0, and please report this output.")

    def _describe_card(self) -> None:
        card = self.card
        say("device", f"{card['kind']}, {card['memory_gb']:.1f} GB, {card['dtype']}; {card['versions']}")
        rates = f"measured: {card['flops'] / 1e12:.3g} TFLOP/s and {card['bytes'] / 1e9:.0f} GB/s"
        if card["datasheet"]:
            flops, bandwidth = card["datasheet"]
            rates += f"; by its maker: {flops / 1e12:.0f} TFLOP/s in 16 bits and {bandwidth / 1e9:.0f} GB/s"
        say("device", f"{rates}. Shares are of the measured rates.")
        if card["platform"] == "cpu":
            say("device", "There is no card, so the models are tiny and THE TIMINGS MEAN NOTHING.")
        else:
            say("device", f"Running the {self.size.name} size.")

    def ours(self, part: str) -> None:
        """Times rljax on one of the workloads."""
        config = {"model.dtype": self.card["dtype"]}
        if part == "lora":
            config["model.lora_rank"] = card_workloads.LORA_RANK
        env = {}
        if part == "deterministic":
            env["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()
        job = self._job(part, "dense" if part == "deterministic" else part, {"config": config, "report_work": True})
        first, *steps = self._steps(part, [sys.executable, str(HERE / "rljax_steps.py")], job, env)

        def total(key: str) -> float:
            return sum(step[key] for step in steps)

        bandwidth = total("decode_bytes") / total("sample_seconds") / self.card["bytes"]
        rate = total("update_flops") / total("train_seconds") / self.card["flops"]
        say(part, f"decoding: {bandwidth:.0%} of the bandwidth (aim {BANDWIDTH_AIM:.0%})")
        say(part, f"update: {rate:.0%} of the peak rate (aim {RATE_AIM:.0%})")
        say(
            part,
            f"compilations: {first['compilations']} in the first step ({first['compile_seconds']:.0f} s), and "
            f"{total('compilations')} in the timed ones ({total('compile_seconds'):.1f} s, left out above)",
        )
        say(part, f"logprob_gap between the sampler and the update: {steps[-1]['logprob_gap']:.2g}")
        seconds = total("seconds") / len(steps)
        if part == "dense":
            self.dense_seconds = seconds
        if part == "deterministic" and self.dense_seconds:
            say(part, f"a step takes {seconds / self.dense_seconds:.2f} times as long with deterministic kernels")

    def peer(self) -> None:
        """Times the best peer that is installed and works, on the dense workload."""
        peers = installed_peers(self.deadline)
        if not peers or self.card["platform"] == "tpu":
            say("peer", "Skipped. It needs torch, with TRL or transformers, and does not run on a TPU.")
            return
        for name in peers:
            say("peer", name)
            settings = {"micro_batch": self.size.peer_micro_batch}
            settings["device"] = "cpu" if self.card["platform"] == "cpu" else "cuda"
            script = "transformers_grpo.py"
            if name != "transformers":
                script = "trl_card_grpo.py"
                settings["vllm"] = name == "TRL with vLLM"
                settings["compile_sampling"] = FLAGS.peer_compile and not settings["vllm"]
            job = self._job("peer", "dense", settings)
            try:
                _, *steps = self._steps("peer", [FLAGS.peer_python, str(THIRD_PARTY / script)], job, {})
            except Failed as error:
                if name == peers[-1] or time.monotonic() > self.deadline:
                    raise
                say("peer", f"{name} FAILED: {error}")
                continue
            if self.dense_seconds:
                speedup = statistics.mean(step["seconds"] for step in steps) / self.dense_seconds
                say("peer", f"rljax is {speedup:.2f} times as fast as {name} (aim: {SPEEDUP_AIM} times TRL)")
            return

    def _job(self, part: str, name: str, settings: Report) -> Report:
        work = card_workloads.workload(name, self.size)
        assert work.shape
        model = f"{work.shape['model_type']}, {work.shape['num_hidden_layers']} layers of {work.shape['hidden_size']}"
        replies = f"{work.prompts} x {work.group_size} replies of {'up to ' if work.stop else ''}{work.new_tokens}"
        say(part, f"{model}; {replies} tokens, to prompts of {work.prompt_tokens}")
        return workloads.job(work, FLAGS.steps + 1, pathlib.Path()) | {"settings": settings}

    def _steps(self, part: str, command: list[str], job: Report, env: dict[str, str]) -> list[Report]:
        """Prints each step of a driver, and returns them. One timed step is enough, if the time is then up."""
        rows = len(job["batches"][0]) * job["group_size"]
        last_key = "compilations" if "report_work" in job["settings"] else "seconds"  # of a step's reports
        steps = []
        step = Report()
        running = reports(command, job, self.deadline, env)
        try:
            for report in running:
                step |= report
                if last_key not in report:
                    continue
                steps.append(_without_compiling(step))
                say(part, f"step {len(steps)}: {step['seconds']:.2f} s, of which sampling {step['sample_seconds']:.2f}")
                if len(steps) == len(job["batches"]):
                    break
        except Failed:
            if len(steps) < 2 or time.monotonic() < self.deadline:
                raise
        finally:
            running.close()
        if len(steps) < 2:
            raise Failed("it ended without a timed step")
        tokens = rows * sum(step["reply_tokens"] for step in steps[1:])
        whole, sampling, updating = (
            tokens / sum(step[key] for step in steps[1:]) for key in ("seconds", "sample_seconds", "update_seconds")
        )
        say(part, f"reply tokens a second: {whole:,.0f} (sampling {sampling:,.0f}, update {updating:,.0f})")
        say(part, f"peak memory: {steps[-1]['peak_bytes'] / 1e9:.1f} GB")
        return steps


def _without_compiling(step: Report) -> Report:
    """A step's times less those of compiling, which a long run pays only at its start. Only rljax reports them."""
    if "compile_seconds" not in step:
        return dict(step)
    in_update = step["compile_seconds"] - step["sample_compile_seconds"]
    return step | {
        "seconds": step["seconds"] - step["compile_seconds"],
        "sample_seconds": step["sample_seconds"] - step["sample_compile_seconds"],
        "update_seconds": step["update_seconds"] - in_update,
        "train_seconds": step["train_seconds"] - in_update,
    }


def _show_kernel(report: Report) -> bool:
    """Prints the check of a kernel, and returns whether it passed."""
    name = report["kernel"]
    if "failure" in report:
        say("kernels", f"{name}: FAILED: {report['failure']}")
        return False
    if "errors" not in report:
        say("kernels", f"{name}: no kernel here, so the plain path runs")
        return True
    passed = all(error <= TOLERANCE for error in report["errors"].values())  # NaN fails
    errors = ", ".join(f"{error:.1e} in {kind}" for kind, error in report["errors"].items())
    times = f"{1e3 * report['seconds']:.2f} ms, and plain {1e3 * report['plain_seconds']:.2f} ms"
    say("kernels", f"{name}: {'ok' if passed else 'WRONG'}, with errors of {errors}; {times}")
    return passed


def installed_peers(deadline: float) -> list[str]:
    """Those whose packages `--peer_python` has, the fastest first."""
    wanted = sorted(set().union(*_PEER_PACKAGES.values()))
    code = f"from importlib.util import find_spec; print(*filter(find_spec, {wanted}))"
    timeout = deadline - time.monotonic()
    found = subprocess.run([FLAGS.peer_python, "-c", code], capture_output=True, text=True, timeout=timeout, check=True)
    return [name for name, packages in _PEER_PACKAGES.items() if packages <= set(found.stdout.split())]


def main(_: list[str]) -> int:
    """Returns 1 if any part failed."""
    unknown = set(FLAGS.parts) - set(PARTS)
    if unknown:
        raise app.UsageError(f"There is no part {', '.join(sorted(unknown))}. There are: {', '.join(PARTS)}.")
    started = time.monotonic()
    parts = [part for part in PARTS if part == "kernels" or part in FLAGS.parts]
    benchmark = Benchmark()
    failed = []
    for index, part in enumerate(parts):
        left = started + FLAGS.seconds - time.monotonic()
        share = OVERRUN * PARTS[part] / sum(PARTS[later] for later in parts[index:])
        benchmark.deadline = time.monotonic() + left * min(share, 1)
        try:
            if left <= 0:
                raise Failed("no time was left for it")
            if part == "kernels":
                benchmark.kernels()
            elif not benchmark.card:
                raise Failed("the device could not be measured")
            elif part == "peer":
                benchmark.peer()
            else:
                benchmark.ours(part)
        except (Failed, OSError, subprocess.SubprocessError) as error:
            say(part, f"FAILED: {error}")
            failed.append(part)
    say("done", f"in {time.monotonic() - started:.0f} s")
    if failed:
        say("done", f"To give the parts that failed the whole time, add --parts={','.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    # Each part sees one card, so that the figures are of one, and the peer has the same.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running part is killed too
    app.run(main)
