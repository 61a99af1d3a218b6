#!/usr/bin/env python3
"""Train on the TPUs of a GKE cluster, through xpk. Flags not listed here go to `xpk workload create`.

launch/gke.py --name=a --cluster=CLUSTER --tpu-type=v6e-16 --zone=ZONE -- --config=gsm8k --workdir=gs://BUCKET/a
"""

import re
import subprocess
import tempfile
from pathlib import Path

from _common import call, fail, in_bucket, make_parser, pack, parse, parse_train


def main() -> None:
    parser = make_parser(__doc__, cloud=True)
    parser.add_argument("--cluster", required=True, help="one made with `xpk cluster create`")
    parser.add_argument("--tpu-type", required=True, help="such as v6e-16")
    args = parse(parser, "xpk")
    parse_train(args)
    mounted = args.workdir.startswith("/") and any(word.startswith("--storage") for word in args.extra)
    if not in_bucket(args.workdir) and not mounted:
        fail("A pod's disk is lost at preemption. Give a gs:// workdir, or an absolute path on a --storage volume.")
    if any(word.startswith("--q") for word in args.extra):  # xpk accepts abbreviations
        fail("With --quiet, xpk would delete a workload of the same name without asking.")
    if any(re.search(r"https?://[^/\s]+@", word) for word in [*args.train, *args.pip, args.package or ""]):
        fail("A URL holds a password or token, which would be stored in the image that xpk uploads.")
    with tempfile.TemporaryDirectory() as job:
        pack(args, Path(job))
        flags = [
            f"--workload={args.name}",
            f"--cluster={args.cluster}",
            f"--tpu-type={args.tpu_type}",
            "--base-docker-image=python:3.12",
            f"--script-dir={job}",
            # xpk pastes this into YAML unescaped, so it holds no user's text. `exec` lets SIGTERM reach rljax.
            "--command=exec bash run.sh",
            f"--max-restarts={args.max_restarts}",  # on statuses 42 and 127 to 255, so not after an error in rljax
            "--termination-grace-period-seconds=300",  # time for a checkpoint
            f"--ttl-seconds-after-finished={2**31 - 1}",  # or the workload is deleted 12 hours after it ends
        ]
        try:
            call(args, ["xpk", "workload", "create", *flags, *args.extra])
        except subprocess.CalledProcessError as error:
            fail("xpk did not create the workload.", error.returncode)


if __name__ == "__main__":
    main()
