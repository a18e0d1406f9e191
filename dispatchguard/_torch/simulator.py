"""The private torch names that the simulator uses."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import wrapt
from torch._ops import OpOverload as Op

_C: Any = torch._C
_Key = _C.DispatchKey
_CPU_KEYS = _C.DispatchKeySet(_Key.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


def _key_set(*names: str) -> Any:
    return functools.reduce(lambda a, b: a | b, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


_INCLUDED = _key_set("BackendSelect")
_EXCLUDED = _key_set(
    *("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"),
    *("AutocastCPU", "AutocastPrivateUse1", "Python", "PythonTLSSnapshot"),
)
_AUTOCAST = _key_set("AutocastPrivateUse1")

no_torch_function: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
takes_numbers_as_tensors: Callable[[str], bool] = _C._should_allow_numbers_as_tensors
storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = _C._construct_storage_from_data_pointer


def below_dispatch_modes() -> AbstractContextManager[None]:
    """Calls go straight to backend kernels, whatever keys the caller has switched on or off."""
    return _C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)


def below_autocast() -> AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def find_op(name: str) -> Op:
    """The aten overload called `name`, such as "add.Tensor" or "mm"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def schema(op: Op) -> Any:
    return op._schema


def call_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel (or the composite that serves the CPU) on the arguments as they are."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def aten_ops_registered_for(key: str) -> list[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def tensor_over(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """A tensor on the device of `storage`, with the dtype, geometry and lazy signs of `like`."""
    if storage.device.type == "cpu":
        tensor = torch.empty(0, dtype=like.dtype, device="cpu")
        tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    else:
        tensor = _C._acc.create_empty_tensor((0,), like.dtype)
        set_storage(tensor, storage, like)
    if like.is_conj():
        _C._set_conj(tensor, True)
    if like.is_neg():
        _C._set_neg(tensor, True)
    return tensor


def set_storage(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> None:
    call_cpu_kernel(_SET_STORAGE, tensor, storage, like.storage_offset(), like.shape, like.stride())


@functools.cache
def _storage_fields() -> tuple[int, int]:
    """Which words of a c10::StorageImpl hold its address and its size, found by planting known values."""
    address, size = 0x5EED_0000_0040, 0x0BAD_5EED
    probe = storage_at(address, torch.device("cpu"), size)
    words = list((ctypes.c_int64 * 10).from_address(probe._cdata))
    if words.count(address) != 1 or words.count(size) != 1:
        raise RuntimeError(f"The MPS simulator does not know the storage layout of torch {torch.__version__}.")
    return words.index(address), words.index(size)


def repoint(storage: torch.UntypedStorage, address: int, nbytes: int) -> None:
    """Aim a storage made by `storage_at` at other memory. It owns none, so these two words are all its state.

    Torch resizes a storage through the device's allocator, which cannot be written in Python.
    """
    words = (ctypes.c_int64 * 10).from_address(storage._cdata)
    address_field, size_field = _storage_fields()
    words[address_field], words[size_field] = address, nbytes


def _generator_words(generator: Any) -> Any:
    return (ctypes.c_uint64 * 24).from_address(generator._cdata)


def keep_identity(generator: torch.Generator) -> None:
    """Make kernels and dispatch modes receive this very object, not a new `torch.Generator` for the same stream.

    A c10::GeneratorImpl points back at its Python object only if C++ made that object, as it does for a clone.
    Torch clears the pointer when the object dies.
    """
    clone = _C.Generator().clone_state()
    for field, word in enumerate(_generator_words(clone)):
        if word == id(clone):
            _generator_words(generator)[field] = id(generator)
            return


def has_real_mps() -> bool:
    return _C._mps_is_available()


def custom_backend_name() -> str | None:
    """The name under which some library has claimed PrivateUse1, if one has."""
    name = _C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def claim_custom_backend(on_query: Callable[[], None]) -> None:
    """Make "mps" the name of PrivateUse1, so that torch itself parses and prints it, on every thread.

    `on_query` runs first whenever C++ asks the device for its type.
    """
    from torch.utils.backend_registration import _DummyPrivateUse1Hook

    class DeviceGuard(_C._acc.DeviceGuard):
        def type_(self) -> Any:
            on_query()
            return _C._autograd.DeviceType.PrivateUse1

    _storage_fields()  # the last step that can fail comes before the first that cannot be undone
    # Torch reserves the lower-case spelling, lowers whichever it is given, and looks that up before its own devices.
    torch.utils.rename_privateuse1_backend("MPS")
    _C._acc.register_python_privateuseone_hook(_DummyPrivateUse1Hook())
    _C._acc.register_python_privateuseone_device_guard(DeviceGuard())


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    wrapt.wrap_function_wrapper(torch.autograd, "_engine_run_backward", wrapper)


_BINDINGS = {
    "is_available": "_mps_is_available",
    "is_macos_or_newer": "_mps_is_on_macos_or_newer",
    "get_name": "_mps_get_name",
    "get_core_count": "_mps_get_core_count",
    "default_generator": "_mps_get_default_generator",
    "synchronize": "_mps_deviceSynchronize",
    "synchronize_accelerator": "_accelerator_synchronizeDevice",
    "accelerator_has_allocator": "_accelerator_isAllocatorInitialized",
    "empty_cache": "_mps_emptyCache",
    "set_memory_fraction": "_mps_setMemoryFraction",
    "current_allocated_memory": "_mps_currentAllocatedMemory",
    "driver_allocated_memory": "_mps_driverAllocatedMemory",
    "recommended_max_memory": "_mps_recommendedMaxMemory",
    "start_trace": "_mps_profilerStartTrace",
    "stop_trace": "_mps_profilerStopTrace",
    "acquire_event": "_mps_acquireEvent",
    "release_event": "_mps_releaseEvent",
    "record_event": "_mps_recordEvent",
    "wait_for_event": "_mps_waitForEvent",
    "synchronize_event": "_mps_synchronizeEvent",
    "query_event": "_mps_queryEvent",
    "elapsed_time": "_mps_elapsedTimeOfEvents",
}


def bind_mps(**functions: Callable[..., Any]) -> None:
    """Supply the C functions behind `torch.mps` and `torch.backends.mps`, so that early imports of those work too."""
    for name, function in functions.items():
        setattr(_C, _BINDINGS[name], function)
    _C._has_mps = True
    for cached in vars(torch.backends.mps).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()
