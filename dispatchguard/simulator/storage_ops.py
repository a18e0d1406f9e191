"""Kernels that allocate, resize and copy. They are no jobs, so shapes of any size pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import counters, limits, memory


def _allocate(factory: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    limits.check_storable(options.get("dtype") or torch.get_default_dtype())
    return memory.adopt(factory(*args, **options | {"device": memory.CPU, "pin_memory": False}))


def _junk(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def allocate(*args: Any, **options: Any) -> torch.Tensor:
        tensor = _allocate(factory, *args, **options)
        memory.fill_with_junk(memory.to_host(tensor.untyped_storage()))
        return tensor

    return allocate


def _zeros(size: list[int], **options: Any) -> torch.Tensor:
    """`_efficientzerotensor_mps` allocates nothing, and so takes any dtype."""
    return memory.adopt(torch.zeros(size, dtype=options.get("dtype"), device=memory.CPU))


def _resize(tensor: torch.Tensor, size: list[int], **options: Any) -> torch.Tensor:
    host = memory.lend(tensor).resize_(size, **options)
    memory.fill_with_junk(host.untyped_storage(), start=tensor.untyped_storage().nbytes())
    memory.settle(tensor, host)
    return tensor


def _set_storage(tensor: torch.Tensor, source: Any, *geometry: Any) -> torch.Tensor:
    storage = source.untyped()
    if storage.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on different device '
            f'"{storage.device}".  This is no longer allowed; the devices must match.'
        )
    host = torch.empty(0, dtype=tensor.dtype).set_(memory.to_host(storage), *geometry)
    memory.follow(storage)
    private.set_storage(tensor, storage, host)
    return tensor


def _set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _set_storage(tensor, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _set_nothing(tensor: torch.Tensor) -> torch.Tensor:
    return _set_storage(tensor, memory.to_device(torch.UntypedStorage(0)))


def _copy(target: torch.Tensor, source: torch.Tensor | complex, non_blocking: bool = False) -> torch.Tensor:
    def on_host(side: Any) -> Any:
        if not isinstance(side, torch.Tensor) or side.device != memory.device():
            return side
        if isinstance(source, torch.Tensor) and source.dtype != target.dtype:
            limits.check_computable(side.dtype)
        return memory.lend_as_it_is(side)

    on_host(target).copy_(on_host(source))
    if isinstance(source, torch.Tensor) and source.device != target.device:
        counters.count_bytes("copied", target.nbytes)
    return target


def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return _copy(target, source)


def _copy_from_and_resize(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    resize = _resize if target.device == memory.device() else torch.Tensor.resize_
    return _copy(resize(target, list(source.shape)), source)


KERNELS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": _junk(torch.empty),
    "empty_strided": _junk(torch.empty_strided),
    "_efficientzerotensor": _zeros,
    "resize_": _resize,
    "set_": _set_nothing,
    "set_.source_Storage": _set_storage,
    "set_.source_Storage_storage_offset": _set_storage,
    "set_.source_Tensor": _set_tensor,
    "is_set_to": lambda a, b: private.call_cpu_kernel(torch.ops.aten.is_set_to.default, a, b),
    "record_stream": lambda tensor, stream: None,
    "copy_": _copy,
    "_copy_from": _copy_from,
    "_copy_from_and_resize": _copy_from_and_resize,
}
