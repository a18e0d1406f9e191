"""Reads packs: the shipped ones by name, users' files by path."""

from __future__ import annotations

import os
import re
import tomllib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dispatchguard._util import read_at_most, user_path
from dispatchguard.errors import GuardError, RuleError
from dispatchguard.policy.ops.names import did_you_mean
from dispatchguard.policy.rules import schema
from dispatchguard.policy.rules.parameters import completed
from dispatchguard.policy.rules.schema import FORMAT, Pack

MAX_FILE_BYTES = 1 << 20

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the packs inside the package; an editable install finds them in the checkout.
SHIPPED = _PACKAGE / "packs" if (_PACKAGE / "packs").is_dir() else _PACKAGE.parent / "rules"

_LENDER = "mps"  # the pack whose numbers stand in for parameters that a rule leaves out
_CASELESS_VALUES = {"action", "scope", "depends_on"}
_LISTS_OF_NAMES = {"ops", "dtypes", "chips", "messages", "skips_empty_operands", "never_retried", "pure"}


class LoadedPack(NamedTuple):
    """A parsed rule file, and where it came from."""

    origin: str  # a shipped pack's name, or the path as the user gave it
    pack: Pack
    shipped: bool


@cache
def shipped_names() -> tuple[str, ...]:
    if not (names := tuple(sorted(path.stem for path in SHIPPED.glob("*.toml")))):
        raise RuleError(f"There are no rule packs in {SHIPPED}. Install dispatchguard again.")
    return names


def load(source: str | os.PathLike[str]) -> LoadedPack:
    if isinstance(source, str) and (name := source.strip().lower()) in shipped_names():
        return _load_shipped(name)
    try:
        path = user_path(source, "rules")
    except GuardError as error:
        raise RuleError(str(error)) from None
    return _parse(os.fspath(source), _read(path, os.fspath(source)), False)


@cache
def _load_shipped(name: str) -> LoadedPack:
    return _parse(name, _read(SHIPPED / f"{name}.toml", name), True)


def _read(path: Path, origin: str) -> bytes:
    try:
        content = read_at_most(path, MAX_FILE_BYTES)
    except OSError as error:
        hint = did_you_mean(origin, shipped_names()) or f" (shipped packs: {', '.join(shipped_names())})"
        raise RuleError(f"{origin}: cannot read this rule file: {error.strerror}{hint}") from None
    if content is None:
        raise RuleError(f"{origin}: a rule file may hold at most {MAX_FILE_BYTES >> 20} MiB")
    return content


# Keyed by content, so that entering a guard again is cheap and an edited file is never stale.
@lru_cache(maxsize=32)
def _parse(origin: str, content: bytes, shipped: bool) -> LoadedPack:
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
        if not shipped:
            document = _tidy(document, origin)
    except UnicodeDecodeError:
        raise RuleError(f"{origin}: this is not UTF-8 text, which TOML requires; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise RuleError(f"{origin}: invalid TOML: {error}") from None
    except RecursionError:
        raise RuleError(f"{origin}: invalid TOML: values are nested too deeply") from None
    if type(written := document.get("format")) is int and written != FORMAT:
        raise RuleError(f"{origin}: format = {written}, but this release reads format {FORMAT}; upgrade dispatchguard")
    try:
        pack = msgspec.convert(document, Pack)
    except msgspec.ValidationError as error:
        raise RuleError(f"{origin}: {_explain(str(error), document)}") from None
    lenders = pack.rule if shipped and origin == _LENDER else _load_shipped(_LENDER).pack.rule
    for at, rule in enumerate(pack.rule):
        try:
            pack.rule[at] = completed(rule, lenders)
        except RuleError as error:
            raise RuleError(f"{origin}: rule {rule.id!r}: key 'parameters': {error}") from None
    return LoadedPack(origin, pack, shipped)


def _tidy(value: Any, origin: str, key: str = "") -> Any:
    """Forgives letter case, and one name where a list of names belongs."""
    if isinstance(value, dict):
        tidied = {name.lower(): _tidy(item, origin, name.lower()) for name, item in value.items()}
        if len(tidied) < len(value):
            raise RuleError(f"{origin}: two of the keys {sorted(value)} differ only in letter case; keep one")
        return tidied
    if isinstance(value, list):
        return [_tidy(item, origin) for item in value]
    if isinstance(value, str) and key in _CASELESS_VALUES:
        return value.strip().lower()
    return [value] if isinstance(value, str) and key in _LISTS_OF_NAMES else value


def _explain(message: str, document: dict[str, Any]) -> str:
    """Restates a validation error in the file's own terms: which rule, which key, what was meant."""
    problem, _, path = message.partition(" - at `$")
    path = path.rstrip("`")
    table: type[schema.Table] = Pack
    place = ""
    if entry := re.match(r"\.(\w+)\[(\d+)\]", path):
        section, at = entry[1], int(entry[2])
        written = document[section][at]
        known_id = isinstance(written, dict) and written.get("id")
        place = f"{section} {known_id!r}: " if known_id else f"{section} number {at + 1}: "
        path = path[entry.end() :]
        table = getattr(schema, section.title().replace("_", ""), Pack)
    if key := path.strip(".").replace("[...]", ""):
        place += f"key {key!r}: "
        table = schema.Example if key.startswith(("example", "near_miss")) else schema.Test
    if unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        return f"{place}unknown key {unknown[1]!r}{did_you_mean(unknown[1], table.__struct_fields__)}"
    if missing := re.match(r"Object missing required field `(.*)`", problem):
        return f"{place}the key {missing[1]!r} is missing"
    if choice := re.match(r"Invalid enum value '(.*)'", problem, re.DOTALL):
        fields = msgspec.structs.fields(getattr(schema, section.title().replace("_", "")))
        choices = next(field.type.__args__ for field in fields if field.name == key)
        return f"{place}{choice[1]!r} is not one of {', '.join(choices)}{did_you_mean(choice[1], choices)}"
    if problem == "Expected `array`, got `object`" and not entry:
        return f"{place}write [[{key}]], with double brackets"
    return f"{place}{problem}"
