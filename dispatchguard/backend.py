"""Which dispatcher backend serves the device that a user names."""

from __future__ import annotations

from typing import NamedTuple


class Backend(NamedTuple):
    name: str  # what users write: "mps"
    device_type: str  # what the tensors really are, which differs under the simulator
    dispatch_key: str

    @property
    def simulated(self) -> bool:
        return self.name != self.device_type


BACKENDS = {
    "mps": Backend("mps", "mps", "MPS"),
    "cuda": Backend("cuda", "cuda", "CUDA"),
}
