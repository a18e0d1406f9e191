"""What a Mac without the guard does with a call for which the guard has a verdict."""

from __future__ import annotations

import sys
import tomllib
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dispatchguard.intercept import overrides
from dispatchguard.policy.decide import Verdict, decide, is_resident
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import span
from dispatchguard.policy.policy import CPU_GENERATOR, DEVICE_ERROR, EMPTY, MISSING, Policy
from dispatchguard.policy.rules.schema import DtypeGap, Entry, Refusal
from dispatchguard.pytest_plugin.findings import Kind
from dispatchguard.remedies.float64 import TORCHS_REFUSAL
from dispatchguard.remedies.mixed import MIXED, TORCHS_WORDS
from dispatchguard.simulator import limits, refusals, releases
from dispatchguard.simulator.mac import Mac, Version, major_minor

DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
WIDE = (torch.float64, torch.complex128)

_MISSING_OPS = "https://github.com/pytorch/pytorch/issues/141287"
_EXPECTED_FAILURES = "https://github.com/pytorch/pytorch/blob/main/torch/testing/_internal/common_mps.py"
_SURE = {*DATA["raises"], *DATA["aborts"], *DATA["wrong"]}
_ABORTS, _WRONG = "aborts the process", "gives a wrong result"
# The calls that a rule of the list `sometimes` is sure to get wrong, told by their values or strides.
_IS_HIT: dict[str, Callable[[Call], Any]] = {
    "mps-abs-integers": lambda call: ((x := call["self"].cpu()).float().to(x.dtype) != x).any(),
    "mps-unique-inverse-int64": lambda call: (call["self"].cpu().abs() > 2**24).any(),
    "mps-hypot-extremes": lambda call: any((tensor.cpu().float().abs() > 2e19).any() for tensor in call.operands),
    "mps-conv-strided-weight": lambda call: _differs_without_strides(call["weight"]),
    "mps-beta-zero": lambda call: not call["self"].cpu().isfinite().all(),
    "mps-beta-zero-complex": lambda call: not call["self"].cpu().isfinite().all(),
}


class Outcome(NamedTuple):
    rule: str
    op: str
    does: str | Exception  # the error that it raises, or else what it does
    where: str
    reason: str
    source: str = ""
    kind: Kind = Kind.FINDING

    @property
    def effect(self) -> str:
        does = self.does if isinstance(self.does, str) else f"raises {type(self.does).__name__}"
        return " ".join(filter(None, (self.op or "It", does, self.where))) + "."

    @property
    def instead(self) -> str:
        return DATA["instead"].get(f"{self.rule} {self.op}") or DATA["instead"].get(self.rule, "")


