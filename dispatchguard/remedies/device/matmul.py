"""Matrix products in pieces, or from other products."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.rules.predicates import factors
from dispatchguard.remedies.device.layout import packed
from dispatchguard.remedies.device.recipes import CHUNK, DECOMPOSE, Limits, functional, require
from dispatchguard.remedies.device.slicing import chunk_ranges, in_slices, widened


@CHUNK.register(aten("mm addmm bmm baddbmm addbmm"))
def _product_in_chunks(call: Call, limits: Limits) -> Tensor:
    call = functional(call)
    left, right = factors(call)
    require(min(left.dim(), right.dim()) >= 2 and "out_dtype" not in call.op.arguments)
    require(left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2])
    require(len({tensor.dtype for tensor in call.operands}) == 1)
    if call.op.packet == "aten.addbmm":  # a sum over the batch is one longer inner dimension
        require(left.dim() == 3)
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
        weights = {name: call[name] for name in ("beta", "alpha")}
        call = Call(find_operator("aten.addmm"), (call["self"], left, right), weights)
    if left.shape[-1] <= limits.max_inner:
        return in_slices(call, limits)
    return in_slices(call, limits._replace(may_stay_whole=True), partial(_summed_over_inner, limits.max_inner))


def _summed_over_inner(longest: int, call: Call) -> Tensor:
    (left, right), names = factors(call), [argument.name for argument in call.op.tensor_arguments[-2:]]
    has_addend = "beta" in call.op.arguments
    total = widened(call["self"]) if has_addend else left.new_empty(0)
    for start, length in chunk_ranges(left.shape[-1], longest):
        terms = left.narrow(-1, start, length), right.narrow(-2, start, length)
        piece = call.replace(**{name: packed(widened(term)) for name, term in zip(names, terms, strict=True)})
        if has_addend:
            total = piece.replace(self=total, beta=1 if start else call["beta"]).run()
        else:
            total = total + piece.run() if start else piece.run()
    return total.to(left.dtype)


@DECOMPOSE.register(aten("addmm baddbmm addbmm"))
def _product_without_addend(call: Call, limits: Limits) -> Tensor:
    """With beta=0 the addend only lends its shape, so zeros can stand in for it."""
    require(call["beta"] == 0)
    return functional(call).replace(self=torch.zeros_like(call["self"])).run()


@DECOMPOSE.register(aten("linear"))
def _linear_as_product(call: Call, limits: Limits) -> Tensor:
    features, weight, bias = call["input"], call["weight"], call["bias"]
    require(weight.dim() == 2 and features.shape[-1:] == weight.shape[1:])
    rows, shape = features.reshape(-1, weight.shape[1]), (*features.shape[:-1], weight.shape[0])
    if bias is not None and bias.dim() <= 1:
        return torch.addmm(bias, rows, weight.T).view(shape)
    result = torch.mm(rows, weight.T).view(shape)
    return result if bias is None else result.add_(bias)
