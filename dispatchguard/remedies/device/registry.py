"""What the `chunk` and `decompose` remedies share: cutting operands, joining results, and honouring `out=`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.remedies.substitution import take_layout

# Computes a call's result afresh, or returns NotImplemented. `apply` sees to in-place and out= forms.
Recipe = Callable[[Call], Any]

# Well under 2^31, the least size at which some Metal kernel is known to fail.
MAX_ELEMENTS = 1 << 30


def apply(recipes: Mapping[str, Recipe], call: Call) -> Any:
    recipe = recipes.get(call.op.packet.removesuffix("_"))
    if recipe is None or (result := recipe(call)) is NotImplemented:
        return NotImplemented
    if not call.op.written:
        return result
    targets = [call[argument.name] for argument in call.op.written]
    for argument, target, value in zip(call.op.written, targets, tensors_in(result), strict=True):
        if value is target:
            continue
        if not torch.can_cast(value.dtype, target.dtype) or (target.shape != value.shape and not argument.is_out):
            return NotImplemented  # a mistake, for which the op itself has the better error
        take_layout(target, value)
        target.copy_(value)
    return targets[0] if len(targets) == 1 else tuple(targets)


def chunk_ranges(size: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and length of each piece."""
    most = max(most, 1)
    return ((start, min(most, size - start)) for start in range(0, size, most))


def max_chunk_length(size: int, elements: int) -> int:
    """How much of a dimension keeps a tensor of this many elements within MAX_ELEMENTS."""
    return size * MAX_ELEMENTS // elements


def packed(tensor: Tensor) -> Tensor:
    """A copy with a storage of its own: MPSGraph refuses even a small view of a storage past 2^31 elements."""
    return tensor.clone(memory_format=torch.contiguous_format)


def widened(tensor: Tensor) -> Tensor:
    """In a dtype fit for partial sums, which must not be rounded to 16 bits."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def filled(result: Tensor, dim: int, parts: Iterable[Tensor]) -> Tensor:
    start = 0
    for part in parts:
        result.narrow(dim, start, part.shape[dim]).copy_(part)
        start += part.shape[dim]
    return result
