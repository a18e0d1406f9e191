"""The hook of `_to_copy`, which spares a conversion the two hooks inside it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import key_set, never_compiled, tracing_state
from dispatchguard._torch.registration import kernel_for
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks.hook import Hook
from dispatchguard.intercept.op_cache import Clearance
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.signatures import compile_function

_FAST_PATH = never_compiled(
    compile_function(
        """def generated(*args, **kwargs):
    run = known((*kwargs.values(),))
    if run is None or type(args[0]) not in PLAIN or mode_depth() or not current.is_known:
        return handle(args, kwargs)
    return run(args[0])
""",
        {},
    )
)


class ConversionHook(Hook):
    """Does what torch's composite does, allocate and copy, but calls the hook of `copy_` from Python.

    Entering Python from the dispatcher is most of a hook's cost. The call is judged as a `copy_`, as it would be
    without this hook, which only has to tell the table of a dtype that the device lacks.
    """

    def prepare(self) -> None:
        super().prepare()
        self.function.__code__ = _FAST_PATH.__code__

    def settle(self, is_settled: bool) -> None:
        """It has one key only."""

    def _judge(self, call: Call) -> Any:
        return self.run_cleared(call, None, None)

    def run_cleared(self, call: Call, engine: Engine | None, clearance: Clearance | None) -> Any:
        engines, dtype = self._table.engines_behind(self), call.kwargs.get("dtype")
        if engines and dtype is not None and not any(dtype in each.policy.gaps for each in engines):
            self.fast_path.add((*call.kwargs.values(),), self._runner(call))
        return self.redispatch(call)

    def _runner(self, call: Call) -> Callable[..., Any]:
        options, copying = dict(call.kwargs), self._table.hook_in("aten::copy_")
        device, name = options.get("device"), self._table.engines_behind(self)[0].policy.target.name

        def as_it_is(source: Tensor) -> Tensor:
            return self.redispatch(Call(self.op, (source,), options))

        is_plain = options.keys() <= {"dtype", "layout", "device"} and options.get("layout") in (None, torch.strided)
        if copying is None or not is_plain or (device is not None and device.type not in ("cpu", name)):
            return as_it_is
        copy, given = copying.function, {key: value for key, value in options.items() if key != "layout"}
        empty_like: Any = kernel_for("aten::empty_like", "CPU")  # one composite serves every device
        allocate = partial(empty_like, key_set(self.key), **given)
        if (hook := self._table.hook_in("aten::empty_strided")) and (device is None or device.type != "cpu"):
            allocate = _past_the_hook(hook.kernel, allocate, options["dtype"], device)

        def convert(source: Tensor) -> Tensor:
            try:
                target = allocate(source)
            except RuntimeError:  # such as a kernel that has gone; torch's own way raises what should be raised
                return as_it_is(source)
            return copy(target, source)

        return convert


def _past_the_hook(
    empty_strided: Callable[..., Tensor], empty_like: Callable[..., Tensor], dtype: torch.dtype, device: Any
) -> Any:
    def allocate(source: Tensor) -> Tensor:
        if tracing_state() or not source.is_contiguous():
            return empty_like(source)
        return empty_strided(source.shape, source.stride(), dtype=dtype, device=device or source.device)

    return allocate
