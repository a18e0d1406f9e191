"""The `chunk` action: runs an op in pieces that are small enough for the device."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.axes import axes_of, narrowed
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.shapes import result_shape, shape_function
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device import attention, convolution, matmul  # noqa: F401 - they register recipes
from dispatchguard.remedies.device.layout import new_result
from dispatchguard.remedies.device.recipes import CHUNK, Declined, Limits, functional, require
from dispatchguard.remedies.device.slicing import chunk_ranges, filled, in_slices, most_elements, paired_chunks, widened


def chunk(call: Call, entry: Entry) -> Any:
    return CHUNK.apply(call, entry, otherwise=_along_axes)


def _along_axes(call: Call, limits: Limits) -> Any:
    require(axes_of(call))
    require(call.op.name != "aten._int_mm.out")  # it does not resize
    return in_slices(call, limits)


@CHUNK.register(aten("cat"))
def _cat(call: Call, limits: Limits) -> Tensor:
    shape, dim = result_shape(call, shape_function(call.op)), call["dim"]
    parts = [tensor for tensor in call["tensors"] if tensor.shape != (0,)]
    # A copy would broadcast where cat raises.
    if shape is None or len({part.dim() for part in parts}) != 1:
        raise Declined
    require(len({(part.movedim(dim, 0).shape[1:], part.device) for part in parts}) == 1)
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in call["tensors"]))
    return filled(new_result(call, parts[0], shape, dtype), dim, parts)


@CHUNK.register(aten("copy"))
def _copy(call: Call, limits: Limits) -> Tensor:
    """Cuts by span, since packing the operands would be the very copy that fails."""
    require(call.op.packet == "aten.copy_" and isinstance(call["src"], Tensor))
    chunks = list(paired_chunks(call["self"], call["src"].expand_as(call["self"]), most_elements(call, limits)))
    require(limits.may_stay_whole or len(chunks) > 1)
    for target, source in chunks:
        target.copy_(source)
    return call["self"]


@CHUNK.register(
    aten(
        "convolution_backward linear_backward native_layer_norm_backward native_group_norm_backward "
        "_fused_rms_norm_backward"
    )
)
def _summed_over_batch(call: Call, limits: Limits) -> tuple[Tensor | None, ...]:
    """The input's gradient is joined along the batch, and those of the parameters are added up."""
    wanted, call = call["output_mask"], functional(call)
    for_input = call.replace(output_mask=[at == 0 for at in range(len(wanted))])
    batch = next((axis for axis in axes_of(for_input) if ("weight", 0) not in axis.operands), None)
    if batch is None:
        return in_slices(call, limits)
    elements = max(call[name].numel() for name, _ in batch.operands)
    longest = batch.size * most_elements(call, limits) // elements
    if "convolution" in call.op.packet:
        longest = min(longest, limits.max_extent)
    if longest >= batch.size:
        return in_slices(call, limits)
    image, weight = call["input" if "input" in call.op.arguments else "self"], call["weight"]
    require(len({tensor.dtype for tensor in call.operands}) == 1 or "norm" in call.op.packet)
    totals = [new_result(call, image, image.shape) if wanted[0] else None, *[None] * (len(wanted) - 1)]
    for start, length in chunk_ranges(batch.size, longest):
        piece = narrowed(for_input, batch, start, length).replace(output_mask=wanted)
        piece = piece.map_tensors(lambda _, tensor: widened(tensor))
        grad, *others = _summed_over_batch(piece, limits._replace(may_stay_whole=True))
        if totals[0] is not None:
            totals[0].narrow(batch.results[0], start, length).copy_(grad)
        for at, other in enumerate(others, 1):
            totals[at] = other if totals[at] is None else totals[at] + other
    dtypes = [image.dtype, *[(image if weight is None else weight).dtype] * (len(wanted) - 1)]
    return tuple(None if total is None else total.to(dtype) for total, dtype in zip(totals, dtypes, strict=True))
