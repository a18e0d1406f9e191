"""The parts of torch's Python API that ask for MPS by something other than its name."""

from __future__ import annotations

import io
import itertools
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import wrapt

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import counters, generator, limits, memory, workarounds
from dispatchguard.simulator.mac import Mac

_MEMORY = 16 << 30

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def patch(mac: Mac) -> None:
    def nothing(*_: object) -> None:
        """Jobs finish before their calls return, and no memory is cached."""

    def wrapper(name: str, around: Callable[..., Any]) -> Any:
        return wrapt.FunctionWrapper(private.original(name), around)

    if hasattr(torch.mps, "current_stream"):
        private.patch(current_stream=lambda: SimpleNamespace(stream_id=0, synchronize=nothing))
    private.patch(
        is_mps=property(_is_mps),
        Generator=_diverting(torch.Generator, generator.new_generator, default_device="cpu"),
        Event=_diverting(torch.Event, Event, default_device="mps"),
        new_storage=staticmethod(wrapper("new_storage", _new_storage)),
        resize_storage=wrapper("resize_storage", _resize_storage),
        run_backward=wrapper("run_backward", workarounds.run_backward),
        fetch_indexed=wrapper("fetch_indexed", _fetch_batch),
        fetch_iterated=wrapper("fetch_iterated", _fetch_batch),
        amp_dtypes=lambda: [torch.bfloat16, torch.float16],
        manual_seed_all=torch.mps.manual_seed,
        is_built=True,
        is_available=lambda: True,
        is_macos_or_newer=lambda major, minor: (major, minor) <= mac.macos,
        get_name=lambda: f"Apple {mac.chip} (simulated)",
        get_core_count=lambda: 8,
        default_generator=lambda: generator.DEFAULT,
        synchronize=nothing,
        synchronize_accelerator=nothing,
        accelerator_has_allocator=lambda: False,
        memory_info=lambda device: (_MEMORY - counters.live_bytes(), _MEMORY),
        compile_shader=partial(limits.lack, "Metal shaders, and so Inductor for mps tensors"),
        load_shaders=partial(limits.lack, "Metal shaders"),
        load_shader_file=partial(limits.lack, "Metal shaders"),
        can_capture=lambda: False,
        is_capturing=lambda: False,
        empty_cache=nothing,
        set_memory_fraction=nothing,
        current_allocated_memory=counters.live_bytes,
        driver_allocated_memory=counters.live_bytes,
        recommended_max_memory=lambda: _MEMORY,
        start_trace=nothing,
        stop_trace=nothing,
        acquire_event=_acquire_event,
        release_event=_events.pop,
        record_event=lambda number, *stream: _events[number].record(),
        wait_for_event=nothing,
        synchronize_event=nothing,
        query_event=lambda number: True,
        elapsed_time=lambda start, end: _events[start].elapsed_time(_events[end]),
    )


class Event(torch.Event):
    """A CPU event that reports `mps`. A job is over when its call returns, so an event is a timestamp."""

    recorded_at: float | None = None

    def __new__(cls, *args: object, **options: object) -> Event:
        return super().__new__(cls, "cpu")

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return memory.device()

    def record(self, stream: object = None) -> None:
        self.recorded_at = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        """No job is ever pending."""

    def synchronize(self) -> None:
        """No job is ever pending."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: Event) -> float:  # type: ignore[override]
        if self.recorded_at is None or other.recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (other.recorded_at - self.recorded_at)


# `torch.mps.Event` refers to its event by a positive number.
_events: dict[int, Event] = {}
_numbers = itertools.count(1)


def _acquire_event(enable_timing: bool) -> int:
    number = next(_numbers)
    _events[number] = Event()
    return number


def _is_mps(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "mps"


def _names_device(device: Any) -> bool:
    return device is not None and torch.device(device).type == "mps"


def _diverting(original: Any, make: Callable[[], object], default_device: str) -> type:
    """A class for which `original("mps")` calls `make`.

    The class is immutable and Dynamo fails on a proxy for it, so a subclass takes its place.
    """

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

    replacement: Any = Diverting(original.__name__, (original,), {"__module__": "torch", "__doc__": original.__doc__})
    return replacement


class _DeviceFinder(pickle.Pickler):
    """Visits all that a queue would send, and copies no tensor."""

    has_found = False

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.has_found |= _is_mps(value)
        return 0


def _fetch_batch(wrapped: Callable[..., Any], _: object, args: _Args, kwargs: _Kwargs) -> Any:
    """Raises where the loader hears of it. The worker's queue would print the error, and drop the batch."""
    batch = wrapped(*args, **kwargs)
    if torch.utils.data.get_worker_info() is not None:
        finder = _DeviceFinder(io.BytesIO())
        with suppress(Exception):  # the queue has more ways to pickle, and its own errors
            finder.dump(batch)
        if finder.has_found:
            raise RuntimeError("Shared memory is only available on CPU, so a worker cannot send an mps tensor.")
    return batch


def _new_storage(wrapped: Callable[..., Any], _: object, args: _Args, kwargs: _Kwargs) -> Any:
    if not _names_device(kwargs.get("device")):
        return wrapped(*args, **kwargs)
    return memory.to_device(wrapped(*args, **kwargs | {"device": memory.CPU}))


def _resize_storage(wrapped: Callable[..., Any], storage: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if not _names_device(storage.device):
        return wrapped(*args, **kwargs)
    memory.resize(storage, *args, **kwargs)
    return storage
