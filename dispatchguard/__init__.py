"""Make PyTorch code give the CPU's answer on Apple's MPS backend, or stop with a clear error.

:func:`enable` guards a whole program, and :func:`guard` one block. :func:`compare` finds where a model's results part
from the CPU's. :func:`audit` and :func:`rewrite` prepare an exported program for an ExecuTorch backend.

Example::

    >>> with dispatchguard.guard():
    ...     torch.ones(3, dtype=torch.float64, device="mps").sum().item()
    3.0
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dispatchguard import autoload

if TYPE_CHECKING:
    from dispatchguard.diagnosis.compare import compare
    from dispatchguard.errors import GuardError, OversizeError, RuleError, UnsupportedDtypeError
    from dispatchguard.graphs.export.audit import OperatorSupport, audit
    from dispatchguard.graphs.export.rewrite import rewrite
    from dispatchguard.guards import Guard, current, disable, enable, guard
    from dispatchguard.report import Event, Report

__all__ = [
    "Event",
    "Guard",
    "GuardError",
    "OperatorSupport",
    "OversizeError",
    "Report",
    "RuleError",
    "UnsupportedDtypeError",
    "audit",
    "compare",
    "current",
    "disable",
    "enable",
    "guard",
    "rewrite",
]

# Loaded on first use, so that start-up and the pytest plugin do not import torch.
_HOMES = {
    "diagnosis.compare": ("compare",),
    "errors": ("GuardError", "OversizeError", "RuleError", "UnsupportedDtypeError"),
    "graphs.export.audit": ("OperatorSupport", "audit"),
    "graphs.export.rewrite": ("rewrite",),
    "guards": ("Guard", "current", "disable", "enable", "guard"),
    "report": ("Event", "Report"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"dispatchguard.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'dispatchguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


# Here as well as from torch, so that no submodule is half imported when the guard starts.
autoload.start()
