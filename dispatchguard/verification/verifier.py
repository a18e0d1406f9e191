"""Checks the first call of each signature against the CPU, and finds a remedy where the device is wrong."""

from __future__ import annotations

import logging
import sys
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard._util import first_line
from dispatchguard.intercept.engine import Engine, Interceptor
from dispatchguard.intercept.op_cache import key_of
from dispatchguard.intercept.state import raise_if_from_user, thread
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.signatures import CHECKED, SIGNATURE
from dispatchguard.policy.policy import ABORTED, MISMATCH, Policy
from dispatchguard.policy.rules.schema import Rule
from dispatchguard.report.location import users_line
from dispatchguard.verification.cross_check import CrossCheck, is_strided, launches_kernel
from dispatchguard.verification.machine_cache import Finding, MachineCache, digest
from dispatchguard.verification.observations import HEALTHY, Observation, Observations, example_of, features_of

log = logging.getLogger("dispatchguard")

# A result of zeros proves little, so the signature gets this many chances to show another.
_MOST_CHECKS = 3
_MAX_SIGNATURES = 1 << 14
_TRIAL = "(trial)"  # among the ids of running remedies: one is being tried out, and is checked as a whole


class Verifier:
    def __init__(self, policy: Policy, cache: MachineCache, is_strict: bool) -> None:
        """A strict one compares whole calls, closely, and takes only aborts from earlier runs."""
        self.observations = Observations()
        self._policy, self._is_strict = policy, is_strict
        self._lasting, self._cache = cache, MachineCache() if is_strict else cache
        for finding in list(cache.findings.values()) if is_strict else ():
            if finding.kind == "aborts":
                self._cache.add(finding)
        self._keys: dict[Hashable, tuple[str, str]] = {}
        self._problems: dict[tuple[str, str], str] = {}  # these quote values, so they are not stored

    def _key(self, call: Call) -> tuple[str, str] | None:
        if (signature := key_of(call, SIGNATURE)) is None:
            return None
        if (key := self._keys.get((call.op, signature))) is None:
            if len(self._keys) > _MAX_SIGNATURES:
                self._keys.clear()
            key = self._keys[call.op, signature] = call.op.qualified_name, digest(key_of(call, CHECKED))
        return key

    def has_finding(self, qualified_name: str) -> bool:
        return qualified_name in self._cache.faulty_ops

    def finding(self, call: Call) -> Verdict | None:
        if not self.has_finding(call.op.qualified_name) or (key := self._key(call)) is None:
            return None
        if (found := self._cache.findings.get(key)) is None or not found.is_fault:
            return None
        return verdict if (verdict := self._verdict(found)).entry.id not in self._policy.ignore else None

    def _verdict(self, found: Finding) -> Verdict:
        if found.kind == "aborts":
            return Verdict(ABORTED, "cpu", f"at {found.location}.")
        # With no ops, a remedy declines a call that it would not change.
        parameters: Any = {"max_elements": found.max_elements} if found.max_elements else {}
        entry = Rule(id=MISMATCH.id, reason=MISMATCH.reason, ops=[], action=found.action, parameters=parameters)
        return Verdict(entry, found.action, f"{self._problems.get((found.op, found.signature), 'in an earlier run')}.")

    def is_pending(self, call: Call) -> bool:
        if (key := self._key(call)) is None or (key in self._cache.findings and key not in self._cache.inconclusive):
            return False
        return launches_kernel(self._policy.rules_for(call.op)) and is_strided(call)

    def run(self, engine: Engine, call: Call, interceptor: Interceptor) -> Any:
        skip, device = thread.own_work().rule_ids, self._policy.target.name
        # While a CUDA graph is being captured nothing runs, and reading a tensor would spoil the capture.
        if _TRIAL in skip or sys.is_finalizing() or (device == "cuda" and torch.cuda.is_current_stream_capturing()):
            return engine.run_on_device(call, interceptor)
        wait = torch.get_device_module(device).synchronize
        wait()  # an earlier op's error, or its abort, is not this one's
        seen = self._describe(call)
        check = None if MISMATCH.id in self._policy.ignore else self._start(call)

        def on_device() -> Any:
            with self._lasting.noting(seen):
                result = interceptor.redispatch(call)
                wait()
            return result

        try:
            result, problem = check.run(on_device) if check else (on_device(), None)
        except Exception as error:
            result = engine.retry_on_cpu(call, interceptor, error, check.undo if check else None)
            self._observe(seen, "refuses", first_line(error))
            return result
        if check is None or problem is None:
            self._note_agreement(seen, check)
            return result
        self._problems[seen.op, seen.signature] = problem
        self._observe(seen, "wrong", problem)
        return self._mend(engine, call, interceptor, check, replace(seen, kind="wrong"), result)

    def _describe(self, call: Call) -> Finding:
        with NoTorchFunction():
            key, (file, line) = self._key(call), users_line()[0]
            assert key is not None
            example = example_of(call) if len(call.tensors) < 16 else None
            return Finding(*key, location=f"{file}:{line}", features=features_of(call), example=example)

    def _start(self, call: Call) -> CrossCheck | None:
        log.debug("dispatchguard: checking %s", call.op.name)
        return CrossCheck.start(self._policy.rules_for(call.op), call, is_strict=self._is_strict)

    def _observe(self, seen: Finding, kind: str, detail: str = "") -> None:
        if seen.features is not None and seen.example is not None:
            self.observations.add(Observation(seen.features, kind, detail, seen.example))

    def _note_agreement(self, seen: Finding, check: CrossCheck | None) -> None:
        key, inconclusive = (seen.op, seen.signature), self._cache.inconclusive
        is_conclusive = check is not None and check.is_conclusive
        if is_conclusive:
            self._observe(seen, HEALTHY)
        if key not in self._cache.findings:
            healthy = replace(seen, kind="healthy", location="")
            self._cache.add(healthy if is_conclusive else Finding(*key))
        inconclusive[key] += 1
        if check is None or is_conclusive or not check.may_tell_more or inconclusive[key] >= _MOST_CHECKS:
            inconclusive.pop(key, None)

    def _mend(
        self, engine: Engine, call: Call, interceptor: Interceptor, check: CrossCheck, found: Finding, wrong: Any
    ) -> Any:
        """Prefers a remedy on the device, if its answer is the CPU's."""
        skip, result = thread.own_work().rule_ids, NotImplemented
        for candidate in _candidates(call, found, wrong, check):
            trial = partial(engine.attempt, call, interceptor, self._verdict(candidate), skip | {_TRIAL})
            try:
                result, problem = check.run(lambda: trial()[0])  # noqa: B023 - it is called at once
            except Exception as error:
                raise_if_from_user(error)
                thread.run_as_own(check.undo)
                continue
            if result is not NotImplemented and problem is None and check.is_conclusive:
                found = candidate
                break
            thread.run_as_own(check.undo)
        self._cache.add(found)
        self._cache.inconclusive.pop((found.op, found.signature), None)
        verdict = self._verdict(found)
        if found.action == "cpu" and not call.op.packet.startswith("aten._foreach_"):
            return engine.apply(call, interceptor, verdict, skip)
        # A list op will run member by member, which leaves no event.
        engine.recorder.record(call.op.name, MISMATCH, found.action.replace("cpu", "decompose"), verdict.detail)
        return engine.apply(call, interceptor, verdict, skip) if found.action == "cpu" else result


def _candidates(call: Call, found: Finding, result: Any, check: CrossCheck) -> Iterator[Finding]:
    if call.op.namespace == "aten" and not call.op.writes_lists:
        yield replace(found, action="contiguous")
        yield replace(found, action="upcast")
        if check.is_large:
            largest = max(tensor.numel() for tensor in (*call.operands, *tensors_in(result)))
            yield replace(found, action="chunk", max_elements=largest // 2)
