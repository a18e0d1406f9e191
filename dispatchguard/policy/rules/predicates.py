"""Named conditions for what rule data cannot say, and those that suit any device. Each reads metadata only."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.schema import Parameters

Predicate = Callable[[Call], bool]
# Each takes a call, and a rule's `parameters` as keyword-only arguments. Its docstring may cite them as `{name}`.
PREDICATES: dict[str, Callable[..., bool]] = {}
_STATISTICS = ("mean", "rstd")


def predicate(function: Any = None, /, *, dtypes_only: bool = False) -> Any:
    """Registers a predicate. `dtypes_only` promises that it reads nothing but dtypes and devices."""
    if function is None:
        return partial(predicate, dtypes_only=dtypes_only)
    function.dtypes_only = dtypes_only
    PREDICATES[function.__name__] = function
    return function


def parameter_names(function: Callable[..., bool]) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]


def bind(function: Callable[..., bool], parameters: Parameters) -> Predicate:
    """The predicate as a function of the call alone. Parameters that are meant for the remedy are left out."""
    own = {name: parameters[name] for name in parameter_names(function)}
    return update_wrapper(partial(function, **own), function) if own else function


def factors(call: Call) -> list[Tensor]:
    """The two matrices, or batches of them, that a product multiplies."""
    return call.operands[-2:]


@predicate(dtypes_only=True)
def mixed_float_dtypes(call: Call) -> bool:
    """Floating-point operands differ in dtype."""
    # Layer norm picks the dtype of its own saved statistics, and under torch.compile that is always float32.
    given = (tensor for argument, tensor in call.tensors if not argument.is_out and argument.name not in _STATISTICS)
    return len({tensor.dtype for tensor in given if tensor.is_floating_point()}) > 1


@predicate(dtypes_only=True)
def converts_on_download(call: Call) -> bool:
    """A copy to the CPU also changes the dtype."""
    if "src" in call.op.arguments:
        source, target = call["src"], call["self"]
        return target.is_cpu and isinstance(source, Tensor) and not source.is_cpu and source.dtype != target.dtype
    source, device = call["self"], call["device"]
    return device is not None and device.type == "cpu" and call["dtype"] not in (None, source.dtype)
