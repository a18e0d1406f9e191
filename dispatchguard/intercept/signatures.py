"""Sorts an op's calls into kinds that take the same path through a kernel. This runs for every op under `verify`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument, Operator

Signature = Callable[[tuple[Any, ...], dict[str, Any]], Hashable]

_FLAG_TYPES = ("bool", "str", "ScalarType", "MemoryFormat", "Device")
# Integers that choose a code path, where other numbers are data.
_FLAG_NAMES = frozenset({"dim", "reduction", "mode", "interpolation_mode", "padding_mode", "groups"})
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def _of_tensor(tensor: Tensor) -> Hashable:
    layout: Hashable = None
    if not tensor.is_contiguous():  # which dimension runs fastest, and whether any is expanded
        strides = tensor.stride()
        layout = strides.index(1) if 1 in strides else -1, 0 in strides
    return tensor.dtype, tensor.is_cpu, tensor.numel().bit_length(), layout, not tensor.storage_offset()


def _of_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _of_tensor(value)
    # A set, so that a list of a thousand parameters has few signatures.
    return frozenset(map(_of_data, value)) if type(value) is list else type(value)


def _is_flag(argument: Argument) -> bool:
    return argument.name in _FLAG_NAMES or any(word in argument.type for word in _FLAG_TYPES)


def signature_of(op: Operator) -> Signature:
    """The function gives dtypes, layouts, size classes and flags; None for tensors that have no strides."""
    tensors = op.tensor_arguments
    flags = [argument for argument in op.arguments.values() if argument not in tensors and _is_flag(argument)]
    tensor_positions, flag_positions = (
        tuple(a.position for a in group if not a.keyword_only) for group in (tensors, flags)
    )
    tensor_names, flag_names = (tuple(a.name for a in group if a.keyword_only) for group in (tensors, flags))

    def signature(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        count = len(args)
        key: list[Any] = []
        try:
            for position in tensor_positions:
                if position >= count:
                    break
                value = args[position]
                key.append(_of_tensor(value) if type(value) in _PLAIN else _of_data(value))
            for position in flag_positions:
                if position >= count:
                    break
                value = args[position]
                key.append(tuple(value) if type(value) is list else value)
            if kwargs:
                for name in tensor_names:
                    key.append(_of_data(kwargs.get(name)))
                for name in flag_names:
                    value = kwargs.get(name)
                    key.append(tuple(value) if type(value) is list else value)
        except RuntimeError:
            return None
        return tuple(key)

    return signature
