"""Named conditions for what rule data cannot say. Each reads metadata only."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import span

Predicate = Callable[[Call], bool]
PREDICATES: dict[str, Predicate] = {}
_STATISTICS = ("mean", "rstd")


def predicate(function: Predicate) -> Predicate:
    PREDICATES[function.__name__] = function
    return function


@predicate
def mixed_float_dtypes(call: Call) -> bool:
    """Floating-point operands differ in dtype."""
    # Layer norm picks the dtype of its own saved statistics, and under torch.compile that is always float32.
    given = (tensor for argument, tensor in call.tensors if not argument.is_out and argument.name not in _STATISTICS)
    return len({tensor.dtype for tensor in given if tensor.is_floating_point()}) > 1


@predicate
def converts_on_download(call: Call) -> bool:
    """A copy to the CPU also changes the dtype."""
    if "src" in call.op.arguments:
        source, target = call["src"], call["self"]
        return target.is_cpu and isinstance(source, Tensor) and not source.is_cpu and source.dtype != target.dtype
    source, device = call["self"], call["device"]
    return device is not None and device.type == "cpu" and call["dtype"] not in (None, source.dtype)


@predicate
def same_gaps(call: Call) -> bool:
    """Source and destination have equal strides, with gaps between their elements."""
    source = call["src"]
    return source.stride() == call["self"].stride() and span(source.shape, source.stride()) > source.numel()


@predicate
def strided_past_2p32(call: Call) -> bool:
    """A non-contiguous operand spans more than 2^32 elements of its storage."""
    return any(
        t.layout is torch.strided and not t.is_contiguous() and span(t.shape, t.stride()) > 2**32 for t in call.operands
    )


@predicate
def leading_dim(call: Call) -> bool:
    """`dim` comes before the last four dimensions."""
    rank, dim = call["self"].dim(), call.get("dim")
    return isinstance(dim, int) and -rank <= dim < rank and dim % rank < rank - 4


@predicate
def uneven_windows(call: Call) -> bool:
    """The pooled height or width does not divide the input's."""
    pooled = call.get("output_size") or call["grad_output"].shape[-2:]
    return any(count and size % count for size, count in zip(call["self"].shape[-2:], pooled, strict=False))


@predicate
def large_padded_frame(call: Call) -> bool:
    """At most three dimensions are padded, and the last one, or those after the first padded one, reach 2^16."""
    pads = call["pad" if "pad" in call.op.arguments else "padding"]
    if not 0 < len(pads) <= 6:
        return False
    sizes = reversed(call["self"].shape)
    padded = [size + before + after for size, before, after in zip(sizes, pads[::2], pads[1::2], strict=False)]
    return prod(padded[:-1] or padded) >= 2**16


def _overreads(rows: int, inner: int, columns: int) -> bool:
    return inner >= 32767 and min(rows, columns) >= 16


def factors(call: Call) -> list[Tensor]:
    """The two matrices, or batches of them, that a product multiplies."""
    return call.operands[-2:]


@predicate
def long_inner_dim(call: Call) -> bool:
    """A matrix product sums 32767 terms or more into a result of at least 16 by 16."""
    if "weight" not in call.op.arguments:
        left, right = factors(call)
        return min(left.dim(), right.dim()) >= 2 and _overreads(left.shape[-2], left.shape[-1], right.shape[-1])
    if (weight := call["weight"]).dim() != 2:
        return False
    rows, (outputs, inputs) = prod(call.operands[0].shape[:-1]), weight.shape
    if "grad_output" in call.op.arguments:
        return _overreads(rows, outputs, inputs) or _overreads(outputs, rows, inputs)
    return _overreads(rows, inputs, outputs)


@predicate
def one_output_feature(call: Call) -> bool:
    """The weight of a linear layer is a vector or a single row."""
    return prod(call["weight"].shape[:-1]) == 1


@predicate
def weight_in_no_memory_format(call: Call) -> bool:
    """The weight is neither contiguous nor channels-last."""
    weight = call["weight"]
    channels_last = torch.channels_last_3d if weight.dim() == 5 else torch.channels_last
    return not weight.is_contiguous() and not weight.is_contiguous(memory_format=channels_last)


@predicate
def channels_last_with_gaps(call: Call) -> bool:
    """The input is a slice of a channels-last tensor."""
    image = call["input"]
    return image.stride(1) == 1 and span(image.shape, image.stride()) > image.numel()


@predicate
def long_kernel(call: Call) -> bool:
    """The filter has 256 taps or more along some dimension."""
    return max(call["weight"].shape[2:], default=0) >= 256


@predicate
def head_sizes_differ(call: Call) -> bool:
    """Values and queries have different head sizes."""
    return call["value"].shape[-1] != call["query"].shape[-1]


@predicate
def unfused_attention(call: Call) -> bool:
    """None of the fused attention kernels of torch 2.13 to 2.15 takes these head sizes and this mask."""
    query, mask = call["query"], call["attn_mask"]
    length, head = query.shape[-2:]
    if head_sizes_differ(call) or (mask is not None and mask.dtype not in (torch.bool, query.dtype)):
        return True
    if length > 8:
        return head not in (32, 64, 72, 80, 96, 128, 256)
    return head not in (64, 96, 128, 256) or length > call["key"].shape[-2]


@predicate
def scores_past_2p32(call: Call) -> bool:
    """Attention's hidden score matrix has more than 2^32 elements."""
    return prod(call["query"].shape[:-1]) * call["key"].shape[-2] > 2**32


@predicate
def unfused_scores_past_2p32(call: Call) -> bool:
    """Attention's score matrix has more than 2^32 elements, and no fused kernel avoids building it."""
    return scores_past_2p32(call) and unfused_attention(call)


@predicate
def side_indexed_by_uint16(call: Call) -> bool:
    """The longer side of an identity matrix is from 256 to 65535."""
    return 256 <= max(call["n"], call.get("m") or 0) < 2**16
