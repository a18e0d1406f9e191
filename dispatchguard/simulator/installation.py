"""Turns the simulator on, once and for good: torch cannot give a backend back."""

from __future__ import annotations

import threading

import torch

from dispatchguard import backend
from dispatchguard._torch import simulator as private
from dispatchguard.simulator import autocast, kernels, op_list, python_api, workarounds

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # a library's kernels go when it is collected


def is_installed() -> bool:
    """Whether `mps` is the simulated device in this process."""
    return bool(_libraries)


def install_if_needed() -> bool:
    """Make sure that there is an `mps` device, real if possible. Returns whether it is the simulated one."""
    if not torch.backends.mps.is_available():
        install()
    return is_installed()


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
        private.claim_custom_backend(on_query=workarounds.set_aside_pending_error)
        aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        kernels.register(aten, everything, ops)
        autocast.register(aten, everything)
        python_api.patch()
        workarounds.patch()
        _libraries.extend((aten, everything))
        backend.replace(backend.Backend("mps", kernels.KEY))
