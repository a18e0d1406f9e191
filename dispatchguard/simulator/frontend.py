"""The parts of torch's Python API that ask for MPS by something other than its name."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import generator, ledger, memory

_MACOS = (15, 0)
_MEMORY = 16 << 30

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def patch() -> None:
    _bind_device_functions()
    # Torch expects these of a custom device's module.
    vars(torch.mps).update(
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed_all=torch.mps.manual_seed,
    )
    torch.Tensor.is_mps = property(_is_mps)  # type: ignore[assignment]
    wrapt.wrap_function_wrapper(torch, "Generator", _new_generator)
    wrapt.wrap_function_wrapper(torch.UntypedStorage, "resize_", _resize_storage)
    torch.UntypedStorage.__new__ = staticmethod(wrapt.FunctionWrapper(torch.UntypedStorage.__new__, _new_storage))  # type: ignore[method-assign]


def _bind_device_functions() -> None:
    def nothing(*_: object) -> None:
        """Jobs finish before their calls return, and no memory is cached."""

    event_ids = itertools.count(1)
    recorded: dict[int, float] = {}
    private.bind_mps(
        is_available=lambda: True,
        is_macos_or_newer=lambda major, minor: (major, minor) <= _MACOS,
        get_name=lambda: "Apple M2 (simulated)",
        get_core_count=lambda: 8,
        default_generator=lambda: generator.DEFAULT,
        synchronize=nothing,
        synchronize_accelerator=nothing,
        accelerator_has_allocator=lambda: False,
        empty_cache=nothing,
        set_memory_fraction=nothing,
        current_allocated_memory=ledger.live_bytes,
        driver_allocated_memory=ledger.live_bytes,
        recommended_max_memory=lambda: _MEMORY,
        start_trace=nothing,
        stop_trace=nothing,
        acquire_event=lambda timed: next(event_ids),
        release_event=lambda event: recorded.pop(event, None),
        record_event=lambda event: recorded.update({event: time.perf_counter()}),
        wait_for_event=nothing,
        synchronize_event=nothing,
        query_event=lambda event: True,
        elapsed_time=lambda start, end: 1000 * (recorded[end] - recorded[start]),
    )


def _is_mps(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "mps"


def _names_device(device: Any) -> bool:
    return device is not None and torch.device(device).type == "mps"


def _new_generator(wrapped: Callable[..., Any], _: object, args: _Args, kwargs: _Kwargs) -> Any:
    if _names_device(args[0] if args else kwargs.get("device")):
        return generator.new_generator()
    return wrapped(*args, **kwargs)


def _new_storage(wrapped: Callable[..., Any], _: object, args: _Args, kwargs: _Kwargs) -> Any:
    if not _names_device(kwargs.get("device")):
        return wrapped(*args, **kwargs)
    return memory.to_device(wrapped(*args, **kwargs | {"device": memory.CPU}))


def _resize_storage(wrapped: Callable[..., Any], storage: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if not _names_device(storage.device):
        return wrapped(*args, **kwargs)
    memory.resize(storage, *args, **kwargs)
    return storage
