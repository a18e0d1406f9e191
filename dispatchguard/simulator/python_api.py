"""The parts of torch's Python API that ask for MPS by something other than its name."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import wrapt

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import counters, events, generator, memory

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
    if hasattr(torch.mps, "current_stream"):  # from torch 2.16, events ask for it
        vars(torch.mps).update(current_stream=lambda: SimpleNamespace(stream_id=0, synchronize=torch.mps.synchronize))
    torch.Tensor.is_mps = property(_is_mps)  # type: ignore[assignment]
    _divert("Generator", generator.new_generator, default_device="cpu")
    _divert("Event", events.Event, default_device="mps")
    wrapt.wrap_function_wrapper(torch.UntypedStorage, "resize_", _resize_storage)
    torch.UntypedStorage.__new__ = staticmethod(wrapt.FunctionWrapper(torch.UntypedStorage.__new__, _new_storage))  # type: ignore[method-assign]


def _bind_device_functions() -> None:
    def nothing(*_: object) -> None:
        """Jobs finish before their calls return, and no memory is cached."""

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
        current_allocated_memory=counters.live_bytes,
        driver_allocated_memory=counters.live_bytes,
        recommended_max_memory=lambda: _MEMORY,
        start_trace=nothing,
        stop_trace=nothing,
        acquire_event=events.acquire,
        release_event=events.BY_NUMBER.pop,
        record_event=lambda number, *stream: events.BY_NUMBER[number].record(),
        wait_for_event=nothing,
        synchronize_event=nothing,
        query_event=lambda number: True,
        elapsed_time=lambda start, end: events.BY_NUMBER[start].elapsed_time(events.BY_NUMBER[end]),
    )


def _is_mps(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "mps"


def _names_device(device: Any) -> bool:
    return device is not None and torch.device(device).type == "mps"


def _divert(name: str, make: Callable[[], object], default_device: str) -> None:
    """Make `torch.<name>("mps")` call `make`.

    The class is immutable and Dynamo fails on a proxy for it, so a subclass takes its place.
    """
    original = getattr(torch, name)

    class Diverting(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            return make() if _names_device(default_device if device is None else device) else original(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is replacement else super().__instancecheck__(instance)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is replacement else super().__subclasscheck__(other)

    replacement: Any = Diverting(name, (original,), {"__module__": "torch", "__doc__": original.__doc__})
    setattr(torch, name, replacement)


def _new_storage(wrapped: Callable[..., Any], _: object, args: _Args, kwargs: _Kwargs) -> Any:
    if not _names_device(kwargs.get("device")):
        return wrapped(*args, **kwargs)
    return memory.to_device(wrapped(*args, **kwargs | {"device": memory.CPU}))


def _resize_storage(wrapped: Callable[..., Any], storage: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if not _names_device(storage.device):
        return wrapped(*args, **kwargs)
    memory.resize(storage, *args, **kwargs)
    return storage
