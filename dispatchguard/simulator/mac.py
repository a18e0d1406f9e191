"""Which Mac is simulated, from arguments and from DISPATCHGUARD_SIMULATE."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import packaging.version
import torch

from dispatchguard.errors import GuardError
from dispatchguard.settings import parse_level

VARIABLE = "DISPATCHGUARD_SIMULATE"

Version = tuple[int, int]

_EXAMPLES = {"torch": "2.13", "macos": "15.1"}


def full_version(text: str, of: str) -> str:
    """A version of "torch" or "macos" in its normal form, however it was typed."""
    try:
        return str(packaging.version.Version(str(text)))
    except packaging.version.InvalidVersion:
        raise GuardError(f"{text!r} is no version of {of}: write it like {_EXAMPLES[of]}") from None


def major_minor(text: str, of: str = "torch") -> Version:
    version = packaging.version.Version(full_version(text, of))
    return version.major, version.minor


INSTALLED_TORCH = major_minor(torch.__version__)


class Mac(NamedTuple):
    """The machine that is simulated. Its torch release, macOS and chip settle what the device refuses."""

    worst_case: bool = False
    torch: Version = INSTALLED_TORCH
    macos: Version = (15, 6)
    chip: str = "M2"

    def __str__(self) -> str:
        """In the words of the variable."""
        facts = "torch={}.{},macos={}.{},chip={}".format(*self.torch, *self.macos, self.chip)
        return f"worst-case,{facts}" if self.worst_case else facts


_WORST_CASE = Mac(worst_case=True, macos=(15, 0))  # macOS 15.1 lifted the size limit of convolutions


def _options_in_variable() -> dict[str, Any]:
    """It holds 1 or 0, or words such as "worst-case,torch=2.12"."""
    value = os.environ.get(VARIABLE, "")
    options: dict[str, Any] = {}
    for word in value.split(","):
        name, _, setting = (part.strip() for part in word.lower().partition("="))
        if re.fullmatch(r"worst[-_ ]?case", word.strip().lower()):
            options["worst_case"] = True
        elif name in ("torch", "macos", "chip"):
            options[name] = setting
        elif not _is_switch(word):
            raise GuardError(f"{VARIABLE}={value!r} is not understood: use 1, 0, worst-case, torch=, macos= or chip=")
    return options


def _is_switch(word: str) -> bool:
    try:
        return parse_level(word) in ("on", "off")
    except GuardError:
        return False


def describe_mac(options: Mapping[str, Any], installed: Mac | None = None) -> Mac:
    """The Mac that the options ask for. What they leave out is the `installed` Mac's, or comes from the variable."""
    facts = dict(options) if installed else _options_in_variable() | dict(options)
    for name in _EXAMPLES:
        if name in facts:
            facts[name] = major_minor(facts[name], name)
    if "chip" in facts:
        facts["chip"] = chip_name(facts["chip"])
    return (installed or (_WORST_CASE if facts.get("worst_case") else Mac()))._replace(**facts)


def chip_name(chip: str) -> str:
    """A chip's name in its normal form, such as "M2 Max", however it was typed."""
    found = re.fullmatch(r"(?:apple[ -]*)?([am]\d+)[ _-]*(pro|max|ultra)?", str(chip).strip().lower())
    if not found:
        raise GuardError(f"{chip!r} is no Apple chip: write it like M1 or 'M3 Max'")
    return " ".join(filter(None, found.groups())).title()
