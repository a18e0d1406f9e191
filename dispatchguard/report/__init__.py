"""What a guard did."""

from dispatchguard.report.events import Event
from dispatchguard.report.report import Report

__all__ = ["Event", "Report"]