class PlainMac:
    """Predicts from the rules and from the simulator's records, which hold for a real Mac too."""

    def __init__(self, policy: Policy, simulated: Mac | None) -> None:
        self._policy, self._is_simulated, target = policy, simulated is not None, policy.target
        self._mac = simulated or Mac(False, major_minor(target.torch), major_minor(target.macos or "15.1", "macos"))

    def holds_wide_tensor(self, call: Call) -> bool:
        return any(tensor.dtype in WIDE and is_resident(self._policy, tensor) for _, tensor in call.tensors)

    def outcome_of(self, call: Call, verdict: Verdict) -> Outcome | None:
        """The worst that happens, or None if a Mac gets the call right."""
        outcomes = filter(None, (self._outcome(call, each) for each in self._verdicts(call, verdict)))
        return min(outcomes, key=lambda each: (each.kind != Kind.FINDING, isinstance(each.does, str)), default=None)

    def _verdicts(self, call: Call, verdict: Verdict | None) -> Iterator[Verdict]:
        """The first can hide others: an op without a kernel raises on an empty tensor too."""
        seen: set[str] = set()
        while verdict is not None and verdict.entry.id not in seen:
            yield verdict
            if verdict.entry is MIXED:  # the call is judged again once its operands have moved
                return
            seen.add(verdict.entry.id)
            verdict = decide(self._policy, self._policy.rules_for(call.op), call, seen)

    def _outcome(self, call: Call, verdict: Verdict) -> Outcome | None:
        entry, op = verdict.entry, call.op.packet
        plain = Outcome(
            entry.id, op, _WRONG, _range_of(entry), f"{entry.reason} {verdict.detail}".strip(), entry.source
        )
        if isinstance(entry, DtypeGap):
            return _for_dtype(call, verdict, plain._replace(op=""))
        if entry is MIXED:
            return plain._replace(does=RuntimeError(TORCHS_WORDS))
        if entry is CPU_GENERATOR:
            error = RuntimeError("Expected a 'mps' device type for generator but found 'cpu'")
            return plain._replace(does=error, reason="The generator is the CPU's.")
        if entry is MISSING:
            if op == "aten._linalg_svd" and _is_inside_svd():
                return None
            name = call.op.qualified_name
            error = NotImplementedError(f"The operator '{name}' is not currently implemented for the MPS device.")
            where = self._releases_where(lambda release: name.removeprefix("aten::") in release.missing)
            return plain._replace(does=error, where=where, reason="The op has no kernel for mps.", source=_MISSING_OPS)
        if entry is EMPTY or entry is DEVICE_ERROR or isinstance(entry, Refusal):
            return self._for_refusal(call, verdict, plain)
        if entry.id in DATA["harmless"] or self._mac.torch >= major_minor(DATA["only_before"].get(entry.id, "99")):
            return None
        is_sure = entry.id in _SURE or not any(each.shipped and entry in each.pack.rule for each in self._policy.packs)
        if not is_sure and not (entry.id in _IS_HIT and _IS_HIT[entry.id](call)):
            return plain._replace(does="can go wrong", kind=Kind.RISK)
        if entry.id in DATA["raises"] or verdict.action == "oversize":
            return plain._replace(does=RuntimeError(entry.reason))
        return plain._replace(does=_ABORTS) if entry.id in DATA["aborts"] else plain

    def _for_refusal(self, call: Call, verdict: Verdict, plain: Outcome) -> Outcome | None:
        name = refusals.functional(call.op.packet.partition(".")[2])
        arguments = {argument: call[argument] for argument in call.op.arguments}
        for known in refusals.reported_for(name):
            if known.holds_on(self._mac) and _applies(known, arguments):
                does = _ABORTS if known.error is limits.SimulatedAbort else known.error(known.message)
                reason = f"It says: {known.message.strip()}" if does is not _ABORTS else "An operand is empty."
                return plain._replace(does=does, where=_range_before_fix(known), reason=reason, source=known.source)
        if verdict.entry is EMPTY:
            if self._mac.worst_case and not limits.survives_empty(name, "pointwise" in call.op.tags):
                return plain._replace(does="could abort", where="in the worst case", kind=Kind.RISK)
            return None
        said = RuntimeError(verdict.detail.removeprefix("It said: "))
        if verdict.entry is DEVICE_ERROR and self._is_simulated:  # no Mac is known to raise this
            return plain._replace(does=said, where="on the simulator", kind=Kind.NOT_SIMULATED)
        gaps = {(form, refusals.dtype_of(arguments)) for form in refusals.forms_of(name, arguments)}
        where = self._releases_where(lambda release: not release.gaps.isdisjoint(gaps))
        if gaps.isdisjoint(_recorded().get(self._mac.torch, releases.NOTHING).gaps):
            return plain._replace(does=said, where=where, source="")
        reason = f"PyTorch's own tests expect it to fail in {refusals.dtype_of(arguments)}."
        return plain._replace(does=said, where=where, reason=reason, source=_EXPECTED_FAILURES)

    def _releases_where(self, holds: Callable[[releases.Release], bool]) -> str:
        every = list(_recorded())
        found = sorted({self._mac.torch, *(version for version in every if holds(_recorded()[version]))})
        names = [_dotted(version) for version in found]
        if len(found) > 2 and found == [version for version in every if found[0] <= version <= found[-1]]:
            return f"on torch {names[0]} to {names[-1]}"
        return f"on torch {', '.join(names)}"


def _for_dtype(call: Call, verdict: Verdict, plain: Outcome) -> Outcome | None:
    if "float64" not in getattr(verdict.entry, "dtypes", ()):  # a Mac can store float8, and do no more
        error = TypeError("Trying to convert float8 to the MPS backend but it does not have support for that dtype.")
        return None if verdict.action == "store" else plain._replace(does=error)
    is_download = any(argument.written and tensor.is_cpu for argument, tensor in call.tensors)
    if is_download or (call.device is not None and call.device.type == "cpu"):
        return None
    return plain._replace(does=TypeError(TORCHS_REFUSAL), reason="Metal has no float64 or complex128.")


def _differs_without_strides(weight: torch.Tensor) -> bool:
    """No report is of a weight that overlaps itself, as an expanded one does."""
    if 0 in weight.stride() or span(weight.shape, weight.stride()) < weight.numel():
        return False
    return not torch.equal(weight.as_strided([weight.numel()], [1]).cpu(), weight.cpu().flatten())


def _is_inside_svd() -> bool:
    """Torch sends `linalg_svd` to the CPU whole. It is the guard that opens it up, and meets the op inside."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == "linalg_svd" and code.co_filename == overrides.__file__ for code in frames)


def _applies(refusal: refusals.Refusal, arguments: refusals.Arguments) -> bool:
    try:
        return refusal.applies(arguments)
    except (LookupError, ArithmeticError):  # arguments that the CPU is about to refuse
        return False


@cache
def _recorded() -> dict[Version, releases.Release]:
    return {version: releases.load(version) for version in releases.recorded()}


def _dotted(version: Version) -> str:
    return "{}.{}".format(*version)


def _range_of(entry: Entry) -> str:
    facts = [entry.macos and f"macOS {entry.macos}", " or ".join(entry.chips)]
    return ", ".join(filter(None, [f"on torch {entry.torch}" if entry.torch else "on every torch release", *facts]))


def _range_before_fix(refusal: refusals.Refusal) -> str:
    fixes = refusal.fixed_in_torch, refusal.fixed_in_macos
    torch_range, macos_range = ("" if version == refusals.NEVER else f"<{_dotted(version)}" for version in fixes)
    if refusal.since_torch > (0, 0):
        torch_range = ",".join(filter(None, (f">={_dotted(refusal.since_torch)}", torch_range)))
    return _range_of(Entry(id="", reason="", torch=torch_range, macos=macos_range))
