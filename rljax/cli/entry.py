"""Parsing the command line, and turning mistakes into messages.

Subcommands import JAX and the rest only when they run, so that `--help` is instant.
"""

import argparse
import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from absl import app
from absl.flags import argparse_flags

from rljax import experiment_files
from rljax.cli import _data, _eval, _export, _list, _merge, _plan, _plot, _report, _reproduce, _sample, _sweep, _train
from rljax.errors import LostProcess, UsageError, require, unknown

_COMMANDS = {
    "train": _train,
    "eval": _eval,
    "sample": _sample,
    "export": _export,
    "merge": _merge,
    "data": _data,
    "plan": _plan,
    "sweep": _sweep,
    "plot": _plot,
    "report": _report,
    "reproduce": _reproduce,
    "list": _list,
}
_PREFIX = "--config."
# A full disk, a quota, a lack of permission and the like: the user's to mend, so they get no traceback.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the `rljax` command, on `argv` or else on the process's own arguments."""
    if argv is None and sys.argv[1:2] == ["train"]:
        _use_huge_pages()
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    parser = _Parser(prog="rljax", description="Reinforcement learning on text and gym environments, in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).split("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False))
    with _reporting():
        if not argv[0].startswith("-") and argv[0] not in _COMMANDS:
            raise unknown("command", argv[0], _COMMANDS)
        rest, overrides = _split_overrides(argv)
        arguments = parser.parse_args(rest)
        require(not overrides or "config" in arguments, f"`rljax {arguments.command}` takes no {_PREFIX}KEY settings.")
        arguments.overrides = overrides
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    """Runs a subcommand. One that only prints ends quietly if its reader has gone, as in `rljax list | head`."""
    try:
        _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        if arguments.command not in ("list", "data") and not getattr(arguments, "list", False):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again on exit


def run_experiment(get_config: experiment_files.GetConfig) -> None:
    """Makes an experiment file an absl binary: `python FILE --variant=... --workdir=... --config.KEY=VALUE`."""

    def parse(argv: list[str]) -> argparse.Namespace:
        description = sys.modules[get_config.__module__].__doc__
        parser = argparse_flags.ArgumentParser(
            description=description, epilog=f"Change settings with {_PREFIX}KEY=VALUE."
        )
        parser.add_argument("--variant", default="", help="comma-separated words: a method, and optionally smoke")
        parser.add_argument("--workdir", required=True, help="the folder for checkpoints and logs")
        rest, overrides = _split_overrides(argv[1:])
        return parser.parse_args(rest, argparse.Namespace(overrides=overrides))

    def run(arguments: argparse.Namespace) -> None:
        logging.getLogger().setLevel(logging.WARNING)  # absl turns every library's chatter on
        logging.getLogger("absl").setLevel(logging.WARNING)
        file = os.path.abspath(get_config.__code__.co_filename)
        _train.start(get_config, file, arguments.variant, arguments.overrides, arguments.workdir)

    with _reporting():
        app.run(run, flags_parser=parse)


def _use_huge_pages() -> None:
    """Starts this process afresh with huge pages for large allocations, which glibc only takes from the environment.

    On a CPU, XLA allocates gigabytes anew for each program that it runs, and faulting them in 4 kB at a time is slow.
    """
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | HUGE_PAGES)


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates the config overrides from the other arguments.

    An override is `--config.key=value`, `--config.key value`, or a bare `--config.key`, which means True.
    """
    rest = []
    overrides = {}
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith(_PREFIX):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(_PREFIX).partition("=")
        if equals:
            overrides[key] = value
        elif words and not words[0].startswith("--"):
            overrides[key] = words.pop(0)
        else:
            overrides[key] = "True"
    return rest, overrides


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    """Turns the errors that a user can mend into one line on standard error, and quietens the libraries."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would announce that torch is missing
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        yield
    except UsageError as error:
        sys.exit(f"rljax: {error}")
    except LostProcess as error:
        print(f"rljax: {error}", file=sys.stderr)
        sys.exit(error.STATUS)
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        sys.exit(f"rljax: {cause}. Checkpoints are unharmed.")
    except KeyboardInterrupt:
        print("rljax: Interrupted.", file=sys.stderr)
        sys.exit(130)
