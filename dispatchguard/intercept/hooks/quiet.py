"""Tells when a program has settled, and which trusted ops it uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard._util import clear_if_full
from dispatchguard.intercept.op_cache import key_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.signatures import PLACES, SHAPE

# A program has settled after so many calls of trusted ops in which no hook has met a new kind of call.
QUIET_CALLS = 1000
_CALLS_OF_EACH = 4  # more than the checks of one kind can take
_MOST_CHANGES_OF_SHAPE = 16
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
        self._since_ask = QUIET_CALLS
        self._since_shape = self._changes_of_shape = 0

    def is_new(self, call: Call) -> bool:
        return self._remember(_kind_of(call))

    def ends_steady_shapes(self, call: Call) -> bool:
        """Whether a new shape follows a long run of known ones. In a program with ever new lengths, none does."""
        if self._changes_of_shape >= _MOST_CHANGES_OF_SHAPE or not self._remember(hash((call.op, key_of(call, SHAPE)))):
            return False
        ends, self._since_shape = self.has_settled and self._since_shape >= QUIET_CALLS // 2, 0
        self._changes_of_shape += ends
        return ends

    def _remember(self, kind: Hashable) -> bool:
        if kind in self._kinds:
            return False
        clear_if_full(self._kinds, _MAX_KINDS)
        self._kinds.add(kind)
        return True

    def restart(self) -> None:
        self._calls, self._total = Counter(), 0

    def count(self, name: str) -> bool:
        """Returns whether it is time to look for hooks that can go."""
        self._calls[name] = calls = self._calls[name] + 1
        self._total = total = self._total + 1
        self._since_ask += 1
        self._since_shape += 1
        # The early look starts to watch the code: in time to know the program's loop, and too late to slow its imports.
        is_due = total % QUIET_CALLS == 0 or total == max(QUIET_CALLS // 20, 1)
        return is_due or (total > QUIET_CALLS and calls == _CALLS_OF_EACH)

    def note_ask(self) -> None:
        self._since_ask = 0

    @property
    def has_settled(self) -> bool:
        return self._total >= QUIET_CALLS

    @property
    def is_asked(self) -> bool:
        """Whether a call may have asked for a dtype lately."""
        return self._since_ask < QUIET_CALLS

    def names(self) -> list[str]:
        if not self.has_settled:
            return []
        return [name for name, calls in list(self._calls.items()) if calls >= _CALLS_OF_EACH]
