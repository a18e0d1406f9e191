"""A guard's options, from arguments and from the environment. This must import nothing heavy."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from dispatchguard.errors import GuardError

Source = str | os.PathLike[str]

Verify = bool | Literal["all"] | None

FLOAT64_CHOICES = ("exact", "float32", "error")
MIXED_CHOICES = ("error", "move")
_OFF = ("", "0", "false", "no", "off", "n", "f")
_ON = ("1", "true", "yes", "on", "y", "t")


def parse_level(value: str, name: str = "DISPATCHGUARD", levels: tuple[str, ...] = ("strict", "verify")) -> str:
    """One of "off", "on" and the `levels`."""
    word = value.strip().lower()
    if word in levels:
        return word
    if word not in _ON + _OFF:
        raise GuardError(f"{name}={value!r} is not understood: use 1, {', '.join(levels)} or 0")
    return "on" if word in _ON else "off"


def level() -> str:
    return parse_level(os.environ.get("DISPATCHGUARD", ""))


def _listed(variable: str) -> tuple[str, ...]:
    items = os.environ.get(variable, "").replace("::", ".").replace(os.pathsep, ",").split(",")
    return tuple(item.strip() for item in items if item.strip())


def _verify(given: object) -> Verify:
    if isinstance(given, str):
        if given.strip().lower() != "all":
            raise GuardError(f'verify={given!r} is not understood: use True, False or "all", or leave it out')
        return "all"
    if given is not None:
        return bool(given)
    value = os.environ.get("DISPATCHGUARD_VERIFY", "")
    if not (word := value.strip().lower()):
        return True if level() == "verify" else None
    if word not in (*_ON, *_OFF, "all"):
        raise GuardError(f"DISPATCHGUARD_VERIFY={value!r} is not understood: use 1, 0 or all, or leave it unset")
    return "all" if word == "all" else word in _ON


def _choice(option: str, given: object, choices: tuple[str, ...]) -> str:
    """The first of the choices is the default."""
    name = f"DISPATCHGUARD_{option.upper()}" if given is None else option
    value = os.environ.get(name, "") if given is None else given
    if (word := str(value).strip().lower().removeprefix("torch.") or choices[0]) not in choices:
        raise GuardError(f"{name}={value!r} is not understood: use {', '.join(choices[:-1])} or {choices[-1]}")
    return word


class Settings(NamedTuple):
    rules: tuple[Source, ...] = ()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    verify: Verify = None  # None: look for gross differences only
    allow: tuple[str, ...] = ()
    float64: str = "exact"
    mixed: str = "error"


def _names(given: Any, variable: str) -> tuple[Any, ...]:
    if given is None:
        return _listed(variable)
    return (given,) if isinstance(given, str | os.PathLike) else tuple(given)


def resolve(
    rules: Source | Iterable[Source] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool | None = None,
    verify: Verify = None,
    allow: str | Iterable[str] | None = None,
    float64: str | None = None,
    mixed: str | None = None,
) -> Settings:
    """An argument that is None comes from the environment."""
    return Settings(
        rules=_names(rules, "DISPATCHGUARD_RULES"),
        ignore=_names(ignore, "DISPATCHGUARD_IGNORE"),
        strict=level() == "strict" if strict is None else strict,
        verify=_verify(verify),
        allow=_names(allow, "DISPATCHGUARD_ALLOW"),
        float64=_choice("float64", float64, FLOAT64_CHOICES),
        mixed=_choice("mixed", mixed, MIXED_CHOICES),
    )


def export(options: Settings) -> None:
    """Has child processes guarded in the same way."""
    rules = (os.path.abspath(source) if os.path.isfile(source) else os.fspath(source) for source in options.rules)
    os.environ.update(
        DISPATCHGUARD="strict" if options.strict else "1",
        DISPATCHGUARD_RULES=",".join(rules),
        DISPATCHGUARD_IGNORE=",".join(options.ignore),
        DISPATCHGUARD_VERIFY={None: "", True: "1", False: "0", "all": "all"}[options.verify],
        DISPATCHGUARD_ALLOW=",".join(options.allow),
        DISPATCHGUARD_FLOAT64=options.float64,
        DISPATCHGUARD_MIXED=options.mixed,
    )
