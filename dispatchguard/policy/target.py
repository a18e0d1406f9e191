"""The machine that calls are judged for."""

from __future__ import annotations

import platform
import re
import sys
from functools import cache
from typing import NamedTuple

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dispatchguard.backend import BACKENDS, Backend
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.names import did_you_mean
from dispatchguard.policy.rules.schema import Entry


class Target(NamedTuple):
    name: str  # also the name of its own pack
    device_types: frozenset[str]  # tensors of these types count as being on the device
    dispatch_key: str | None = None  # None: there is no dispatch table to ask, so no kernel counts as missing
    torch: str = str(torch.__version__)
    macos: str | None = None
    chip: str | None = None
    compiled: bool = False

    def describe(self) -> str:
        facts = [self.name, f"torch {self.torch}", self.macos and f"macOS {self.macos}", self.chip]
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


def _names_chip(chip: str, words: list[str]) -> bool:
    return set(re.findall(r"\w+", chip.lower())) <= set(words)


@cache
def _in_range(version: str | None, allowed: str) -> bool:
    if version is None or not allowed:
        return True
    parsed = Version(version)
    candidates = [parsed.base_version]
    if parsed.is_prerelease and parsed.minor:
        candidates.append(f"{parsed.major}.{parsed.minor - 1}.999")  # a nightly may predate its release's fixes
    return any(candidate in SpecifierSet(allowed) for candidate in candidates)


def backend_named(device: str | torch.device) -> Backend:
    name = str(device).strip().lower().partition(":")[0]
    if name not in BACKENDS:
        raise GuardError(
            f"cannot guard device {str(device)!r}: use {' or '.join(BACKENDS)}{did_you_mean(name, BACKENDS)}"
        )
    return BACKENDS[name]


def is_available(backend: Backend) -> bool:
    return torch.cuda.is_available() if backend.name == "cuda" else torch.backends.mps.is_available()


def any_target(backend: Backend) -> Target:
    """What can be said without asking the device. Asking starts Metal, after which a forked child cannot use it."""
    return Target(backend.name, frozenset({backend.name}))


@cache
def local_target(backend: Backend) -> Target:
    """This machine, as far as it can be asked."""
    absent = any_target(backend)
    if not is_available(backend):
        return absent
    present = absent._replace(dispatch_key=backend.dispatch_key, torch=backend.torch or absent.torch)
    if backend.name == "cuda":
        return present._replace(chip=torch.cuda.get_device_name())
    return present._replace(macos=_macos_version(), chip=torch.backends.mps.get_name())


def _macos_version() -> str | None:
    # On a Mac, ask the system: torch answers only for releases that it was built to know, and warns about the rest.
    # A Python built against an old SDK is told 10.16 or 16.0 in place of the true version.
    if sys.platform == "darwin" and not (release := platform.mac_ver()[0]).startswith(("10.", "16.")):
        return release
    is_or_newer = torch.backends.mps.is_macos_or_newer
    major = max((major for major in range(13, 40) if is_or_newer(major, 0)), default=None)
    if major is None:
        return None
    return f"{major}.{max(minor for minor in range(10) if is_or_newer(major, minor))}"
