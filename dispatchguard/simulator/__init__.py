"""A pure-Python device that unchanged Mac code takes for `mps`. See docs/testing-on-linux.md."""

from dispatchguard.simulator.counters import allocated_bytes, break_op, copied_bytes, jobs
from dispatchguard.simulator.installation import install, install_if_needed, is_installed
from dispatchguard.simulator.limits import SimulatedAbort

__all__ = [
    "SimulatedAbort",
    "allocated_bytes",
    "break_op",
    "copied_bytes",
    "install",
    "install_if_needed",
    "is_installed",
    "jobs",
]
