"""The flag that chooses one of a run's checkpoints."""

import argparse


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", help="the step of a kept checkpoint, or `best`; default: the latest")
