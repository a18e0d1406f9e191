"""The dtypes and shapes that no job can have, and the jobs on which Metal could abort."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from dispatchguard.errors import GuardError

INT_MAX = 2**31 - 1
MAX_RANK = 16

_DOUBLES = frozenset({torch.float64, torch.complex128})
_FLOAT8 = frozenset(v for k, v in vars(torch).items() if k.startswith("float8_") and isinstance(v, torch.dtype))
ABSENT_DTYPES = _DOUBLES | _FLOAT8


class SimulatedAbort(RuntimeError):
    """Raised where Metal could have aborted the process.

    Example::

        >>> simulator.install()
        >>> simulator.break_op("cumsum", torch.float32, "abort")
        >>> torch.ones(3, device="mps").cumsum(0)
        Traceback (most recent call last):
        dispatchguard.simulator.limits.SimulatedAbort: Metal could abort the process here: ...
        >>> simulator.break_op("cumsum", torch.float32, "")
    """


class NotSimulated(GuardError):
    """Raised for something that a Mac has and the simulator lacks. It says nothing of the code on a Mac.

    Example::

        >>> simulator.install()
        >>> torch.mps.compile_shader("kernel void nothing() {}")
        Traceback (most recent call last):
        dispatchguard.simulator.limits.NotSimulated: The MPS simulator lacks ...
    """


def lack(what: str, *args: object, **kwargs: object) -> NoReturn:
    raise NotSimulated(f"The MPS simulator lacks {what}, which a Mac has. This says nothing of your code on a Mac.")


def abort(why: str, op: str) -> SimulatedAbort:
    return SimulatedAbort(f"Metal could abort the process here: {why} in aten::{op}")


def check_storable(dtype: torch.dtype) -> None:
    if dtype in _DOUBLES:
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
            "Please use float32 instead."
        )


def check_computable(dtype: torch.dtype) -> None:
    check_storable(dtype)
    if dtype in _FLOAT8:
        name = str(dtype).removeprefix("torch.").capitalize()
        raise TypeError(f"Trying to convert {name} to the MPS backend but it does not have support for that dtype.")


def check_worst_case_shape(op: str, shape: Sequence[float]) -> None:
    if len(shape) > MAX_RANK:
        raise abort(f"rank {len(shape)} is above {MAX_RANK}", op)
    if shape and max(shape) > INT_MAX:
        raise abort(f"a dimension of {max(shape)} is above INT_MAX", op)


def check_rank(op: str, shape: Sequence[float]) -> None:
    if len(shape) > MAX_RANK:
        raise RuntimeError(f"MPS supports tensors with dimensions <= {MAX_RANK}, but got {len(shape)}.")


def check_shape(op: str, shape: Sequence[float]) -> None:
    check_rank(op, shape)
    if shape and max(shape) > INT_MAX:
        raise RuntimeError("MPSGraph does not support tensor dims larger than INT_MAX")


def shape_check(op: str, pointwise: bool, worst_case: bool) -> Callable[[Sequence[float]], None]:
    """Metal's elementwise launchers and `fill_` split a large tensor themselves."""
    splits = pointwise or op in ("fill_", "zero_")
    return partial(check_worst_case_shape if worst_case else check_rank if splits else check_shape, op)


def survives_empty(op: str, pointwise: bool) -> bool:
    return op in ("fill_", "zero_", "cat") or (pointwise and op.rstrip("_") != "bitwise_not")


def _cat(a: dict[str, Any]) -> list[int]:
    dim = a.get("dim", 0)
    return [sum(t.shape[dim] for t in a["tensors"] if -t.dim() <= dim < t.dim())]


def _range(a: dict[str, Any]) -> list[int]:
    steps = (a["end"] - a["start"]) / (a.get("step", 1) or math.inf)
    return [math.ceil(steps)] if math.isfinite(steps) else []


def _repeat(a: dict[str, Any]) -> list[int]:
    sizes = [1] * (len(a["repeats"]) - a["self"].dim()) + list(a["self"].shape)
    return [size * times for size, times in zip(sizes, a["repeats"], strict=False)]


def _pad(a: dict[str, Any]) -> list[int]:
    pad = a.get("pad") or a.get("padding", ())
    return [sum(parts) for parts in zip(reversed(a["self"].shape), pad[::2], pad[1::2], strict=False)]


# Result sizes, from arguments by name, of the ops that can turn small operands into gigabytes. Every result is checked
# again once it exists. Meta kernels would know more, but they import Dynamo.
RESULT_SIZES: dict[str, Callable[[dict[str, Any]], Sequence[int]]] = {
    "arange": _range,
    "range": _range,
    "cat": _cat,
    "repeat": _repeat,
    "linspace": lambda a: [a["steps"]],
    "randperm": lambda a: [a["n"]],
    "eye": lambda a: [a["n"], a.get("m", 0)],
    "bincount": lambda a: [a.get("minlength", 0), int(a["self"].max()) + 1 if a["self"].numel() else 0],
    "repeat_interleave": lambda a: [int(a["repeats"].sum())],
    "constant_pad_nd": _pad,
    **{f"replication_pad{n}d": _pad for n in (1, 2, 3)},
    **{
        f"upsample_{kind}": lambda a: a["output_size"]
        for kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
    },
}
