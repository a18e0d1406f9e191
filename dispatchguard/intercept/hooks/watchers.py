"""The function patches that keep kernel hooks complete. Each is in only while it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from dispatchguard._torch.operators import EXPLICIT, IMPLICIT, all_operator_names, is_dispatched
from dispatchguard._torch.patching import Args, Kwargs, Patch
from dispatchguard.intercept import state, threads
from dispatchguard.intercept.engine import Engine


class Table(Protocol):
    """What the patches need of the hooks' table."""

    key: str

    @property
    def engines(self) -> list[Engine]: ...

    def unhooked(self, name: str) -> AbstractContextManager[None]: ...

    def add_hooks(self, names: Iterable[str]) -> None: ...

    def note_first_use(self) -> None: ...

    def hook_trusted_ops(self, for_good: bool = False) -> None: ...


class Watchers:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._printing = Patch("torch._tensor_str:_tensor_str", self._print_from_cpu)
        self._others = [
            Patch("torch.library:Library.impl", self._register_kernel),
            Patch("torch._ops:_Ops.load_library", self._load_library),
            Patch("torch._ops:_OpNamespace.__getattr__", self._look_up_operator),
            Patch("torch._C:_from_dlpack", self._import_tensor),
            Patch("torch._C:_set_default_dtype", self._set_default_dtype),
            Patch("torch._C:_set_default_tensor_type", self._set_default_dtype),
            Patch("threading:Thread.start", self._start_thread),
        ]
        waits = ("torch._C:_mps_deviceSynchronize", "torch._C:_accelerator_synchronizeDevice")
        self._waits = [Patch(name, _wait_with_the_gil) for name in waits if table.key == "MPS"]

    def follow(self, has_hooks: bool, has_trackers: bool) -> None:
        self._printing.switch(has_trackers)
        for patch in self._others:
            patch.switch(has_hooks)
        for patch in self._waits:
            patch.switch(has_hooks and threads.has_others())
        self._check_default_dtype()

    def _start_thread(self, start: Callable[..., Any], thread: Any, args: Args, kwargs: Kwargs) -> Any:
        if not threads.is_bystander(thread or args[0]):
            self._table.hook_trusted_ops()
            for patch in self._waits:
                patch.switch(True)
        return start(*args, **kwargs)

    def _register_kernel(self, impl: Callable[..., Any], library: Any, args: Args, kwargs: Kwargs) -> Any:
        given = dict(zip(("op_name", "fn", "dispatch_key"), args, strict=False)) | kwargs
        op, key = given.get("op_name"), given.get("dispatch_key") or library.dispatch_key or IMPLICIT
        if op is None or getattr(key, "name", key) not in ("CPU", self._table.key, EXPLICIT, IMPLICIT):
            return impl(*args, **kwargs)
        name = op if isinstance(op, str) else op.name()
        with self._table.unhooked((name if "::" in name else f"{library.ns}::{name}").removesuffix(".default")):
            return impl(*args, **kwargs)

    def _load_library(self, load: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        before = set(all_operator_names())
        result = load(*args, **kwargs)
        self._table.add_hooks(set(all_operator_names()) - before)
        return result

    def _look_up_operator(self, look_up: Callable[..., Any], namespace: Any, args: Args, kwargs: Kwargs) -> Any:
        packet = look_up(*args, **kwargs)
        if namespace.name != "aten" and hasattr(packet, "overloads"):
            base = f"{namespace.name}::{args[0]}"
            names = {base if overload == "default" else f"{base}.{overload}" for overload in packet.overloads()}
            self._table.add_hooks(filter(is_dispatched, names))
        return packet

    def _import_tensor(self, from_dlpack: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        self._table.note_first_use()
        return from_dlpack(*args, **kwargs)

    def _set_default_dtype(self, set_default: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> None:
        set_default(*args, **kwargs)
        self._check_default_dtype()

    def _check_default_dtype(self) -> None:
        if any(torch.get_default_dtype() in engine.policy.gaps for engine in self._table.engines):
            self._table.hook_trusted_ops(for_good=True)

    def _print_from_cpu(self, format_values: Callable[..., str], _: object, args: Args, kwargs: Kwargs) -> str:
        tensor, *rest = args
        is_kept = any(tensor.dtype in engine.policy.gaps for engine in self._table.engines)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type not in ("cpu", "meta")
        return format_values(tensor.cpu() if is_kept and is_plain else tensor, *rest, **kwargs)


def _wait_with_the_gil(synchronize: Callable[..., None], _: object, args: Args, kwargs: Kwargs) -> None:
    """Reading a new value waits for all that was queued before it, inside a hook."""
    if threads.has_others():
        state.thread.run_as_own(lambda: torch.zeros((), dtype=torch.uint8, device="mps").item())
    if not threads.has_others() or hasattr(torch.mps, "current_stream"):  # from torch 2.16 there are more streams
        synchronize(*args, **kwargs)
