"""What an operator means for the device: a job, a copy, mere metadata, or a bundle of other ops."""

from __future__ import annotations

import re
from enum import Enum

from dispatchguard._torch.operators import EXPLICIT, IMPLICIT, STRUCTURED, Argument, Operator
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten


class Role(Enum):
    """What a call of an op does on the device, which settles whether it is judged whole or by the ops inside it."""

    KERNEL = "launches a kernel on the device"
    MISSING = "has no kernel for the device"
    TRANSFER = "copies data"
    ALLOCATION = "allocates without computing"
    RETYPING = "puts a dtype over existing bytes"
    COMPOSITE_EXPLICIT = "calls other ops, below autograd"
    COMPOSITE_IMPLICIT = "calls other ops, above autograd"
    UNGUARDED = "dispatches no job that the guard could judge"


TRANSFERS = aten("copy_ _to_copy clone")
GATHERS = aten("index_select index cat")
# What these write is what they read, or a given value, so the bits alone matter.
DATA_MOVERS = GATHERS | aten(
    "clone copy_ embedding gather take masked_select flip roll repeat stack where tril tril_ triu triu_ fill_ zero_ "
    "masked_fill masked_fill_ masked_scatter masked_scatter_ index_fill index_fill_ index_copy index_copy_ "
    "index_put index_put_ _index_put_impl_ scatter scatter_ put put_ constant_pad_nd pixel_shuffle pixel_unshuffle"
)
# Arguments that pick elements, and are no data themselves.
SELECTORS = frozenset({"index", "indices", "mask", "condition", "offsets", "target", "targets"})
ALLOCATIONS = aten("empty empty_strided")
# `_copy_from` is how `copy_`, which has been judged already, reaches Metal.
NOT_JOBS = aten(
    "_unsafe_view is_set_to is_same_size is_pinned _pin_memory record_stream _efficientzerotensor _fused_sdp_choice "
    "_resize_output_ _assert_tensor_metadata _has_same_storage_numel "
    "_has_compatible_shallow_copy_type _copy_from _copy_from_and_resize"
)
# On a sparse tensor these touch no values.
SPARSE_METADATA = aten(
    "_indices _values indices values _nnz sparse_dim dense_dim _dimI _dimV is_coalesced _coalesced_ "
    "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_resize_ sparse_resize_and_clear_ "
    "resize_as_sparse_ copy_sparse_to_sparse_ empty_like copy_ permute unsqueeze view_as_real view_as_complex "
    "crow_indices col_indices ccol_indices row_indices select resize_"
)
# These update their running statistics although their schemas do not say so.
_NORMS_THAT_WRITE = aten(
    "native_batch_norm batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts "
    "cudnn_batch_norm miopen_batch_norm"
)
_OVERWRITERS = aten("copy_ fill_ zero_ uniform_ normal_ random_ exponential_ bernoulli_")
# These backward ops read tensors that the forward op saved in a layout of the device's own.
READS_DEVICE_LAYOUT = re.compile(r"(embedding_bag|ctc_loss|log_sigmoid).*_backward")
# Saved tensors that a GPU's forward kernel may leave empty for its backward kernel. A device's pack has its own list.
USUAL_PLACEHOLDERS = frozenset("buffer maximum_indices offset2bag reserve save_invstd save_mean save_var".split())
# Collectives write later, from another thread and without saying so: a CPU copy would lose what they write.
NEVER_ROUTED = frozenset(
    {"c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "prim", "profiler"}
)


def is_written(call: Call, argument: Argument) -> bool:
    if argument.written:
        return True
    is_statistic = call.op.packet in _NORMS_THAT_WRITE and argument.name.startswith("running_")
    return is_statistic and call.get("training") is not False


def selects_itself(call: Call) -> bool:
    """Whether one tensor is both data and a selector, as in `mask[mask]`, so that its dtype must not change."""
    selectors = {id(tensor) for argument, tensor in call.tensors if argument.name in SELECTORS}
    return any(id(tensor) in selectors for argument, tensor in call.tensors if argument.name not in SELECTORS)


def is_overwritten(call: Call, argument: Argument) -> bool:
    """Whether what the argument held before does not matter. A library's op may read its `out=`."""
    return argument.written and call.op.namespace == "aten" and (argument.is_out or call.op.packet in _OVERWRITERS)


def role_of(op: Operator, dispatch_key: str | None) -> Role:
    """The op's role on a device. With no dispatch key, as for an exported graph, all that computes is a kernel."""
    if op.namespace in NEVER_ROUTED or op.packet in NOT_JOBS:
        return Role.UNGUARDED
    if op.name == "aten.view.dtype" or op.packet == "aten.set_":
        return Role.RETYPING
    if op.packet in ALLOCATIONS and not op.written:
        return Role.ALLOCATION
    if op.packet in TRANSFERS and op.overload_name == "default":
        return Role.TRANSFER
    native = dispatch_key is None or op.has_kernel(dispatch_key)
    if not native and op.has_kernel(IMPLICIT):
        return Role.COMPOSITE_IMPLICIT
    if op.is_view or "inplace_view" in op.tags:
        return Role.UNGUARDED
    if native:
        return Role.KERNEL
    if op.has_kernel(EXPLICIT):
        return Role.COMPOSITE_EXPLICIT
    # A structured op's composite kernel only allocates and calls its out= form, which is all that a backend need have.
    if op.is_structured and dispatch_key and op.out_form and op.out_form.has_kernel(dispatch_key):
        return Role.KERNEL
    if op.has_kernel("CPU") and (op.is_structured or not op.has_kernel(STRUCTURED)):
        return Role.MISSING
    if op.has_kernel(STRUCTURED):
        return Role.COMPOSITE_EXPLICIT
    is_sparse = op.has_kernel("SparseCPU") or op.has_kernel("SparseCsrCPU")
    return Role.KERNEL if is_sparse and op.packet not in SPARSE_METADATA else Role.UNGUARDED
