"""The order in memory of an op's results on the CPU, which copies of its operands no longer show."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce
from math import prod

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.roles import SELECTORS
from dispatchguard.policy.ops.subscripts import is_elementwise

Order = list[int]  # dimensions, outermost first

_ALWAYS_CONTIGUOUS = aten(
    "masked_fill mvlgamma pow.Scalar pow.Scalar_out avg_pool3d avg_pool3d_backward _adaptive_avg_pool3d max_unpool3d "
    "_adaptive_avg_pool3d_backward adaptive_max_pool3d adaptive_max_pool3d_backward upsample_bicubic2d_backward "
    "upsample_nearest3d_backward _upsample_nearest_exact3d_backward"
)
_LIKE_SELF = aten(
    "sort flip glu addr empty_like rand_like randn_like put index_put index_fill slice_scatter select_scatter "
    "diagonal_scatter _unsafe_masked_index_put_accumulate mse_loss huber_loss smooth_l1_loss "
    "soft_margin_loss_backward binary_cross_entropy_backward"
)
# Elementwise kernels, with the operand whose strides count before the others'.
_LEADING_OPERAND = {"aten.rsub": "other", "aten.log_sigmoid_backward": "grad_output"} | dict.fromkeys(
    aten("threshold_backward leaky_relu_backward _prelu_kernel_backward"), "self"
)
_FOLLOWS_MEMORY_FORMAT = re.compile(
    r"convolution|(?<!fractional_max_)pool[23]d|upsample|_pad[23]d|pad_nd|(batch|group)_norm|shuffle|\.cat$"
)


def is_packed(tensor: Tensor) -> bool:
    """Contiguous, with no lazy flag, and alone in its storage: MPSGraph refuses any view of a very large storage."""
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()


def packed(tensor: Tensor) -> Tensor:
    return tensor if is_packed(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def result_order(call: Call, shape: Sequence[int], dtype: torch.dtype) -> Order | None:
    """None where the order is not known to depend on the operands' strides."""
    packet, rank = call.op.packet, len(shape)
    channels_last = [0, *range(2, rank), 1]
    if rank < 2 or packet in _ALWAYS_CONTIGUOUS or call.op.name in _ALWAYS_CONTIGUOUS:
        return None
    if call.op.name in ("aten.abs.out", "aten.angle.out") and call["self"].is_complex():
        return None  # the CPU computes in a complex temporary, and resizes `out=` apart
    if (asked := call.get("memory_format")) not in (None, torch.preserve_format):
        return None if asked == torch.contiguous_format else channels_last
    if packet in _LIKE_SELF or (packet == "aten.constant_pad_nd" and max(call["pad"], default=0) <= 0):
        return _iteration_order([call["self"]], shape)
    is_one_member = packet.startswith("aten._foreach_") and packet != "aten._foreach_mm" and len(call["self"]) == 1
    if is_elementwise(call.op) or packet in _LEADING_OPERAND or is_one_member:
        leading = [call[_LEADING_OPERAND[packet]]] if packet in _LEADING_OPERAND else []
        return _iteration_order([*tensors_in(leading), *call.operands], shape, _converted(call, dtype))
    if packet == "aten.roll":  # a `cat` of two slices, which is contiguous if one of them is empty
        moves = [shape[dim] and shift % shape[dim] for shift, dim in zip(call["shifts"], call["dims"], strict=False)]
        return channels_last if moves and all(moves) and _suggests_channels_last(call["self"]) else None
    if not _FOLLOWS_MEMORY_FORMAT.search(packet):
        return None
    if "batch_norm" in packet and "backward" not in packet and all(t.is_contiguous() for t in call.operands[1:]):
        image = call.operands[0]  # `suggest_memory_format_contig` overlooks the strides of dimensions of size 1
        if image.dim() == rank and rank in (4, 5) and image.permute(channels_last).is_contiguous():
            return channels_last
    if packet == "aten.cat":
        images, join = call["tensors"], all
    else:
        images = [tensor for argument, tensor in call.tensors if argument.name in ("self", "input", "weight")]
        images, join = images or call.operands[:1], any
    is_channels_last = join(tensor.dim() == rank and _suggests_channels_last(tensor) for tensor in images)
    return channels_last if is_channels_last else list(range(rank))


