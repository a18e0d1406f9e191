"""A pure-Python device that unchanged Mac code takes for `mps`. See docs/testing-on-linux.md."""

from __future__ import annotations

import os
import threading

import wrapt
from torch.backends.mps import is_available
from torch.library import Library

from dispatchguard import backend
from dispatchguard._torch import simulator as private
from dispatchguard.errors import GuardError
from dispatchguard.simulator import autocast, identity, kernels, python_api, releases, workarounds
from dispatchguard.simulator.counters import allocated_bytes, break_op, copied_bytes, jobs
from dispatchguard.simulator.limits import NotSimulated, SimulatedAbort
from dispatchguard.simulator.mac import INSTALLED_TORCH, VARIABLE, Mac, describe_mac

__all__ = [
    "NotSimulated",
    "SimulatedAbort",
    "allocated_bytes",
    "break_op",
    "copied_bytes",
    "export",
    "install",
    "install_if_needed",
    "is_installed",
    "jobs",
]

_lock = threading.Lock()
_mac: Mac | None = None
_libraries: list[Library] = []  # a library's kernels go when it is collected


def is_installed() -> bool:
    """Returns whether ``mps`` is the simulated device in this process.

    Example::

        >>> simulator.install()
        >>> simulator.is_installed()
        True
    """
    return _mac is not None


def simulated_mac() -> Mac | None:
    return _mac


def export() -> None:
    """Has child processes simulate the same Mac, by setting ``DISPATCHGUARD_SIMULATE``.

    It does nothing unless the simulator is installed.

    Example::

        >>> import os
        >>> simulator.install()
        >>> simulator.export()
        >>> os.environ["DISPATCHGUARD_SIMULATE"]
        '...torch=2...,macos=...,chip=...'
    """
    if _mac is not None:
        os.environ[VARIABLE] = str(_mac)


def install_if_needed(
    worst_case: bool | None = None, *, torch: str | None = None, macos: str | None = None, chip: str | None = None
) -> bool:
    """Makes sure that there is an ``mps`` device: the real one if there is one, else the simulator.

    It takes the arguments of :func:`install`, which have no effect on a real device.

    Returns:
        Whether the device is the simulated one.

    Example::

        >>> is_simulated = simulator.install_if_needed()
        >>> torch.backends.mps.is_available()
        True
    """
    if is_installed() or not is_available():
        install(worst_case, torch=torch, macos=macos, chip=chip)
    return is_installed()


def install(
    worst_case: bool | None = None, *, torch: str | None = None, macos: str | None = None, chip: str | None = None
) -> None:
    """Makes ``mps`` a simulated device, which computes on the CPU and refuses what a Mac refuses.

    It lasts as long as the process, since torch cannot give a backend back. An option that is left out comes from
    ``DISPATCHGUARD_SIMULATE``. A further call for the same Mac does nothing.

    Args:
        worst_case: raise :class:`SimulatedAbort` wherever Metal might abort, on any release.
        torch: the release of torch to behave as, such as ``"2.12"``. Default: the installed one.
        macos: the version of macOS. Default: ``"15.6"``, or ``"15.0"`` with ``worst_case``.
        chip: such as ``"M3 Max"``. Default: ``"M2"``.

    Raises:
        GuardError: if the process has a real ``mps`` device or another custom one, or simulates another Mac.

    Example::

        >>> simulator.install()
        >>> (torch.ones(2, device="mps") + 1).tolist()
        [2.0, 2.0]
    """
    global _mac
    options = {"worst_case": worst_case, "torch": torch, "macos": macos, "chip": chip}
    options = {name: value for name, value in options.items() if value is not None}
    with _lock:
        mac = describe_mac(options, _mac)
        if _mac is not None:
            if mac != _mac:
                raise GuardError(f"The simulator is already installed as {_mac}, so it cannot become {mac}.")
            return
        if private.has_real_mps():
            raise GuardError("This process already has an mps device, so the simulator cannot take that name.")
        if owner := private.custom_backend_name():
            raise GuardError(f"The MPS simulator needs torch's one slot for a custom device, but {owner!r} has it.")
        release = releases.nearest(mac.torch)
        private.claim_custom_backend(on_query=workarounds.set_aside_pending_error)
        aten, everything, vision = map(private.lasting_library, ("aten", "_", "torchvision"))
        _libraries.extend((aten, everything, vision))
        kernels.register(aten, everything, mac, release)
        autocast.register(aten, everything)
        python_api.patch(mac)
        identity.patch(mac)
        _mac = mac
        wrapt.register_post_import_hook(lambda _: kernels.register_torchvision(vision, mac, release), "torchvision")
        other_release = None if mac.torch == INSTALLED_TORCH else "{}.{}.0".format(*mac.torch)
        backend.replace(backend.Backend("mps", kernels.KEY, other_release))
