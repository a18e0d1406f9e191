"""Tells when a program has settled, and which trusted ops it uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard.intercept.op_cache import key_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.signatures import PLACES

# A program has settled after so many calls of trusted ops in which no hook has met a new kind of call.
QUIET_CALLS = 1000
_CALLS_OF_EACH = 4  # more than the checks of one kind can take
_MAX_KINDS = 1 << 14


def _kind_of(call: Call) -> Hashable:
    """Coarser than a signature, so that a growing cache soon stops making new ones."""
    with NoTorchFunction():
        return call.op, key_of(call, PLACES), frozenset(_kind_of_tensor(tensor) for _, tensor in call.tensors)


def _kind_of_tensor(tensor: Tensor) -> Hashable:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.dtype, tensor.layout
    # Steps of 16 times, and of 2 times from where 32-bit offsets fail.
    size = bits if (bits := tensor.nbytes.bit_length()) > 28 else -(-bits // 4) * 4
    return tensor.dtype, tensor.ndim, size, tensor.is_contiguous(), not tensor.storage_offset()


class Quiet:
    """Counts the calls of trusted ops since the last new kind of call.

    It goes by this process's calls alone, never by what has been checked. Else a run with a warm cache would take a
    hook off sooner than the first run did, and could meet unguarded what that one had met guarded.
    """

    def __init__(self) -> None:
        self._kinds: set[Hashable] = set()
        self._calls: Counter[str] = Counter()
        self._total = 0

    def is_new(self, call: Call) -> bool:
        if (kind := _kind_of(call)) in self._kinds:
            return False
        if len(self._kinds) > _MAX_KINDS:
            self._kinds.clear()
        self._kinds.add(kind)
        return True

    def restart(self) -> None:
        self._calls, self._total = Counter(), 0

    def count(self, name: str) -> bool:
        """Returns whether it is time to look for hooks that can go."""
        self._calls[name] = calls = self._calls[name] + 1
        self._total = total = self._total + 1
        return total % QUIET_CALLS == 0 or (total > QUIET_CALLS and calls == _CALLS_OF_EACH)

    def names(self) -> list[str]:
        if self._total < QUIET_CALLS:
            return []
        return [name for name, calls in list(self._calls.items()) if calls >= _CALLS_OF_EACH]
