"""Where torch.compile is joined. This imports none of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dispatchguard._torch import missing_name, private

GUARDS_MODULE = "torch._dynamo.guards"
AOT_MODULE = "torch._dynamo.backends.common"

_cache_entries = private("_C._dynamo.eval_frame._debug_get_cache_entry_list")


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
    module = sys.modules.get("torch._dynamo.convert_frame")
    if module is None or getattr(module.__spec__, "_initializing", False):
        return []  # it has compiled nothing yet
    return attribute(module, name).seen


def attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise missing_name(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def without_padding() -> AbstractContextManager[Any]:
    """While it lasts, Inductor gives no buffer wider strides than its shape needs."""
    config = sys.modules.get("torch._inductor.config")
    return nullcontext() if config is None else config.patch(comprehensive_padding=False)


def add_check(guard_manager: Any, holds: Callable[[Any], bool], description: str) -> None:
    """Makes a cache entry valid only while `holds`."""
    if (root := attribute(guard_manager, "root")) is None:
        return  # the entry has been invalidated
    try:
        root.add_lambda_guard(holds, [description], None)
    except TypeError:  # before torch 2.11, it takes no stack
        root.add_lambda_guard(holds, [description])
