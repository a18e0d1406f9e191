"""Calls that come from a graph, where the results are known too, and how they fit a pack's list of kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.ops.call import Call, dtype_name, tensors_in
from dispatchguard.policy.ops.names import parse_dtype
from dispatchguard.policy.rules.schema import Kernels


class TracedCall(Call):
    __slots__ = ("result",)

    def __init__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        super().__init__(op, args, kwargs)
        self.result = result


def results_of(call: Call) -> list[Tensor]:
    """Empty for a call that is yet to run."""
    return list(tensors_in(call.result)) if isinstance(call, TracedCall) else []


def why_unsupported(kernels: Kernels, call: Call) -> str | None:
    """Why these kernels do not take the call."""
    named = [(f"Argument {argument.name}", tensor) for argument, tensor in call.tensors]
    results = [("The result", tensor) for tensor in results_of(call)]
    if kernels.dtypes:
        # An op picks its result's dtype itself, as a comparison does, unless it has nothing to go by.
        dtypes = [(what, tensor.dtype) for what, tensor in named or results] + [("The result", call.get("dtype"))]
        taken = {None, *map(parse_dtype, kernels.dtypes)}
        for what, dtype in dtypes:
            if dtype not in taken:
                return f"{what} is {dtype_name(dtype)}."
    for what, tensor in named + results:
        if kernels.max_rank is not None and tensor.dim() > kernels.max_rank:
            return f"{what} has {tensor.dim()} dimensions."
    return None
