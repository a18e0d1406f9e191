"""The errors with which the guard stops a call."""

from __future__ import annotations

from dispatchguard.errors import GuardError, OversizeError, UnsupportedDtypeError
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import MISSING
from dispatchguard.remedies.mixed import TORCHS_WORDS
from dispatchguard.report.events import location_text
from dispatchguard.report.location import users_line

STOPS = ("reject", "oversize", "unmovable")  # the actions that end in an error


def error_for(call: Call, verdict: Verdict) -> Exception:
    entry = verdict.entry
    lift = f'pass ignore=["{entry.id}"] to let the device try'
    if verdict.action == "oversize":
        return OversizeError(
            f"{call} is too large for the device. {verdict.detail} {entry.reason} "
            f"Reshape the tensor, work on it in chunks or on the CPU, or {lift}."
        )
    if verdict.action == "reject":
        return GuardError(f"{call} is rejected by rule {entry.id}: {entry.reason} Avoid this call, or {lift}.")
    if verdict.action == "unmovable":
        where, library = users_line()
        return GuardError(
            f"{TORCHS_WORDS}, in {call} at {location_text(where)}{library and f' ({library})'}. {verdict.detail} "
            'So mixed="move" cannot put a copy in its place: create it on the device, or move it there yourself.'
        )
    if verdict.action == "no float64":
        return UnsupportedDtypeError(
            f"{call} makes a tensor that only the CPU can compute on, which strict mode forbids. Rule {entry.id}: "
            f'{entry.reason} Or pass allow=["{entry.id}"] or float64="float32".'
        )
    why = f"{entry.reason} {verdict.detail}".strip()
    permit = f'pass allow=["{call.op.packet}"] to let this op use the CPU'
    ways = f"or {permit}" if entry.id == MISSING.id else f"{permit}, or {lift}"  # without a kernel, trying only raises
    return GuardError(
        f"{call} would run on the CPU, which strict mode forbids. Rule {entry.id}: {why} "
        f"Avoid this call, turn strict off, {ways}."
    )
