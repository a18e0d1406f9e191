"""Names of ops and dtypes as people type them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

import torch

from dispatchguard._torch.operators import Operator, all_operator_names, find_operator, is_defined
from dispatchguard.errors import RuleError

EVERY_OP = "*"  # in a rule: each op that has a kernel and is not trusted


def aten(names: str) -> frozenset[str]:
    """`aten("add mul.Tensor")` names every overload of `add`, and one of `mul`. A test checks that each exists."""
    return frozenset(f"aten.{name}" for name in names.split())


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f"; did you mean {close[0]!r}?" if close else ""


@cache
def _dtypes() -> dict[str, torch.dtype]:
    return {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def plain(name: str) -> str:
    return name.strip().lower().removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    try:
        return _dtypes()[plain(name)]
    except KeyError:
        raise RuleError(f"unknown dtype {name!r}{did_you_mean(plain(name), _dtypes())}") from None


def op_key(name: str) -> str:
    """One spelling for `aten::sum`, `torch.ops.aten.sum`, `ATen.Sum` and `sum`."""
    key = plain(name).removeprefix("ops.").replace("::", ".")
    return key if "." in key else f"aten.{key}"


@cache
def keys_of(qualified_name: str) -> tuple[str, str]:
    """The two keys that name an overload: every overload of its op, and it alone."""
    packet, _, overload = qualified_name.lower().partition(".")
    packet = packet.replace("::", ".")
    return packet, f"{packet}.{overload or 'default'}"


class Catalogue:
    """The operators that are loaded now, by key."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}
        for name in all_operator_names():
            for key in keys_of(name) if name.startswith("aten::") or is_defined(name) else ():
                self._names.setdefault(key, []).append(name)
        self.namespaces = {key.partition(".")[0] for key in self._names}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def find(self, name: str) -> list[Operator]:
        key = op_key(name)
        if key not in self._names:
            raise RuleError(f"unknown op {name!r}{did_you_mean(key, self._names)}")
        return [find_operator(found) for found in sorted(self._names[key])]
