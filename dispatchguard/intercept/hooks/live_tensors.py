"""Keeps tensors of a dtype that the device cannot compute in usable after their guard has gone.

Unguarded, even `.cpu()` on one may silently copy nothing.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from dispatchguard.intercept.engine import Engine, thread
from dispatchguard.policy.decide import gap_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import Policy
from dispatchguard.report.recorder import Recorder

# A program that makes such a tensor now and then should not pay for a thousand registrations each time.
_LINGER_SECONDS = 5.0


class Keeper(Engine):
    def __init__(self, policy: Policy, keep: Callable[[Policy, Tensor], None]) -> None:
        super().__init__(policy, Recorder(), keep)
        self.trusts = False
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._last_charge = time.monotonic()

    def take_charge(self, tensor: Tensor) -> None:
        if tensor.layout is torch.strided:
            self._storages.add(tensor.untyped_storage())
        self._last_charge = time.monotonic()

    def has_charges(self) -> bool:
        return bool(self._storages)

    def is_idle(self, earlier_removals: int) -> bool:
        """Waits twice as long each time, since hooks that are taken out are never freed."""
        return not self.has_charges() and time.monotonic() - self._last_charge > _LINGER_SECONDS * 2**earlier_removals

    def claims(self, call: Call) -> bool:
        """Every other call is torch's own affair, apart from those that a remedy issues."""
        return self.has_charges() and bool(thread.applying or gap_of(self.policy, call))
