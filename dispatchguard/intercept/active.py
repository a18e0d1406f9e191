"""Which guard is in force on this thread."""

from __future__ import annotations

from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks.table import all_tables
from dispatchguard.intercept.mode import scope
from dispatchguard.policy.policy import Policy


def active_engine() -> Engine | None:
    if (engine := scope.innermost()) is not None:
        return engine
    return next((table.process_engine for table in all_tables() if table.process_engine is not None), None)


def tracked_policies() -> list[Policy]:
    """Those of guards whose float64 tensors and the like are still alive."""
    trackers = (tracker for table in all_tables() for tracker in table.trackers.values())
    return [tracker.engine.policy for tracker in trackers if tracker.has_live_tensors()]


def is_watching() -> bool:
    return bool(active_engine() or tracked_policies())


def may_meet_calls() -> bool:
    """Hooks stay in for a while after the last tensor that needed them has died."""
    return active_engine() is not None or any(table.trackers for table in all_tables())
