"""Stand-ins for the tools that the launchers call: `python fakes.py TOOL ARGUMENTS...`.

They accept only flags that the real tools have, and really run what they are given. Each worker is a folder under
$WORLD that serves as its home. $PLAN lists what befalls each start of rljax: an exit status, or an event below.

A launch calls dozens of these, and starting Python takes most of its time. So slow imports are made where needed.
"""

import json
import os
import signal
import sys
import time
import types
from pathlib import Path

WORLD = Path(os.environ["WORLD"])
TOOL, WORDS = sys.argv[1], sys.argv[2:]


def record(name, value):
    with open(WORLD / name, "a") as file:
        file.write(json.dumps(value) + "\n")


def parse(words, values, switches=""):
    """As argparse, without abbreviations. `values` and `switches` name the flags that take a value, and none."""
    args = dict.fromkeys(values.split() + switches.split()) | {"words": []}
    words = iter(words)
    for word in words:
        flag, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            args["words"].append(word)
        elif flag in values.split():
            args[flag] = value if equals else next(words)
        elif flag in switches.split() and not equals:
            args[flag] = True
        else:
            print(f"{TOOL}: unrecognized argument {word}", file=sys.stderr)
            sys.exit(2)
    return types.SimpleNamespace(**{flag.replace("-", "_"): value for flag, value in args.items()})


def copy(source, target):
    target.write_bytes(Path(source).read_bytes())
    target.chmod(Path(source).stat().st_mode)


def once(name):
    """Whether a test, or rljax, has asked for this event. Asking again says no."""
    try:
        (WORLD / name).unlink()
    except FileNotFoundError:
        return False
    return True


def wait_for(condition):
    deadline = time.time() + 30
    while not condition():
        assert time.time() < deadline
        time.sleep(0.02)


def on_worker(name, worker):
    home = WORLD / "homes" / f"{name}-{worker}"
    home.mkdir(parents=True, exist_ok=True)
    return {"cwd": home, "env": os.environ | {"HOME": str(home), "WORKER": str(worker)}}


def set_state(name, state, initiator="SERVICE"):
    (WORLD / f"new-{name}").write_text(json.dumps({"state": state, "stateInitiator": initiator}))
    (WORLD / f"new-{name}").rename(WORLD / "requests" / name)


def rljax():
    worker = os.environ.get("WORKER", "0")
    files = sorted(str(path) for path in Path().rglob("*") if path.is_file())
    record(f"starts{worker}", {"argv": WORDS, "files": files, "token": os.environ.get("TOKEN")})
    event = os.environ["PLAN"].split()[len((WORLD / f"starts{worker}").read_text().splitlines()) - 1]
    print(f"hello from worker {worker}", flush=True)
    node = Path.home().name.rpartition("-")[0]
    if event.isdigit():
        sys.exit(int(event))
    if event == "hold":
        return wait_for((WORLD / "release").exists)
    if worker == "1":  # it loses its peer, or stops along with it and has less to save
        sys.exit(1 if event in ("preempt", "reboot") else 143)
    if event in ("preempt", "user-deletes"):
        (WORLD / f"dying-{node}").write_text("USER" if event == "user-deletes" else "SERVICE")
    if event in ("preempt", "user-deletes", "reboot"):
        os.killpg(0, signal.SIGKILL)

    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(0.1)
        if event == "term-then-fails":
            sys.exit(1)
        record("checkpoints", event)
        sys.exit(143)

    signal.signal(signal.SIGTERM, save)
    if event == "term-self":
        os.kill(os.getpid(), signal.SIGTERM)
    else:  # the scheduler sends the signal
        (WORLD / event.removesuffix("-then-fails")).touch()
    wait_for(lambda: False)


def python3():
    assert WORDS[:3] == ["-m", "pip", "install"] and WORDS[-1] == "uv"
    folder = Path(WORDS[WORDS.index("--target") + 1], "bin")
    folder.mkdir(parents=True)
    copy(WORLD / "hidden/uv", folder / "uv")


def uv():
    if WORDS[0] == "venv":
        return Path(WORDS[-1], "bin").mkdir(parents=True, exist_ok=True)
    args = parse(WORDS[2:], "python reinstall-package", "quiet")
    assert " @ " in args.words[0] or Path(args.words[0].partition("[")[0], "setup.py").exists()
    if "missing" in args.words:
        sys.exit("No such package")
    copy(WORLD / "hidden/rljax", Path(args.python, "bin/rljax"))


