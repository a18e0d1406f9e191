"""Sorts an op's calls into kinds that take the same path through a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.call import Call
from dispatchguard.policy.screen import Screen
from dispatchguard.verification.evidence import MODES

_FLAG_TYPES = ("bool", "str", "ScalarType", "MemoryFormat", "Device")
_FLAG_NAMES = MODES | {"dim", "groups"}  # other numbers are data
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_MOST_REMEMBERED = 1024


def _kind(value: Any) -> Any:
    if not isinstance(value, Tensor):
        # A set, so that a list of a thousand parameters has few signatures.
        return frozenset(map(_kind, value)) if type(value) is list else type(value)
    order = None
    if not value.is_contiguous():  # which dimension runs fastest, and whether any is expanded
        strides = value.stride()
        order = strides.index(1) if 1 in strides else -1, 0 in strides
    return value.dtype, value.is_cpu, value.dim(), value.numel().bit_length(), order, not value.storage_offset()


def signature_of(op: Operator) -> Callable[[Call], Hashable]:
    """The function gives dtypes, ranks, layouts, size classes and flags; None for tensors that have no strides."""
    tensors = [argument.name for argument in op.tensor_arguments]
    flags = [
        name
        for name, argument in op.arguments.items()
        if name not in tensors and (name in _FLAG_NAMES or any(word in argument.type for word in _FLAG_TYPES))
    ]

    def signature(call: Call) -> Hashable:
        try:
            return (*[_kind(call[name]) for name in tensors], *_exactly([call[name] for name in flags]))
        except RuntimeError:
            return None

    return signature


def _exactly(values: Any) -> tuple[Any, ...]:
    key = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key.append((value.dtype, value.is_cpu, value.shape, value.stride(), value.storage_offset()))
        else:
            key.append(_exactly(value) if kind is list else value)
    return tuple(key)


def remembering(screen: Screen) -> Screen:
    """A screen reads metadata only, so a call just like one that it has cleared needs no second look.

    That saves about as much as the look-up costs, which is what keeps a warm `verify` cheap.
    """
    cleared: set[Hashable] = set()

    def remembering_screen(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            key = (_exactly(args), *kwargs, _exactly(kwargs.values())) if kwargs else _exactly(args)
            if key in cleared:
                return True
        except (RuntimeError, TypeError):  # a tensor without strides, or an argument without a hash
            return screen(args, kwargs)
        if not screen(args, kwargs):
            return False
        if len(cleared) >= _MOST_REMEMBERED:
            cleared.clear()
        cleared.add(key)
        return True

    return remembering_screen
