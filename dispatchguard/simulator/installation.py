"""Turns the simulator on, once and for good: torch cannot give a backend back."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from dispatchguard._torch import simulator as private
from dispatchguard.backend import BACKENDS, Backend
from dispatchguard.simulator import autocast, frontend, kernels, ledger, op_list

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # a library's kernels go when it is collected


def is_installed() -> bool:
    """Whether `mps` is the simulated device in this process."""
    return bool(_libraries)


def install() -> None:
    """Make `mps` a working, simulated device for the rest of the process. Further calls do nothing."""
    with _lock:
        if is_installed():
            return
        if private.has_real_mps():
            raise RuntimeError("This process already has an mps device, so the simulator cannot take that name.")
        if owner := private.custom_backend_name():
            raise RuntimeError(f"The MPS simulator needs torch's one slot for a custom device, but {owner!r} has it.")
        ops = op_list.ops_with_mps_kernels()
        private.claim_custom_backend()
        aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        kernels.register(aten, everything, ops)
        autocast.register(aten, everything)
        frontend.patch()
        if not _autograd_has_device_thread():
            private.wrap_backward(_on_calling_thread)
        BACKENDS["mps"] = Backend("mps", "mps", kernels.KEY)
        _libraries.extend((aten, everything))


def _autograd_has_device_thread() -> bool:
    """Autograd counts devices at the first backward pass of the process, and never again."""

    def backward() -> None:
        torch.empty((), dtype=torch.float32, device="mps", requires_grad=True).view(()).backward()

    # A new thread is free of the caller's modes and autograd settings.
    with ThreadPoolExecutor(1) as pool:
        failure = pool.submit(backward).exception()
    ledger.reset_counters()
    return failure is None


def _on_calling_thread(wrapped: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch.autograd.set_multithreading_enabled(False):
        return wrapped(*args, **kwargs)
