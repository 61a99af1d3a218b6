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
ENDED_STATES = {"SUSPENDING", "SUSPENDED", "FAILED", "DELETING", "DELETED"}
MAX_ERRORS = 10  # failures of gcloud in a row, after which the launcher gives up

# The shell commands that run on the workers.
# The job outlives the connection, and holds the lock while it runs. gcloud repeats a command if the connection drops.
# The archive and env.sh hold the values of --env, so neither is left on the disk.
START = """mkdir -p rljax && cd rljax && exec 9> lock || exit; flock -n 9 || exit 0
rm -rf job status && mkdir job && tar -xf ../rljax-job.tar -C job && rm ../rljax-job.tar || exit
echo "Started $(date)" >> log || exit
setsid bash -c 'cd job; . ./env.sh; rm env.sh; bash run.sh 9>&-; echo $? > ../status' >> log 2>&1 < /dev/null &"""
FOLLOW = "cd rljax || exit; flock -s lock true & tail -n 100 -s 0.2 -f --pid=$! log"
STATUS = """if [ -e rljax/lock ] && ! flock -sn rljax/lock true; then echo status=running
else echo "status=$(cat rljax/status 2> /dev/null || echo none)"; fi"""


def location_flags(args: Namespace) -> list[str]:
    flags = [f"--zone={args.zone}"]
    if args.project:
        flags.append(f"--project={args.project}")
    return flags


def gcloud(args: Namespace, *words: str, **options: Any) -> str:
    return call(args, ["gcloud", "compute", "tpus", *words, *location_flags(args), "--quiet"], **options)


def ssh(args: Namespace, node: str, command: str, **options: Any) -> str:
    timeouts = "--ssh-flag=-oServerAliveInterval=15 -oConnectTimeout=15"  # or ssh waits for ever on a preempted VM
    return gcloud(args, "tpu-vm", "ssh", node, "--worker=all", timeouts, f"--command={command}", **options)


def request_states(args: Namespace) -> dict[str, str]:
    """Returns the state of each queued resource NAME-tryN. Each has one node, of the same name."""
    listing = gcloud(args, "queued-resources", "list", "--format=json", stdout=subprocess.PIPE)
    states = {}
    for request in json.loads(listing or "[]"):
        name = request["name"].split("/")[-1]
        state = request["state"]
        if re.fullmatch(rf"{args.name}-try\d+", name):
            # Deleting a node suspends its request, as preemption does, but must not lead to a new one.
            by_user = state["state"] == "SUSPENDED" and state.get("stateInitiator") == "USER"
            states[name] = "DELETED" if by_user else state["state"]
    return states


def live_node(states: dict[str, str]) -> str | None:
    """Returns the name of a request that has a TPU or is waiting for one, if there is any."""
    return next((name for name, state in states.items() if state not in ENDED_STATES), None)


def find_or_create(args: Namespace) -> str:
    """Returns the name of the job's live request, and makes one if there is none."""
    states = request_states(args)
    node = live_node(states)
    if node:
        say(f"Using {node}, which already exists.")
        return node
    # A preempted request keeps its name, so a fresh one spares us deleting it.
    last_try = max((int(name.rpartition("-try")[2]) for name in states), default=0)
    node = f"{args.name}-try{last_try + 1}"
    runtime = args.runtime_version or RUNTIMES.get(args.accelerator_type.split("-")[0], "tpu-ubuntu2204-base")
    flags = [f"--node-id={node}", f"--accelerator-type={args.accelerator_type}", f"--runtime-version={runtime}"]
    if args.spot:
        flags.append("--spot")
    gcloud(args, "queued-resources", "create", node, *flags, *args.extra)
    return node


def start(args: Namespace, node: str, archive: str) -> None:
    """Copies the packed job to every worker, and starts it there."""
    gcloud(args, "tpu-vm", "scp", archive, f"{node}:rljax-job.tar", "--worker=all")
    ssh(args, node, START)


def delete(args: Namespace) -> None:
    nodes = list(request_states(args))
    if args.dry_run:
        nodes = [f"{args.name}-tryN"]
    if not nodes:
        fail(f"There is no queued resource {args.name}-tryN in {args.zone}.")
    for node in nodes:
        gcloud(args, "queued-resources", "delete", node, "--force")


