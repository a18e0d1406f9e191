"""Every private torch name that the project uses, and nothing else."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

from dispatchguard.errors import GuardError


def private(path: str) -> Any:
    """The object at `torch.<path>`, or an error that says which name this torch release dropped."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        raise missing_name(f"torch.{path}") from None


def missing_name(name: str) -> GuardError:
    return GuardError(
        f"dispatchguard needs the private name {name}, which torch {torch.__version__} does not have. "
        "Upgrade dispatchguard, or install a torch release that its README lists as tested."
    )
