"""The launchers, against the stand-ins in fakes.py. No real cloud or scheduler tool is on their PATH."""

import json
import py_compile
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SYSTEM = ["bash", "cat", "date", "flock", "grep", "mkdir", "rm", "setsid", "sleep", "tail", "tar", "true"]
pytestmark = pytest.mark.skipif(not all(map(shutil.which, SYSTEM)), reason="the workers' commands need Linux")

TEXT = '--config.data.system=it\'s  "so" $HOME $$ $(touch hit) `touch hit`; {x} \\n é\n#SBATCH --time=1\n  * '
TRAIN = ["--config=toy:smoke", "--workdir=gs://bucket/a b"]
FLAGS = {
    "tpu": ["run", "--name=a", "--zone=z", "--accelerator-type=v6e-16", "--spot", "--poll=0"],
    "gke": ["--name=a", "--cluster=c", "--tpu-type=v6e-16", "--zone=z"],
    "slurm": ["--name=a", "--nodes=2", "--gpus-per-node", "8"],
}
every = pytest.mark.parametrize("launcher", FLAGS)
clouds = pytest.mark.parametrize("launcher", ["tpu", "gke"])


class World:
    """A checkout, a user's folder, and a PATH on which the cloud's and the scheduler's tools are `fakes`."""

    def __init__(self, path, fakes):
        self.path, self.user = path, path / "user's folder"
        for folder in ("bin", "hidden", "requests", "checkout/scripts", "checkout/rljax", "checkout/experiments"):
            (path / folder).mkdir(parents=True)
        self.user.mkdir()
        shutil.copytree(ROOT / "launch", path / "checkout/launch")
        for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "experiments/toy.py"):
            shutil.copy(ROOT / name, path / "checkout" / name)
        for name in SYSTEM:
            (path / "bin" / name).symlink_to(shutil.which(name))
        tools = [f"bin/{name}" for name in ("gcloud", "xpk", "sbatch", "srun", "scontrol", "python3")]
        for tool in [*tools, "hidden/uv", "hidden/rljax", "checkout/scripts/setup"]:
            fake = shlex.join([sys.executable, "-S", fakes, Path(tool).name])
            (path / tool).write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
            (path / tool).chmod(0o755)

    def start(self, launcher, *words, plan="0", **environment):
        environment |= {"PATH": f"{self.path}/bin", "HOME": str(self.user), "WORLD": str(self.path), "PLAN": plan}
        command = [sys.executable, "-S", self.path / f"checkout/launch/{launcher}.py", *words]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=environment, cwd=self.user, text=True, start_new_session=True, **pipes)

    def call(self, *words, status=0, **options):
        process = self.start(*words, **options)
        try:
            output = process.communicate(timeout=120)[0]
        finally:
            process.kill()
        assert process.returncode == status and "Traceback" not in output, output
        return output

    def launch(self, launcher, *flags, train=TRAIN, **options):
        return self.call(launcher, *FLAGS[launcher], *flags, "--", *train, **options)

    def read(self, name):
        file = self.path / name
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def calls(self, word):
        return [call for call in self.read("calls") if word in call]

    def requests(self):
        return sorted(path.name for path in (self.path / "requests").iterdir())

    def add_requests(self, *names, state="ACTIVE"):
        for name in names:
            (self.path / "requests" / name).write_text(json.dumps({"state": state}))


@pytest.fixture(scope="module")
def compiled_fakes(tmp_path_factory):
    return py_compile.compile(Path(__file__).with_name("fakes.py"), str(tmp_path_factory.mktemp("fakes") / "fakes.pyc"))


@pytest.fixture
def world(tmp_path, compiled_fakes):
    yield World(tmp_path, compiled_fakes)
    (tmp_path / "release").touch()


@every
def test_text_arrives_unchanged_and_nothing_is_deleted(world, launcher):
    train = [*TRAIN, TEXT, "--config.other", "a 'b'", "--config.empty="]
    assert "hello from worker 0" in world.launch(launcher, train=train)
    for worker in range(2 if launcher == "tpu" else 1):
        assert [start["argv"] for start in world.read(f"starts{worker}")] == [["train", *train]]
    assert not list(world.path.rglob("hit")) and not world.calls("delete") and not world.calls("requeue")


@every
def test_a_dry_run_needs_no_tool_and_runs_nothing(world, launcher):
    shutil.rmtree(world.path / "bin")
    assert shlex.join(["train", *TRAIN, TEXT]) in world.launch(launcher, "--dry-run", train=[*TRAIN, TEXT])
    assert "is not on the PATH" in world.launch(launcher, status=2)
    assert not world.read("calls")