class Supervisor:
    """Starts the job, follows it, and starts it again after each interruption."""

    def __init__(self, args: Namespace, node: str, archive: str):
        self.args = args
        self.archive = archive
        self.node: str | None = node  # None after a preemption, until a new request has been made
        self.last_state = ""
        self.started_on_node = False
        self.starts = 0
        self.errors = 0

    def run(self) -> None:
        """Returns once the job has finished."""
        finished = False
        while not finished:
            try:
                finished = self._check_request()
            except subprocess.CalledProcessError:  # a preempted TPU stays ACTIVE for a while, and networks drop
                self.errors += 1
                if self.errors == MAX_ERRORS:
                    fail("gcloud keeps failing. The job may still be running; the same command picks it up.", 1)
                time.sleep(self.args.poll)

    def _check_request(self) -> bool:
        """Acts on the state of the request for a TPU. Returns whether the job has finished."""
        node = self.node or find_or_create(self.args)
        self.node = node
        state = request_states(self.args).get(node, "DELETED")
        if state != self.last_state:
            say(f"{node} is {state}.")
        self.last_state = state

        if state == "ACTIVE":
            return self._check_job(node)
        if state in ("FAILED", "DELETING", "DELETED"):
            fail(f"Stopping. `gcloud compute tpus queued-resources describe {node}` may say why.", 1)
        if state == "SUSPENDED":  # preempted
            if self.args.delete_preempted:  # without --force, which would take a live TPU along
                gcloud(self.args, "queued-resources", "delete", node)
            self._check_restart_limit()
            self.node = None
            self.started_on_node = False
        else:
            time.sleep(self.args.poll)
        self.errors = 0
        return False

    def _check_job(self, node: str) -> bool:
        """Starts the job if it needs that, and follows its log until it stops. Returns whether it had finished."""
        # Asked for separately, since gcloud's own failures look like the job's in its exit status.
        statuses = set(re.findall(r"status=(\w+)", ssh(self.args, node, STATUS, stdout=subprocess.PIPE)))
        if "running" in statuses:
            if not self.started_on_node:
                say("A job is running there already. Following it, with the settings that it began with.")
            self.errors = 0
        elif not self.started_on_node or statuses & {"none", str(STOPPED)}:  # new, rebooted or signalled
            self._check_restart_limit()
            start(self.args, node, self.archive)
            self.starts += 1
        elif statuses == {"0"}:
            return True
        else:
            status = min(map(int, statuses - {"0"}), default=1)  # the hosts that merely lost a peer abort
            fail(f"The job failed with status {status}, so it is not restarted.", status)
        self.started_on_node = True
        ssh(self.args, node, FOLLOW)
        return False

    def _check_restart_limit(self) -> None:
        if self.starts > self.args.max_restarts:
            fail(f"Stopped unfinished after {self.args.max_restarts} restarts.", 1)


def pack_archive(args: Namespace, folder: str) -> str:
    """Packs the job with the variables of --env, and returns the path of an archive that only its owner can read."""
    job = Path(folder, "job")
    pack(args, job)
    exports = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in args.env)
    (job / "env.sh").write_text(exports, encoding="utf-8")  # apart from run.sh, which a dry run prints
    job.chmod(0o700)  # a TPU VM has other users. tar and scp keep these modes.
    archive = shutil.make_archive(str(job), "tar", job)
    os.chmod(archive, 0o600)
    return archive


def run(args: Namespace) -> None:
    parse_train(args)
    if not args.accelerator_type:
        fail("`run` needs --accelerator-type, such as v6e-16.")
    if not in_bucket(args.workdir):
        fail("A TPU VM's disk is lost at preemption. Give a gs:// workdir.")
    for name in args.env:
        if name not in os.environ or not name.isidentifier():
            fail(f"--env takes the name of a variable that is set here, and {name.partition('=')[0]} is not one.")
    delete_command = shlex.join([sys.argv[0], "delete", f"--name={args.name}", *location_flags(args)])
    reminder = f"A TPU is billed until you delete it: {delete_command}"
    with tempfile.TemporaryDirectory() as folder:
        archive = pack_archive(args, folder)
        node = find_or_create(args)
        if args.dry_run:
            start(args, node, archive)
            ssh(args, node, FOLLOW)
            ssh(args, node, STATUS)
        else:
            try:
                Supervisor(args, node, archive).run()
            except (SystemExit, KeyboardInterrupt):
                say(reminder)
                raise
            say("Finished." if args.delete_when_done else f"Finished. {reminder}")
    if args.delete_when_done:
        delete(args)


def show_logs(args: Namespace) -> None:
    node = f"{args.name}-tryN" if args.dry_run else live_node(request_states(args))
    if not node:
        fail(f"{args.name} has no TPU in {args.zone}.")
    ssh(args, node, FOLLOW)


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
            show_logs(args)
    except subprocess.CalledProcessError as error:
        fail(f"`{shlex.join(error.cmd[:5])}` failed.", 1)
    except KeyboardInterrupt:
        fail("Interrupted. The job goes on, but is restarted only while `run` is running.", 130)


if __name__ == "__main__":
    main()
