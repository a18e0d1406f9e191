"""Small trials of each guard on this machine's device, against the CPU."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dispatchguard.errors import OversizeError
from dispatchguard.guards import Guard, enable, guard, process
from dispatchguard.remedies.cpu.shared_memory import is_unified
from dispatchguard.report.recorder import log

_COMPUTATIONS: dict[str, Callable[[str], torch.Tensor]] = {
    "empty op": lambda device: ~torch.empty(0, dtype=torch.int32, device=device),
    "reduction of nothing": lambda device: torch.ones(0, 3, dtype=torch.bool, device=device).all(0),
    "op that may lack a kernel": lambda device: torch.channel_shuffle(torch.eye(4, device=device)[None], 2),
    "float64": lambda device: torch.tensor([1.0, 2.0], dtype=torch.float64, device=device) + 2**-40,
}


def _agrees_with_cpu(compute: Callable[[str], torch.Tensor], device: str) -> str:
    result = compute(device)
    return (
        "ok" if result.device.type == device and torch.equal(result.cpu(), compute("cpu")) else "FAILED: wrong result"
    )


def _refuses_oversize(device: str) -> str:
    try:
        torch.ones([1] * 17, device=device)
    except OversizeError:
        return "ok"
    return "FAILED: not refused"


@contextmanager
def _enabled(device: str, **options: object) -> Iterator[Guard]:
    previous = process.guard
    try:
        yield enable(device, **options)  # type: ignore[arg-type]
    finally:
        process.set(previous)


def _outcome(check: Callable[..., str], *args: object) -> str:
    try:
        return check(*args)
    except Exception as error:
        return f"FAILED: {error}"


def run_self_checks(device: str) -> Iterator[tuple[str, str]]:
    """The name and result of each. They use the device's own pack, whatever the environment says."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        for label, protect in (("guard()", guard), ("enable()", _enabled)):
            with protect(device, rules=(), ignore=(), strict=False, verify=False, float64="exact"):
                results = {name: _outcome(_agrees_with_cpu, compute, device) for name, compute in _COMPUTATIONS.items()}
                if device == "mps":
                    results["oversize"] = _outcome(_refuses_oversize, device)
            yield from ((f"{label}: {name}", result) for name, result in results.items())
    finally:
        log.setLevel(level)
    yield (
        "shared memory",
        "ok: CPU fallbacks use the device's buffers" if is_unified(device) else "absent: CPU fallbacks copy",
    )
