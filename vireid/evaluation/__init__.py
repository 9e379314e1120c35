"""Scoring a set of features under a protocol, with and without re-ranking."""

from vireid.evaluation.report import (
    Report,
    Spread,
    Summary,
    load_report,
    load_reports,
    save_reports,
    summarize,
)
from vireid.evaluation.table import ResultsTable, results_table
from vireid.evaluation.trials import score
from vireid.protocols import choose_protocol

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
