"""The report of one run or several: an HTML file with their findings, curves, configs and replies."""

from rljax.reporting._report import Report
from rljax.reporting._report import output_file as output_file  # for the command
from rljax.reporting._report import report as report  # which users know as `rljax.report`

__all__ = ["Report"]
