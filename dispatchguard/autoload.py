"""Starts the guard when DISPATCHGUARD asks for it. Torch calls `start` near the end of every `import torch`."""

import os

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
        import torch  # noqa: F401 - first, or torch would call back into modules that are half imported

        from dispatchguard.guards import enable

        enable()
    except GuardError as error:
        # Torch would bury any other exception under advice on switching its extensions off.
        raise SystemExit(f"dispatchguard: {error}") from None
