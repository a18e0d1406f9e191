"""The device's random streams."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import memory

_SALT = 0x6D70_7321  # one seed gives other numbers on a GPU than on the CPU
_lock = threading.RLock()


class DeviceGenerator(torch.Generator):
    """A CPU generator that reports `mps`. Torch has no way to define a device's generator in Python."""

    def __init__(self) -> None:
        private.keep_identity(self)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return memory.device()

    def manual_seed(self, seed: int) -> DeviceGenerator:
        super().manual_seed(seed ^ _SALT)
        return self

    def initial_seed(self) -> int:
        return super().initial_seed() ^ _SALT

    def seed(self) -> int:
        return super().seed() ^ _SALT

    def clone_state(self) -> DeviceGenerator:
        return _restore(self.get_state())

    def __reduce__(self) -> tuple[object, ...]:  # type: ignore[override]
        return _restore, (self.get_state(),)


def _restore(state: torch.Tensor) -> DeviceGenerator:
    generator = DeviceGenerator()
    generator.set_state(state)
    return generator


def new_generator() -> DeviceGenerator:
    return DeviceGenerator().manual_seed(torch.Generator().initial_seed())


DEFAULT = new_generator()


def checked(generator: torch.Generator | None) -> torch.Generator:
    if generator is None:
        return DEFAULT
    if not isinstance(generator, DeviceGenerator):
        raise RuntimeError(f"Expected a 'mps' device type for generator but found '{generator.device.type}'")
    return generator


@contextlib.contextmanager
def as_cpu_default(stream: torch.Generator = DEFAULT) -> Iterator[None]:
    """Lend a stream, by default the device's, to a CPU kernel that takes no generator."""
    with _lock:
        cpu_state = torch.get_rng_state()
        torch.set_rng_state(stream.get_state())
        try:
            yield
        finally:
            stream.set_state(torch.get_rng_state())
            torch.set_rng_state(cpu_state)
