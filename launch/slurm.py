#!/usr/bin/env python3
"""Train on a Slurm cluster. Run this on a login node, in a shared folder. Flags not listed here go to `sbatch`.

launch/slurm.py --name=a --nodes=2 --gpus-per-node=8 --cpus-per-task=32 --time=240 -- --config=gsm8k --workdir=runs/a
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from _common import CHECKOUT, STOPPED, call, fail, in_bucket, make_parser, parse, parse_train, train_command

# When a task ends with any status but 0, srun kills the others, which may still be saving. So a task whose rljax was
# stopped says so in a file, and ends with 0. Slurm signals every process of a task; the trap makes this shell wait.
TASK = f'trap : TERM; "$@"; status=$?; [ $status = {STOPPED} ] || exit $status; : > "$STOPPED"'
BATCH = """\
#!/bin/bash
export STOPPED="$PWD/slurm-$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}.stopped" PYTHONUNBUFFERED=1
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # for Slurm 22.05 and 23.02
srun --kill-on-bad-exit=1 bash -c {task} task {rljax} {train}
status=$?
[ -e "$STOPPED" ] || exit $status
rm "$STOPPED"
[ $status = 0 ] || exit $status  # one task failed, and srun stopped the others
if [ "${{SLURM_RESTART_COUNT:-0}}" -ge {max_restarts} ]; then
    echo "launch: Stopped unfinished after {max_restarts} restarts. Submit it again to resume."
    exit 1
fi
# Requeueing would also revive a job that was cancelled.
scontrol show job "$SLURM_JOB_ID" | grep -q JobState=RUNNING && scontrol requeue "$SLURM_JOB_ID"
"""


def main() -> None:
    parser = make_parser(__doc__, cloud=False)
    parser.add_argument("--rljax", dest="package", metavar="PATH", help="an installed rljax; default: this checkout's")
    args = parse(parser, "sbatch")
    parse_train(args)
    if not in_bucket(args.workdir):
        folder = Path(args.workdir).expanduser().resolve()
        if "://" in args.workdir or any(map(folder.is_relative_to, ["/tmp", "/var/tmp", "/dev/shm"])):
            shown = args.workdir if "://" in args.workdir else folder
            fail(f"Not every node can reach {shown}. Give a shared folder or a gs:// path as the workdir.")
        args.workdir = str(folder)
    rljax = shutil.which(os.path.expanduser(args.package)) if args.package else CHECKOUT / ".venv/bin/rljax"
    if not rljax:
        fail(f"There is no program {args.package}.")
    script = BATCH.format(
        task=shlex.quote(TASK),
        rljax=shlex.quote(os.path.abspath(rljax)),
        train=train_command(args),
        max_restarts=args.max_restarts,
    )
    flags = [
        f"--job-name={args.name}",
        "--ntasks-per-node=1",
        "--requeue",
        "--open-mode=append",  # or a restart wipes the log
        "--signal=TERM@300",  # time for a checkpoint before the time limit
    ]
    try:
        if not args.package:  # here and once, since compute nodes often have no network
            extras = ["cuda", "gcs"] if in_bucket(args.workdir) else ["cuda"]
            call(args, [str(CHECKOUT / "scripts/setup"), *extras])
        call(args, ["sbatch", *flags, *args.extra], input=script)
    except subprocess.CalledProcessError as error:
        fail(f"{error.cmd[0]} failed, so nothing was submitted.", error.returncode)


if __name__ == "__main__":
    main()
