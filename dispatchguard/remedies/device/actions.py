"""The remedies that keep a call on the device, by the action that names them.

Each takes the call and the pack entry that matched, and returns the op's result, or NotImplemented where it cannot
serve that call. Each uses ordinary ops alone, so that it can be traced into a graph as well as run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.tensors import storage_id
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.roles import TRANSFERS
from dispatchguard.policy.ops.subscripts import is_elementwise
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device.chunk import chunk
from dispatchguard.remedies.device.contiguous import contiguous
from dispatchguard.remedies.device.decompose import decompose
from dispatchguard.remedies.device.layout import in_order, result_order
from dispatchguard.remedies.device.reinterpret import reinterpret
from dispatchguard.remedies.device.upcast import upcast
from dispatchguard.remedies.raw_bytes import byte_offset, is_dense, unexpanded
from dispatchguard.remedies.substitution import holding_ctrl_c

# These read or return storage as a view does, without a schema that says so.
_UNDECLARED_ALIASES = aten("_unsafe_view unsafe_split unsafe_split_with_sizes as_strided_copy as_strided_scatter")

Remedy = Callable[[Call, Entry], Any]


def _like_the_op(remedy: Remedy, call: Call, entry: Entry) -> Any:
    """Remedies work on copies, which have neither the strides of the operands nor their overlap."""
    if _depends_on_memory(call):
        return NotImplemented
    given = {id(tensor): tensor.shape for _, tensor in call.tensors}

    def laid_out(result: Tensor) -> Tensor:
        if given.get(id(result)) == result.shape:
            return result
        moved = in_order(result, result_order(call, result.shape, result.dtype))
        if id(result) in given and moved is not result:  # an `out=` tensor that was resized
            return result.as_strided_(moved.shape, moved.stride()).copy_(moved)
        return moved

    if call.op.written and remedy in (chunk, decompose):  # the others write once, at the end
        return holding_ctrl_c(lambda: map_tensors(laid_out, remedy(call, entry)))
    return map_tensors(laid_out, remedy(call, entry))


def _depends_on_memory(call: Call) -> bool:
    if call.op.is_view or "inplace_view" in call.op.tags or call.op.packet in _UNDECLARED_ALIASES:
        return True
    if any(tensor.layout is not torch.strided or tensor.is_nested for _, tensor in call.tensors):
        return True
    if call.op.packet == "aten.linear" and len({tensor.dtype for tensor in call.operands}) > 1:
        return True  # strides decide whether `addmm`, which refuses two dtypes, takes the bias
    if not call.op.written:
        return False
    sharing = defaultdict(list)
    for argument, tensor in call.tensors:
        sharing[storage_id(tensor)].append((argument, tensor))
    for written, target in call.tensors:
        if not written.written or target.numel() == 0:
            continue
        if unexpanded(target).numel() < target.numel():
            return True
        others = (tensor for argument, tensor in sharing[storage_id(target)] if argument != written)
        if any(_clashes(call, target, other) for other in others):
            return True
    return False


def _clashes(call: Call, target: Tensor, other: Tensor) -> bool:
    """Overlap within one storage that `at::assert_no_overlap` forbids. Like it, this passes tensors with gaps."""
    if not (is_dense(target) and is_dense(other)):
        return False
    start, other_start = byte_offset(target), byte_offset(other)
    if (start, target.shape, target.stride()) == (other_start, other.shape, other.stride()):
        return not (is_elementwise(call.op) or call.op.packet in TRANSFERS)
    return start < other_start + other.nbytes and other_start < start + target.nbytes


ON_DEVICE: dict[str, Remedy] = {
    remedy.__name__: partial(_like_the_op, remedy) for remedy in (upcast, reinterpret, contiguous, chunk, decompose)
}