def in_order(tensor: Tensor, order: Order | None) -> Tensor:
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute(_inverse(order))


def new_result(call: Call, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Uninitialised, and in its final order, so that a large result need not be copied."""
    order = result_order(call, shape, dtype or like.dtype)
    if order is None or order == sorted(order):
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty([shape[dim] for dim in order], dtype=dtype).permute(_inverse(order))


def promoted(tensors: list[Tensor]) -> torch.dtype:
    """Torch's promotion: a 0-dim tensor counts only where it is of a higher kind than the rest."""
    groups = ([tensor.dtype for tensor in tensors if bool(tensor.dim()) is has_dims] for has_dims in (True, False))
    dtypes = [reduce(torch.promote_types, group) for group in groups if group]
    leading, scalar = dtypes[0], dtypes[-1]
    if torch.can_cast(scalar, leading):
        return leading
    return leading.to_complex() if leading.is_floating_point else torch.promote_types(leading, scalar)


def _converted(call: Call, result_dtype: torch.dtype) -> list[Tensor]:
    """The expanded operands that the CPU makes dense, by converting them, before it lays out the result."""
    data = [tensor for argument, tensor in call.tensors if not argument.is_out and argument.name not in SELECTORS]
    if not (expanded := [tensor for tensor in data if 0 in tensor.stride()]):
        return []
    common = promoted(data)
    is_integral = torch.can_cast(common, torch.int64)
    if is_integral and (result_dtype.is_floating_point or isinstance(call.get("other"), float)):  # as in a quotient
        return expanded
    return [tensor for tensor in expanded if tensor.dtype != common]


def _dense_strides(tensor: Tensor) -> list[int]:
    order = _iteration_order([tensor], tensor.shape)
    return [prod(tensor.shape[inner] for inner in order[at + 1 :]) for at in _inverse(order)]


def _inverse(order: Order) -> Order:
    return sorted(range(len(order)), key=order.__getitem__)


def _iteration_order(operands: list[Tensor], shape: Sequence[int], made_dense: Sequence[Tensor] = ()) -> Order:
    """As `TensorIteratorBase::reorder_dimensions` has it: the first operand that tells two dimensions apart decides."""
    order = list(range(len(shape)))
    # Unless all shapes are equal, the stride of a dimension of size 1 counts too.
    is_plain = all(1 not in tensor.shape for tensor in operands) or all(t.shape == tuple(shape) for t in operands)
    if is_plain and all(tensor.is_contiguous() for tensor in operands):
        return order
    all_strides = [_broadcast_strides(tensor, shape, any(tensor is each for each in made_dense)) for tensor in operands]

    def is_outside(first: int, second: int) -> bool | None:
        for strides in all_strides:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] > strides[second]
                if shape[first] > shape[second]:
                    return True
        return None

    for start in reversed(range(len(shape))):  # an insertion sort, which steps over the pairs that are undecided
        at = start
        for inner in range(start + 1, len(shape)):
            if (swaps := is_outside(order[inner], order[at])) is None:
                continue
            if not swaps:
                break
            order[at], order[inner], at = order[inner], order[at], inner
    return order


def _broadcast_strides(tensor: Tensor, shape: Sequence[int], is_made_dense: bool) -> list[int]:
    own, strides = _dense_strides(tensor) if is_made_dense else tensor.stride(), [0] * len(shape)
    for dim in range(-min(tensor.dim(), len(shape)), 0):
        strides[dim] = 0 if tensor.shape[dim] == 1 and shape[dim] != 1 else own[dim]
    return strides


def _suggests_channels_last(tensor: Tensor) -> bool:
    """As `Tensor::suggest_memory_format` does, also for a tensor with gaps."""
    if tensor.dim() not in (4, 5) or not (least := tensor.stride(1)):
        return False
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.stride(dim) < least or (dim == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(dim) * tensor.shape[dim]
    return True
