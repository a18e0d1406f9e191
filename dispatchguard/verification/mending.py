"""Finds the remedy for a confirmed fault, and prefers one on the device."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import field
from msgspec.structs import replace

from dispatchguard.intercept.checker import Remedy
from dispatchguard.intercept.state import FALLBACK, thread
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import ABORTED, MISMATCH
from dispatchguard.policy.rules.schema import Entry, Parameters
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.verification.examination import Examination, Suspicion
from dispatchguard.verification.findings import Finding


class Mending(Entry, kw_only=True):
    """Stands in for a rule. It names no ops, so a remedy declines a call that it would not change."""

    parameters: Parameters = field(default_factory=dict)


def verdict_for(fault: Finding, problem: str = "") -> Verdict:
    if fault.kind == "aborts":
        return Verdict(ABORTED, "cpu", f"at {fault.location}.")
    parameters: Parameters = {"max_elements": fault.max_elements} if fault.max_elements else {}
    entry = Mending(id=MISMATCH.id, reason=MISMATCH.reason, parameters=parameters)
    return Verdict(entry, fault.action, f"{problem or 'in an earlier run'}.")


def with_remedy(fault: Finding, suspicion: Suspicion, examination: Examination, remedy: Remedy) -> Finding:
    """The fault with the first remedy that gives the CPU's answer where the device did not, and stays on the device."""
    for candidate in _candidates(fault, suspicion):
        verdict, watch = verdict_for(candidate), thread.watch()
        trial = examination.trial(suspicion.check, suspicion.values, lambda call: remedy(call, verdict))  # noqa: B023
        if trial is None or trial.result is NotImplemented or trial.problem or trial.obstacle or watch.saw(FALLBACK):
            continue
        if trial.is_conclusive:
            return candidate
    return fault


def _candidates(fault: Finding, suspicion: Suspicion) -> Iterator[Finding]:
    call: Call = suspicion.check.call
    if call.op.namespace != "aten" or call.op.writes_lists:
        return
    if suspicion.values != "large values":
        yield replace(fault, action="contiguous")
    yield replace(fault, action="upcast")
    if suspicion.is_sliced:
        yield replace(fault, action="chunk", max_elements=max(tensor.numel() for _, tensor in call.tensors) // 2)
    if not uses_randomness(call):
        yield replace(fault, action="decompose")
