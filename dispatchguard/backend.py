"""Which dispatcher backend serves the device that a user names."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Backend(NamedTuple):
    name: str  # the device type, as users write it
    dispatch_key: str
    torch: str | None = None  # the release that it behaves as, if not the installed one


# Those that the simulator may replace. For any other device, torch is asked.
BACKENDS = {"mps": Backend("mps", "MPS")}
_listeners: list[Callable[[], object]] = []


def on_change(listener: Callable[[], object]) -> None:
    _listeners.append(listener)


def replace(backend: Backend) -> None:
    """Puts another backend behind a device name. A guard that was waiting for that device then starts."""
    BACKENDS[backend.name] = backend
    for listener in _listeners:
        listener()
