"""The order in memory of an op's results on the CPU, which copies of its operands no longer show."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.subscripts import is_elementwise

Order = list[int]  # dimensions, outermost first

_ALWAYS_CONTIGUOUS = aten("masked_fill mvlgamma")
_LIKE_SELF = aten("sort flip empty_like rand_like randn_like index_put")
# These give TensorIterator their operands in another order than their schemas do.
_SELF_FIRST = aten("threshold_backward leaky_relu_backward _prelu_kernel_backward")
_FOLLOWS_MEMORY_FORMAT = re.compile(
    r"convolution|pool[23]d|upsample|_pad[23]d|pad_nd|(batch|group)_norm|shuffle|\.cat$"
)


def is_packed(tensor: Tensor) -> bool:
    """Contiguous, with no lazy flag, and alone in its storage: MPSGraph refuses any view of a very large storage."""
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()


def packed(tensor: Tensor) -> Tensor:
    return tensor if is_packed(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def result_order(call: Call, shape: Sequence[int]) -> Order | None:
    """None where the order is not known to depend on the operands' strides."""
    packet, rank = call.op.packet, len(shape)
    if rank < 2 or packet in _ALWAYS_CONTIGUOUS or call.get("memory_format") not in (None, torch.preserve_format):
        return None
    if packet in _LIKE_SELF:
        return _iteration_order([call["self"]], shape)
    if is_elementwise(call.op):
        return _iteration_order(call.operands[::-1] if packet == "aten.rsub" else _in_iterator(call), shape)
    if not _FOLLOWS_MEMORY_FORMAT.search(packet):
        return None
    if packet == "aten.cat":
        images, join = call["tensors"], all
    else:
        images = [tensor for argument, tensor in call.tensors if argument.name in ("self", "input", "weight")]
        images, join = images or call.operands[:1], any
    is_channels_last = join(tensor.dim() == rank and _suggests_channels_last(tensor) for tensor in images)
    return [0, *range(2, rank), 1] if is_channels_last else list(range(rank))


def in_order(tensor: Tensor, order: Order | None) -> Tensor:
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute(_inverse(order))


def new_result(call: Call, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Uninitialised, and in its final order, so that a large result need not be copied."""
    order = result_order(call, shape)
    if order is None or order == sorted(order):
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty([shape[dim] for dim in order], dtype=dtype).permute(_inverse(order))


def _inverse(order: Order) -> Order:
    return sorted(range(len(order)), key=order.__getitem__)


def _in_iterator(call: Call) -> list[Tensor]:
    return [call["self"], *call.operands] if call.op.packet in _SELF_FIRST else call.operands


def _iteration_order(operands: list[Tensor], shape: Sequence[int]) -> Order:
    """As `TensorIteratorBase::reorder_dimensions` has it: the first operand that tells two dimensions apart decides."""
    order = list(range(len(shape)))
    if all(tensor.is_contiguous() for tensor in operands):
        return order
    all_strides = [tensor.expand(shape).stride() for tensor in operands if tensor.dim()]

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


def _suggests_channels_last(tensor: Tensor) -> bool:
    """As `Tensor::suggest_memory_format` does, also for a tensor with gaps."""
    if tensor.dim() not in (4, 5) or not (least := tensor.stride(1)):
        return False
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.stride(dim) < least or (dim == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(dim) * tensor.shape[dim]
    return True
