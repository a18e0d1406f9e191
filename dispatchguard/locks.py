"""Locks that a forked child can use."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for this lock, so that the child never inherits it from a thread that the child does not have.

    A fork takes these locks newest first, and so must any code that holds several.
    """
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
