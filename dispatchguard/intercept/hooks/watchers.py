"""The function patches that keep kernel hooks complete. Each is in only while it is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import wrapt

from dispatchguard._torch import registration
from dispatchguard._torch.operators import EXPLICIT, IMPLICIT, all_operator_names, is_dispatched
from dispatchguard._torch.tensors import PRINTER

if TYPE_CHECKING:
    from dispatchguard.intercept.hooks.table import HookTable

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapper = Callable[[Callable[..., Any], Any, Args, Kwargs], Any]


class Patch:
    def __init__(self, place: tuple[Any, str], wrapper: Wrapper) -> None:
        self._place = place
        self._wrapper = wrapper
        self._installed: Any = None
        self._is_on = False

    def switch(self, on: bool) -> None:
        owner, name = self._place
        self._is_on = on
        if on and self._installed is None:
            self._installed = wrapt.FunctionWrapper(vars(owner)[name], self._wrapper, enabled=lambda: self._is_on)
            setattr(owner, name, self._installed)
        elif not on and self._installed is not None and vars(owner)[name] is self._installed:
            # Under someone else's later patch, this one stays in place, switched off.
            setattr(owner, name, self._installed.__wrapped__)
            self._installed = None


class Patches:
    def __init__(self, table: HookTable) -> None:
        self._table = table
        self._printing = Patch(PRINTER, self._print_from_cpu)
        self._others = [
            Patch((torch.library.Library, "impl"), self._register_kernel),
            Patch(registration.LIBRARY_LOADING, self._load_library),
            Patch(registration.OPERATOR_LOOKUP, self._look_up_operator),
            Patch(registration.DLPACK_IMPORT, self._import_tensor),
            *(Patch(place, self._set_default_dtype) for place in registration.DEFAULT_DTYPE_SETTERS),
        ]

    def follow(self) -> None:
        self._printing.switch(bool(self._table.keepers))
        for patch in self._others:
            patch.switch(bool(self._table.engines))
        self._check_default_dtype()

    def _register_kernel(self, impl: Callable[..., Any], library: Any, args: Args, kwargs: Kwargs) -> Any:
        given = dict(zip(("op_name", "fn", "dispatch_key"), args, strict=False)) | kwargs
        op, key = given.get("op_name"), given.get("dispatch_key") or library.dispatch_key or IMPLICIT
        if op is None or getattr(key, "name", key) not in ("CPU", self._table.key, EXPLICIT, IMPLICIT):
            return impl(*args, **kwargs)
        name = op if isinstance(op, str) else op.name()
        with self._table.changing((name if "::" in name else f"{library.ns}::{name}").removesuffix(".default")):
            return impl(*args, **kwargs)

    def _load_library(self, load: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        before = set(all_operator_names())
        result = load(*args, **kwargs)
        self._table.cover(set(all_operator_names()) - before)
        return result

    def _look_up_operator(self, look_up: Callable[..., Any], namespace: Any, args: Args, kwargs: Kwargs) -> Any:
        """An extension module registers its ops as it is imported, unseen. Its first use is the next chance."""
        packet = look_up(*args, **kwargs)
        if namespace.name != "aten" and hasattr(packet, "overloads"):
            base = f"{namespace.name}::{args[0]}"
            names = {base if overload == "default" else f"{base}.{overload}" for overload in packet.overloads()}
            self._table.cover(filter(is_dispatched, names))
        return packet

    def _import_tensor(self, from_dlpack: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        self._table.wake()  # a way onto the device that passes no op
        return from_dlpack(*args, **kwargs)

    def _set_default_dtype(self, set_default: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> None:
        set_default(*args, **kwargs)
        self._check_default_dtype()

    def _check_default_dtype(self) -> None:
        """With such a default, even a trusted op on integers can yield a dtype that the device lacks."""
        engine = self._table.process_engine
        if engine is not None and torch.get_default_dtype() in engine.policy.gaps:
            self._table.distrust()

    def _print_from_cpu(self, format_values: Callable[..., str], _: object, args: Args, kwargs: Kwargs) -> str:
        """Torch picks the format of an `mps` tensor from a float32 copy, which loses range and digits."""
        tensor, *rest = args
        is_kept = any(tensor.dtype in policy.gaps for policy in self._table.keepers)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        return format_values(tensor.cpu() if is_kept and is_plain else tensor, *rest, **kwargs)
