"""The report of one run or several: an HTML file with their findings, curves, configs and replies."""

from rljax.reporting._report import Report, report
from rljax.reporting._report import output_file as output_file  # for the command

__all__ = ["Report", "report"]
