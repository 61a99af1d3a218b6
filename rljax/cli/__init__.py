"""The `rljax` command, and the entry point of experiment files."""

from rljax.cli.entry import main, run_experiment

__all__ = ["main", "run_experiment"]
