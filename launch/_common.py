"""What the launchers share: reading the command line, calling tools, and packing a job for cloud workers."""

from __future__ import annotations

import argparse
import glob
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

CHECKOUT = Path(__file__).resolve().parents[1]
SOURCE = ["setup.py", "pyproject.toml", "README.md", "LICENSE", "rljax", "experiments"]
STOPPED = 143  # the status of a run that SIGTERM has stopped unfinished

# TPU images have too old a Python, so uv fetches one.
RUN_SH = """\
set -e
[ -x ~/rljax/uv/bin/uv ] || python3 -m pip install --quiet --target ~/rljax/uv uv
~/rljax/uv/bin/uv venv --quiet --allow-existing --python 3.12 ~/rljax/venv
~/rljax/uv/bin/uv pip install --quiet --python ~/rljax/venv --reinstall-package rljax {requirements}
cd files
PYTHONUNBUFFERED=1 exec ~/rljax/venv/bin/rljax {train}
"""


def redacted(text: str) -> str:
    """Hides the login of any URL, and the value of any variable such as HF_TOKEN."""
    text = re.sub(r"(https?://)[^/\s]+@", r"\1***@", text)
    return re.sub(r"\b([A-Z_]*(?:KEY|TOKEN|SECRET|PASSWORD)=)[^\s,']+", r"\1***", text)


def say(message: str) -> None:
    print(f"launch: {redacted(message)}", file=sys.stderr, flush=True)


def fail(message: str, status: int = 2) -> NoReturn:
    say(message)
    sys.exit(status)


def make_parser(description: str | None, cloud: bool) -> argparse.ArgumentParser:
    """Returns a parser with the flags of every launcher, and for a `cloud` those that say what to send there."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--name", required=True, help="what to call the job")
    parser.add_argument("--max-restarts", type=int, default=20, help="default: 20")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and run none")
    if cloud:
        parser.add_argument("--package", metavar="URL", help="install rljax from this pip URL, not from the checkout")
        parser.add_argument("--pip", action="append", default=[], metavar="REQUIREMENT", help="also install this")
        parser.add_argument("--include", action="append", default=[], metavar="PATH", help="send this file or folder")
    return parser


def parse(parser: argparse.ArgumentParser, tool: str) -> argparse.Namespace:
    """Parses the launcher's flags. Adds `extra`, the unknown flags, for `tool`; and `train`, all that follows `--`."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    args, extra = parser.parse_known_args(words[:end])
    args.extra = extra
    args.train = words[end + 1 :]
    if any(word.startswith(("--config=", "--config.", "--workdir")) for word in extra):
        fail("Put rljax's own flags last, after `--`.")
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", args.name):
        fail("--name takes up to 40 lower-case letters, digits and inner hyphens, and starts with a letter.")
    if args.max_restarts < 0:
        fail("--max-restarts cannot be negative.")
    if not args.dry_run and not shutil.which(tool):
        fail(f"`{tool}` is not on the PATH.")
    return args


def parse_train(args: argparse.Namespace) -> None:
    """Splits `args.train` into `experiment`, `variant` (with its colon), `workdir` and `settings`."""
    parser = argparse.ArgumentParser(prog="... --", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", required=True)
    parser.add_argument("--workdir", required=True)
    _, args.settings = parser.parse_known_args(args.train, args)
    experiment, colon, variant = args.config.rpartition(":")
    if colon and not variant.endswith(".py"):
        args.experiment = experiment
        args.variant = colon + variant
    else:
        args.experiment = args.config
        args.variant = ""
    if args.experiment.endswith(".py"):
        args.experiment = str(Path(args.experiment).expanduser())
        if not Path(args.experiment).is_file():
            fail(f"There is no experiment file {args.experiment}.")
    elif not args.package and not (CHECKOUT / "experiments" / f"{args.experiment}.py").is_file():
        fail(f"No shipped experiment is called {args.experiment!r}.")


def train_command(args: argparse.Namespace) -> str:
    """Returns the arguments of `rljax train`, quoted for a shell."""
    words = ["train", f"--config={args.experiment}{args.variant}", f"--workdir={args.workdir}", *args.settings]
    return shlex.join(words)


def in_bucket(workdir: str) -> bool:
    return bool(re.match(r"gs://[^/]", workdir))


def call(args: argparse.Namespace, command: list[str], **options: Any) -> str:
    """Runs a command without a shell, and returns any captured output. Raises if it fails. A dry run prints it."""
    if args.dry_run:
        print(redacted(shlex.join(command)), redacted(options.get("input", "")), sep="\n")
        return ""
    return subprocess.run(command, check=True, text=True, **options).stdout or ""


def local_inputs(settings: list[str]) -> list[str]:
    """Returns the files and folders here that overrides such as `--config.data.path` name by a relative path."""
    found = []
    for word, following in zip(settings, [*settings[1:], ""], strict=False):
        key, equals, value = word.partition("=")
        if not re.fullmatch(r"--config\..*(path|folder|init_from|branch_from)", key):
            continue
        for named in (value if equals else following).split(","):
            pattern = named.rpartition("=")[2]  # a data set may be given as NAME=PATH
            if pattern and not Path(pattern).is_absolute():  # an absolute path may be on the workers' own volume
                found += [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))
    return found


def pack(args: argparse.Namespace, job: Path) -> None:
    """Fills `job` with run.sh, the user's files and rljax's source. Users' text travels only inside run.sh."""

    def relative(path: str) -> Path:
        whole = Path(path).absolute()
        if not whole.exists() or ".." in whole.parts or not whole.is_relative_to(Path.cwd()):
            fail(f"{path} must exist under the current folder, so that it has the same relative path on the workers.")
        return whole.relative_to(Path.cwd())

    files = [relative(path) for path in args.include]
    if args.experiment.endswith(".py"):
        args.experiment = relative(args.experiment)
        files += args.experiment.parent.glob("*.py")  # it may import its neighbours
    copies = {job / "files" / path: path for path in files}
    if not args.package:
        copies |= {job / "source" / name: CHECKOUT / name for name in SOURCE}
    (job / "files").mkdir(parents=True)
    for target, path in copies.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, target, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
        else:
            shutil.copy(path, target)
    for needed in local_inputs(args.settings):  # or the job would fail only once its machines are being billed
        if not (job / "files" / needed).exists():
            fail(f"The run reads {needed}, which the workers will not have. Add --include={shlex.quote(needed)}.")

    if args.package and not re.match(r"[a-z+]+://", args.package):
        fail("--package takes a URL, such as git+https://HOST/rljax.git@COMMIT.")
    rljax = f"rljax[tpu,gcs] @ {args.package}" if args.package else "./source[tpu,gcs]"
    script = RUN_SH.format(requirements=shlex.join([rljax, *args.pip]), train=train_command(args))
    (job / "run.sh").write_text(script, encoding="utf-8")
    if args.dry_run:
        print(f"# Sent: {', '.join(str(path.relative_to(job)) for path in copies)}")
        print(f"# Each worker runs:\n{redacted(script)}")
