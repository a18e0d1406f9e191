"""Conditions of Metal's kernels that rule data cannot say. Their numbers are parameters in `rules/mps.toml`."""

from __future__ import annotations

from math import prod

import torch

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import attention_scores, span
from dispatchguard.policy.rules.predicates import factors, predicate


@predicate
def same_gaps(call: Call) -> bool:
    """Source and destination have equal strides, with gaps between their elements."""
    source = call["src"]
    return source.stride() == call["self"].stride() and span(source.shape, source.stride()) > source.numel()


@predicate
def strided_past_2p32(call: Call, *, max_span: int) -> bool:
    """A non-contiguous operand spans more than {max_span} elements of its storage."""
    strided = (tensor for tensor in call.operands if tensor.layout is torch.strided and not tensor.is_contiguous())
    return any(span(tensor.shape, tensor.stride()) > max_span for tensor in strided)


@predicate
def leading_dim(call: Call, *, last_dims: int) -> bool:
    """`dim` comes before the last {last_dims} dimensions."""
    rank, dim = call["self"].dim(), call.get("dim")
    return isinstance(dim, int) and -rank <= dim < rank and dim % rank < rank - last_dims


@predicate
def any_leading_dim(call: Call, *, last_dims: int) -> bool:
    """Some member of `dim` comes before the last {last_dims} dimensions."""
    return any(leading_dim(call.replace(dim=dim), last_dims=last_dims) for dim in call["dim"])


@predicate
def draws_by_exponential(call: Call) -> bool:
    """`multinomial` draws one sample, or draws without replacement."""
    return call["num_samples"] == 1 or not call["replacement"]


@predicate
def uneven_windows(call: Call) -> bool:
    """The pooled height or width does not divide the input's."""
    pooled = call.get("output_size") or call["grad_output"].shape[-2:]
    return any(count and size % count for size, count in zip(call["self"].shape[-2:], pooled, strict=False))


@predicate
def large_padded_frame(call: Call, *, min_frame: int) -> bool:
    """At most three dimensions are padded, and the last one, or those after the first padded one, reach {min_frame}."""
    pads = call["pad" if "pad" in call.op.arguments else "padding"]
    if not 0 < len(pads) <= 6:
        return False
    sizes = reversed(call["self"].shape)
    padded = [size + before + after for size, before, after in zip(sizes, pads[::2], pads[1::2], strict=False)]
    return prod(padded[:-1] or padded) >= min_frame


@predicate
def long_inner_dim(call: Call, *, min_inner: int, min_side: int) -> bool:
    """A matrix product sums {min_inner} terms or more into a result of at least {min_side} by {min_side}."""

    def overreads(rows: int, inner: int, columns: int) -> bool:
        return inner >= min_inner and min(rows, columns) >= min_side

    if "weight" not in call.op.arguments:
        left, right = factors(call)
        return min(left.dim(), right.dim()) >= 2 and overreads(left.shape[-2], left.shape[-1], right.shape[-1])
    if (weight := call["weight"]).dim() != 2:
        return False
    rows, (outputs, inputs) = prod(call.operands[0].shape[:-1]), weight.shape
    if "grad_output" in call.op.arguments:
        return overreads(rows, outputs, inputs) or overreads(outputs, rows, inputs)
    return overreads(rows, inputs, outputs)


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
    image = call["input" if "input" in call.op.arguments else "self"]
    return image.dim() > 1 and image.stride(1) == 1 and span(image.shape, image.stride()) > image.numel()


@predicate
def long_kernel(call: Call, *, min_taps: int) -> bool:
    """The filter has {min_taps} taps or more along some dimension."""
    return max(call["weight"].shape[2:], default=0) >= min_taps


@predicate
def head_sizes_differ(call: Call) -> bool:
    """Values and queries have different head sizes."""
    return call["value"].shape[-1] != call["query"].shape[-1]


@predicate
def unfused_attention(call: Call, *, few_queries: int, vector_heads: list[int], prefill_heads: list[int]) -> bool:
    """No fused attention kernel takes these head sizes and this mask."""
    query, mask = call["query"], call["attn_mask"]
    length, head = query.shape[-2:]
    if head_sizes_differ(call) or (mask is not None and mask.dtype not in (torch.bool, query.dtype)):
        return True
    if length > few_queries:
        return head not in prefill_heads
    return head not in vector_heads or length > call["key"].shape[-2]


@predicate
def scores_past_2p32(call: Call, *, max_scores: int) -> bool:
    """Attention's hidden score matrix has more than {max_scores} elements."""
    return attention_scores(call) > max_scores


@predicate
def unfused_scores_past_2p32(
    call: Call, *, max_scores: int, few_queries: int, vector_heads: list[int], prefill_heads: list[int]
) -> bool:
    """Attention's score matrix has more than {max_scores} elements, and no fused kernel avoids building it."""
    return scores_past_2p32(call, max_scores=max_scores) and unfused_attention(
        call, few_queries=few_queries, vector_heads=vector_heads, prefill_heads=prefill_heads
    )


@predicate
def side_indexed_by_uint16(call: Call, *, min_side: int, max_side: int) -> bool:
    """The longer side of an identity matrix is from {min_side} to {max_side}."""
    return min_side <= max(call["n"], call.get("m") or 0) <= max_side
