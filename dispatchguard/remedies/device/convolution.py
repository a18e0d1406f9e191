"""Convolutions in pieces, or as matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.shapes import Shape, result_shape, shape_function
from dispatchguard.remedies.device.layout import new_result
from dispatchguard.remedies.device.recipes import CHUNK, DECOMPOSE, Declined, Limits, require
from dispatchguard.remedies.device.slicing import chunk_ranges, filled, in_slices, most_elements


@CHUNK.register(aten("convolution _convolution.default"))
def _convolution_in_chunks(call: Call, limits: Limits) -> Tensor:
    return _in_chunks(_spelt_out(call), limits)


def _in_chunks(call: Call, limits: Limits, first_dim: int = 0) -> Tensor:
    shape, for_parts = _shape(call), limits._replace(may_stay_whole=True)
    for dim, size in enumerate(shape):
        if dim >= first_dim and size > 2 * limits.max_extent:  # pieces are half as long, to leave room for margins
            require(dim != 1 or call["groups"] == 1)
            return _along(call, dim, limits.max_extent, partial(_in_chunks, limits=for_parts, first_dim=dim + 1))
    image = call["input"]
    if image[0].numel() <= most_elements(call, limits):
        return in_slices(call, limits)
    # One image is too large, so only cuts across it can help, and only while they outweigh their margins.
    dim = max(range(2, len(shape)), key=image.shape.__getitem__)
    require(shape[dim] > 1 and image.shape[dim] > 4 * (_reach(call, dim - 2) + call["padding"][dim - 2]))
    return _along(call, dim, -(-shape[dim] // 2), partial(_in_chunks, limits=for_parts, first_dim=len(shape)))


@DECOMPOSE.register(aten("convolution _convolution.default"))
def _convolution_as_product(call: Call, limits: Limits) -> Tensor:
    require(not call["transposed"])
    call, shape = _spelt_out(call), _shape(call)
    unfolded = shape[0] * prod(shape[2:]) * call["groups"] * prod(call["weight"].shape[1:])
    return _along(call, len(shape) - 1, shape[-1] * limits.max_unfolded // unfolded, _windows_times_weight)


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


def _shape(call: Call) -> Shape:
    shape = result_shape(call, shape_function(call.op))
    if shape is None or 0 in shape:
        raise Declined
    return shape


def _spelt_out(call: Call) -> Call:
    """With a value for each dimension, where one stood for all. Declines the mistakes that cutting would hide."""
    image, weight, bias, count = call["input"], call["weight"], call["bias"], call["input"].dim() - 2
    require(count > 0 and image.dim() == weight.dim() and (bias is None or bias.shape == (_shape(call)[1],)))
    require(all(len(call[name]) in (1, count) for name in ("stride", "padding", "dilation")))
    require(min(call["padding"]) >= 0 and min(*call["stride"], *call["dilation"], call["groups"]) > 0)
    names = ("stride", "padding", "dilation", "output_padding")
    return call.replace(**{name: list(call[name]) * (count // len(call[name])) for name in names if call[name]})


def _reach(call: Call, at: int) -> int:
    return call["dilation"][at] * (call["weight"].shape[2 + at] - 1) + 1


def _along(call: Call, dim: int, most: int, compute: Callable[[Call], Tensor]) -> Tensor:
    shape = _shape(call)
    parts = (_part(call, dim, *chunk_range, compute) for chunk_range in chunk_ranges(shape[dim], most))
    return filled(new_result(call, call["input"], shape), dim, parts)


def _part(call: Call, dim: int, start: int, length: int, compute: Callable[[Call], Tensor]) -> Tensor:
    """One stretch of the result along `dim`."""
    if dim == 0:
        return compute(call.replace(input=call["input"].narrow(0, start, length)))
    if dim == 1:
        weight = call["weight"].narrow(1 if call["transposed"] else 0, start, length)
        bias = None if call["bias"] is None else call["bias"].narrow(0, start, length)
        return compute(call.replace(weight=weight, bias=bias))
    piece, skipped = stretch_of(call, dim, start, length)
    return compute(piece).narrow(dim, skipped, length)


def stretch_of(call: Call, dim: int, start: int, length: int) -> tuple[Call, int]:
    """A call whose result holds that stretch of a spatial dimension, and the place in it where the stretch begins."""
    call, at = _spelt_out(call), dim - 2
    stride, reach, shift = call["stride"][at], _reach(call, at), call["padding"][at]
    if call["transposed"]:  # every input that reaches the stretch, and enough zeros to cover it
        first, last = (start + shift - reach + 1) // stride, -(-(start + length - 1 + shift) // stride)
        skipped = start + shift - first * stride
    else:
        first, last, skipped = start * stride - shift, (start + length - 1) * stride - shift + reach - 1, 0
    unpadded = {name: [*call[name][:at], 0, *call[name][at + 1 :]] for name in ("padding", "output_padding")}
    return call.replace(input=_window(call["input"], dim, first, last + 1), **unpadded), skipped


def _window(tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
    """A slice that reads zeros beyond either end."""
    window = tensor.new_zeros(*tensor.shape[:dim], stop - start, *tensor.shape[dim + 1 :])
    first, end = max(start, 0), min(stop, tensor.shape[dim])
    if first < end:
        window.narrow(dim, first - start, end - first).copy_(tensor.narrow(dim, first, end - first))
    return window
