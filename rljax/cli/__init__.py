"""The `rljax` command, and the entry point of experiment files."""

from rljax.cli._main import main, run_experiment

__all__ = ["main", "run_experiment"]
