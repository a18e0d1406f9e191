"""Picks the parts of a large call that are recomputed on the CPU: its near corner, and its far one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from dispatchguard.policy.ops.axes import Axis, axes_of, members, narrowed
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.remedies.device.convolution import stretch_of
from dispatchguard.remedies.raw_bytes import unexpanded

# In elements, of operands and results together. A call is cut down to the first, and not checked above the second.
TARGET_ELEMENTS = 1 << 17
MAX_ELEMENTS = 1 << 21
# Their time grows faster than their size.
_MAX_ELEMENTS_BY_NAME = {"linalg": 1 << 18, "attention": 1 << 20}


class Slice(NamedTuple):
    before: Call  # with what the operands held
    after: Call  # with what the device has written
    results: list[Any]
    whole: frozenset[int] = frozenset()  # positions of results that are no slices, such as a sum over what was cut


class WrongShape(Exception):
    pass


def elements(call: Call, results: list[Any]) -> int:
    tensors = {id(tensor): tensor for tensor in (*call.operands, *tensors_in(results))}
    return sum(unexpanded(tensor).numel() for tensor in tensors.values())


def _size(part: Slice) -> int:
    return elements(part.after, [result for at, result in enumerate(part.results) if at not in part.whole])


def _carried(part: Slice, axis: Axis) -> int:
    """The elements that shrink when the axis is cut."""
    operands = (tensor for _, operand, tensor in members(part.after) if operand in axis.operands)
    results = (result for at, result in enumerate(part.results) if at in axis.results and at not in part.whole)
    return sum({id(tensor): unexpanded(tensor).numel() for tensor in (*operands, *tensors_in([*results]))}.values())


def _cut(part: Slice, axis: Axis, start: int, length: int) -> Slice:
    results = list(part.results)
    for at, dim in axis.results.items():
        if isinstance(result := results[at], Tensor) and at not in part.whole and result.numel():
            if result.shape[dim : dim + 1] != (axis.size,):
                if at == 0:  # the others may be notes, in a shape of the device's own
                    raise WrongShape(f"the result's shape is {list(result.shape)}, without a dimension of {axis.size}")
                continue
            results[at] = result.narrow(dim, start, length)
    whole = part.whole | {at for at, result in enumerate(results) if result is part.results[at]}
    return Slice(narrowed(part.before, axis, start, length), narrowed(part.after, axis, start, length), results, whole)


def _rows_of_convolution(part: Slice, is_far: bool) -> Slice:
    """One channel of one large image is large too. Its rows overlap in the input, so they are no axis."""
    for dim in range(2, part.results[0].dim()):
        if (size := _size(part)) > TARGET_ELEMENTS:
            count = part.results[0].shape[dim]
            length = max(count * TARGET_ELEMENTS // size, 1)
            start = (count - length) * is_far
            piece, _ = stretch_of(part.after, dim, start, length)
            part = Slice(piece, piece, [part.results[0].narrow(dim, start, length)])
    return part


def _corner(part: Slice, position: int, is_far: bool) -> Slice:
    """Cuts first what shrinks it most, and at last what is already short, while that is needed."""
    for shortest, target in ((2, TARGET_ELEMENTS), (1, MAX_ELEMENTS)):
        while (size := _size(part)) > target:
            axes = [axis for axis in axes_of(part.after) if position in axis.results and axis.size > shortest]
            if (axis := max(axes, key=lambda axis: _carried(part, axis), default=None)) is None:
                break
            carried = max(_carried(part, axis), 1)
            length = min(max(axis.size * (target - size + carried) // carried, shortest), axis.size - 1)
            part = _cut(part, axis, (axis.size - length) * is_far, length)
        if part.after.op.name == "aten.convolution.default" and not part.after["transposed"]:
            part = _rows_of_convolution(part, is_far)
    return part


def slices_of(call: Slice) -> Iterator[Slice]:
    """The call itself if it is small; nothing if it is large and cannot be cut."""
    name = call.after.op.packet
    limit = min([MAX_ELEMENTS, *(most for word, most in _MAX_ELEMENTS_BY_NAME.items() if word in name)])
    if _size(call) <= TARGET_ELEMENTS:
        yield call
        return
    pending = [at for at, result in enumerate(call.results) if isinstance(result, Tensor)] or [0]
    while pending:
        position = pending.pop(0)
        near, far = _corner(call, position, False), _corner(call, position, True)
        if _size(near) <= limit:
            yield from [call] if near is call else [far, near]
            pending = [at for at in pending if at in near.whole]
