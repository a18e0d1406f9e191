"""Copies of a call's tensors in the same layout, with the memory around them, which nothing but a check can touch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard._torch.tensors import storage_id
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.transfer import Use, overlapping, use_of
from dispatchguard.remedies.substitution import run_with_substitutes

_MARGIN = 64  # elements on either side
# A copy keeps its storage offset, and so wastes that much memory. Past this much for one call, its alignment only.
MAX_OFFSET = 1 << 24


class Window(NamedTuple):
    """A run of private memory, and the tensors that lie in it."""

    elements: Tensor  # one-dimensional
    views: list[tuple[Argument, Tensor]]

    def over(self, host: Tensor, view: Tensor) -> Tensor:
        """What `view` is to the window, in a host copy of its elements."""
        return host.as_strided(view.shape, view.stride(), view.storage_offset() - self.elements.storage_offset())


# Writes a window's elements, or returns False to have them copied from the originals.
Fill = Callable[[Window], bool]


def copied(
    call: Call, is_wanted: Callable[[Argument, Tensor], bool], fill: Fill = lambda window: False
) -> tuple[Call, list[Window]]:
    """The call on copies of the wanted tensors and of those that overlap them, so that aliases stay aliases."""
    wanted = {id(tensor) for argument, tensor in call.tensors if is_wanted(argument, tensor)}
    arguments = {id(tensor): argument for argument, tensor in reversed(call.tensors)}
    by_storage: dict[int, list[Use]] = {}
    copies: dict[int, Tensor] = {}
    for argument, tensor in call.tensors:
        if tensor.numel():
            by_storage.setdefault(storage_id(tensor), []).append(use_of(call, argument, tensor))
        elif id(tensor) in wanted:
            copies[id(tensor)] = torch.empty_like(tensor)  # such as an `out=` that the op will resize
    windows: list[Window] = []
    spare = MAX_OFFSET
    for uses in (group for each in by_storage.values() for group in overlapping(each)):
        if not any(id(use.tensor) in wanted for use in uses):
            continue
        tensors = {id(use.tensor): use.tensor for use in uses}
        source, elements, shift = _room_for(uses, spare)
        spare -= int(elements.storage_offset())
        for key, tensor in tensors.items():
            view = elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - shift)
            copies[key] = raw_bytes.with_lazy_bits_of(tensor, view)
        windows.append(window := Window(elements, [(arguments[key], copies[key]) for key in tensors]))
        if not fill(window):
            raw_bytes.copy_bits(elements, source)
    return call.map_tensors(lambda _, tensor: copies.get(id(tensor), tensor)), windows


def _room_for(uses: list[Use], spare: int) -> tuple[Tensor, Tensor, int]:
    """The elements that the tensors reach, a new run for them, and how much less its storage offset is."""
    first = uses[0].tensor
    if any(use.tensor.dtype != first.dtype for use in uses):
        raise TypeError("one run of memory is read as two dtypes")
    size = first.element_size()
    start = max(min(use.start for use in uses) // size - _MARGIN, 0)
    stop = min(max(use.stop for use in uses) // size + _MARGIN, first.untyped_storage().nbytes() // size)
    shift = (start - 4096) // 4096 * 4096 if start > max(spare, 4096) else 0
    source = raw_bytes.with_lazy_bits_of(first, first).as_strided((stop - start,), (1,), start)
    room = raw_bytes.allocate((stop - shift,), (1,), first.dtype, first.device)
    return source, room.as_strided((stop - start,), (1,), start - shift), shift


def hand_over(call: Call, ran: Call, result: Any) -> Any:
    """Makes a run on copies the outcome of the call itself: its writes, and results that are the call's own tensors."""
    copies = {id(tensor): copy for (_, tensor), (_, copy) in zip(call.tensors, ran.tensors, strict=True)}

    def write(tensor: Tensor, copy: Tensor) -> None:
        raw_bytes.copy_bits(raw_bytes.unexpanded(tensor), raw_bytes.unexpanded(copy))

    return run_with_substitutes(call, lambda _, t: copies[id(t)], write, lambda _, each: each, lambda _: result)
