#!/usr/bin/env python3
"""Train on TPU VMs. Flags not listed here go to `gcloud compute tpus queued-resources create`.

launch/tpu.py run --name=a --zone=ZONE --accelerator-type=v6e-16 --spot -- --config=gsm8k --workdir=gs://BUCKET/a
launch/tpu.py logs --name=a --zone=ZONE
launch/tpu.py delete --name=a --zone=ZONE
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from _common import STOPPED, call, fail, in_bucket, make_parser, pack, parse, parse_train, say

RUNTIMES = {"v6e": "v2-alpha-tpuv6e", "v5p": "v2-alpha-tpuv5", "v5litepod": "v2-alpha-tpuv5-lite"}
OVER = {"SUSPENDING", "SUSPENDED", "FAILED", "DELETING", "DELETED"}

# The job outlives the connection, and holds the lock while it runs. gcloud repeats a command if the connection drops.
# The archive and env.sh hold the values of --env, so neither is left on the disk.
START = """mkdir -p rljax && cd rljax && exec 9> lock || exit; flock -n 9 || exit 0
rm -rf job status && mkdir job && tar -xf ../rljax-job.tar -C job && rm ../rljax-job.tar || exit
echo "Started $(date)" >> log || exit
setsid bash -c 'cd job; . ./env.sh; rm env.sh; bash run.sh 9>&-; echo $? > ../status' >> log 2>&1 < /dev/null &"""
FOLLOW = "cd rljax || exit; flock -s lock true & tail -n 100 -s 0.2 -f --pid=$! log"
STATUS = """if [ -e rljax/lock ] && ! flock -sn rljax/lock true; then echo status=running
else echo "status=$(cat rljax/status 2> /dev/null || echo none)"; fi"""


def place(args: Namespace) -> list[str]:
    return [f"--zone={args.zone}", *([f"--project={args.project}"] if args.project else [])]


def gcloud(args: Namespace, *words: str, **options: Any) -> str:
    return call(args, ["gcloud", "compute", "tpus", *words, *place(args), "--quiet"], **options)


def ssh(args: Namespace, node: str, command: str, **options: Any) -> str:
    timeouts = "--ssh-flag=-oServerAliveInterval=15 -oConnectTimeout=15"  # or ssh waits for ever on a preempted VM
    return gcloud(args, "tpu-vm", "ssh", node, "--worker=all", timeouts, f"--command={command}", **options)


def requests(args: Namespace) -> dict[str, str]:
    """The state of each queued resource NAME-tryN. Each has one node, of the same name."""
    states = {}
    for request in json.loads(
        gcloud(args, "queued-resources", "list", "--format=json", stdout=subprocess.PIPE) or "[]"
    ):
        name = request["name"].split("/")[-1]
        state = request["state"]
        if re.fullmatch(rf"{args.name}-try\d+", name):
            by_user = state["state"] == "SUSPENDED" and state.get("stateInitiator") == "USER"
            states[name] = "DELETED" if by_user else state["state"]
    return states


def live(states: dict[str, str]) -> str | None:
    return next((name for name, state in states.items() if state not in OVER), None)


def find_or_create(args: Namespace) -> str:
    states = requests(args)
    if node := live(states):
        say(f"Using {node}, which already exists.")
        return node
    # A preempted request keeps its name, so a fresh one spares us deleting it.
    node = f"{args.name}-try{1 + max((int(name.rpartition('-try')[2]) for name in states), default=0)}"
    runtime = args.runtime_version or RUNTIMES.get(args.accelerator_type.split("-")[0], "tpu-ubuntu2204-base")
    flags = [f"--node-id={node}", f"--accelerator-type={args.accelerator_type}", f"--runtime-version={runtime}"]
    gcloud(args, "queued-resources", "create", node, *flags, *(["--spot"] if args.spot else []), *args.extra)
    return node


def start(args: Namespace, node: str, archive: str) -> None:
    gcloud(args, "tpu-vm", "scp", archive, f"{node}:rljax-job.tar", "--worker=all")
    ssh(args, node, START)


def delete(args: Namespace) -> None:
    nodes = list(requests(args)) or ([f"{args.name}-tryN"] if args.dry_run else [])
    if not nodes:
        fail(f"There is no queued resource {args.name}-tryN in {args.zone}.")
    for node in nodes:
        gcloud(args, "queued-resources", "delete", node, "--force")


def supervise(args: Namespace, node: str | None, archive: str) -> None:
    """Starts the job, follows it, and starts it again after each interruption. Returns once it has finished."""
    started = False
    starts = 0
    errors = 0
    last_state = ""
    while True:
        try:
            node = node or find_or_create(args)
            state = requests(args).get(node, "DELETED")
            if state != last_state:
                say(f"{node} is {state}.")
            last_state = state
            if state in ("FAILED", "DELETING", "DELETED"):
                fail(f"Stopping. `gcloud compute tpus queued-resources describe {node}` may say why.", 1)
            if state == "SUSPENDED":
                if args.delete_preempted:  # without --force, which would take a live TPU along
                    gcloud(args, "queued-resources", "delete", node)
                if starts > args.max_restarts:
                    fail(f"Stopped unfinished after {args.max_restarts} restarts.", 1)
                node = None
                started = False
                errors = 0
            elif state != "ACTIVE":
                errors = 0
                time.sleep(args.poll)
            else:
                # Asked for separately, since gcloud's own failures look like the job's in its exit status.
                statuses = set(re.findall(r"status=(\w+)", ssh(args, node, STATUS, stdout=subprocess.PIPE)))
                if "running" in statuses:
                    if not started:
                        say("A job is running there already. Following it, with the settings that it began with.")
                    started = True
                    errors = 0
                elif not started or statuses & {"none", str(STOPPED)}:  # new, rebooted or signalled
                    if starts > args.max_restarts:
                        fail(f"Stopped unfinished after {args.max_restarts} restarts.", 1)
                    start(args, node, archive)
                    started = True
                    starts = starts + 1
                elif statuses == {"0"}:
                    return
                else:
                    status = min(map(int, statuses - {"0"}), default=1)  # the hosts that merely lost a peer abort
                    fail(f"The job failed with status {status}, so it is not restarted.", status)
                ssh(args, node, FOLLOW)
        except subprocess.CalledProcessError:  # a preempted TPU stays ACTIVE for a while, and networks drop
            if (errors := errors + 1) == 10:
                fail("gcloud keeps failing. The job may still be running; the same command picks it up.", 1)
            time.sleep(args.poll)


def run(args: Namespace) -> None:
    parse_train(args)
    if not args.accelerator_type:
        fail("`run` needs --accelerator-type, such as v6e-16.")
    if not in_bucket(args.workdir):
        fail("A TPU VM's disk is lost at preemption. Give a gs:// workdir.")
    if unset := [name for name in args.env if name not in os.environ or not name.isidentifier()]:
        fail(f"--env takes the name of a variable that is set here, and {unset[0].partition('=')[0]} is not one.")
    command = shlex.join([sys.argv[0], "delete", f"--name={args.name}", *place(args)])
    reminder = f"A TPU is billed until you delete it: {command}"
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        pack(args, job)
        exports = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in args.env)
        (job / "env.sh").write_text(exports, encoding="utf-8")  # apart from run.sh, which a dry run prints
        job.chmod(0o700)  # a TPU VM has other users. tar and scp keep these modes.
        archive = shutil.make_archive(str(job), "tar", job)
        os.chmod(archive, 0o600)
        node = find_or_create(args)
        if args.dry_run:
            start(args, node, archive)
            ssh(args, node, FOLLOW)
            ssh(args, node, STATUS)
        else:
            try:
                supervise(args, node, archive)
            except (SystemExit, KeyboardInterrupt):
                say(reminder)
                raise
            say("Finished." if args.delete_when_done else f"Finished. {reminder}")
    if args.delete_when_done:
        delete(args)


def main() -> None:
    parser = make_parser(__doc__, cloud=True)
    parser.add_argument("action", choices=["run", "logs", "delete"])
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="default: gcloud's")
    parser.add_argument("--accelerator-type", help="such as v6e-16")
    parser.add_argument("--runtime-version", help="default: Google's advice for that accelerator")
    parser.add_argument("--spot", action="store_true", help="use cheap capacity that can be preempted")
    parser.add_argument("--env", action="append", default=[], metavar="NAME", help="copy this variable to the workers")
    parser.add_argument("--delete-preempted", action="store_true", help="delete each preempted request")
    parser.add_argument("--delete-when-done", action="store_true", help="do `delete` once the run has finished")
    parser.add_argument("--poll", type=float, default=30, metavar="SECONDS", help="time between checks; default: 30")
    args = parse(parser, "gcloud")
    if args.action != "run" and args.extra + args.train:  # a misspelt --dry-run must not delete
        fail(f"`{args.action}` does not take {shlex.join(args.extra + args.train)}.")
    try:
        if args.action == "run":
            run(args)
        elif args.action == "delete":
            delete(args)
        else:
            node = f"{args.name}-tryN" if args.dry_run else live(requests(args))
            ssh(args, node or fail(f"{args.name} has no TPU in {args.zone}."), FOLLOW)
    except subprocess.CalledProcessError as error:
        fail(f"`{shlex.join(error.cmd[:5])}` failed.", 1)
    except KeyboardInterrupt:
        fail("Interrupted. The job goes on, but is restarted only while `run` is running.", 130)


if __name__ == "__main__":
    main()
