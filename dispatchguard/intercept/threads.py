"""Keeps two threads from encoding at once, which Metal does not survive.

There is no lock, and so no deadlock: a hook calls its kernel with the GIL held. All it takes is that every op has a
hook whenever a second thread could call one.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from types import FrameType

from dispatchguard._torch.dispatch import is_in_backward

# The functions and thread classes that run no user code. A pool's task and result handlers do: iterators and callbacks.
_HOUSEKEEPING = frozenset(
    """
    tqdm._monitor.TMonitor
    multiprocessing.queues.Queue._feed
    multiprocessing.pool.Pool._handle_workers
    multiprocessing.resource_sharer._ResourceSharer._serve
    IPython.core.history.HistorySavingThread
    ipykernel.control.ControlThread
    ipykernel.heartbeat.Heartbeat
    ipykernel.iostream.IOPubThread._thread_main
    ipykernel.iostream.OutStream._watch_pipe_fd
    ipykernel.parentpoller.ParentPollerUnix
    ipykernel.shellchannel.ShellChannelThread
    """.split()
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MAX_WAIT_SECONDS = 5.0
_MAX_ENCODING_SECONDS = 0.1

_guarded: set[int] = set()  # the threads that are inside a `guard()`
_is_serialised = False
_autograds: set[int] = set()  # autograd's threads, which never end
_has_met_stranger = False  # a thread whose end cannot be seen, or a housekeeper, has called an op


class _Current(threading.local):
    is_known = False


current = _Current()


def is_housekeeper(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) if type(thread).run is threading.Thread.run else type(thread)
    return f"{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', '')}" in _HOUSEKEEPING


def _listed_current() -> threading.Thread | None:
    """Not `threading.current_thread`, which would list one that it does not know for good."""
    return next((each for each in threading.enumerate() if each.ident == threading.get_ident()), None)


def is_on_housekeeper() -> bool:
    return (thread := _listed_current()) is not None and is_housekeeper(thread)


def meet_current() -> None:
    """For a thread's first call of a hook. Those of Qt, Cocoa or an audio callback are seen in no other way."""
    global _has_met_stranger
    if (thread := _listed_current()) is not None and type(thread).__name__ != "_DummyThread":
        _has_met_stranger |= is_housekeeper(thread)
    elif is_in_backward():
        _autograds.add(threading.get_ident())
    else:
        _has_met_stranger = True
    current.is_known = True


def has_others() -> bool:
    """Whether more than one thread could use the device. Autograd's is left out, as torch's own affair."""
    listed = threading.enumerate()
    users = [thread for thread in listed if thread.ident not in _autograds and not is_housekeeper(thread)]
    unlisted = sys._current_frames().keys() - {thread.ident for thread in listed} - _autograds
    return _has_met_stranger or len(users) + len(unlisted) > 1


@cache
def warn_without_gil() -> None:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        logging.getLogger("dispatchguard").warning(
            "dispatchguard: this Python runs without the GIL, so threads are not protected from using the device at "
            "once, which Metal may not survive. Use the device from one thread, or set PYTHON_GIL=1."
        )


def are_sharing_a_guard() -> bool:
    return len(_guarded) > 1


def enter_guard(hook_every_op: Callable[[], object]) -> None:
    global _is_serialised
    warn_without_gil()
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
    frames = {
        ident: frame
        for ident, frame in sys._current_frames().items()
        if ident in _guarded and frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_globals is not globals()
    }
    _wait_for_a_step(frames, _MAX_WAIT_SECONDS)


def let_others_move_on() -> None:
    """A thread inside a kernel looks like one that is blocked, so this waits only as long as encoding a job takes."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    _wait_for_a_step(frames, _MAX_ENCODING_SECONDS)


def _wait_for_a_step(frames: dict[int, FrameType], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for ident, frame in frames.items():
        position = frame.f_lasti
        while sys._current_frames().get(ident) is frame and frame.f_lasti == position:
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)


os.register_at_fork(after_in_child=lambda: _guarded.intersection_update({threading.get_ident()}))
