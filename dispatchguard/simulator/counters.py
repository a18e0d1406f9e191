"""What has reached the device, and the faults that a test has planted in it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable

import torch

_FAULTS = ("abort", "raise", "wrong")

_lock = threading.RLock()  # re-entrant, since the collector can free a buffer in the middle of a count
_jobs: Counter[str] = Counter()
_bytes: Counter[str] = Counter()
_faults: dict[tuple[str, torch.dtype], str] = {}


def jobs(op: str = "") -> int:
    """Compute jobs run so far, of one op (such as "add" or "add_") or of all. Copies and views are not jobs."""
    with _lock:
        return _jobs[op] if op else _jobs.total()


def copied_bytes() -> int:
    """Bytes copied between host and device so far."""
    return _bytes["copied"]


def allocated_bytes() -> int:
    """Bytes allocated on the device so far, freed or not."""
    return _bytes["allocated"]


def live_bytes() -> int:
    return _bytes["allocated"] - _bytes["freed"]


def break_op(op: str, dtype: torch.dtype, how: str) -> None:
    """Make every form of `op` "abort", "raise" or return "wrong" zeros when an operand has `dtype`; "" mends it."""
    if how and how not in _FAULTS:
        raise ValueError(f"how must be one of {_FAULTS} or '', not {how!r}")
    if not hasattr(torch.ops.aten, op):
        raise ValueError(f"op must be the bare name of an aten op, such as 'cumsum', not {op!r}")
    for name in (op, f"{op}_"):
        if how:
            _faults[name, dtype] = how
        else:
            _faults.pop((name, dtype), None)


def planted_fault(op: str, operands: Iterable[torch.Tensor]) -> str | None:
    if not _faults:
        return None
    return next(filter(None, (_faults.get((op, tensor.dtype)) for tensor in operands)), None)


def count_job(op: str) -> None:
    with _lock:
        _jobs[op] += 1


def count_bytes(what: str, nbytes: int) -> None:
    with _lock:
        _bytes[what] += nbytes
