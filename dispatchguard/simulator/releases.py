"""What each torch release has for MPS: the installed one's operator list, and tools/simulator_data.py's files."""

from __future__ import annotations

import re
import tomllib
import warnings
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torchgen  # type: ignore[import-untyped]

from dispatchguard._torch import simulator as private
from dispatchguard.simulator.mac import INSTALLED_TORCH, Version, major_minor

NATIVE_FUNCTIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
DATA = Path(__file__).with_name("data")

_DISPATCH = re.compile(r"^    ([A-Z]\w*(?: *, *\w+)*) *:", re.MULTILINE)
_DELEGATE = re.compile(r"^ +structured_delegate: *([\w.]+)", re.MULTILINE)


class Release(NamedTuple):
    """What one torch release lacks on MPS."""

    missing: frozenset[str]  # overloads, such as "take" or "linalg_eig.out", with a kernel for the CPU only
    gaps: frozenset[tuple[str, str]]  # (op or form of one, dtype) that a kernel refuses


NOTHING = Release(frozenset(), frozenset())


def recorded() -> list[Version]:
    return sorted(major_minor(path.stem) for path in DATA.glob("*.toml"))


def load(version: Version) -> Release:
    data = tomllib.loads((DATA / "{}.{}.toml".format(*version)).read_text(encoding="utf-8"))
    gaps = frozenset((op, dtype) for dtype, ops in data["gaps"].items() for op in ops.split())
    return Release(frozenset(data["missing"].split()), gaps)


def nearest(version: Version) -> Release:
    found = min(recorded(), key=lambda known: (abs(known[0] - version[0]), abs(known[1] - version[1])))
    if found != version:
        message = "The MPS simulator has no record of torch {}.{}, and uses that of {}.{}."
        warnings.warn(message.format(*version, *found), stacklevel=3)
    return load(found)


def dispatch_keys(native_functions: str, registered_in_python: Collection[str]) -> dict[str, set[str]]:
    """The keys that each overload has a kernel for. Parsing the YAML would take longer than the rest of `install`."""
    blocks = {block.partition("(")[0].strip(): block for block in native_functions.split("\n- func:")[1:]}
    keys = {name: set(re.findall(r"\w+", " ".join(_DISPATCH.findall(block)))) for name, block in blocks.items()}
    for name, block in blocks.items():
        if "ufunc_inner_loop" in block:
            keys[name].add("CPU")
        if name in registered_in_python:
            keys[name].add("MPS")
    for name, block in blocks.items():
        for delegate in _DELEGATE.findall(block):
            keys[name] |= keys[delegate] & {"CPU", "MPS"}
    return keys


@cache
def installed_keys() -> dict[str, set[str]]:
    return dispatch_keys(NATIVE_FUNCTIONS.read_text(encoding="utf-8"), private.aten_ops_registered_for("MPS"))


def missing_ops(keys: dict[str, set[str]]) -> set[str]:
    served = {"MPS", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
    return {name for name, kernels in keys.items() if "CPU" in kernels and not kernels & served}


def ops_with_mps_kernels(version: Version, release: Release) -> list[str]:
    """Those overloads of the installed torch, such as "add.Tensor", that torch `version` implements for MPS."""
    keys = installed_keys()
    ops = [name for name, kernels in keys.items() if "MPS" in kernels]
    if version == INSTALLED_TORCH:
        return ops
    return [name for name in (*ops, *sorted(missing_ops(keys))) if name not in release.missing]
