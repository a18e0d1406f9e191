"""The machine that calls are judged for."""

from __future__ import annotations

import platform
import re
import sys
from functools import cache
from typing import Any, NamedTuple

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dispatchguard._torch.dispatch import dispatch_key_for_device
from dispatchguard.backend import BACKENDS, Backend
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.names import did_you_mean
from dispatchguard.policy.rules.schema import Entry, Trust

NEWEST_TORCH = "2.16"  # the last release whose kernels were read for the shipped packs


class Target(NamedTuple):
    """A device with its torch, macOS and chip: this machine's, or another that the user asks about."""

    name: str  # also the name of its own pack, if one is shipped
    device_types: frozenset[str]  # tensors of these types count as being on the device
    dispatch_key: str | None = None  # None: there is no dispatch table to ask, so no kernel counts as missing
    torch: str = str(torch.__version__)
    macos: str | None = None
    chip: str | None = None
    compiled: bool = False
    extension: str | None = None  # the package that adds the device to torch, with its version

    def describe(self) -> str:
        facts = [self.name, f"torch {self.torch}", self.extension, self.macos and f"macOS {self.macos}", self.chip]
        return ", ".join(filter(None, facts)) + ("" if self.dispatch_key else " (no such device here)")

    def is_covered_by(self, entry: Entry) -> bool:
        """Whether the entry's ranges hold here. What is unknown matches every range."""
        # A virtual Mac says "Apple Paravirtual device", whatever its host has.
        is_known = self.name != "mps" or re.search(r"\bM\d+\b", self.chip or "", re.IGNORECASE)
        chip_words = re.findall(r"\w+", (self.chip or "").lower()) if is_known else []
        return (
            _in_range(self.torch, entry.torch)
            and _in_range(self.macos, entry.macos)
            and (not entry.chips or not chip_words or any(_names_chip(chip, chip_words) for chip in entry.chips))
        )

    @property
    def has_unknown_torch(self) -> bool:
        return Version(self.torch).release[:2] > Version(NEWEST_TORCH).release

    def has_earned(self, trust: Trust, is_shipped: bool) -> bool:
        """Trust takes a check away, so unlike a rule it must hold for every release that this torch may behave as."""
        if is_shipped and self.has_unknown_torch:
            return False
        return all(_in_range(reading, trust.torch) for reading in _readings(self.torch))


def _names_chip(chip: str, words: list[str]) -> bool:
    return set(re.findall(r"\w+", chip.lower())) <= set(words)


def _readings(version: str) -> list[str]:
    """The releases that this version may behave as. A nightly may predate what its own release changed."""
    parsed = Version(version)
    is_nightly = parsed.is_prerelease and parsed.minor
    return [parsed.base_version, *([f"{parsed.major}.{parsed.minor - 1}.999"] if is_nightly else [])]


@cache
def _in_range(version: str | None, allowed: str) -> bool:
    return version is None or not allowed or any(each in SpecifierSet(allowed) for each in _readings(version))


def _accelerator_module(name: str) -> Any:
    """Such as `torch.cuda`. None if torch knows no accelerator of that name."""
    try:
        return None if name == "cpu" else torch.get_device_module(name)
    except RuntimeError:
        return None


def backend_named(device: str | torch.device) -> Backend:
    name = str(device).strip().lower().partition(":")[0]
    if name in BACKENDS:
        return BACKENDS[name]
    if _accelerator_module(name) is None:
        known = [each for each in dir(torch) if each.isalpha() and _accelerator_module(each)]
        raise GuardError(
            f"cannot guard device {str(device)!r}: use {', '.join(known)}, or first import the package that adds it"
            + did_you_mean(name, known, 0.7)
        )
    return Backend(torch.device(name).type, dispatch_key_for_device(name))


def any_target(backend: Backend) -> Target:
    """What can be said without asking the device. Asking starts Metal, after which a forked child cannot use it."""
    return Target(backend.name, frozenset({backend.name}))


@cache
def local_target(backend: Backend) -> Target:
    """This machine, as far as it can be asked."""
    absent, module = any_target(backend), torch.get_device_module(backend.name)
    if not module.is_available():
        return absent
    present = absent._replace(dispatch_key=backend.dispatch_key, torch=backend.torch or absent.torch)
    if backend.name == "mps":
        return present._replace(macos=_macos_version(), chip=torch.backends.mps.get_name())
    version = getattr(module, "__version__", None)
    chip = module.get_device_name() if hasattr(module, "get_device_name") else None
    return present._replace(chip=chip, extension=version and f"{module.__name__} {version}")


def _macos_version() -> str | None:
    # On a Mac, ask the system: torch answers only for releases that it was built to know, and warns about the rest.
    # A Python built against an old SDK is told 10.16 or 16.0, and one whose `pyexpat` does not load is told nothing.
    release = platform.mac_ver()[0] if sys.platform == "darwin" else ""
    if re.fullmatch(r"(?!1[06]\b)\d+(\.\d+)*", release):
        return release
    is_or_newer = torch.backends.mps.is_macos_or_newer
    major = max((major for major in range(13, 40) if is_or_newer(major, 0)), default=None)
    if major is None:
        return None
    return f"{major}.{max(minor for minor in range(10) if is_or_newer(major, minor))}"
