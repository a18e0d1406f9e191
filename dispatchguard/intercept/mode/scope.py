"""The `guard()` blocks that a thread is inside. Nested ones share one mode, which serves the innermost."""

from __future__ import annotations

import atexit
import sys
import threading
import traceback
from functools import partial
from types import FrameType
from typing import Any

from dispatchguard._torch import dispatch
from dispatchguard.errors import GuardError
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.mode.blocks import Block, engine_of, innermost_of
from dispatchguard.intercept.mode.mode import GuardMode
from dispatchguard.intercept.state import thread

# The open blocks of generators and coroutines, oldest first. Any thread may resume one, or collect it at any moment.
_resumable: dict[Block, None] = {}


def innermost() -> Engine | None:
    """The engine that the mode serves for the running code. None if this thread has no mode."""
    return engine_of(thread.blocks) if thread.blocks else None


def innermost_owner() -> Any:
    return (block := innermost_of([each for each in thread.blocks if each.owner is not None])) and block.owner


def _switch_thread(lifts_only_cpu_tensors: bool, uses_autograd_thread: bool) -> None:
    dispatch.lift_only_cpu_tensors(lifts_only_cpu_tensors)
    dispatch.set_multithreading_enabled(uses_autograd_thread)


def _serve(mode: GuardMode) -> bool:
    """Returns whether any block has this mode."""
    if sharers := [each for each in thread.blocks if each.mode is mode]:
        mode.serve(sharers[-1].engine)
        mode.choose_engine = partial(engine_of, sharers) if any(each.frame for each in sharers) else None
    return bool(sharers)


def open_block(block: Block) -> None:
    """Wherever this is interrupted, `close_block` undoes it."""
    _remove_left_blocks()
    if block.frame is not None:
        _resumable[block] = None
    stack = dispatch.mode_stack()
    if not thread.blocks:
        thread.torch_flags = dispatch.lifts_only_cpu_tensors(), dispatch.is_multithreading_enabled()
    # While it handles an op the mode is off the stack, and a kernel may open a guard of its own.
    is_shared = bool(thread.blocks) and thread.blocks[-1].mode in stack
    block.mode = thread.blocks[-1].mode if is_shared else GuardMode()
    if not thread.blocks:
        # No mode sees the move in torch.tensor(data, device=...) without the first flag, which autograd's thread would
        # not inherit. So backward passes run on this one, as the CPU's do.
        _switch_thread(True, False)
    block.pass_on_to_tasks(thread.blocks)
    thread.blocks.append(block)
    _serve(block.mode)
    if not is_shared:
        # At the bottom, nearest the device: other modes see the user's ops and not ours, and theirs are guarded.
        dispatch.set_mode_stack([block.mode, *stack])


def close_block(block: Block) -> None:
    """This may be repeated, and blocks may be closed in any order."""
    block.is_left = True
    _resumable.pop(block, None)
    if block.mode is not None and block.thread == threading.get_ident() and block not in thread.blocks:
        _remove(block)  # which Ctrl-C cut short
    _remove_left_blocks()


def _remove_left_blocks() -> None:
    """A block that was left from another thread, or in the middle of an op, stays until this comes round again."""
    for block in thread.blocks[::-1]:
        if block.is_left and (block.frame is None or not _is_held_by_torch(block)):
            _remove(block)


def _is_held_by_torch(block: Block) -> bool:
    """Whether torch is about to pop the block's mode or to put it back, and no other block would keep it."""
    if any(each.mode is block.mode and each is not block for each in thread.blocks):
        return False
    if block.mode not in dispatch.mode_stack() or dispatch.is_in_backward() > block.began_in_backward:
        return True
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        frame.f_code.co_name == "__torch_dispatch__" and frame.f_locals.get("self") is block.mode for frame in frames
    )


def _remove(block: Block) -> None:
    thread.blocks = [each for each in thread.blocks if each is not block]
    if not _serve(block.mode):
        dispatch.set_mode_stack([mode for mode in dispatch.mode_stack() if mode is not block.mode])
    if not thread.blocks:
        _switch_thread(*thread.torch_flags)


def block_of(engine: Engine, caller: FrameType) -> Block:
    """The one that the running code entered, since several coroutines may be inside one guard."""
    resumable = [each for each in list(_resumable) if each.engine is engine]
    if blocks := [each for each in resumable if each.was_entered_by(caller)]:
        return blocks[-1]
    if blocks := [each for each in thread.blocks if each.engine is engine and not each.is_left]:
        return innermost_of(blocks) or blocks[-1]
    running = [frame for frame, _ in traceback.walk_stack(caller)]
    if blocks := [each for each in resumable if each.frame in running]:
        return blocks[-1]
    raise GuardError("A guard must be left on the thread that entered it. To cover many threads, use enable().")


def enter(engine: Engine) -> None:
    block = Block(engine, sys._getframe(1))
    try:
        open_block(block)
    except BaseException:
        close_block(block)
        raise


def leave(engine: Engine) -> None:
    close_block(block_of(engine, sys._getframe(1)))


@atexit.register
def _leave_all() -> None:
    """Torch's thread-local state must not outlive the interpreter with Python objects in it."""
    for block in thread.blocks[::-1]:
        close_block(block)
