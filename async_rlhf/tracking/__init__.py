"""What a run shows of itself: its files, dashboards, health warnings, terminal display and report."""

from async_rlhf.tracking.dashboards import check_dashboards
from async_rlhf.tracking.recorder import Recorder

__all__ = ["Recorder", "check_dashboards"]