def gcloud():
    assert WORDS[:2] == ["compute", "tpus"]
    values, switches = {
        "queued-resources create": ("node-id accelerator-type runtime-version network", "spot"),
        "queued-resources list": ("format", ""),
        "queued-resources delete": ("", "force"),
        "tpu-vm ssh": ("worker command ssh-flag", ""),
        "tpu-vm scp": ("worker", ""),
    }[" ".join(WORDS[2:4])]
    action, args = WORDS[3], parse(WORDS[4:], f"zone project {values}", f"quiet {switches}")
    states = {path.name: json.loads(path.read_text()) for path in (WORLD / "requests").iterdir()}
    if action == "list":
        print(json.dumps([{"name": f"projects/p/queuedResources/{n}", "state": s} for n, s in states.items()]))
        following = {"WAITING_FOR_RESOURCES": os.environ.get("GRANT", "ACTIVE"), "SUSPENDING": "SUSPENDED"}
        for name, state in states.items():
            if state["state"] in following:
                set_state(name, following[state["state"]], state["stateInitiator"])
        return
    node = args.words[-1].partition(":")[0]
    if action == "create":
        assert node not in states and args.node_id == node and args.runtime_version
        for home in WORLD.glob(f"homes/{node}-?"):
            import shutil

            shutil.rmtree(home)
        return set_state(node, "WAITING_FOR_RESOURCES")
    if action == "delete":
        assert args.force or states[node]["state"] == "SUSPENDED"
        return (WORLD / "requests" / node).unlink()
    assert states[node]["state"] == "ACTIVE" and args.worker == "all"
    if (dying := WORLD / f"dying-{node}").exists():  # it cannot be reached, and only then does its state change
        set_state(node, "SUSPENDING", dying.read_text())
        dying.unlink()
        sys.exit(255)
    if os.environ.get("UNREACHABLE") or (action == "ssh" and "tail" in args.command and once("drop")):
        sys.exit(1)
    workers = [on_worker(node, worker) for worker in range(2)]
    if action == "scp":
        for worker in workers:
            copy(args.words[0], worker["cwd"] / args.words[1].partition(":")[2])
        return
    import subprocess

    shells = [subprocess.Popen(["bash", "-c", args.command], **worker) for worker in workers]
    sys.exit(max([shell.wait() for shell in shells]))


def xpk():
    import shutil
    import subprocess

    assert WORDS[:2] == ["workload", "create"]
    values = "workload cluster tpu-type base-docker-image script-dir command max-restarts zone storage"
    args = parse(WORDS[2:], f"{values} termination-grace-period-seconds ttl-seconds-after-finished")
    # Like xpk's, this shell runs the command in a subshell, and passes SIGTERM to that alone.
    script = f"({args.command}) & trap 'kill $!' TERM; while kill -0 $! 2> /dev/null; do sleep 0.02; done; wait $!"
    for attempt in range(int(args.max_restarts) + 1):
        options = on_worker(f"pod{attempt}", 0)
        options["cwd"] = shutil.copytree(args.script_dir, options["cwd"] / "app")
        pod = subprocess.Popen(["bash", "-c", script], **options)
        while pod.poll() is None:
            if once("term"):
                pod.terminate()
            time.sleep(0.02)
        if pod.returncode != 42 and pod.returncode < 127:
            break
    record("ends", pod.returncode)


def sbatch():
    import subprocess

    args = parse(WORDS, "job-name ntasks-per-node open-mode signal nodes gpus-per-node time", "requeue")
    assert args.requeue and args.signal.startswith("TERM@") and not args.words
    (WORLD / "batch").write_text(sys.stdin.read())
    environment, restarts = os.environ | {"SLURM_JOB_ID": "7"}, 0
    while True:
        status = subprocess.run(["bash", WORLD / "batch"], env=environment).returncode
        if not once("requeued"):
            return record("ends", status)
        environment["SLURM_RESTART_COUNT"] = str(restarts := restarts + 1)


def srun():
    import subprocess

    assert WORDS[0] == "--kill-on-bad-exit=1"
    tasks = [subprocess.Popen(WORDS[1:], env=os.environ | {"WORKER": n}, start_new_session=True) for n in "01"]
    statuses = [0]
    while running := [task for task in tasks if task.poll() is None]:
        if any(task.returncode for task in tasks):  # one has made a bad exit
            wait_for(lambda: (WORLD / "starts0").exists() and (WORLD / "starts1").exists())
            statuses += [task.returncode or 0 for task in tasks]
            for task in running:
                os.killpg(task.pid, signal.SIGKILL)
            sys.exit(max(statuses))
        for event in ("term", "cancel", "peer-fails"):
            if once(event):
                record(f"was-{event}", True)
                statuses.append(int(event == "peer-fails"))
                os.killpg(tasks[0].pid, signal.SIGTERM)
        time.sleep(0.02)
    sys.exit(max(statuses + [task.returncode for task in tasks]))


def scontrol():
    if WORDS == ["requeue", "7"]:
        return (WORLD / "requeued").touch()
    assert WORDS == ["show", "job", "7"]
    print("JobId=7\n   JobState=" + ("COMPLETING" if (WORLD / "was-cancel").exists() else "RUNNING"))


def setup():
    Path(WORLD, "checkout/.venv/bin").mkdir(parents=True)
    copy(WORLD / "hidden/rljax", WORLD / "checkout/.venv/bin/rljax")


record("calls", [TOOL, *WORDS])
globals()[TOOL]()
