"""The guards that a thread is inside. They share one mode, which serves the innermost."""

from __future__ import annotations

import atexit

from dispatchguard._torch import modes
from dispatchguard.errors import GuardError
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.mode import GuardMode

_KEY = "dispatchguard"


class _Blocks:
    def __init__(self, engine: Engine) -> None:
        self.engines = [engine]
        self.mode = GuardMode(engine)
        self.lifted_only_cpu_tensors = modes.lifts_only_cpu_tensors()


def innermost() -> Engine | None:
    """Also on the autograd thread, during a backward pass that began in a block."""
    blocks = modes.get_inherited(_KEY)
    return blocks and blocks.mode.engine


def enter(engine: Engine) -> None:
    if blocks := modes.get_inherited(_KEY):
        blocks.engines.append(engine)
        blocks.mode.serve(engine)
        return
    blocks = _Blocks(engine)
    modes.set_inherited(_KEY, blocks)
    modes.lift_only_cpu_tensors(True)  # or no mode sees the move in torch.tensor(data, device=...)
    # At the bottom, nearest the device: other modes see the user's ops and not ours, and their own ops are guarded.
    with modes.modes_lifted() as stack:
        stack.insert(0, blocks.mode)


def leave(engine: Engine) -> None:
    """Removes by identity, since generators and coroutines leave their blocks in any order."""
    blocks = modes.get_inherited(_KEY)
    if not blocks or engine not in blocks.engines:
        raise GuardError("A guard must be left on the thread that entered it. To cover many threads, use enable().")
    del blocks.engines[-1 - blocks.engines[::-1].index(engine)]
    if blocks.engines:
        blocks.mode.serve(blocks.engines[-1])
        return
    with modes.modes_lifted() as stack:
        stack[:] = [mode for mode in stack if mode is not blocks.mode]
    modes.lift_only_cpu_tensors(blocks.lifted_only_cpu_tensors)
    modes.set_inherited(_KEY, None)


@atexit.register
def _leave_all() -> None:
    """Torch's thread-local state must not outlive the interpreter with Python objects in it."""
    while engine := innermost():
        leave(engine)
