"""One call's tensors on their way to the CPU and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard._torch.tensors import coo_like, coo_parts, storage_id
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import is_overwritten, is_written
from dispatchguard.policy.ops.shapes import span
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.shared_memory import alias, alias_tensor, is_unified
from dispatchguard.remedies.substitution import run_with_substitutes

_ALIGNMENT = 16
_CPU = torch.device("cpu")


class Use(NamedTuple):
    """The bytes that one tensor of a call reaches."""

    tensor: Tensor
    start: int  # byte range in the storage
    stop: int
    read: bool
    written: bool


class HostTransfer:
    """Brings one call's tensors to the CPU and its writes back. Shared memory is used in place, to save copies."""

    def __init__(self, device: torch.device, convert: Callable[[Tensor], Tensor] | None = None) -> None:
        """`convert` changes each result before it is uploaded."""
        self.device = device
        self.convert = convert
        self.bytes_moved = 0
        self.has_aliased = False
        self._is_idle = False  # whether the device has finished all that was queued
        self._aliased: dict[torch.UntypedStorage, Tensor] = {}  # by a host storage, a device tensor over the same bytes
        self._coo_parts: dict[int, tuple[Tensor, Tensor]] = {}  # as they were downloaded, by the sparse tensor's id

    def run(
        self, call: Call, kernel: Callable[[Call], Any], ready: dict[int, Tensor] | None = None, may_alias: bool = True
    ) -> Any:
        """Runs `kernel` on host versions of the call's tensors. `ready` has some, by the original's id."""
        hosts = self._host_tensors(call, ready or {}, may_alias)
        for _, tensor in call.tensors:
            # `_foreach_copy_` can leave even an integer tensor with a gradient function.
            if tensor.requires_grad and id(tensor) in hosts and (tensor.is_floating_point() or tensor.is_complex()):
                hosts[id(tensor)].requires_grad = True  # else `_sparse_mm_reduce_impl` saves nothing for its backward
        stays_on_host = (call.device is not None and call.device.type == "cpu") or _compresses_on_mps(call)
        try:
            return run_with_substitutes(
                call,
                lambda argument, tensor: hosts.get(id(tensor), tensor),
                self._write_back,
                lambda position, result: result if stays_on_host else self.upload(result),
                lambda host_call: kernel(_for_cpu(host_call)),
            )
        finally:
            if self.has_aliased:
                torch.mps.synchronize()  # as _host_alias_storage demands after host access; nothing is queued

    def to_host(self, call: Call, ready: dict[int, Tensor] | None = None) -> Call:
        """A copy of the call that shares nothing writable with it."""
        hosts = self._host_tensors(call, ready or {}, may_alias=False)
        hosts |= {id(t): t.clone() for argument, t in call.tensors if t.is_cpu and is_written(call, argument)}
        return _for_cpu(call.map_tensors(lambda _, tensor: hosts.get(id(tensor), tensor)))

    def _host_tensors(self, call: Call, ready: dict[int, Tensor], may_alias: bool) -> dict[int, Tensor]:
        hosts = dict(ready)
        aliases: dict[int, torch.UntypedStorage | None] = {}
        to_copy: dict[int, list[Use]] = {}
        if call.op.namespace != "aten":
            # An alias cannot grow. ATen's ops find that out before they write and can start again, unlike others.
            aliases = {storage_id(t): None for each, t in call.tensors if each.written and t.layout is torch.strided}
        for argument, tensor in call.tensors:
            if tensor.is_cpu or id(tensor) in hosts:
                continue
            if tensor.layout is not torch.strided:
                hosts[id(tensor)] = self._download_coo(tensor) if tensor.is_sparse else tensor.cpu()
            elif tensor.numel() == 0:
                nothing = torch.empty(0, dtype=tensor.dtype, device="cpu")
                nothing.as_strided_(tensor.shape, tensor.stride(), tensor.storage_offset())
                hosts[id(tensor)] = raw_bytes.with_lazy_bits_of(tensor, nothing)
            else:
                if (key := storage_id(tensor)) not in aliases:
                    aliases[key] = self._alias(tensor) if may_alias else None
                if (storage := aliases[key]) is None:
                    to_copy.setdefault(key, []).append(use_of(call, argument, tensor))
                else:
                    hosts[id(tensor)] = raw_bytes.tensor_over(storage, raw_bytes.byte_offset(tensor), tensor)
        for uses in to_copy.values():
            for group in overlapping(uses):
                hosts.update(self._fetch(group))
        return hosts

    def _alias(self, tensor: Tensor) -> torch.UntypedStorage | None:
        if (storage := alias(tensor.untyped_storage()) if self._shares_memory() else None) is not None:
            self._aliased[storage] = tensor
        return storage

    def _shares_memory(self) -> bool:
        """Whether the CPU can work on the device's buffers. If so, this waits until the device is idle."""
        if not self._is_idle and (self.has_aliased or is_unified(self.device.type)):
            torch.mps.synchronize()
            self._is_idle = self.has_aliased = True
        return self._is_idle

    def _fetch(self, uses: list[Use]) -> Iterator[tuple[int, Tensor]]:
        """Copies views that overlap as one run of bytes, which keeps their overlap and their strides."""
        start = min(use.start for use in uses) // _ALIGNMENT * _ALIGNMENT
        stop = max(use.stop for use in uses)
        distinct = {id(use.tensor): use.tensor for use in uses}
        read = any(use.read for use in uses)
        if len(distinct) == 1 or not any(use.written for use in uses):
            cores = [raw_bytes.unexpanded(tensor) for tensor in distinct.values()]
            is_thin = 2 * sum(core.nbytes for core in cores) < stop - start
            if is_thin or (len(cores) == 1 and raw_bytes.is_dense(cores[0])):
                for key, tensor in distinct.items():
                    yield key, self.download(tensor, read)
                return
        host = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        if read:
            device_bytes = torch.empty(0, dtype=torch.uint8, device=uses[0].tensor.device)
            self._copy(host, device_bytes.set_(uses[0].tensor.untyped_storage(), start, host.shape, (1,)))
        for use in uses:
            yield id(use.tensor), raw_bytes.tensor_over(host.untyped_storage(), use.start - start, use.tensor)

    def download(self, tensor: Tensor, read: bool = True) -> Tensor:
        core = raw_bytes.unexpanded(tensor)
        host = raw_bytes.with_lazy_bits_of(core, torch.empty_like(core, device="cpu"))
        if read and host.numel():
            self._copy(host, core)
        return host if core is tensor else host.expand(tensor.shape)

    def _download_coo(self, tensor: Tensor) -> Tensor:
        host = _map_coo(self.download, tensor)
        self._coo_parts[id(tensor)] = coo_parts(host)
        return host

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """Through an alias if there is one, since each copy by the device is a wait for it."""
        aliased = alias_tensor(source if target.is_cpu else target) if self._shares_memory() else None
        if aliased is None:
            raw_bytes.copy_bits(target, source)
            self.bytes_moved += source.nbytes
        else:
            raw_bytes.copy_bits(*((target, aliased) if target.is_cpu else (aliased, source)))

    def _write_back(self, tensor: Tensor, host: Tensor) -> None:
        if id(tensor) in self._coo_parts:
            self._write_back_coo(tensor, host)
        elif tensor.layout is not torch.strided:
            tensor.data = self.upload(host) if host.is_sparse else host.to(tensor.device)
        elif host.untyped_storage() not in self._aliased and tensor.numel():
            self._is_idle = False  # `resize_` may have queued a copy, into a buffer that queued work still uses
            self._copy(raw_bytes.unexpanded(tensor), raw_bytes.unexpanded(host))

    def _write_back_coo(self, tensor: Tensor, host: Tensor) -> None:
        """A kernel writes into the indices and values, which aliases share, or replaces them. This does the same."""
        parts = []
        for part, given, left in zip(coo_parts(tensor), self._coo_parts[id(tensor)], coo_parts(host), strict=True):
            is_kept = storage_id(left) == storage_id(given) and left.shape == given.shape == part.shape
            if is_kept:
                self._write_back(part, left)
            parts.append(part if is_kept else self.upload(left))
        tensor.data = coo_like(host, *parts)

    def allocate(self, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._is_idle = False  # another thread's queued work may still use a recycled buffer
        return raw_bytes.allocate(shape, strides, dtype, self.device)

    def upload(self, host: Tensor) -> Tensor:
        if not host.is_cpu:
            return host
        host = self.convert(host) if self.convert else host
        if host.layout is torch.sparse_coo:
            return _map_coo(self.upload, host)
        if host.layout is not torch.strided or host.is_quantized or host.is_nested:
            try:
                return host.to(self.device)
            except NotImplementedError:
                raise layout_error("quantized" if host.is_quantized else host.layout, self.device.type) from None
        if (owner := self._aliased.get(host.untyped_storage())) is not None:
            return raw_bytes.view_like(owner, host)
        placed = raw_bytes.with_lazy_bits_of(host, self.allocate(host.shape, host.stride(), host.dtype))
        if host.numel():
            self._copy(raw_bytes.unexpanded(placed), raw_bytes.unexpanded(host))
        return placed


def layout_error(layout: object, device: str) -> GuardError:
    return GuardError(
        f"{device} cannot hold a {str(layout).removeprefix('torch.')} tensor. "
        "Keep it on the CPU, or use a dense tensor or a sparse COO one (`to_sparse()`)."
    )


def _compresses_on_mps(call: Call) -> bool:
    """MPS has no CSR. PyG converts each COO matrix to that before it multiplies, and the product can come back."""
    return call.op.packet == "aten._to_sparse_csr" and call["self"].is_sparse and call["self"].is_mps


def _map_coo(move: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    return coo_like(tensor, *map(move, coo_parts(tensor)))


def _for_cpu(call: Call) -> Call:
    return call.replace(device=_CPU) if call.op.takes_device else call


def use_of(call: Call, argument: Argument, tensor: Tensor) -> Use:
    start = raw_bytes.byte_offset(tensor)
    stop = start + span(tensor.shape, tensor.stride()) * tensor.element_size()
    return Use(tensor, start, stop, not is_overwritten(call, argument), is_written(call, argument))


def overlapping(uses: list[Use]) -> list[list[Use]]:
    groups: list[list[Use]] = []
    reach = 0
    for use in sorted(uses, key=lambda use: use.start):
        if not groups or use.start >= reach:
            groups.append([])
        groups[-1].append(use)
        reach = max(reach, use.stop)
    return groups
