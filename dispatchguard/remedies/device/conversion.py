"""Converts to and from dtypes that the device cannot compute in, by their bits, and exactly as the CPU does."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import modes_lifted
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.device.recipes import FLOATS
from dispatchguard.remedies.device.slicing import paired_chunks
from dispatchguard.remedies.raw_bytes import INTEGERS

FLOAT8 = frozenset(dtype for name, dtype in vars(torch).items() if name.startswith("float8_"))
# The most elements in a temporary tensor: 64 MB of indices or of float32.
WORKSPACE = 1 << 24
_QUIET_NAN = 0x7FC0


def convert_by_bits(call: Call) -> Any:
    """Serves a converting `_to_copy` or `copy_` within the device."""
    source = call["src" if "src" in call.op.arguments else "self"]
    target = call["self"] if call.op.packet == "aten.copy_" else None
    if not isinstance(source, Tensor) or any(tensor.is_neg() or tensor.is_conj() for tensor in call.operands):
        return NotImplemented
    dtype = call.get("dtype") or call["self"].dtype
    device = call.device or call["self"].device
    if dtype == source.dtype or device.type != source.device.type or device.index not in (None, source.device.index):
        return NotImplemented
    memory_format = call.get("memory_format") or torch.preserve_format

    if (source.dtype in FLOAT8 and dtype.itemsize in INTEGERS) or (dtype in FLOAT8 and source.dtype in FLOATS):
        if target is None:
            return converted(source, dtype, memory_format)
        _look_up(_bits(target), dtype, source)
        return target
    if torch.bfloat16 not in (source.dtype, dtype) or FLOAT8 & {source.dtype, dtype} or dtype.is_complex:
        return NotImplemented
    result = _to_bfloat16(source.float()) if dtype == torch.bfloat16 else _from_bfloat16(source).to(dtype)
    if target is not None:
        return target.copy_(result)
    return result if memory_format == torch.preserve_format else result.contiguous(memory_format=memory_format)


def converted(source: Tensor, dtype: torch.dtype, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    """Converts from float8, or to it from one of FLOATS."""
    bits = torch.empty_like(_bits(source), dtype=INTEGERS[dtype.itemsize], memory_format=memory_format)
    _look_up(bits, dtype, source)
    return bits.view(dtype)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGERS[tensor.element_size()])


def _look_up(target: Tensor, dtype: torch.dtype, source: Tensor) -> None:
    """Fills the integers of `target` with the bits that `source` has in `dtype`."""
    bits = _bits(source).expand_as(target)
    if target.numel() == 0:
        return
    make = _table if type(bits) is Tensor else _table.__wrapped__  # a tracer's tensor must not be kept
    table = make(source.dtype, dtype, source.device)
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    for results, values in paired_chunks(target.permute(order), bits.permute(order), WORKSPACE):
        places = values.to(torch.int32, memory_format=torch.contiguous_format)
        if source.dtype == torch.float32:  # the lower half matters to rounding only by being zero or not
            places = (places >> 16) | ((places & 0xFFFF) != 0).int()
        if source.dtype not in FLOAT8:
            places = places + (1 << 15)
        results.copy_(table.index_select(0, places.reshape(-1)).view(results.shape))


@cache
def _table(source: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The CPU's answer for every byte, or for every upper 16 bits, in the order of their integers."""
    with modes_lifted():
        patterns = torch.arange(*((0, 1 << 8) if source in FLOAT8 else (-1 << 15, 1 << 15)), device="cpu")
        values = (patterns << 16 if source == torch.float32 else patterns).to(INTEGERS[source.itemsize]).view(source)
        answers = _bits(values.to(dtype)).tolist()
    return torch.tensor(answers, dtype=INTEGERS[dtype.itemsize], device=device)


def _from_bfloat16(tensor: Tensor) -> Tensor:
    return (tensor.view(torch.int16).to(torch.int32) << 16).view(torch.float32)


def _to_bfloat16(tensor: Tensor) -> Tensor:
    bits = tensor.view(torch.int32)
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return to_nearest_even.masked_fill(tensor != tensor, _QUIET_NAN).to(torch.int16).view(torch.bfloat16)
