"""Fills the dispatcher's table for the simulated device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from dispatchguard._torch import simulator as private
from dispatchguard._torch.dispatch import never_compiled
from dispatchguard.simulator import mps_only_ops, storage_ops, workarounds
from dispatchguard.simulator.compute import Job

KEY = "PrivateUse1"

# Composites that reach MPS kernels through code which only a Mac build has.
_EXTRA_JOBS = ("convolution", "convolution_backward")
# A Mac calls its kernel only when no gradient is needed. Here it would always be called, and it has no backward.
_LEFT_COMPOSITE = ("_fused_rms_norm",)


def register(aten: torch.library.Library, everything: torch.library.Library, mps_ops: list[str]) -> None:
    for name in dict.fromkeys([*mps_ops, *_EXTRA_JOBS, *storage_ops.KERNELS]):
        if name not in _LEFT_COMPOSITE:
            aten.impl(name, _kernel(name), KEY)
    for name, decomposition in workarounds.DECOMPOSITIONS.items():
        aten.impl(name, decomposition, KEY)
        aten.impl(name, decomposition, f"Autograd{KEY}")
    # Above autograd only: these ops are composites on a Mac, and the table of device kernels must say so.
    for packet in ("linalg_pinv", "linalg_matrix_rank"):
        kernel = workarounds.with_float32_tolerances(packet)
        for overload in ("atol_rtol_tensor", "atol_rtol_float"):
            aten.impl(f"{packet}.{overload}", kernel, f"Autograd{KEY}", with_keyset=True)
    aten.impl("_to_copy", never_compiled(workarounds.blocking_to_copy), KEY)
    # Else `module.to("mps")` makes new parameters, which an earlier optimizer or hook knows nothing of.
    for key in (KEY, f"Autograd{KEY}"):
        aten.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
    everything.fallback(_refuse, KEY)


def _kernel(name: str) -> Callable[..., Any]:
    body: Callable[..., Any] | None = None  # built at the first call: a program uses few of the ops

    @never_compiled  # after a graph break, Dynamo would trace the simulator itself
    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal body
        with private.below_dispatch_modes(), private.no_torch_function():
            if body is None:
                body = _body(name)
            return body(*args, **kwargs)

    return kernel


def _body(name: str) -> Callable[..., Any]:
    if name in storage_ops.KERNELS:
        return storage_ops.KERNELS[name]
    op = private.find_op(name)
    if op.is_view:  # the CPU's kernel touches metadata only
        return functools.partial(private.call_cpu_kernel, op)
    return Job(op, mps_only_ops.COMPUTE.get(name))


def _can_share_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return all(side.layout is torch.strided and side.device.type in ("cpu", "mps") for side in (tensor, other))


@never_compiled
def _refuse(op: private.Op, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"The operator '{op.name()}' is not currently implemented for the MPS device.")
