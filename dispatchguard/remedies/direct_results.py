"""Has the CPU write a large result straight into a device buffer, which saves an allocation and a copy."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.remedies.cpu.shared_memory import alias_tensor
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.raw_bytes import SMALL_BYTES, allocate, is_dense
from dispatchguard.remedies.substitution import take_layout

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]

_MAX_SIGNATURES = 1024
# What the CPU kernel returned the first time is the only sure guide to shapes, strides and dtypes.
_layouts: dict[Any, list[Layout]] = {}


@cache
def _out_form(op: Operator) -> Operator | None:
    """The overload that writes to `out=`, for ops whose result sizes do not depend on the data."""
    if op.namespace == "aten" and "dynamic_output_shape" not in op.tags:
        for sibling in op.siblings():
            if (
                len(sibling.written) == op.result_count
                and sibling.inputs() == op.inputs()
                and sibling.has_kernel("CPU")
            ):
                return sibling
    return None


def run_into_device_buffers(transfer: HostTransfer, call: Call) -> Any:
    """Runs a call whose tensors are on the host already. Its results may be on either side."""
    if not transfer.aliases or (out_form := _out_form(call.op)) is None:
        return call.run()
    signature = call.op, call.signature()
    if layouts := _layouts.get(signature):
        if (placed := _run_in_place(out_form, call, layouts, transfer.device)) is not NotImplemented:
            return placed
        _layouts[signature] = []
    result = call.run()
    made = list(tensors_in(result))
    # A small result gains nothing, and a loss would grow its `out` for scratch space.
    is_worth_it = layouts is None and len(made) == call.op.result_count and all(map(_can_be_written_in_place, made))
    if is_worth_it and sum(tensor.nbytes for tensor in made) >= SMALL_BYTES:
        if len(_layouts) >= _MAX_SIGNATURES:
            _layouts.clear()
        _layouts[signature] = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in made]
    return result


def _run_in_place(out_form: Operator, call: Call, layouts: list[Layout], device: torch.device) -> Any:
    results = [allocate(*layout, device) for layout in layouts]
    torch.mps.synchronize()  # queued work may still use a recycled buffer
    outs: dict[str, Any] = {out.name: alias_tensor(t) for out, t in zip(out_form.written, results, strict=True)}
    if any(out is None for out in outs.values()):
        return NotImplemented
    try:
        Call(out_form, call.args, call.kwargs | outs).run()
    except RuntimeError:  # such as growing its `out`, which an alias cannot do
        return NotImplemented
    for result, out in zip(results, outs.values(), strict=True):
        take_layout(result, out)  # should a size depend on the data after all
    return results[0] if len(results) == 1 else tuple(results)


def _can_be_written_in_place(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0 and is_dense(tensor) and not tensor.is_conj()
