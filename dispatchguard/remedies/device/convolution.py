"""Convolutions in pieces, or as matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import Shape, result_shape, shape_function
from dispatchguard.remedies.device.registry import chunk_ranges, filled, packed, widened

MAX_EXTENT = 1 << 15
MAX_UNFOLDED = 1 << 26


def convolution_in_chunks(call: Call) -> Any:
    shape = _shape(call)
    if shape is None or (shape[1] > 2 * MAX_EXTENT and call["groups"] > 1):
        return NotImplemented
    return _in_chunks(_spelt_out(call))


def _in_chunks(call: Call, first_dim: int = 0) -> Tensor:
    for dim, size in enumerate(_shape(call) or ()):
        if dim >= first_dim and size > 2 * MAX_EXTENT:  # pieces are half as long, to leave room for their margins
            return _along(call, dim, MAX_EXTENT, partial(_in_chunks, first_dim=dim + 1))
    return call.run()


def convolution_as_product(call: Call) -> Any:
    shape = _shape(call)
    if shape is None or call["transposed"]:
        return NotImplemented
    unfolded = shape[0] * prod(shape[2:]) * call["groups"] * prod(call["weight"].shape[1:])
    return _along(_spelt_out(call), len(shape) - 1, shape[-1] * MAX_UNFOLDED // unfolded, _windows_times_weight)


def _windows_times_weight(call: Call) -> Tensor:
    weight, bias, groups = call["weight"], call["bias"], call["groups"]
    windows = pad(call["input"], [side for amount in reversed(call["padding"]) for side in (amount, amount)])
    for at, (stride, dilation) in enumerate(zip(call["stride"], call["dilation"], strict=True)):
        windows = windows.unfold(2 + at, _reach(call, at), stride)[..., ::dilation]
    batch, _, *positions = windows.shape[: weight.dim()]
    # To [group, batch and position, channel and tap].
    rows = windows.unflatten(1, (groups, -1)).movedim(2, weight.dim()).transpose(0, 1)
    rows = rows.reshape(groups, batch * prod(positions), -1)
    columns = weight.reshape(groups, len(weight) // groups, -1).transpose(1, 2)
    result = torch.bmm(rows, columns) if bias is None else torch.baddbmm(bias.reshape(groups, 1, -1), rows, columns)
    return result.view(groups, batch, *positions, -1).movedim(-1, 2).transpose(0, 1).flatten(1, 2)


def convolution_backward_in_chunks(call: Call) -> tuple[Tensor | None, ...]:
    """Takes part of the batch at a time."""
    image, grad, weight = call["input"], call["grad_output"], widened(call["weight"])
    grads = [
        call.replace(
            input=widened(packed(image.narrow(0, *chunk_range))),
            grad_output=widened(packed(grad.narrow(0, *chunk_range))),
            weight=weight,
        ).run()
        for chunk_range in chunk_ranges(len(image), MAX_EXTENT)
    ]
    joins: list[Callable[[Any], Any]] = [torch.cat, sum, sum]
    columns = zip(joins, zip(*grads, strict=True), call["output_mask"], strict=True)
    return tuple(join(parts).to(image.dtype) if wanted else None for join, parts, wanted in columns)


def _shape(call: Call) -> Shape | None:
    return result_shape(call, shape_function(call.op))


def _spelt_out(call: Call) -> Call:
    """With a value for each dimension, where one stood for all."""
    count = call["input"].dim() - 2
    names = ("stride", "padding", "dilation", "output_padding")
    return call.replace(**{name: list(call[name]) * (count // len(call[name])) for name in names if call[name]})


def _reach(call: Call, at: int) -> int:
    return call["dilation"][at] * (call["weight"].shape[2 + at] - 1) + 1


def _along(call: Call, dim: int, most: int, compute: Callable[[Call], Tensor]) -> Tensor:
    shape = _shape(call)
    assert shape is not None
    parts = (_part(call, dim, *chunk_range, compute) for chunk_range in chunk_ranges(shape[dim], most))
    return filled(call["input"].new_empty(shape), dim, parts)


def _part(call: Call, dim: int, start: int, length: int, compute: Callable[[Call], Tensor]) -> Tensor:
    """One stretch of the result along `dim`."""
    if dim == 0:
        return compute(call.replace(input=packed(call["input"].narrow(0, start, length))))
    if dim == 1:
        weight = packed(call["weight"].narrow(1 if call["transposed"] else 0, start, length))
        bias = None if call["bias"] is None else packed(call["bias"].narrow(0, start, length))
        return compute(call.replace(weight=weight, bias=bias))
    at = dim - 2
    stride, reach, shift = call["stride"][at], _reach(call, at), call["padding"][at]
    if call["transposed"]:  # every input that reaches the stretch, and enough zeros to cover it
        first, last = (start + shift - reach + 1) // stride, -(-(start + length - 1 + shift) // stride)
        skipped = start + shift - first * stride
    else:
        first, last, skipped = start * stride - shift, (start + length - 1) * stride - shift + reach - 1, 0
    unpadded = {name: [*call[name][:at], 0, *call[name][at + 1 :]] for name in ("padding", "output_padding")}
    piece = call.replace(input=_window(call["input"], dim, first, last + 1), **unpadded)
    return compute(piece).narrow(dim, skipped, length)


def _window(tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
    """A slice that reads zeros beyond either end."""
    window = tensor.new_zeros(*tensor.shape[:dim], stop - start, *tensor.shape[dim + 1 :])
    first, end = max(start, 0), min(stop, tensor.shape[dim])
    if first < end:
        window.narrow(dim, first - start, end - first).copy_(tensor.narrow(dim, first, end - first))
    return window
