"""Has the CPU write its results straight into device buffers, through an op's `out=` form, which saves a copy.

Their layout comes from an earlier call with the same metadata, which settles it for a structured kernel.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard._torch.tensors import NOT_RESIZABLE
from dispatchguard._util import clear_if_full
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.signatures import EXACT, key_function
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.shared_memory import alias_tensor
from dispatchguard.remedies.cpu.transfer import HostTransfer

Key = tuple[Operator, Hashable, torch.dtype]  # the `out=` form, the call's metadata, and the default dtype

# Not structured, but both forms are one call of `add_relu_impl`.
_SAME_KERNEL_AS_OUT_FORM = frozenset({"aten._add_relu.Tensor"})
_MAX_LAYOUTS = 1024
_layouts: dict[Key, list[tuple[torch.Size, tuple[int, ...], torch.dtype]]] = {}


@cache
def _equal_out_form(op: Operator) -> Operator | None:
    """The `out=` overload, where torch guarantees that it computes the same and that metadata settles the layout."""
    is_guaranteed = op.is_structured or op.name in _SAME_KERNEL_AS_OUT_FORM
    # A loss uses its `out=` for scratch space, and warns that it has resized it.
    if not is_guaranteed or op.written or "dynamic_output_shape" in op.tags or "reduction" in op.arguments:
        return None
    return op.out_form


def key_of(call: Call, transfer: HostTransfer) -> Key | None:
    if (out_form := _equal_out_form(call.op)) is None or transfer.convert or not call.is_strided:
        return None
    return out_form, key_function(call.op, EXACT)(call.args, call.kwargs), torch.get_default_dtype()


def remember(key: Key, call: Call, result: Any) -> None:
    results = list(tensors_in(result))
    if all(each.numel() for each in (*call.operands, *results)) and not any(each.is_conj() for each in results):
        clear_if_full(_layouts, _MAX_LAYOUTS)
        _layouts.setdefault(key, [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in results])


def run_into_device_buffers(key: Key, call: Call, transfer: HostTransfer) -> Any:
    """Has the CPU write the results into device buffers. None if their layout is unknown, or one is GPU-private."""
    if not (layouts := _layouts.get(key)) or transfer.device.type != "mps":
        return None
    out_form, results = key[0], [raw_bytes.allocate(*layout, transfer.device) for layout in layouts]
    outs = {out.name: result for out, result in zip(out_form.written, results, strict=True)}
    torch.mps.synchronize()
    try:
        Call(out_form, call.args, call.kwargs | outs).map_tensors(_on_host).run()
    except _PrivateBuffer:
        return None
    except RuntimeError as error:
        if NOT_RESIZABLE not in str(error):
            raise
        _layouts[key] = []  # it grows its `out=` for scratch space
        return None
    finally:
        torch.mps.synchronize()  # as _host_alias_storage demands after host access; nothing is queued
    return results[0] if len(results) == 1 else tuple(results)


class _PrivateBuffer(Exception):
    pass


def _on_host(_: object, tensor: torch.Tensor) -> torch.Tensor:
    if (host := tensor if tensor.is_cpu else alias_tensor(tensor)) is None:
        raise _PrivateBuffer
    return host