@every
def test_a_signalled_run_saves_and_is_restarted(world, launcher):
    event = "term-self" if launcher == "tpu" else "term"
    world.launch(launcher, plan=f"{event} term-self 0")
    assert len(world.read("starts0")) == 3 and len(world.read("checkpoints")) == 2
    assert world.read("ends") == ([] if launcher == "tpu" else [0])
    assert not list(world.user.iterdir())


@pytest.mark.parametrize("launcher", ["gke", "slurm"])
def test_a_run_that_fails_to_save_is_not_taken_for_stopped(world, launcher):
    world.launch(launcher, plan="term-then-fails 0")
    assert len(world.read("starts0")) == 1 and world.read("ends") == [1]


@every
def test_restarts_are_limited(world, launcher):
    event = "preempt" if launcher == "tpu" else "term"
    world.launch(launcher, "--max-restarts=1", plan=f"{event} {event} 0", status=int(launcher == "tpu"))
    assert len(world.read("starts0")) == 2 and world.read("ends") != [0] and len(world.requests()) <= 2


@every
def test_a_failure_is_not_restarted(world, launcher):
    status = 2  # not 1, which is also the launchers' own
    if launcher == "tpu":
        assert "billed" in world.launch("tpu", "--delete-when-done", plan=f"{status} 0", status=status)
    else:
        world.launch(launcher, plan=f"{status} 0")
        assert world.read("ends") == [status]
    assert len(world.read("starts0")) == 1 and not world.calls("delete")


@every
@pytest.mark.parametrize(
    "flags, train, message",
    [
        ([], ["--config=toy", "--workdir=/tmp/a"], "gs://"),
        ([], ["--config=toy", "--workdir=gs://"], "gs://"),
        ([], ["--config=toy"], "--workdir"),
        ([], ["--config=tyo", TRAIN[1]], "No shipped experiment"),
        ([], ["--config=mine.py:smoke", TRAIN[1]], "no experiment file"),
        (["--name=a; b"], TRAIN, "--name takes"),
        (["--max-restarts=-1"], TRAIN, "negative"),
        (["--config.steps=1"], TRAIN, "after `--`"),
    ],
)
def test_bad_input_is_refused_before_any_call(world, launcher, flags, train, message):
    assert message in world.launch(launcher, *flags, train=train, status=2)
    assert not world.read("calls")


@clouds
@pytest.mark.parametrize(
    "setting", [["--config.data.path=sums=data/*.csv,gs://b/x.csv"], ["--config.data.eval_path", "data/a.csv"]]
)
def test_a_local_file_that_the_run_reads_must_be_sent(world, launcher, setting):
    (world.user / "data").mkdir()
    (world.user / "data/a.csv").touch()
    assert "--include=data/a.csv" in world.launch(launcher, train=[*TRAIN, *setting], status=2)
    assert not world.read("calls")
    world.launch(launcher, "--include=data", "--dry-run", train=[*TRAIN, *setting])


@pytest.mark.parametrize(
    "launcher, flag, message",
    [
        ("tpu", "--include=absent", "must exist"),
        ("tpu", "--include=../bin", "under the current folder"),
        ("tpu", "--env=UNSET", "UNSET"),
        ("tpu", "--accelerator-type=", "needs --accelerator-type"),
        ("gke", "--package=rljax", "takes a URL"),
        ("gke", "--quiet", "would delete"),
        ("slurm", "--rljax=absent", "no program"),
    ],
)
def test_bad_flags_are_refused_before_any_call(world, launcher, flag, message):
    assert message in world.launch(launcher, flag, status=2)
    assert not world.read("calls")


@every
def test_a_flag_that_the_tool_refuses_ends_the_launch(world, launcher):
    assert "--dryrun" in world.launch(launcher, "--dryrun", status=1 if launcher == "tpu" else 2)
    assert len(world.calls("--dryrun")) == 1 and not world.read("starts0")


@clouds
def test_the_users_files_and_packages_reach_the_workers(world, launcher):
    sent = ["data/a.jsonl", "my code/helper.py", "my code/mine.py"]
    for name in [*sent, "data/.env", "my code/notes.txt"]:
        (world.user / name).parent.mkdir(exist_ok=True)
        (world.user / name).touch()
    flags = ["--include=data", "--package=git+https://example.invalid/r.git@v1", "--pip=extra>=2"]
    world.launch(launcher, *flags, train=[f"--config={world.user}/my code/mine.py:smoke", TRAIN[1]])
    [start] = world.read("starts0")
    assert start["files"] == sent and start["argv"][1] == "--config=my code/mine.py:smoke"
    assert world.calls("extra>=2")[0][-2] == "rljax[tpu,gcs] @ git+https://example.invalid/r.git@v1"


