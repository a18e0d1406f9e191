"""What has reached the device, and the faults that a test has planted in it."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

import torch

_FAULTS = ("abort", "raise", "complain", "wrong", "tail")
_CONDITIONS: dict[str, Callable[[torch.Tensor], bool]] = {
    "": lambda tensor: True,
    "strided": lambda tensor: not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg(),
    "offset": lambda tensor: tensor.storage_offset() != 0,
    "rank5": lambda tensor: tensor.dim() > 4,
}

# The job inside a convolution goes by the name that users know.
PUBLIC_NAMES = {
    **dict.fromkeys(("_mps_convolution", "_mps_convolution_transpose"), "convolution"),
    **dict.fromkeys(("mps_convolution_backward", "mps_convolution_transpose_backward"), "convolution_backward"),
}

_lock = threading.RLock()  # re-entrant, since a signal handler can run an op in the middle of a count
_jobs: Counter[str] = Counter()
_bytes: Counter[str] = Counter()
_live: dict[weakref.ref[object], int] = {}
_faults: dict[tuple[str, torch.dtype], tuple[str, str]] = {}


def jobs(op: str = "") -> int:
    """Returns how many computations the simulated device has run. Copies and views do not count.

    Args:
        op: count only this op, such as ``"add"`` or ``"add_"``. Default: all.

    Example::

        >>> simulator.install()
        >>> before = simulator.jobs("cumsum")
        >>> sums = torch.ones(3, device="mps").cumsum(0)
        >>> simulator.jobs("cumsum") - before
        1
    """
    with _lock:
        return _jobs[PUBLIC_NAMES.get(op, op)] if op else _jobs.total()


def copied_bytes() -> int:
    """Returns how many bytes have been copied between the CPU and the simulated device.

    Example::

        >>> simulator.install()
        >>> before = simulator.copied_bytes()
        >>> x = torch.ones(100).to("mps")
        >>> simulator.copied_bytes() - before
        400
    """
    return _bytes["copied"]


def allocated_bytes() -> int:
    """Returns how many bytes have been allocated on the simulated device, whether freed since or not.

    Example::

        >>> simulator.install()
        >>> before = simulator.allocated_bytes()
        >>> x = torch.empty(128, device="mps")
        >>> simulator.allocated_bytes() - before
        512
    """
    return _bytes["allocated"]


def live_bytes() -> int:
    return sum(_live.copy().values())


def break_op(op: str, dtype: torch.dtype, how: str) -> None:
    """Plants a fault in every form of an op on the simulated device, or takes it out again.

    Args:
        op: the bare name of an ATen op, such as ``"cumsum"``.
        dtype: the fault strikes calls with an operand of this dtype.
        how: ``"abort"``, ``"raise"`` one of Metal's refusals, ``"complain"`` in other words, return ``"wrong"`` zeros,
            or lose the ``"tail"`` of the result. Add ``" if strided"``, ``" if offset"`` or ``" if rank5"`` to break
            it for such operands only. ``""`` mends the op.

    Raises:
        ValueError: if ``op`` or ``how`` is not known.

    Example::

        >>> simulator.install()
        >>> simulator.break_op("cumsum", torch.float32, "wrong")
        >>> torch.ones(3, device="mps").cumsum(0).tolist()
        [0.0, 0.0, 0.0]
        >>> with dispatchguard.guard():
        ...     torch.ones(3, device="mps").cumsum(0).tolist()
        [1.0, 2.0, 3.0]
        >>> simulator.break_op("cumsum", torch.float32, "")
    """
    fault, _, condition = how.partition(" if ")
    if how and (fault not in _FAULTS or condition not in _CONDITIONS):
        raise ValueError(f"how must be '' or one of {_FAULTS}, with ' if strided|offset|rank5' or not; got {how!r}")
    if not hasattr(torch.ops.aten, op):
        raise ValueError(f"op must be the bare name of an aten op, such as 'cumsum', not {op!r}")
    for name in (PUBLIC_NAMES.get(op, op), f"{op}_"):
        if how:
            _faults[name, dtype] = fault, condition
        else:
            _faults.pop((name, dtype), None)


def planted_fault(op: str, loans: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> str | None:
    if not _faults:
        return None
    for _, tensor in loans:
        fault, condition = _faults.get((op, tensor.dtype), ("", ""))
        if fault and _CONDITIONS[condition](tensor):
            return fault
    return None


def count_job(op: str) -> None:
    with _lock:
        _jobs[op] += 1


def count_bytes(what: str, nbytes: int) -> None:
    with _lock:
        _bytes[what] += nbytes


def count_allocation(owner: object, nbytes: int) -> None:
    count_bytes("allocated", nbytes)
    _live[weakref.ref(owner, _live.pop)] = nbytes  # no Python runs at the end: a Ctrl-C that landed there would be lost
