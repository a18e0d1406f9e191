"""Keeps two threads from encoding at once, which Metal does not survive.

There is no lock, and so no deadlock: a hook calls its kernel with the GIL held. All it takes is that every op has a
hook whenever a second thread could call one.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable

# Threads of these modules run no user code. `threading` itself makes a dummy for autograd's, whose caller waits.
_BYSTANDERS = ("tqdm.", "multiprocessing.", "IPython.core.history", "ipykernel.heartbeat", "ipykernel.parentpoller")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MAX_WAIT_SECONDS = 5.0

_guarded: set[int] = set()  # the threads that are inside a `guard()`
_is_serialised = False


def is_bystander(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).startswith(_BYSTANDERS) or type(thread).__name__ == "_DummyThread"


def has_others() -> bool:
    """Whether more than one thread could use the device."""
    return sum(not is_bystander(thread) for thread in threading.enumerate()) > 1


def are_sharing_a_guard() -> bool:
    return len(_guarded) > 1


def enter_guard(hook_every_op: Callable[[], object]) -> None:
    global _is_serialised
    _guarded.add(threading.get_ident())
    if are_sharing_a_guard():
        hook_every_op()
        if not _is_serialised:
            _wait_for_unhooked_kernels()
            _is_serialised = True


def leave_guard() -> None:
    global _is_serialised
    _guarded.discard(threading.get_ident())
    _is_serialised &= are_sharing_a_guard()


def _wait_for_unhooked_kernels() -> None:
    """The mode lets go of the GIL, so another thread may still be in a kernel that it entered before the hooks came."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    for ident, frame in sys._current_frames().items():
        if ident in _guarded and frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_globals is not globals():
            position = frame.f_lasti
            while sys._current_frames().get(ident) is frame and frame.f_lasti == position:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)


os.register_at_fork(after_in_child=lambda: _guarded.intersection_update({threading.get_ident()}))
