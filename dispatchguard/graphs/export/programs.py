"""Takes what users hand to `audit` and `rewrite`."""

from __future__ import annotations

import os
import zipfile
from typing import Any

import torch
from torch.export import ExportedProgram

from dispatchguard._util import first_line
from dispatchguard.errors import GuardError


def exported(program: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    """The program as it is, or a module's export."""
    has_inputs = args is not None or kwargs is not None
    if isinstance(program, ExportedProgram):
        if has_inputs or dynamic_shapes is not None:
            raise GuardError('An ExportedProgram has its inputs already. Name the target by keyword: target="...".')
        return program
    if not isinstance(program, torch.nn.Module):
        raise GuardError(f"Expected an ExportedProgram, or a module with example inputs, not {type(program).__name__}.")
    if not has_inputs or not isinstance(args, tuple | list | torch.Tensor | None):
        raise GuardError("A module needs a tuple of example inputs, as in audit(module, (x,), target=...).")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    return torch.export.export(program, args, kwargs, dynamic_shapes=dynamic_shapes)


def load(path: str | os.PathLike[str]) -> ExportedProgram:
    """Reads a file from `torch.export.save`."""
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is no archive, or is cut short")
            file.seek(0)
            return torch.export.load(file)
    except OSError as error:
        raise GuardError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from None
    except Exception as error:
        problem = first_line(error)
        raise GuardError(
            f"torch {torch.__version__} cannot load {os.fspath(path)} as an exported program: {problem.rstrip('.')}. "
            "Write it with torch.export.save. One with custom ops must be audited from Python, after importing them."
        ) from error
