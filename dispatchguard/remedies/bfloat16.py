"""Converts to and from bfloat16 with integer ops, on a device that cannot read it.

A bfloat16 is the upper half of a float32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.call import Call

_QUIET_NAN = 0x7FC0


def convert_by_bits(call: Call) -> Any:
    """Serves a converting `_to_copy` or `copy_`."""
    if call.op.packet == "aten.copy_":
        target, source = call["self"], call["src"]
        dtype = target.dtype
    elif call.op.packet == "aten._to_copy":
        target, source = None, call["self"]
        dtype = call["dtype"] or source.dtype
    else:
        return NotImplemented
    if (source.dtype == torch.bfloat16) == (dtype == torch.bfloat16) or source.is_neg():
        return NotImplemented
    converted = _narrow(source.float()) if dtype == torch.bfloat16 else _widen(source).to(dtype)
    if target is not None:
        return target.copy_(converted)
    if (memory_format := call["memory_format"]) in (None, torch.preserve_format):
        return converted
    return converted.contiguous(memory_format=memory_format)


def _widen(tensor: Tensor) -> Tensor:
    return (tensor.view(torch.int16).to(torch.int32) << 16).view(torch.float32)


def _narrow(tensor: Tensor) -> Tensor:
    bits = tensor.resolve_neg().view(torch.int32)
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return to_nearest_even.masked_fill(tensor != tensor, _QUIET_NAN).to(torch.int16).view(torch.bfloat16)
