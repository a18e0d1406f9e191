"""Starts what DISPATCHGUARD and DISPATCHGUARD_SIMULATE ask for. Torch calls `start` near the end of its import."""

import gc
import os
import sys

_started = False


def start(*_: object) -> None:
    global _started
    if _started or not (os.environ.get("DISPATCHGUARD") or os.environ.get("DISPATCHGUARD_SIMULATE")):
        return
    from dispatchguard import settings
    from dispatchguard.errors import GuardError

    try:
        guards, simulates = settings.level() != "off", _is_on("DISPATCHGUARD_SIMULATE")
        if not (guards or simulates):
            return
        _started = True
        # Within `import torch`, or ahead of it, no tensor can be on the device yet.
        is_early = "torch" not in sys.modules or getattr(sys.modules["torch"].__spec__, "_initializing", False)
        import torch  # noqa: F401 - first, or torch would call back into modules that are half imported

        _start(guards, simulates, is_early)
    except GuardError as error:
        # Torch would bury any other exception under advice on switching its extensions off.
        raise SystemExit(f"dispatchguard: {error}") from None


def _is_on(variable: str) -> bool:
    from dispatchguard.errors import GuardError
    from dispatchguard.settings import parse_level

    try:
        return parse_level(os.environ.get(variable, "")) != "off"
    except GuardError:  # it describes a Mac, or the simulator will say what is wrong with it
        return True


def _start(guards: bool, simulates: bool, device_is_unused: bool) -> None:
    # Nothing made here is garbage, and one full collection over torch's heap would double the time that this takes.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        if simulates:
            from dispatchguard.simulator import install_if_needed

            install_if_needed()
        if guards:
            from dispatchguard.guards import guard, process
            from dispatchguard.report import at_exit

            process.set(new := guard(), device_is_unused)
            at_exit.summarise(new.report)
    finally:
        if was_collecting:
            gc.enable()
