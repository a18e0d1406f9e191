"""What a guard did."""

from dispatchguard.report.events import Event, Report

__all__ = ["Event", "Report"]
