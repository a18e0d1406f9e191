"""Runs a call on substitutes for its tensors, and makes the outcome look as if it had run on the originals."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from itertools import count
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.ops.roles import is_written
from dispatchguard.policy.ops.shapes import span

T = TypeVar("T")


class RunGuarded(NamedTuple):
    """What a remedy returns in place of a result, to have this work run on the device with the guard on."""

    work: Callable[[], Any]


def take_layout(tensor: Tensor, like: Tensor, even_if_same_shape: bool = False) -> None:
    """Resizes an `out=` tensor as the op resized its substitute, strides included."""
    if tensor.shape != like.shape or even_if_same_shape:
        tensor.resize_(like.shape)
        if tensor.stride() != like.stride():
            tensor.resize_(span(like.shape, like.stride()))  # more than its elements where it has gaps, as in lstsq
            tensor.as_strided_(like.shape, like.stride())


def _strides(tensor: Tensor) -> tuple[int, ...] | None:
    return tensor.stride() if tensor.layout is torch.strided else None


def uninterrupted(work: Callable[[], None]) -> None:
    """Finishes work that may be repeated, such as writing results back, before Ctrl-C takes effect."""
    try:
        work()
    except KeyboardInterrupt:
        uninterrupted(work)
        raise


def holding_ctrl_c(work: Callable[[], T]) -> T:
    """Delays Ctrl-C until work ends that cannot be repeated, such as an in-place op in pieces. Two system calls."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work()
    held: list[tuple[int, FrameType | None]] = []
    try:
        signal.signal(signal.SIGINT, lambda number, frame: held.append((number, frame)))
        return work()
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def run_with_substitutes(
    call: Call,
    substitute: Callable[[Argument, Tensor], Tensor],
    write: Callable[[Tensor, Tensor], object],
    restore: Callable[[int, Tensor], Tensor],
    run: Callable[[Call], Any] = Call.run,
) -> Any:
    """Runs the call on substitutes. `write(original, substitute)` copies a write back; `restore` converts a result."""
    made: dict[int, Tensor] = {}

    def lend(argument: Argument, tensor: Tensor) -> Tensor:
        # A tensor that is passed twice must still be one tensor, or an in-place op would misjudge overlap.
        if id(tensor) not in made:
            made[id(tensor)] = substitute(argument, tensor)
        return made[id(tensor)]

    substituted = call.map_tensors(lend)
    written = {id(tensor): tensor for argument, tensor in call.tensors if is_written(call, argument)}
    strides = {key: _strides(made[key]) for key in written}
    result = run(substituted)

    def write_back() -> None:
        for key, tensor in written.items():
            if (changed := made[key]) is not tensor:
                if strides[key] is not None:  # reflection_pad2d restrides an `out=` of the right shape
                    take_layout(tensor, changed, changed.stride() != strides[key])
                write(tensor, changed)

    if written:
        uninterrupted(write_back)
    originals, positions = {id(made[key]): tensor for key, tensor in written.items()}, count()
    return map_tensors(
        lambda out: originals[id(out)] if id(out) in originals else restore(next(positions), out), result
    )
