"""One call's tensors on their way to the CPU and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard._torch.tensors import storage_id
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import span
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.shared_memory import alias, is_unified
from dispatchguard.remedies.substitution import is_written, run_with_substitutes

_ALIGNMENT = 16
_CPU = torch.device("cpu")
# What these held before does not matter.
_OVERWRITERS = frozenset(
    f"aten.{name}_" for name in ("copy", "fill", "zero", "uniform", "normal", "random", "exponential", "bernoulli")
)


class _Use(NamedTuple):
    tensor: Tensor
    start: int  # byte range in the storage
    stop: int
    read: bool
    written: bool


class HostTransfer:
    def __init__(self, device: torch.device, may_alias: bool = True) -> None:
        self.device = device
        self.may_alias = may_alias
        self.aliases = False
        self.bytes_moved = 0
        self._in_place: set[int] = set()

    def run(self, call: Call, kernel: Callable[[Call], Any], lent: dict[int, Tensor] | None = None) -> Any:
        """Runs `kernel` on host versions of the call's tensors. `lent` has ready ones, by the original's id."""
        hosts = self.lend(call, lent or {})
        stays_on_host = call.device is not None and call.device.type == "cpu"

        def on_host(host_call: Call) -> Any:
            return kernel(host_call.replace(device=_CPU) if call.op.takes_device else host_call)

        try:
            return run_with_substitutes(
                call,
                lambda argument, tensor: hosts.get(id(tensor), tensor),
                self._write_back,
                lambda position, result: result if stays_on_host else self.upload(result),
                on_host,
            )
        finally:
            if self.aliases:
                torch.mps.synchronize()  # as _host_alias_storage demands after host access

    def lend(self, call: Call, ready: dict[int, Tensor]) -> dict[int, Tensor]:
        hosts = dict(ready)
        away = [(argument, t) for argument, t in call.tensors if not t.is_cpu and id(t) not in hosts]
        writes = any(is_written(call, argument) for argument, _ in away)
        by_storage: dict[int, list[_Use]] = {}
        for argument, tensor in away:
            if tensor.layout is not torch.strided:
                hosts[id(tensor)] = tensor.cpu()
            elif tensor.numel() == 0:
                hosts[id(tensor)] = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            elif not writes and raw_bytes.is_small_and_plain(tensor):
                hosts[id(tensor)] = self.download_small(tensor)
            else:
                by_storage.setdefault(storage_id(tensor), []).append(_use(call, argument, tensor))
        for uses in by_storage.values():
            hosts.update(self._alias(uses) or {k: v for group in _overlapping(uses) for k, v in self._fetch(group)})
        return hosts

    def download_small(self, tensor: Tensor) -> Tensor:
        self.bytes_moved += tensor.nbytes
        return raw_bytes.moved(tensor, _CPU)

    def start_aliasing(self) -> bool:
        if not self.aliases and self.may_alias and is_unified(self.device.type):
            torch.mps.synchronize()
            self.aliases = True
        return self.aliases

    def _alias(self, uses: list[_Use]) -> dict[int, Tensor] | None:
        if max(use.stop - use.start for use in uses) < raw_bytes.SMALL_BYTES or not self.start_aliasing():
            return None
        if (storage := alias(uses[0].tensor.untyped_storage())) is None:
            return None
        self._in_place.update(id(use.tensor) for use in uses)
        return {id(use.tensor): raw_bytes.tensor_over(storage, use.start, use.tensor) for use in uses}

    def _fetch(self, uses: list[_Use]) -> Iterator[tuple[int, Tensor]]:
        """Copies views that overlap as one run of bytes, which keeps their overlap and their strides."""
        start = min(use.start for use in uses) // _ALIGNMENT * _ALIGNMENT
        stop = max(use.stop for use in uses)
        distinct = {id(use.tensor): use.tensor for use in uses}
        read = any(use.read for use in uses)
        if len(distinct) == 1 or not any(use.written for use in uses):
            cores = [raw_bytes.unexpanded(tensor) for tensor in distinct.values()]
            is_thin = 2 * sum(core.nbytes for core in cores) < stop - start
            if is_thin or (len(cores) == 1 and raw_bytes.is_dense(cores[0])):
                for (key, tensor), core in zip(distinct.items(), cores, strict=True):
                    yield key, self._gather(tensor, core, read)
                return
        host = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        if read:
            device_bytes = torch.empty(0, dtype=torch.uint8, device=uses[0].tensor.device)
            self.copy(host, device_bytes.set_(uses[0].tensor.untyped_storage(), start, host.shape, (1,)))
        for use in uses:
            yield id(use.tensor), raw_bytes.tensor_over(host.untyped_storage(), use.start - start, use.tensor)

    def _gather(self, tensor: Tensor, core: Tensor, read: bool) -> Tensor:
        host = torch.empty_like(core, device="cpu")
        if read:
            self.copy(host, core)
        return raw_bytes.with_lazy_bits_of(tensor, host if core is tensor else host.expand(tensor.shape))

    def copy(self, target: Tensor, source: Tensor) -> None:
        raw_bytes.copy_bits(target, source)
        self.bytes_moved += source.nbytes

    def _write_back(self, tensor: Tensor, host: Tensor) -> None:
        if tensor.layout is not torch.strided:
            tensor.copy_(host.to(tensor.device))
        elif id(tensor) not in self._in_place and tensor.numel():
            self.copy(raw_bytes.unexpanded(tensor), raw_bytes.unexpanded(host))

    def upload(self, host: Tensor) -> Tensor:
        if not host.is_cpu:
            return host
        if raw_bytes.is_small_and_plain(host):
            self.bytes_moved += host.nbytes
            return raw_bytes.moved(host, self.device)
        if host.layout is not torch.strided or host.is_quantized:
            return host.to(self.device)
        host = host.resolve_conj().resolve_neg()
        if not raw_bytes.is_dense(host):
            host = host.contiguous()
        placed = raw_bytes.allocate(host.shape, host.stride(), host.dtype, self.device)
        if host.numel():
            self.copy(placed, host)
        return placed


def _use(call: Call, argument: Argument, tensor: Tensor) -> _Use:
    start = raw_bytes.byte_offset(tensor)
    overwritten = argument.is_out or (argument.written and call.op.packet in _OVERWRITERS)
    stop = start + span(tensor.shape, tensor.stride()) * tensor.element_size()
    return _Use(tensor, start, stop, not overwritten, is_written(call, argument))


def _overlapping(uses: list[_Use]) -> list[list[_Use]]:
    groups: list[list[_Use]] = []
    reach = 0
    for use in sorted(uses, key=lambda use: use.start):
        if not groups or use.start >= reach:
            groups.append([])
        groups[-1].append(use)
        reach = max(reach, use.stop)
    return groups
