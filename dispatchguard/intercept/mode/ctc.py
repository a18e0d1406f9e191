"""Keeps `ctc_loss` working under a dispatch mode.

Under any mode torch divides the loss by the target lengths where they are, so the usual CPU lengths stop working.
That happens above the mode, which therefore cannot mend it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from dispatchguard._torch.dispatch import NO_KEYS, never_compiled
from dispatchguard._torch.operators import IMPLICIT
from dispatchguard._torch.registration import Registration, kernel_for, overriding_quietly

_NAME = "aten::ctc_loss.Tensor"


@cache
def accept_cpu_lengths(is_guarded: Callable[[], object]) -> Registration:
    """Stays for good, and changes nothing while `is_guarded()` is false."""
    original: Any = kernel_for(_NAME, "CPU")

    @never_compiled
    def ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, *rest: Any) -> Any:
        if is_guarded():
            target_lengths = target_lengths.to(log_probs.device)
        return original(NO_KEYS, log_probs, targets, input_lengths, target_lengths, *rest)

    with overriding_quietly():
        return Registration(_NAME, IMPLICIT, ctc_loss)
