"""The guards that a thread is inside. They share one mode, which serves the innermost."""

from __future__ import annotations

import atexit
import sys
import threading
import time
from types import FrameType

from dispatchguard._torch import dispatch
from dispatchguard.errors import GuardError
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.mode.ctc import accept_cpu_lengths
from dispatchguard.intercept.mode.mode import GuardMode

_HANDLER = GuardMode.__torch_dispatch__.__code__
# After a backward pass, the autograd thread needs the GIL to drop its copy of the mode. Too late, and it aborts.
_EXIT_GRACE_SECONDS = 0.02


class _Thread(threading.local):
    mode: GuardMode | None = None
    lifted_only_cpu_tensors = False


_thread = _Thread()


def _current_mode() -> GuardMode | None:
    if _thread.mode is not None or not dispatch.is_in_backward():
        return _thread.mode
    # The autograd thread inherits the mode stack, but not Python's thread-locals. While it handles an op, a mode is
    # off the stack, and only its frame shows it.
    for mode in map(dispatch.mode_at, range(dispatch.mode_depth())):
        if isinstance(mode, GuardMode):
            return mode
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _HANDLER:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def innermost() -> Engine | None:
    """Also on the autograd thread, during a backward pass that began in a block."""
    mode = _current_mode()
    return None if mode is None else mode.engine


def enter(engine: Engine) -> None:
    if (mode := _current_mode()) is not None:
        mode.serve([*mode.engines, engine])
        return
    accept_cpu_lengths(innermost)
    _thread.mode = GuardMode(engine)
    _thread.lifted_only_cpu_tensors = dispatch.lifts_only_cpu_tensors()
    dispatch.lift_only_cpu_tensors(True)  # or no mode sees the move in torch.tensor(data, device=...)
    # At the bottom, nearest the device: other modes see the user's ops and not ours, and their own ops are guarded.
    with dispatch.modes_lifted() as stack:
        stack.insert(0, _thread.mode)


def leave(engine: Engine) -> None:
    """Removes by identity, since generators and coroutines leave their blocks in any order."""
    if (mode := _current_mode()) is None or engine not in mode.engines:
        raise GuardError("A guard must be left on the thread that entered it. To cover many threads, use enable().")
    engines = mode.engines[::-1]
    engines.remove(engine)
    if engines:
        mode.serve(engines[::-1])
        return
    with dispatch.modes_lifted() as stack:
        stack[:] = [other for other in stack if other is not mode]
    dispatch.lift_only_cpu_tensors(_thread.lifted_only_cpu_tensors)
    _thread.mode = None


@atexit.register
def _leave_all() -> None:
    """Torch's thread-local state must not outlive the interpreter with Python objects in it."""
    while engine := innermost():
        leave(engine)
    time.sleep(_EXIT_GRACE_SECONDS)
