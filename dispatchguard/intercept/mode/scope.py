"""The `guard()` blocks that a thread is inside. Nested ones share one mode, which serves the innermost."""

from __future__ import annotations

import atexit
from dataclasses import dataclass
from typing import Any

from dispatchguard._torch import dispatch
from dispatchguard.errors import GuardError
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.mode.mode import GuardMode
from dispatchguard.intercept.state import thread


@dataclass(eq=False)
class _Block:
    engine: Engine
    mode: GuardMode
    owner: Any  # the public object


def innermost() -> Engine | None:
    return thread.blocks[-1].engine if thread.blocks else None


def innermost_owner() -> Any:
    return next((block.owner for block in thread.blocks[::-1] if block.owner is not None), None)


def _switch_thread(lifts_only_cpu_tensors: bool, uses_autograd_thread: bool) -> tuple[bool, bool]:
    before = dispatch.lifts_only_cpu_tensors(), dispatch.is_multithreading_enabled()
    dispatch.lift_only_cpu_tensors(lifts_only_cpu_tensors)
    dispatch.set_multithreading_enabled(uses_autograd_thread)
    return before


def enter(engine: Engine, owner: object = None) -> None:
    if not thread.blocks:
        # No mode sees the move in torch.tensor(data, device=...) without the first flag, which autograd's thread would
        # not inherit. So backward passes run on this one, as the CPU's do.
        thread.torch_flags = _switch_thread(True, False)
    with dispatch.modes_lifted() as stack:
        # While it handles an op the mode is off the stack, and a kernel may open a guard of its own.
        if not thread.blocks or (mode := thread.blocks[-1].mode) not in stack:
            # At the bottom, nearest the device: other modes see the user's ops and not ours, and theirs are guarded.
            stack.insert(0, mode := GuardMode())
        mode.serve(engine)
        thread.blocks.append(_Block(engine, mode, owner))


def leave(engine: Engine) -> None:
    """Removes by identity, since generators and coroutines leave their blocks in any order."""
    if (block := next((each for each in thread.blocks[::-1] if each.engine is engine), None)) is None:
        raise GuardError("A guard must be left on the thread that entered it. To cover many threads, use enable().")
    thread.blocks.remove(block)
    if sharers := [each for each in thread.blocks if each.mode is block.mode]:
        block.mode.serve(sharers[-1].engine)
        return
    with dispatch.modes_lifted() as stack:
        stack[:] = [mode for mode in stack if mode is not block.mode]
    if not thread.blocks:
        _switch_thread(*thread.torch_flags)


@atexit.register
def _leave_all() -> None:
    """Torch's thread-local state must not outlive the interpreter with Python objects in it."""
    while engine := innermost():
        leave(engine)
