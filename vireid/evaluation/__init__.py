"""Scoring a set of features under a protocol, with and without re-ranking."""

from vireid.evaluation._choose import choose_protocol
from vireid.evaluation._report import Report
from vireid.evaluation._report_files import load_report, load_reports, save_reports
from vireid.evaluation._score import score
from vireid.evaluation._summary import Spread, Summary, summarize
from vireid.evaluation._table import ResultsTable
from vireid.evaluation._tabulate import results_table

__all__ = [
    "Report",
    "ResultsTable",
    "Spread",
    "Summary",
    "choose_protocol",
    "load_report",
    "load_reports",
    "results_table",
    "save_reports",
    "score",
    "summarize",
]
