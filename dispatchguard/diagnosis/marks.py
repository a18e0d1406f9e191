"""Marks on parts of a tensor's memory, which end when that part is overwritten or freed."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, strided

from dispatchguard.remedies.raw_bytes import is_dense

_MOST_PARTS = 16  # of one storage

Mark = TypeVar("Mark")


class _Part(NamedTuple):
    start: int  # in bytes
    stop: int
    strides: tuple[int, ...]  # none if it has no gaps

    @classmethod
    def of(cls, tensor: Tensor) -> _Part:
        first, width = int(tensor.storage_offset()), tensor.element_size()
        last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(first * width, (last + 1) * width, () if is_dense(tensor) else tensor.stride())

    def covers(self, other: _Part) -> bool:
        return self == other or (not self.strides and self.start <= other.start and other.stop <= self.stop)


class Marks(Generic[Mark]):
    """Keeps a mark for each part of a storage that was written.

    One mark for a whole storage would blame the last write to a cache or a flat buffer for all that it holds.
    """

    def __init__(self) -> None:
        self._parts: WeakKeyDictionary[UntypedStorage, dict[_Part, Mark]] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._parts)

    def on(self, tensor: Tensor) -> list[Mark]:
        """Those of the parts that it may overlap, the oldest first."""
        if not _has_memory(tensor) or not (parts := self._parts.get(tensor.untyped_storage())):
            return []
        start, stop, _ = _Part.of(tensor)
        return [mark for part, mark in list(parts.items()) if part.start < stop and start < part.stop]

    def write(self, tensor: Tensor, mark: Mark | None) -> None:
        if not _has_memory(tensor) or (mark is None and tensor.untyped_storage() not in self._parts):
            return
        storage, written = tensor.untyped_storage(), _Part.of(tensor)
        kept = [each for each in list(self._parts.pop(storage, {}).items()) if not written.covers(each[0])]
        if parts := dict(kept if mark is None else [*kept[: _MOST_PARTS - 1], (written, mark)]):
            self._parts[storage] = parts


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is strided and not tensor.is_nested and tensor.numel() > 0