def test_tpu_asks_again_under_a_fresh_name_and_deletes_only_its_own_when_told(world):
    others = ["a", "a-1", "a-try1-try1", "ba-try1"]
    world.add_requests(*others)
    world.launch("tpu", "--network=n", plan="preempt 0")
    assert world.requests() == sorted([*others, "a-try1", "a-try2"]) and not world.calls("delete")
    assert all({"--spot", "--network=n", "--runtime-version=v2-alpha-tpuv6e"} < set(c) for c in world.calls("create"))
    place = ["--name=a", "--zone=z"]
    assert "hello from worker 1" in world.call("tpu", "logs", *place)
    world.call("tpu", "delete", *place, "--dry-run")
    world.call("tpu", "delete", *place, "--dryrun", status=2)
    assert not world.calls("delete")
    world.call("tpu", "delete", *place)
    assert world.requests() == others
    assert "no queued resource" in world.call("tpu", "delete", *place, status=2)
    assert "no TPU" in world.call("tpu", "logs", *place, status=2)


@pytest.mark.parametrize("flag, left", [("--delete-preempted", 1), ("--delete-when-done", 0)])
def test_tpu_deletes_what_a_flag_asks_for(world, flag, left):
    world.launch("tpu", flag, plan="preempt 0")
    assert len(world.read("starts0")) == 2 and len(world.requests()) == left


def test_tpu_restarts_in_place_after_a_reboot(world):
    world.launch("tpu", plan="reboot 0")
    assert len(world.read("starts0")) == 2 and world.requests() == ["a-try1"]


def test_tpu_does_not_replace_what_the_user_deleted(world):
    world.launch("tpu", plan="user-deletes 0", status=1)
    assert len(world.calls("create")) == 1


def test_tpu_stops_when_the_request_the_connection_or_the_install_fails(world):
    assert "FAILED" in world.launch("tpu", GRANT="FAILED", status=1)
    assert "keeps failing" in world.launch("tpu", UNREACHABLE="1", status=1)
    assert "No such package" in world.launch("tpu", "--pip=missing", status=1)
    assert world.requests() == ["a-try1", "a-try2"] and not world.read("starts0")


def test_tpu_job_outlives_the_launcher_and_a_dropped_connection(world):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job, children would inherit "ignore"
    first = world.start("tpu", *FLAGS["tpu"], "--", *TRAIN, plan="hold")
    assert any("hello" in line for line in first.stdout)
    first.send_signal(signal.SIGINT)
    assert first.wait(30) == 130
    (world.path / "drop").touch()
    second = world.start("tpu", *FLAGS["tpu"], "--", *TRAIN)
    assert any("running there already" in line for line in second.stdout)
    time.sleep(0.2)
    (world.path / "release").touch()
    assert "Finished" in second.communicate(timeout=30)[0]
    first.communicate(timeout=30)
    assert len(world.read("starts0")) == len(world.calls("create")) == 1


def test_tpu_copies_variables_without_showing_them(world):
    token = "secret ' $x\n"
    output = world.launch("tpu", "--env=TOKEN", "--dry-run", TOKEN=token) + world.launch(
        "tpu", "--env=TOKEN", TOKEN=token
    )
    assert world.read("starts1")[0]["token"] == token and "secret" not in output + str(world.read("calls"))
    assert not [path for path in world.path.glob("homes/**/*") if path.is_file() and b"secret '" in path.read_bytes()]
    assert (world.path / "homes/a-try1-0/rljax/job").stat().st_mode & 0o077 == 0


@every
def test_a_password_is_not_printed_or_put_in_an_image(world, launcher):
    train = [*TRAIN, "--config.needs.judge.url=https://me:hunter2@example.invalid/v1"]
    output = world.launch(launcher, "--dry-run", train=train, status=2 if launcher == "gke" else 0)
    assert "hunter2" not in output and ("stored in the image" if launcher == "gke" else "***@example.invalid") in output
    assert "hunter2" not in world.launch(launcher, "--dry-run", "--export=HF_TOKEN=hunter2")


def test_gke_takes_a_folder_on_a_volume(world):
    world.launch("gke", "--storage=shared", train=["--config=toy", "--workdir=/shared/a"])
    assert world.read("ends") == [0]


@pytest.mark.parametrize("event", ["cancel", "peer-fails"])
def test_slurm_does_not_requeue_after_other_signals(world, event):
    world.launch("slurm", plan=f"{event} 0")
    assert world.read("ends") == [1] and not world.calls("requeue")


def test_slurm_installs_the_checkout_unless_given_a_program(world):
    world.launch("slurm", "--rljax=../hidden/rljax", train=["--config=toy", "--workdir=/shared/a"])
    assert not world.calls("setup") and world.read("ends") == [0]
    world.launch("slurm", plan="0 0")
    assert world.calls("setup") == [["setup", "cuda", "gcs"]]
