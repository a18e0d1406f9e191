"""Runs a call in slices along its axes, and joins their results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.axes import Axis, axes_of, members, narrowed
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import attention_scores, result_shape, shape_function, span
from dispatchguard.remedies.device.contiguous import run_packed
from dispatchguard.remedies.device.layout import new_result
from dispatchguard.remedies.device.recipes import Declined, Limits, require
from dispatchguard.remedies.raw_bytes import CHUNK_BYTES
from dispatchguard.remedies.substitution import is_written


def chunk_ranges(size: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and length of each chunk."""
    most = max(most, 1)
    return ((start, min(most, size - start)) for start in range(0, size, most))


def widened(tensor: Tensor) -> Tensor:
    """In a dtype fit for partial sums, which must not be rounded to 16 bits."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def filled(result: Tensor, dim: int, parts: Iterable[Tensor]) -> Tensor:
    start = 0
    for part in parts:
        result.narrow(dim, start, part.shape[dim]).copy_(part)
        start += part.shape[dim]
    return result


def most_elements(call: Call, limits: Limits) -> int:
    """Keeps bytes within bounds as well. A second result may hold int64 indices."""
    dtypes = [tensor.dtype for _, tensor in call.tensors] + [call.get("dtype") or torch.uint8]
    widest = max(8 if call.op.result_count > 1 else 1, *(dtype.itemsize for dtype in dtypes))
    return min(limits.max_elements, CHUNK_BYTES // widest)


def paired_chunks(target: Tensor, source: Tensor, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of two tensors of one shape, none of which has or spans more than `most` elements."""
    widest = max(target, source, key=lambda tensor: span(tensor.shape, tensor.stride()))
    if (reach := max(span(widest.shape, widest.stride()), widest.numel())) <= most:
        yield target, source
        return
    dim = max(range(widest.dim()), key=lambda dim: (widest.shape[dim] - 1) * widest.stride(dim))
    for chunk_range in chunk_ranges(widest.shape[dim], widest.shape[dim] * most // reach):
        yield from paired_chunks(target.narrow(dim, *chunk_range), source.narrow(dim, *chunk_range), most)


def in_slices(call: Call, limits: Limits, run: Callable[[Call], Any] = Call.run) -> Any:
    """The call's results, from calls of `run` on packed operands that are within the limits."""
    # Only the op can tell whether an `out=` tensor has the right shape, and a view of it must not be resized.
    call = call.map_tensors(lambda argument, tensor: tensor.new_empty(0) if argument.is_out else tensor)
    most = most_elements(call, limits)
    require(limits.may_stay_whole or _next_cut(call, most))
    return _joined(call, most, run)


def _joined(call: Call, most: int, run: Callable[[Call], Any]) -> Any:
    """The first slice is the largest, so a call that cannot be made small enough is declined before any runs."""
    if (cut := _next_cut(call, most)) is None:
        return run_packed(call, run)
    axis, longest = cut
    is_in_place = any(argument.name == "self" for argument in call.op.written)
    results: list[Any] = []
    for start, length in chunk_ranges(axis.size, longest):
        parts = _joined(narrowed(call, axis, start, length), most, run)
        if is_in_place:
            continue
        for position, part in enumerate(parts if isinstance(parts, tuple) else [parts]):
            dim = None if part is None else axis.results.get(position)
            if dim is None:
                require(part is None or part.numel() == 0)
                results += [] if start else [part]
                continue
            if not start:
                size = part.shape[dim] // length * axis.size
                results.append(new_result(call, part, [*part.shape[:dim], size, *part.shape[dim + 1 :]]))
            axis.narrow(results[position], dim, start, length).copy_(part)
    return call["self"] if is_in_place else tuple(results) if call.op.result_count > 1 else results[0]


def _next_cut(call: Call, most: int) -> tuple[Axis, int] | None:
    """An axis that shrinks the largest tensor, and the length of its slices. None if the call is small enough."""
    operands = {operand: tensor for argument, operand, tensor in members(call) if not argument.is_out}
    largest = max(operands, key=lambda operand: operands[operand].numel())
    made = prod(result_shape(call, shape_function(call.op)) or ())
    if {"query", "key"} <= call.op.arguments.keys():
        made = attention_scores(call)
    if (elements := max(operands[largest].numel(), made)) <= most:
        return None
    written = {operand for argument, operand, _ in members(call) if is_written(call, argument) and operand in operands}
    # The axes that the most results have come first, since a result that lacks one cannot be joined.
    for axis in sorted(axes_of(call), key=lambda axis: -len(axis.results)):
        if written <= axis.operands.keys() and (0 in axis.results if made == elements else largest in axis.operands):
            return axis, axis.size * most // elements
    raise Declined
