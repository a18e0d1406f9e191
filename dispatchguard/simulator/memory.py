"""Device memory: each device storage is a window on a host storage, which it keeps alive."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import torch

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import counters

CPU = torch.device("cpu")

_JUNK = 0x7F  # huge as a float or an integer, in every width
_JUNK_LIMIT = 1 << 20  # larger buffers stay untouched, so that they cost no memory until they are written

_View = tuple[private.Geometry, torch.Tensor]


@functools.cache
def device() -> torch.device:
    """Not a constant: "mps" names the simulated device only once the simulator is installed."""
    return torch.device("mps", 0)


class _Buffer:
    """Owns the host memory behind one device storage, and keeps the CPU tensor that last covered it."""

    __slots__ = ("__weakref__", "host", "last_view")

    def __init__(self, host: torch.UntypedStorage, nbytes: int, last_view: _View | None = None) -> None:
        self.host, self.last_view = host, last_view
        counters.count_allocation(self, nbytes)


def to_device(host: torch.UntypedStorage, view: _View | None = None) -> torch.UntypedStorage:
    storage = private.storage_at(host.data_ptr(), device(), nbytes := host.nbytes())
    storage.__dict__["buffer"] = _Buffer(host, nbytes, view)
    return storage


def to_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    if buffer := vars(storage).get("buffer"):
        return buffer.host
    return private.storage_at(storage.data_ptr(), CPU, storage.nbytes())  # a slice of a storage, made by torch


def host_alias(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same bytes in a host storage that cannot grow, as a Mac lends them."""
    window = private.storage_at(storage.data_ptr(), CPU, storage.nbytes())
    vars(window)["lender"] = storage
    return window


def follow(storage: torch.UntypedStorage) -> None:
    """Catch up with a host storage that was resized. The device storage keeps its identity, so views follow too."""
    host = to_host(storage)
    if host.nbytes() != storage.nbytes() or host.data_ptr() != storage.data_ptr():
        private.repoint(storage, host.data_ptr(), host.nbytes())
        vars(storage)["buffer"] = _Buffer(host, host.nbytes())


def fill_with_junk(host: torch.UntypedStorage, start: int = 0) -> None:
    if 0 < (length := host.nbytes() - start) <= _JUNK_LIMIT:
        ctypes.memset(host.data_ptr() + start, _JUNK, length)


def resize(storage: torch.UntypedStorage, nbytes: int) -> None:
    host, kept = to_host(storage), storage.nbytes()
    host.resize_(nbytes)
    fill_with_junk(host, kept)
    follow(storage)


def lend(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same bytes."""
    if tensor.is_sparse:
        return _with_parts(tensor, lend)
    return private.tensor_on_storage(to_host(tensor.untyped_storage()), private.geometry_of(tensor))


def lend_as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    """Like `lend`, for a caller that changes no metadata. The view is cached, as it costs more than a small op."""
    if tensor.is_sparse or (buffer := tensor.untyped_storage().__dict__.get("buffer")) is None:
        return lend(tensor)
    geometry, view = private.geometry_of(tensor), buffer.last_view
    if view is None or view[0] != geometry:
        view = buffer.last_view = geometry, private.tensor_on_storage(buffer.host, geometry)
    return view[1]


def adopt(host: torch.Tensor) -> torch.Tensor:
    """A device tensor that takes over the bytes of a new CPU tensor."""
    if host.is_sparse:
        return _with_parts(host, adopt)
    if host.layout is not torch.strided:
        raise NotImplementedError("Could not run this op with arguments from the 'SparseCsrMPS' backend.")
    geometry = private.geometry_of(host)
    return private.tensor_on_storage(to_device(host.untyped_storage(), (geometry, host)), geometry, on_host=False)


def _with_parts(sparse: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    indices, values = private.sparse_parts(sparse)
    return private.sparse_over(move(indices), move(values), like=sparse)


def _settle_sparse(tensor: torch.Tensor, host: torch.Tensor) -> None:
    def layout(side: torch.Tensor) -> list[object]:
        parts = private.sparse_parts(side)
        return [side.shape, side.is_coalesced(), *((part.data_ptr(), part.shape) for part in parts)]

    for part in private.sparse_parts(tensor):
        follow(part.untyped_storage())
    if layout(host) != layout(tensor):  # the kernel put other indices or values in, as `add_` does
        tensor.copy_(adopt(host))


def settle(tensor: torch.Tensor, host: torch.Tensor) -> None:
    """Give a device tensor the shape that a CPU kernel gave to its view on the host."""
    if tensor.is_sparse:
        return _settle_sparse(tensor, host)
    storage = tensor.untyped_storage()
    follow(storage)
    if (host.shape, host.stride(), host.storage_offset()) != (tensor.shape, tensor.stride(), tensor.storage_offset()):
        private.set_storage(tensor, storage, host)
