"""Starts the guard when DISPATCHGUARD asks for it. Torch calls `start` near the end of every `import torch`."""

import gc
import os
import sys

_started = False


def start(*_: object) -> None:
    global _started
    if _started or not os.environ.get("DISPATCHGUARD"):
        return
    from dispatchguard import settings
    from dispatchguard.errors import GuardError

    try:
        if settings.level() == "off":
            return
        _started = True
        # Within `import torch`, or ahead of it, no tensor can be on the device yet.
        is_early = "torch" not in sys.modules or getattr(sys.modules["torch"].__spec__, "_initializing", False)
        import torch  # noqa: F401 - first, or torch would call back into modules that are half imported

        _guard_process(is_early)
    except GuardError as error:
        # Torch would bury any other exception under advice on switching its extensions off.
        raise SystemExit(f"dispatchguard: {error}") from None


def _guard_process(device_is_unused: bool) -> None:
    # Nothing made here is garbage, and one full collection over torch's heap would double the time that this takes.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from dispatchguard.guards import guard, process
        from dispatchguard.report import at_exit

        new = guard()
        process.set(new, device_is_unused)
        at_exit.summarise(new.report)
    finally:
        if was_collecting:
            gc.enable()
