"""The `chunk` action: runs an op in pieces that are small enough for the device."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import result_shape, shape_function, span
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device.attention import attention_in_chunks
from dispatchguard.remedies.device.convolution import convolution_backward_in_chunks, convolution_in_chunks
from dispatchguard.remedies.device.matmul import product_in_chunks
from dispatchguard.remedies.device.registry import Recipe, apply, chunk_ranges, filled, max_chunk_length


def chunk(call: Call, entry: Entry) -> Any:
    return apply(_RECIPES, call)


def _cat(call: Call) -> Any:
    shape, dim = result_shape(call, shape_function(call.op)), call["dim"]
    parts = [tensor for tensor in call["tensors"] if tensor.shape != (0,)]
    # A copy would broadcast where cat raises.
    if shape is None or len({(part.dim(), part.movedim(dim, 0).shape[1:], part.device) for part in parts}) != 1:
        return NotImplemented
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in call["tensors"]))
    return filled(parts[0].new_empty(shape, dtype=dtype), dim, parts)


def _copy(call: Call) -> Tensor:
    _copy_in_chunks(call["self"], call["src"].expand_as(call["self"]))
    return call["self"]


def _copy_in_chunks(target: Tensor, source: Tensor) -> None:
    widest = max(target, source, key=lambda tensor: span(tensor.shape, tensor.stride()))
    if max_chunk_length(1, span(widest.shape, widest.stride())):
        target.copy_(source)
        return
    dim = max(range(widest.dim()), key=lambda dim: (widest.shape[dim] - 1) * widest.stride(dim))
    for chunk_range in chunk_ranges(
        widest.shape[dim], max_chunk_length(widest.shape[dim], span(widest.shape, widest.stride()))
    ):
        _copy_in_chunks(target.narrow(dim, *chunk_range), source.narrow(dim, *chunk_range))


_RECIPES: dict[str, Recipe] = {
    "aten.cat": _cat,
    "aten.copy": _copy,
    "aten._scaled_dot_product_attention_math_for_mps": attention_in_chunks,
    "aten.convolution": convolution_in_chunks,
    "aten.convolution_backward": convolution_backward_in_chunks,
    **{f"aten.{name}": product_in_chunks for name in ("mm", "addmm", "bmm", "baddbmm", "addbmm")},
}
