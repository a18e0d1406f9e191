"""The private torch names that the simulator uses, and every patch that it puts on torch."""

from __future__ import annotations

import ctypes
import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from dispatchguard._torch import private
from dispatchguard._torch.dispatch import ABOVE_KERNELS, ExcludeKeys, NoTorchFunction, key_set
from dispatchguard._torch.operators import OpOverload, names_with_kernel
from dispatchguard.errors import GuardError

if TYPE_CHECKING:
    from torch._ops import OpOverload as Op
else:
    Op = OpOverload

# All that a strided tensor has besides its storage: dtype, offset, shape, strides and the two lazy signs.
Geometry = tuple[torch.dtype, Any, torch.Size, tuple[int, ...], bool, bool]

_MAC_ONLY = "a C function behind torch.mps or torch.backends.mps, which only a Mac build implements"
_ACCELERATOR = "torch.accelerator asks the device's C++ guard or allocator, which Python cannot supply"
_WORKER = "a DataLoader would wait for ever for a batch that its worker cannot send"

# Every attribute of torch that the simulator sets, for good: its path under `torch`, and why.
PATCHES = {
    "is_mps": ("Tensor.is_mps", "it tests the C++ device type, not the device's name"),
    "Generator": ("Generator", "a device's generator cannot be defined in Python"),
    "Event": ("Event", "a device's event cannot be defined in Python"),
    "new_storage": ("UntypedStorage.__new__", "torch.load allocates through the device's allocator, and there is none"),
    "resize_storage": ("UntypedStorage.resize_", "it needs the device's allocator too"),
    "run_backward": ("autograd._engine_run_backward", "backward must stay on the calling thread, and keep its error"),
    "fetch_indexed": ("utils.data._utils.fetch._MapDatasetFetcher.fetch", _WORKER),
    "fetch_iterated": ("utils.data._utils.fetch._IterableDatasetFetcher.fetch", _WORKER),
    "amp_dtypes": ("mps.get_amp_supported_dtype", "torch.autocast asks this of a custom device's module"),
    "manual_seed_all": ("mps.manual_seed_all", "torch.manual_seed asks this of a custom device's module"),
    "current_stream": ("mps.current_stream", "from torch 2.16, events ask for a stream"),
    "is_built": ("_C._has_mps", "torch.backends.mps.is_built returns it"),
    "is_available": ("_C._mps_is_available", _MAC_ONLY),
    "is_macos_or_newer": ("_C._mps_is_on_macos_or_newer", _MAC_ONLY),
    "get_name": ("_C._mps_get_name", _MAC_ONLY),
    "get_core_count": ("_C._mps_get_core_count", _MAC_ONLY),
    "default_generator": ("_C._mps_get_default_generator", _MAC_ONLY),
    "synchronize": ("_C._mps_deviceSynchronize", _MAC_ONLY),
    "synchronize_accelerator": ("_C._accelerator_synchronizeDevice", _ACCELERATOR),
    "accelerator_has_allocator": ("_C._accelerator_isAllocatorInitialized", _ACCELERATOR),
    "memory_info": ("_C._accelerator_getMemoryInfo", _ACCELERATOR),
    "compile_shader": ("_C._mps_compileShader", _MAC_ONLY),
    "load_shaders": ("_C._mps_loadMetalllib", _MAC_ONLY),
    "load_shader_file": ("_C._mps_loadMetallibFromPath", _MAC_ONLY),
    "can_capture": ("_C._mps_isCaptureEnabled", _MAC_ONLY),
    "is_capturing": ("_C._mps_isCapturing", _MAC_ONLY),
    "empty_cache": ("_C._mps_emptyCache", _MAC_ONLY),
    "set_memory_fraction": ("_C._mps_setMemoryFraction", _MAC_ONLY),
    "current_allocated_memory": ("_C._mps_currentAllocatedMemory", _MAC_ONLY),
    "driver_allocated_memory": ("_C._mps_driverAllocatedMemory", _MAC_ONLY),
    "recommended_max_memory": ("_C._mps_recommendedMaxMemory", _MAC_ONLY),
    "host_alias": ("_C._mps_host_alias_storage", f"{_MAC_ONLY}; set only during an audit"),
    "start_trace": ("_C._mps_profilerStartTrace", _MAC_ONLY),
    "stop_trace": ("_C._mps_profilerStopTrace", _MAC_ONLY),
    "acquire_event": ("_C._mps_acquireEvent", _MAC_ONLY),
    "release_event": ("_C._mps_releaseEvent", _MAC_ONLY),
    "record_event": ("_C._mps_recordEvent", _MAC_ONLY),
    "wait_for_event": ("_C._mps_waitForEvent", _MAC_ONLY),
    "synchronize_event": ("_C._mps_synchronizeEvent", _MAC_ONLY),
    "query_event": ("_C._mps_queryEvent", _MAC_ONLY),
    "elapsed_time": ("_C._mps_elapsedTimeOfEvents", _MAC_ONLY),
}

_CPU_KEYS = key_set("CPU")
_SPARSE_CPU_KEYS = key_set("SparseCPU")
_INCLUDED = key_set("BackendSelect")
_EXCLUDED = ABOVE_KERNELS | key_set("Python", "PythonTLSSnapshot")
_AUTOCAST = key_set("AutocastPrivateUse1")
_NEW_SPARSE = private("ops.aten._sparse_coo_tensor_with_dims_and_tensors.default")
_redispatch_set_storage = private("ops.aten.set_.source_Storage_storage_offset._handle").redispatch_boxed

_ForceKeys = private("_C._ForceDispatchKeyGuard")
_empty_on_device = private("_C._acc.create_empty_tensor")
_set_conj, _set_neg = private("_C._set_conj"), private("_C._set_neg")
_Generator = private("_C.Generator")

