"""Where torch.compile is joined. This imports none of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from dispatchguard._torch import private

GUARDS_MODULE = "torch._dynamo.guards"
AOT_MODULE = "torch._dynamo.backends.common"

_cache_entries = private("_C._dynamo.eval_frame._debug_get_cache_entry_list")


def guard_building(module: Any) -> tuple[Any, str]:
    """The owner and name of what gives each compiled frame its `guard_manager`."""
    return _member(module, "CheckFunctionManager"), "__init__"


def aot_entry(module: Any) -> tuple[Any, str]:
    """The owner and name of what every backend that lowers to ATen calls, Inductor included."""
    _member(module, "aot_module_simplified")
    return module, "aot_module_simplified"


def _member(module: Any, name: str) -> Any:
    # A module that has just been imported is not yet reachable from `torch`; `private` only words the error.
    return vars(module).get(name) or private(f"{module.__name__.removeprefix('torch.')}.{name}")


def last_compiled() -> object:
    """A different object after each frame that Dynamo compiles."""
    seen = _tracked("output_codes")
    return seen[-1] if seen else None


def guard_managers() -> Iterator[Any]:
    """One for each entry in Dynamo's code cache."""
    for reference in list(_tracked("input_codes")):
        if (code := reference()) is not None:
            yield from (entry.guard_manager for entry in _cache_entries(code))


def _tracked(name: str) -> list[Any]:
    # While Dynamo is still being imported, it has compiled nothing.
    tracker = getattr(sys.modules.get("torch._dynamo.convert_frame"), name, None)
    return tracker.seen if tracker else []


def add_check(guard_manager: Any, holds: Callable[[Any], bool], description: str) -> None:
    """Makes a cache entry valid only while `holds`."""
    if (root := getattr(guard_manager, "root", None)) is None:  # the entry has been invalidated
        return
    try:
        root.add_lambda_guard(holds, [description], None)
    except TypeError:  # before torch 2.11, it takes no stack
        root.add_lambda_guard(holds, [description])
