"""Why one call made a NaN or an infinity out of operands that had none. The CPU is asked, in wider dtypes too."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, Flag, auto
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.cpu.fallback import cpu_kernel
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.raw_bytes import unexpanded
from dispatchguard.verification.comparison import cpu_outputs
from dispatchguard.verification.cross_check import own
from dispatchguard.verification.tolerances import at_least, is_inexact, widened

_AT_ONCE = 1 << 24  # elements that are brought to the host


class Oddity(Flag):
    """What a tensor holds besides finite numbers. The worse has the higher value."""

    NONE = 0
    MINUS_INFINITY = auto()
    INFINITY = auto()
    NAN = auto()

    def __str__(self) -> str:
        return "NaN" if Oddity.NAN in self else "infinity" if Oddity.INFINITY in self else "minus infinity"


class Kind(Enum):
    MEANT = "the program wrote it out, as for a mask"
    GIVEN = "it was in an operand that no op on the device had written"
    OVERFLOW = "the CPU gives it too, but not in a wider dtype"
    UNDERFLOW = "a small constant that was to prevent it is zero in the dtype"
    ARITHMETIC = "the CPU gives it in every dtype"
    UNEXPLAINED = "the CPU does not give it, or cannot be asked"


class Cause(NamedTuple):
    """Why a call made a NaN or an infinity."""

    kind: Kind
    dtype: torch.dtype | None = None  # the narrowest of the call
    enough: torch.dtype | None = None  # one in which the result is finite


def oddities_in(value: Any) -> Oddity:
    """Of a tensor or a number. The host reads it, since the device's own ops are what is in doubt."""
    if isinstance(value, float | complex):
        value = torch.tensor(value, dtype=torch.complex128, device="cpu")
    if isinstance(value, Tensor) and value.is_sparse:
        value = value.detach().cpu().coalesce().values()
    if not can_be_odd(value):
        return Oddity.NONE
    value = unexpanded(value)
    if value.numel() > _AT_ONCE:
        return oddities_among(value.chunk(2, next(dim for dim, size in enumerate(value.shape) if size > 1)))
    host = value if value.is_cpu else HostTransfer(value.device).download(value)
    if host.is_complex() or host.element_size() == 1:
        host = widened(host.resolve_conj().resolve_neg())
        host = torch.view_as_real(host) if host.is_complex() else host
    low, high = map(float, host.aminmax())
    if low != low:
        return Oddity.NAN
    return Oddity((low == -torch.inf) * Oddity.MINUS_INFINITY.value | (high == torch.inf) * Oddity.INFINITY.value)


def oddities_among(values: Iterable[Any]) -> Oddity:
    return reduce(or_, map(oddities_in, values), Oddity.NONE)


def can_be_odd(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested or value.is_meta:
        return False
    return is_inexact(value.dtype) and value.numel() > 0


def cause_of(call: Call, transfer: HostTransfer, position: int, made: Oddity, dtype: torch.dtype) -> Cause:
    """`call` has the operands as they were, and its output at `position`, of this dtype, has what was `made`."""
    dtypes = (tensor.dtype for tensor in call.operands if is_inexact(tensor.dtype) and tensor.dim())
    narrowest = min([dtype, *dtypes], key=lambda each: torch.finfo(each).max)
    host = own(call, partial(transfer.to_host, call)) if cpu_kernel(call.op) else None
    if host is None:
        return Cause(Kind.UNEXPLAINED, narrowest)

    def is_odd_in(wide: torch.dtype | None) -> bool | None:
        """None where the CPU refuses. It may have infinity where the device has NaN, or the reverse."""
        wider = partial(at_least, wide, host) if wide else lambda: host
        # The reference for a product in half precision is computed in float32.
        found = own(
            call, lambda: oddities_in(cpu_outputs(wider())[position].to(torch.promote_types(wide or dtype, dtype)))
        )
        return None if found is None else bool(found & (made | Oddity.INFINITY | Oddity.NAN))

    if (is_confirmed := is_odd_in(None)) is False:
        return Cause(Kind.UNEXPLAINED, narrowest)
    for wide in (torch.float32, torch.float64):
        if torch.finfo(wide).max > 2 * torch.finfo(narrowest).max:  # bfloat16 reaches as far as float32
            if (is_odd := is_odd_in(wide)) is False:
                return Cause(Kind.OVERFLOW, narrowest, wide)
            is_confirmed = is_confirmed or is_odd
    return Cause(Kind.ARITHMETIC if is_confirmed else Kind.UNEXPLAINED, narrowest)
