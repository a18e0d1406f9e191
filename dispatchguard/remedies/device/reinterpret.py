"""Runs an op that only moves data on an integer view of that data, bit for bit."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import NUMBERS, Call
from dispatchguard.policy.ops.roles import SELECTORS, selects_itself
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.raw_bytes import INTEGERS, bit_pattern
from dispatchguard.remedies.substitution import run_with_substitutes


def reinterpret(call: Call, entry: Entry) -> Any:
    data = [tensor for argument, tensor in call.tensors if argument.name not in SELECTORS]
    if not data or call.get("accumulate") or call.get("reduce") or any(t.is_conj() or t.is_neg() for t in data):
        return NotImplemented
    dtype = data[0].dtype
    if dtype.itemsize not in INTEGERS or any(tensor.dtype != dtype for tensor in data) or selects_itself(call):
        return NotImplemented

    values = {}
    for name, argument in call.op.arguments.items():
        if type(call[name]) in NUMBERS and argument.type in ("number", "Tensor"):
            try:
                values[name] = bit_pattern(call[name], dtype)
            except (RuntimeError, TypeError):  # the value does not fit, and the op has the better error
                return NotImplemented

    integer: torch.dtype = INTEGERS[dtype.itemsize]

    def as_integers(argument: Argument, tensor: Tensor) -> Tensor:
        return tensor if argument.name in SELECTORS else tensor.view(integer)

    return run_with_substitutes(
        call.replace(**values),
        as_integers,
        lambda original, view: None,
        lambda position, result: result.view(dtype) if result.dtype == integer else result,
    )
