"""One self-contained HTML page about a run, made from its files alone."""

from async_rlhf.tracking.report.page import write_report
from async_rlhf.tracking.report.timeline import timeline_svg

__all__ = ["timeline_svg", "write_report"]
