"""The registrations of one dispatch key's hooks. It is told what is wanted, and knows nothing of why."""

from __future__ import annotations

from collections.abc import Mapping

from dispatchguard._torch.registration import Registration, kernels_listed, overriding_quietly
from dispatchguard.intercept.hooks import sparse
from dispatchguard.intercept.hooks.conversion import ConversionHook
from dispatchguard.intercept.hooks.demand import CONVERSION, Level
from dispatchguard.intercept.hooks.hook import Hook, Table


class _Slot:
    """One op's hook for one key. It is kept while it is out, since torch keeps a few bytes of each new one for good."""

    def __init__(self, hook: Hook) -> None:
        self.hook, self.registration = hook, Registration(hook.name, hook.key, hook.function)
        self.kernels: str | None = None  # torch's list of the op's kernels, as of when the hook was taken out

    def is_usable(self) -> bool:
        """Native code can replace the kernel while the hook is out, and no patch sees that."""
        return self.registration.is_in is not False or self.kernels == kernels_listed(self.hook.name)


class Registry:
    """Puts hooks in and takes them out. Each method may be interrupted at any line, and then called again."""

    def __init__(self, dispatch_key: str, table: Table) -> None:
        self._key, self._table = dispatch_key, table
        self._slots: dict[tuple[str, str], _Slot] = {}
        self._sparse: dict[str, list[str]] | None = None  # by op, its keys for sparse tensors
        self._refusals: list[Registration] = []

    def hooked_names(self) -> list[str]:
        return [name for (name, key), slot in list(self._slots.items()) if key == self._key and slot.registration.is_in]

    def known_names(self) -> set[str]:
        return {name for name, _ in self._slots} | (self._sparse or {}).keys()

    def has_dense(self, hook: Hook) -> bool:
        slot = self._slots.get((hook.name, self._key))
        return slot is not None and slot.hook is hook

    def hook_of(self, name: str) -> Hook | None:
        return slot.hook if (slot := self._slots.get((name, self._key))) else None

    def is_in(self, name: str) -> bool:
        return (slot := self._slots.get((name, self._key))) is not None and bool(slot.registration.is_in)

    def apply(self, levels: Mapping[str, Level]) -> None:
        """An op with a sparse kernel gets a hook for that too, whatever its level, while `cover_layouts` is on."""
        with overriding_quietly():
            for name, level in levels.items():
                self._switch(name, self._key, level)
                for key in (self._sparse or {}).get(name, ()):
                    self._switch(name, key, Level.FULL)
                if name == CONVERSION:  # a sparse tensor allocates its values inside
                    self._switch(name, f"Sparse{self._key}", level if level is Level.SHORTCUT else Level.NONE)
        self._clear_shortcuts()

    def _clear_shortcuts(self) -> None:
        """They lead to the hooks that were in when they were made."""
        if type(hook := self.hook_of(CONVERSION)) is ConversionHook:
            hook.fast_path.clear()

    def _switch(self, name: str, key: str, level: Level) -> None:
        slot = self._slots.get((name, key))
        if level is not Level.NONE:
            kind = ConversionHook if level is Level.SHORTCUT else Hook
            if slot is None or type(slot.hook) is not kind or not slot.is_usable():
                self._switch(name, key, Level.NONE)
                slot = self._slots[name, key] = _Slot(kind(self._table, name, key))
            slot.hook.settle(level is Level.LIGHT)
            slot.registration.install()
        elif slot is not None and slot.registration.is_in is not False:
            slot.registration.remove()
            slot.kernels = kernels_listed(name)

    def cover_layouts(self, device: str) -> None:
        """From now on `apply` hooks sparse kernels too, and the layouts that the device lacks get a clear error."""
        if self._sparse is None:
            self._refusals = sparse.refuse_other_layouts(self._key, device)
            self._sparse = sparse.sparse_ops(self._key)
        with overriding_quietly():
            for registration in self._refusals:
                registration.install()

    def forget(self, name: str) -> None:
        """Takes the op's hooks out. The next ones will look its kernels up again."""
        self._clear_shortcuts()
        for key in (self._key, f"Sparse{self._key}", f"SparseCsr{self._key}"):
            if slot := self._slots.get((name, key)):
                slot.registration.remove()
                slot.hook.fast_path.clear()
                del self._slots[name, key]

    def forget_all(self) -> None:
        for name in self.known_names():
            self.forget(name)
        for registration in self._refusals:
            registration.remove()
        self._sparse = None

    def clear_fast_paths(self) -> None:
        for slot in self._slots.values():
            slot.hook.fast_path.clear()
