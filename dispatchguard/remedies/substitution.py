"""Runs a call on stand-ins for its tensors, and makes the outcome look as if it had run on the originals."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any

from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.ops.shapes import span

# These update their running statistics although their schemas do not say so.
_NORMS_THAT_WRITE = frozenset(
    f"aten.{name}"
    for name in (
        "native_batch_norm",
        "batch_norm_update_stats",
        "batch_norm_gather_stats",
        "batch_norm_gather_stats_with_counts",
        "cudnn_batch_norm",
        "miopen_batch_norm",
    )
)


def is_written(call: Call, argument: Argument) -> bool:
    if argument.written:
        return True
    return (
        call.op.packet in _NORMS_THAT_WRITE
        and argument.name.startswith("running_")
        and call.get("training") is not False
    )


def take_layout(tensor: Tensor, model: Tensor) -> None:
    """Resizes an `out=` tensor as the op resized its stand-in, strides included."""
    if tensor.shape != model.shape:
        tensor.resize_(model.shape)
        if tensor.stride() != model.stride():
            tensor.resize_(span(model.shape, model.stride()))  # more than its elements where it has gaps, as in lstsq
            tensor.as_strided_(model.shape, model.stride())


def uninterrupted(write_back: Callable[[], None]) -> None:
    """Finishes the writes before Ctrl-C takes effect, so that no tensor is left half written."""
    try:
        write_back()
    except KeyboardInterrupt:
        write_back()
        raise


def run_with_substitutes(
    call: Call,
    substitute: Callable[[Argument, Tensor], Tensor],
    write: Callable[[Tensor, Tensor], object],
    restore: Callable[[int, Tensor], Tensor],
    run: Callable[[Call], Any] = Call.run,
) -> Any:
    """`write(original, stand_in)` carries a write back; `restore(position, result)` converts each new result."""
    made: dict[int, Tensor] = {}

    def lend(argument: Argument, tensor: Tensor) -> Tensor:
        # A tensor that is passed twice must still be one tensor, or an in-place op would misjudge overlap.
        if id(tensor) not in made:
            made[id(tensor)] = substitute(argument, tensor)
        return made[id(tensor)]

    result = run(call.map_tensors(lend))
    written = {id(made[id(tensor)]): tensor for argument, tensor in call.tensors if is_written(call, argument)}

    def write_back() -> None:
        for tensor in written.values():
            if (changed := made[id(tensor)]) is not tensor:
                take_layout(tensor, changed)
                write(tensor, changed)

    if written:
        uninterrupted(write_back)
    positions = count()
    return map_tensors(lambda out: written[id(out)] if id(out) in written else restore(next(positions), out), result)
