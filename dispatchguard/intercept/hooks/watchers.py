"""The function patches that keep kernel hooks complete. Each is in only while it is needed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch
from packaging.version import Version

from dispatchguard._torch.dispatch import is_in_backward, is_multithreading_enabled
from dispatchguard._torch.operators import EXPLICIT, IMPLICIT, all_operator_names, is_dispatched
from dispatchguard._torch.patching import Args, Kwargs, Patch
from dispatchguard.intercept import state, threads
from dispatchguard.intercept.engine import Engine


class Table(Protocol):
    """What the patches need of the hooks' table."""

    key: str

    @property
    def engines(self) -> list[Engine]: ...

    def unhooked(self, name: str, work: Callable[[], Any]) -> Any: ...

    def add_hooks(self, names: Iterable[str]) -> None: ...

    def note_first_use(self) -> None: ...

    def note_thread(self) -> None: ...

    def end_trust(self) -> None: ...


class Watchers:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._printing = Patch("torch._tensor_str:_tensor_str", self._print_from_cpu)
        self._others = [
            Patch("torch.library:Library.impl", self._register_kernel),
            Patch("torch._C:_dispatch_get_computed_kernel_for_dispatch_key", self._get_kernel),
            Patch("torch._ops:_Ops.load_library", self._load_library),
            Patch("torch._ops:_OpNamespace.__getattr__", self._look_up_operator),
            Patch("torch._C:_from_dlpack", self._import_tensor),
            Patch("torch._C:_set_default_dtype", self._set_default_dtype),
            Patch("torch._C:_set_default_tensor_type", self._set_default_dtype),
            Patch("threading:Thread.start", self._start_thread),
            Patch("_thread:start_new_thread", self._start_thread),
        ]
        waits = ("torch._C:_mps_deviceSynchronize", "torch._C:_accelerator_synchronizeDevice")
        self._others += [Patch(name, self._wait) for name in waits if table.key == "MPS"]

    def follow(self, has_hooks: bool, has_trackers: bool) -> None:
        self._printing.switch(has_trackers)
        for patch in self._others:
            patch.switch(has_hooks)

    def _start_thread(self, start: Callable[..., Any], thread: Any, args: Args, kwargs: Kwargs) -> Any:
        thread = next((each for each in (thread, *args[:1]) if isinstance(each, threading.Thread)), None)
        if thread is None or not threads.is_housekeeper(thread):
            self._table.note_thread()
        return start(*args, **kwargs)

    def _wait(self, synchronize: Callable[..., None], _: object, args: Args, kwargs: Kwargs) -> None:
        """Beside another thread it reads a new value instead, which waits inside a hook for all that was queued."""
        if not self._table.engines or not (threads.has_others() or self._races_with_autograd()):
            return synchronize(*args, **kwargs)
        self._table.note_thread()
        state.thread.run_as_own(lambda: torch.zeros((), dtype=torch.uint8, device="mps").item())
        if hasattr(torch.mps, "current_stream"):  # from torch 2.16 there are more streams
            synchronize(*args, **kwargs)

    def _races_with_autograd(self) -> bool:
        """The caller of a backward pass runs its CPU nodes meanwhile. From 2.15 a wait uses the stream's queue."""
        if not (is_in_backward() and is_multithreading_enabled()):
            return False
        return any(Version(engine.policy.target.torch) < Version("2.15") for engine in self._table.engines)

    def _is_hooked_key(self, key: Any) -> bool:
        backend = str(getattr(key, "name", key)).removeprefix("SparseCsr").removeprefix("Sparse")
        return backend in ("CPU", self._table.key, EXPLICIT, IMPLICIT)

    def _register_kernel(self, impl: Callable[..., Any], library: Any, args: Args, kwargs: Kwargs) -> Any:
        given = dict(zip(("op_name", "fn", "dispatch_key"), args, strict=False)) | kwargs
        op, key = given.get("op_name"), given.get("dispatch_key") or library.dispatch_key or IMPLICIT
        if op is None or not self._is_hooked_key(key):
            return impl(*args, **kwargs)
        name = op if isinstance(op, str) else op.name()
        name = name if "::" in name else f"{library.ns}::{name}"
        return self._table.unhooked(name.removesuffix(".default"), partial(impl, *args, **kwargs))

    def _get_kernel(self, get: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        if len(args) != 2 or not isinstance(args[0], str) or not self._is_hooked_key(args[1]):
            return get(*args, **kwargs)
        return self._table.unhooked(args[0].removesuffix(".default"), partial(get, *args, **kwargs))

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
        if any(torch.get_default_dtype() in engine.policy.gaps for engine in self._table.engines):
            self._table.end_trust()

    def _print_from_cpu(self, format_values: Callable[..., str], _: object, args: Args, kwargs: Kwargs) -> str:
        tensor, *rest = args
        is_kept = any(tensor.dtype in engine.policy.gaps for engine in self._table.engines)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type not in ("cpu", "meta")
        return format_values(tensor.cpu() if is_kept and is_plain else tensor, *rest, **kwargs)
