"""From a verdict's action to its remedy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dispatchguard.policy.decide import Verdict, requested_dtype
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.remedies import emulated_dtypes, float64
from dispatchguard.remedies.cpu.fallback import run_on_cpu
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.device.actions import ON_DEVICE
from dispatchguard.remedies.empty import short_circuit
from dispatchguard.remedies.substitution import RunGuarded as RunGuarded

_ON_HOST = {"cpu": run_on_cpu, "empty": short_circuit}


def run_remedy(call: Call, verdict: Verdict, role: Role, transfer: HostTransfer, run: Callable[[Call], Any]) -> Any:
    """The result, a RunGuarded, or NotImplemented where the remedy cannot serve the call. `run` is the device."""
    if verdict.action in _ON_HOST:
        return _ON_HOST[verdict.action](call, transfer)
    if verdict.action in ON_DEVICE:
        return RunGuarded(partial(ON_DEVICE[verdict.action], call, verdict.entry))
    if verdict.action == "float32":
        if role is Role.RETYPING:
            return float64.set_to_lowered_bytes(call)
        return RunGuarded(partial(float64.run_lowered, call, requested_dtype(call)))
    if role is Role.RETYPING:
        return run(call)
    return emulated_dtypes.allocate(call) if role is Role.ALLOCATION else emulated_dtypes.copy(call, transfer)
