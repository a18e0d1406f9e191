"""Matrix products in pieces, or from other products."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.predicates import factors
from dispatchguard.remedies.device.registry import chunk_ranges, filled, max_chunk_length, packed, widened

MAX_INNER = 1 << 14


def product_in_chunks(call: Call) -> Any:
    left, right = factors(call)
    if "out_dtype" in call.op.arguments or not _can_multiply(left, right):
        return NotImplemented
    if call.op.packet.startswith("aten.addbmm"):  # a sum over the batch is one longer inner dimension
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    if "beta" not in call.op.arguments:
        return _product(left, right, None, 0, 1)
    addend = call["self"].expand(*left.shape[:-1], right.shape[-1])
    return _product(left, right, addend, call["beta"], call["alpha"])


def _can_multiply(left: Tensor, right: Tensor) -> bool:
    alike = left.dtype == right.dtype and left.dim() == right.dim() and left.dim() in (2, 3)
    return alike and left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2]


def _product(left: Tensor, right: Tensor, addend: Tensor | None, beta: complex, alpha: complex) -> Tensor:
    shape = (*left.shape[:-1], right.shape[-1])
    by_rows, by_columns = max(left.numel(), prod(shape)), max(right.numel(), prod(shape))
    # Each dimension of the result, with the largest tensor that cutting it would shrink.
    for dim, elements in [(-3, max(by_rows, by_columns)), (-2, by_rows), (-1, by_columns)][-len(shape) :]:
        if shape[dim] > max(most := max_chunk_length(shape[dim], elements), 1):
            parts = (
                _product(
                    left if dim == -1 else left.narrow(dim, *chunk_range),
                    right if dim == -2 else right.narrow(dim, *chunk_range),
                    None if addend is None else addend.narrow(dim, *chunk_range),
                    beta,
                    alpha,
                )
                for chunk_range in chunk_ranges(shape[dim], most)
            )
            return filled(left.new_empty(shape), dim, parts)
    if left.shape[-1] <= MAX_INNER:
        return _multiply(left, right, addend, beta, alpha)
    total = None if addend is None else widened(addend)
    for start, length in chunk_ranges(left.shape[-1], MAX_INNER):
        terms = widened(left.narrow(-1, start, length)), widened(right.narrow(-2, start, length))
        total = _multiply(*terms, total, 1 if start else beta, alpha)
    assert total is not None
    return total.to(left.dtype)


def _multiply(left: Tensor, right: Tensor, addend: Tensor | None, beta: complex, alpha: complex) -> Tensor:
    left, right = packed(left), packed(right)
    if addend is None:
        return torch.mm(left, right) if left.dim() == 2 else torch.bmm(left, right)
    return (torch.addmm if left.dim() == 2 else torch.baddbmm)(packed(addend), left, right, beta=beta, alpha=alpha)


def product_without_addend(call: Call) -> Any:
    """With beta=0 the addend only lends its shape, so zeros can stand in for it."""
    if call["beta"] != 0:
        return NotImplemented
    if call.op.arguments["self"].written:
        call["self"].zero_()
        return call.run()
    return call.replace(self=torch.zeros_like(call["self"])).run()


def linear_as_product(call: Call) -> Any:
    features, weight, bias = call["input"], call["weight"], call["bias"]
    if weight.dim() != 2 or features.shape[-1:] != weight.shape[1:]:
        return NotImplemented
    rows, shape = features.reshape(-1, weight.shape[1]), (*features.shape[:-1], weight.shape[0])
    if bias is not None and bias.dim() <= 1:
        return torch.addmm(bias, rows, weight.T).view(shape)
    result = torch.mm(rows, weight.T).view(shape)
    return result if bias is None else result + bias
