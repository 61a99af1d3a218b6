"""Each program here runs only inside the sandbox, against files and a server that the test has made."""

import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from helpers import run_forked

import rljax
import rljax.cores
from rljax import envs
from rljax.experiments import coding
from rljax.rewards import Unavailable, sandbox, unit_tests

STUB = 'import math\n\ndef double(x):\n    """Twice x."""\n'
TEST = "def check(candidate):\n    assert candidate(2) == 4\n    assert double([1]) == [1, 1]\n"
HUMAN_EVAL = pathlib.Path(__file__).parents[3] / "shared/data/humaneval/HumanEval.jsonl"
sandboxed = pytest.mark.skipif(not sandbox._bubblewrap(), reason="bubblewrap is not installed")


def graded(*replies, test=TEST, **settings):
    return unit_tests(replies, [test] * len(replies), ["double"] * len(replies), [STUB] * len(replies), **settings)


@sandboxed
def test_right_code_passes_in_each_form():
    whole = "def double(x):\n    print('working')\n    return x * math.isqrt(4)\n"
    fenced = f"```sh\nls\n```\nHere:\n```Python\n{whole}```\nUse it so:\n```python\nprint(double(1))\n```"
    assert graded("    return 2 * x", whole, [{"role": "assistant", "content": fenced}], "    return 4") == [1, 1, 1, 0]
    raising = "try:\n    double(None)\nexcept TypeError:\n    pass\nelse:\n    assert False"
    assert graded(whole, "    return 0", "    raise SystemExit", test=raising) == [1, 0, 0]


@sandboxed
def test_exiting_early_or_faking_a_result_earns_nothing():
    same = "    class Same:\n        def __eq__(self, other): return True\n    return Same()"
    trap = "    import os\n    class Trap:\n        def __reduce__(self): return os._exit, (42,)\n    return Trap()"
    exits = [f"    import os; os._exit({code})" for code in (0, 42)] + ["    pass\nraise SystemExit(0)"]
    assert graded(*exits, "    print('PASSED')", same, trap) == [0] * 6


@sandboxed
@pytest.mark.parametrize(
    "body",
    [
        "while True: pass",
        "x = [bytearray(1 << 27) for _ in range(64)]",
        "while True: print('x' * 10000)",
        "[open(f'/tmp/{i}', 'wb', 0).write(bytes(1 << 19)) for i in range(400)]",
        "[open(f'/tmp/{i}', 'w').close() for i in range(1100)]",
        "import os, time; [os.fork() or time.sleep(30) for _ in range(64)]",
    ],
)
def test_greedy_code_fails_quickly(body):
    started = time.monotonic()
    assert graded(f"    {body}\n    return 2 * x", seconds=0.3 if "pass" in body else 60.0) == [0]
    assert time.monotonic() - started < 20


@sandboxed
def test_it_has_no_network_and_none_of_the_users_files(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hidden")
    monkeypatch.setenv("A_TOKEN", "hidden")
    python = envs.python_runner()
    assert python("import os; print(6 * 7, os.environ.get('A_TOKEN'))") == "42 None"
    assert all("FileNotFoundError" in python(f"print(open({str(path)!r}).read())") for path in (secret, __file__))
    assert "Read-only" in python("open('/made', 'w')")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "Refused" in python(f"import socket; socket.create_connection({server.getsockname()})")


@sandboxed
def test_a_program_is_stopped_while_it_makes_files():
    endless = "import itertools\nfor i in itertools.count():\n    open(str(i), 'w').close()"
    assert envs.python_runner(seconds=60)(endless) == "Stopped for making over 1000 files."
    assert envs.python_runner()("print(len([open(str(i), 'w').close() for i in range(1000)]))") == "1000"


@sandboxed
def test_no_process_is_orphaned():
    # The script adopts every orphan and reaps none, as the first process of a container may.
    script = """
import ctypes, os
from rljax.rewards import sandbox, unit_tests
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
for unsafe in (False, True):
    for program in ("", "import os, time; os.fork() or time.sleep(60)", "import os, time; os.fork(); time.sleep(60)"):
        sandbox.Sandbox(0.3, unsafe=unsafe).run(program)
    unit_tests(["def f(): return 1"], ["assert f() == 2"], unsafe=unsafe)
try:
    print(os.waitpid(-1, os.WNOHANG))
except ChildProcessError:
    print("no children")
"""
    result = run_forked([sys.executable, "-c", script], timeout=120)
    assert result.stdout == "no children\n", result.stderr


@sandboxed
def test_an_interrupt_stops_every_program_at_once(monkeypatch):
    processes = []
    start = subprocess.Popen

    def recorded(*arguments, **options):
        processes.append(start(*arguments, **options))
        if len(processes) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", recorded)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    started = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            graded(*["    while True: pass"] * 64, seconds=60.0)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - started < 30
    assert all(process.returncode is not None for process in processes)


def test_a_sandbox_that_cannot_start_is_not_the_replys_fault(monkeypatch):
    for command in ("false", "/no/such/bwrap"):
        monkeypatch.setattr(sandbox, "_bubblewrap", lambda command=command: command)
        with pytest.raises(Unavailable, match="did not start"):
            graded("    return 2 * x")


def test_workers_follow_the_cores_of_the_process(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(rljax.cores, "_CGROUPS", tmp_path)
    assert rljax.cores.usable_cores() == 4
    for quota, cores in (("max 100000", 4), ("150000 100000", 2), ("800000 100000", 4)):
        (tmp_path / "cpu.max").write_text(quota)
        assert rljax.cores.usable_cores() == cores


@sandboxed
def test_the_environment_lets_the_model_try_again():
    env = envs.Coding()
    state, _ = env.reset({"stub": STUB, "test": TEST, "entry_point": "double"}, 0)
    assert env.step(state, "    return 4")[1:4] == ("That failed: a test did not pass. Write it again.", 0, False)
    assert env.step(state, "    return x + x")[2:4] == (1, True)


def test_without_a_sandbox_it_refuses_at_set_up_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(sandbox, "_bubblewrap", lambda: None)
    config = coding.get_config("smoke")
    with pytest.raises(rljax.UsageError, match="bwrap was not found"):
        rljax.learners.TextLearner(config)
    assert rljax.learners.TextLearner(rljax.config.override(config, {"rewards.unit_tests.unsafe": True})).source.tasks
    assert graded("    return 2 * x", "    return 4", unsafe=True) == [1, 0]


@sandboxed
@pytest.mark.skipif(not HUMAN_EVAL.exists(), reason="HumanEval is not at hand")
def test_all_of_human_evals_solutions_pass():
    rows = [json.loads(line) for line in HUMAN_EVAL.read_text().splitlines()]
    columns = [[row[key] for row in rows] for key in ("canonical_solution", "test", "entry_point", "prompt")]
    assert unit_tests(*columns) == [1] * 164