no_torch_function: Callable[[], AbstractContextManager[None]] = NoTorchFunction
takes_numbers_as_tensors: Callable[[str], bool] = private("_C._should_allow_numbers_as_tensors")
storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] = private(
    "_C._construct_storage_from_data_pointer"
)


def original(patch_name: str) -> Any:
    return private(PATCHES[patch_name][0])


def patch(**replacements: object) -> None:
    for name, replacement in replacements.items():
        owner, _, attribute = PATCHES[name][0].rpartition(".")
        setattr(private(owner) if owner else torch, attribute, replacement)
    for cached in vars(torch.backends.mps).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()


def with_host_aliaser(aliaser: Callable[[torch.UntypedStorage], torch.UntypedStorage]) -> AbstractContextManager[Any]:
    return mock.patch(f"torch.{PATCHES['host_alias'][0]}", aliaser, create=True)


def below_dispatch_modes() -> AbstractContextManager[None]:
    """Calls go straight to backend kernels, whatever keys the caller has switched on or off."""
    return _ForceKeys(_INCLUDED, _EXCLUDED)


def below_autocast() -> AbstractContextManager[None]:
    return ExcludeKeys(_AUTOCAST)


def find_op(name: str) -> Op:
    """The aten overload called `name`, such as "add.Tensor" or "mm"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def schema(op: Op) -> Any:
    return op._schema


def call_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel (or the composite that serves the CPU) on the arguments as they are."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def runs_on_cpu(op: Op) -> bool:
    return private("_C._dispatch_has_computed_kernel_for_dispatch_key")(op.name(), "CPU")


def entry_point_of(op: Op) -> Callable[..., Any]:
    """What calling the op calls."""
    return op._op


def cpu_kernel_of(op: Op) -> Callable[..., Any]:
    return functools.partial(op._handle.redispatch_boxed, _CPU_KEYS)


def call_sparse_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(_SPARSE_CPU_KEYS, *args, **kwargs)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values, coalesced or not."""
    return tensor._indices(), tensor._values()


def sparse_over(indices: torch.Tensor, values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A COO tensor that shares these indices and values, with the shape of `like`."""
    options = {"dtype": like.dtype, "layout": torch.sparse_coo, "device": values.device}
    shape = (like.sparse_dim(), like.dense_dim(), like.shape)
    tensor = call_sparse_cpu_kernel(_NEW_SPARSE, *shape, indices, values, **options)
    return tensor._coalesced_(like.is_coalesced())


def aten_ops_registered_for(key: str) -> list[str]:
    names = names_with_kernel(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def tensor_on_storage(storage: torch.UntypedStorage, geometry: Geometry, on_host: bool = True) -> torch.Tensor:
    dtype, offset, shape, strides, is_conj, is_neg = geometry
    if on_host:
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
    else:
        _redispatch_set_storage(_CPU_KEYS, tensor := _empty_on_device((0,), dtype), storage, offset, shape, strides)
    if is_conj:
        _set_conj(tensor, True)
    if is_neg:
        _set_neg(tensor, True)
    return tensor


def set_storage(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> None:
    _redispatch_set_storage(_CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())


@functools.cache
def _storage_fields() -> tuple[int, int]:
    """Which words of a c10::StorageImpl hold its address and its size, found by planting known values."""
    address, size = 0x5EED_0000_0040, 0x0BAD_5EED
    probe = storage_at(address, torch.device("cpu"), size)
    words = list((ctypes.c_int64 * 10).from_address(probe._cdata))
    if words.count(address) != 1 or words.count(size) != 1:
        raise GuardError(f"The MPS simulator does not know the storage layout of torch {torch.__version__}.")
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
    clone = _Generator().clone_state()
    for field, word in enumerate(_generator_words(clone)):
        if word == id(clone):
            _generator_words(generator)[field] = id(generator)
            return


def is_given_default_device() -> bool:
    """Whether the op now running is a factory that named no device, and got that of `torch.set_default_device`."""
    supplier = private("utils._device.DeviceContext.__torch_function__").__code__
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is supplier:
            return frame.f_locals["kwargs"].get("device") is frame.f_locals["self"].device
    return False


def has_real_mps() -> bool:
    return private("_C._mps_is_available")()


def custom_backend_name() -> str | None:
    """The name under which some library has claimed PrivateUse1, if one has."""
    name = private("_C._get_privateuse1_backend_name")()
    return None if name == "privateuseone" else name


def claim_custom_backend(on_query: Callable[[], None]) -> None:
    """Make "mps" the name of PrivateUse1, so that torch itself parses and prints it, on every thread.

    `on_query` runs first whenever C++ asks the device for its type.
    """
    hooks = private("utils.backend_registration._DummyPrivateUse1Hook")()
    register_hooks = private("_C._acc.register_python_privateuseone_hook")
    register_guard = private("_C._acc.register_python_privateuseone_device_guard")
    device_type = private("_C._autograd.DeviceType.PrivateUse1")

    class DeviceGuard(private("_C._acc.DeviceGuard")):  # type: ignore[misc]
        def type_(self) -> Any:
            on_query()
            return device_type

    _storage_fields()  # the last step that can fail comes before the first that cannot be undone
    # Torch reserves the lower-case spelling, lowers whichever it is given, and looks that up before its own devices.
    torch.utils.rename_privateuse1_backend("MPS")
    register_hooks(hooks)
    register_guard(DeviceGuard())


def lasting_library(namespace: str) -> torch.library.Library:
    """An ordinary library's kernels go in an `atexit` handler, ahead of the program's last ops."""
    library = torch.library.Library(namespace, "IMPL")
    library.m = private("_C._dispatch_library")("IMPL", namespace, "")  # the handler holds the first one
    return library
