"""What the options `strict`, `allow` and `float64` make of a verdict."""

from __future__ import annotations

import torch

from dispatchguard.intercept import refusals
from dispatchguard.intercept.messages import STOPS
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import keys_of, op_key, plain
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import Policy
from dispatchguard.remedies import float64
from dispatchguard.settings import Settings

# By the option `float64`: what becomes of each result of a CPU fallback.
RESULT_CONVERSIONS = {"float32": float64.lowered, "error": float64.refused}


def forbids_cpu(options: Settings, call: Call, verdict: Verdict) -> bool:
    return options.strict and verdict.action == "cpu" and not _allows(options, call, verdict)


def _allows(options: Settings, call: Call, verdict: Verdict) -> bool:
    names = {verdict.entry.id.lower(), *keys_of(call.op.qualified_name)}
    return any(plain(name) in names or op_key(name) in names for name in options.allow)


def may_set_lowered_tensor(options: Settings, call: Call) -> bool:
    """Whether this may be `set_` on a float64 tensor made in float32. No key shows that, so it is never cached."""
    return options.float64 == "float32" and call.op.packet == "aten.set_"


def verdict_for_set(options: Settings, policy: Policy, call: Call) -> Verdict | None:
    is_lowered = may_set_lowered_tensor(options, call) and float64.is_set_to_wide_bytes(call)
    return Verdict(policy.gaps[torch.float64], "float32") if is_lowered else None


def for_new_float64(options: Settings, policy: Policy, role: Role, call: Call, verdict: Verdict) -> Verdict:
    """The verdict for a call that would make a float64 tensor: it may be lowered, refused or forbidden instead."""
    if (options.float64 == "exact" and not options.strict) or verdict.action in STOPS:
        return verdict
    if not (dtype := float64.wide_dtype_made_by(policy, role, call)):
        return verdict
    if options.float64 == "error":
        refusals.mark_not_retryable(error := TypeError(float64.TORCHS_REFUSAL))
        raise error
    if options.float64 == "float32":
        return Verdict(policy.gaps[dtype], "float32")
    forbidden = Verdict(policy.gaps[dtype], "no float64")
    return verdict if _allows(options, call, forbidden) else forbidden
