"""Has the CPU write a large result straight into a device buffer, which saves an allocation and a copy."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import STRUCTURED, Operator
from dispatchguard.policy.call import Call, tensors_in
from dispatchguard.remedies.bits import allocate, is_dense
from dispatchguard.remedies.trip import Trip
from dispatchguard.remedies.unified_memory import alias_tensor

_MAX_SIGNATURES = 1024
# What the CPU kernel returned the first time is the only sure guide to shapes, strides and dtypes.
_layouts: dict[Any, list[tuple[torch.Size, tuple[int, ...], torch.dtype]]] = {}


@cache
def _out_form(op: Operator) -> Operator | None:
    """The overload that writes to `out=`, for ops whose result sizes do not depend on the data."""
    if op.has_kernel(STRUCTURED) or "pointwise" in op.tags:
        for sibling in op.siblings():
            if (
                len(sibling.written) == op.result_count
                and sibling.inputs() == op.inputs()
                and sibling.has_kernel("CPU")
            ):
                return sibling
    return None


def run_into_device_buffers(trip: Trip, call: Call) -> Any:
    """Runs a call whose tensors are on the host already. Its results may be on either side."""
    if not trip.aliases or (out_form := _out_form(call.op)) is None:
        return call.run()
    signature = call.op, call.signature()
    if (layouts := _layouts.get(signature)) is not None:
        results = [allocate(*layout, trip.device) for layout in layouts]
        torch.mps.synchronize()  # queued work may still use a recycled buffer
        outs = {argument.name: alias_tensor(result) for argument, result in zip(out_form.written, results, strict=True)}
        if all(out is not None for out in outs.values()):
            Call(out_form, call.args, call.kwargs | outs).run()
            return results[0] if len(results) == 1 else tuple(results)
    result = call.run()
    made = list(tensors_in(result))
    if len(made) == call.op.result_count and all(map(_can_be_written_in_place, made)):
        if len(_layouts) >= _MAX_SIGNATURES:
            _layouts.clear()
        _layouts[signature] = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in made]
    return result


def _can_be_written_in_place(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0 and is_dense(tensor) and not tensor.is_conj()
