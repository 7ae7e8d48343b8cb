"""One self-contained HTML page about a run, made from its files alone."""

from async_rlhf.tracking.report.page import write_report

__all__ = ["write_report"]
