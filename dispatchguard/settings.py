"""A guard's options, from arguments and from the environment. This must import nothing heavy."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from dispatchguard.errors import GuardError

Source = str | os.PathLike[str]

FLOAT64_CHOICES = ("exact", "float32", "error")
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
    items = os.environ.get(variable, "").replace("::", ".").replace(os.pathsep, ",").split(",")
    return tuple(item.strip() for item in items if item.strip())


def _verify() -> bool | None:
    if not (given := os.environ.get("DISPATCHGUARD_VERIFY", "").strip()):
        return True if level() == "verify" else None
    if given.lower() not in _ON + _OFF:
        raise GuardError(f"DISPATCHGUARD_VERIFY={given!r} is not understood: use 1 or 0, or leave it unset")
    return given.lower() in _ON


def _float64(given: object) -> str:
    name = "DISPATCHGUARD_FLOAT64" if given is None else "float64"
    value = os.environ.get(name, "") if given is None else given
    if (word := str(value).strip().lower().removeprefix("torch.") or "exact") not in FLOAT64_CHOICES:
        raise GuardError(f"{name}={value!r} is not understood: use exact, float32 or error")
    return word


class Settings(NamedTuple):
    rules: tuple[Source, ...] = ()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    verify: bool | None = None  # None: look for gross differences only
    allow: tuple[str, ...] = ()
    float64: str = "exact"


def _names(given: Any, variable: str) -> tuple[Any, ...]:
    if given is None:
        return _listed(variable)
    return (given,) if isinstance(given, str | os.PathLike) else tuple(given)


def resolve(
    rules: Source | Iterable[Source] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool | None = None,
    verify: bool | None = None,
    allow: str | Iterable[str] | None = None,
    float64: str | None = None,
) -> Settings:
    """An argument that is None comes from the environment."""
    return Settings(
        rules=_names(rules, "DISPATCHGUARD_RULES"),
        ignore=_names(ignore, "DISPATCHGUARD_IGNORE"),
        strict=level() == "strict" if strict is None else strict,
        verify=_verify() if verify is None else bool(verify),
        allow=_names(allow, "DISPATCHGUARD_ALLOW"),
        float64=_float64(float64),
    )


def export(options: Settings) -> None:
    """Has child processes guarded in the same way."""
    rules = (os.path.abspath(source) if os.path.isfile(source) else os.fspath(source) for source in options.rules)
    os.environ.update(
        DISPATCHGUARD="strict" if options.strict else "1",
        DISPATCHGUARD_RULES=",".join(rules),
        DISPATCHGUARD_IGNORE=",".join(options.ignore),
        DISPATCHGUARD_VERIFY="" if options.verify is None else str(int(options.verify)),
        DISPATCHGUARD_ALLOW=",".join(options.allow),
        DISPATCHGUARD_FLOAT64=options.float64,
    )
