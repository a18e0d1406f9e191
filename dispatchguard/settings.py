"""A guard's options, from arguments and from the environment. This must import nothing heavy."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from dispatchguard.errors import GuardError

Source = str | os.PathLike[str]

_OFF = ("", "0", "false", "no", "off", "n", "f")
_ON = ("1", "true", "yes", "on", "y", "t")


def parse_level(value: str, name: str = "DISPATCHGUARD") -> str:
    """One of "off", "on", "strict" and "verify"."""
    word = value.strip().lower()
    if word in ("strict", "verify"):
        return word
    if word not in _ON + _OFF:
        raise GuardError(f"{name}={value!r} is not understood: use 1, strict, verify or 0")
    return "on" if word in _ON else "off"


def level() -> str:
    return parse_level(os.environ.get("DISPATCHGUARD", ""))


def _listed(variable: str) -> tuple[str, ...]:
    items = os.environ.get(variable, "").replace(os.pathsep, ",").split(",")
    return tuple(item.strip() for item in items if item.strip())


class Settings(NamedTuple):
    rules: tuple[Source, ...] = ()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    verify: bool = False
    allow: tuple[str, ...] = ()


def resolve(
    rules: Source | Iterable[Source] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool | None = None,
    verify: bool | None = None,
    allow: str | Iterable[str] = (),
) -> Settings:
    """An argument that is None comes from the environment."""
    if rules is None:
        rules = _listed("DISPATCHGUARD_RULES")
    if ignore is None:
        ignore = _listed("DISPATCHGUARD_IGNORE")
    return Settings(
        rules=(rules,) if isinstance(rules, str | os.PathLike) else tuple(rules),
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        strict=level() == "strict" if strict is None else strict,
        verify=level() == "verify" if verify is None else verify,
        allow=(allow,) if isinstance(allow, str) else tuple(allow),
    )


def export(options: Settings) -> None:
    """Has child processes guarded in the same way."""
    rules = (os.path.abspath(source) if os.path.isfile(source) else os.fspath(source) for source in options.rules)
    os.environ["DISPATCHGUARD"] = "strict" if options.strict else "verify" if options.verify else "1"
    os.environ["DISPATCHGUARD_RULES"] = ",".join(rules)
    os.environ["DISPATCHGUARD_IGNORE"] = ",".join(options.ignore)
