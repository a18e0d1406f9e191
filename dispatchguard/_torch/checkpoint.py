"""Has torch.utils.checkpoint restore the device's random state."""

from __future__ import annotations

import sys
from contextlib import nullcontext

from dispatchguard._torch import patching


class _Initialized:
    """True, except as a checkpoint's forward pass ends, when torch raises if the answer has changed meanwhile.

    It has, if the program's first guard was entered in that pass.
    """

    def __bool__(self) -> bool:
        asker = sys._getframe(1)
        return not (asker.f_globals.get("__name__") == "torch.utils.checkpoint" and "new_frame" in asker.f_locals)


def restore_random_state() -> None:
    patching.supply("torch.mps:_initialized", _Initialized())
    patching.supply("torch.mps:device", lambda index: nullcontext())  # there is one GPU
