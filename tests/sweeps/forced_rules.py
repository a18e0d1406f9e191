"""Packs that make the guard step in on a healthy device, where it must change nothing that a program can see."""

from __future__ import annotations

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import tomli_w
from harness import shipped_pack

_MOVERS = "cat clone flip roll repeat index index_select gather index_put_ copy_ tril where.self"
_PRODUCTS = "mm addmm addmm_ bmm baddbmm baddbmm_ linear linear_backward convolution convolution_backward"
_COMPUTING = """
    add add_ sub sub_ mul mul_ div div_ pow neg neg_ abs abs_ exp exp_ sigmoid tanh clamp clamp_ maximum lerp lerp_
    addcmul addcmul_ eq lt bitwise_and masked_fill_ fill_ zero_ sum mean amax max argmax var cumsum cumsum_ sort topk
    _softmax native_layer_norm native_batch_norm constant_pad_nd index_add scatter_add _foreach_add_ _foreach_mul
"""
_COMMON_OPS = {
    "reinterpret": _MOVERS,
    "chunk": f"cat copy_ {_PRODUCTS}",
    **dict.fromkeys(("cpu", "upcast", "contiguous", "decompose"), f"{_MOVERS} {_PRODUCTS} {_COMPUTING}"),
}
_RANGES = ("torch", "macos", "chips")
_CONDITIONS = ("when", "operand", "result", "predicate", "parameters")
_SMALL_PIECES = {"max_elements": 24, "max_inner": 2, "max_extent": 2, "max_unfolded": 200}

# "shipped": each shipped rule on every release and chip. "unconditional": also for every size and argument.
PACKS = ("shipped", "unconditional", *_COMMON_OPS)


def _rules(name: str) -> list[dict[str, Any]]:
    if name in _COMMON_OPS:
        ops = [f"aten.{op}" for op in _COMMON_OPS[name].split()]
        return [{"id": f"forced-{name}", "ops": ops, "action": name, "reason": "A sweep forces it."}]
    dropped = (*_RANGES, "example", "near_miss", *(_CONDITIONS if name == "unconditional" else ()))
    return [
        {key: value for key, value in rule.items() if key not in dropped} | {"id": f"forced-{rule['id']}"}
        for rule in shipped_pack()["rule"]
        if name == "shipped" or rule["action"] != "reject"
    ]


def _in_small_pieces(rule: dict[str, Any]) -> dict[str, Any]:
    cuts = rule["action"] in ("chunk", "decompose")
    return rule | {"parameters": rule.get("parameters", {}) | _SMALL_PIECES} if cuts else rule


def write(name: str, folder: Path) -> Path:
    path = folder / f"{name}.toml"
    rules = list(map(_in_small_pieces, _rules(name)))
    path.write_text(tomli_w.dumps({"format": shipped_pack()["format"], "rule": rules}), encoding="utf-8")
    return path


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="forced-rules-")


def paths_of(name: str) -> tuple[str, ...]:
    """What to pass as `rules`, in this process or its workers. The pack "none" forces nothing."""
    return () if name == "none" else (str(write(name, Path(_folder().name))),)
