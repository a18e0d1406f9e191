"""Checks the first call of each signature against the CPU."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import torch

from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard.intercept.engine import Engine, Interceptor
from dispatchguard.intercept.op_cache import key_of
from dispatchguard.intercept.state import thread
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.signatures import SIGNATURE
from dispatchguard.policy.policy import MISMATCH, Policy
from dispatchguard.verification.cross_check import CrossCheck, is_checkable
from dispatchguard.verification.observations import HEALTHY, Observation, Observations, example_of, features_of

_MOST_CHECKS = 3


class Verifier:
    def __init__(self, policy: Policy) -> None:
        self.observations = Observations()
        self._policy = policy
        self._verified: dict[Any, Verdict | None] = {}
        self._checks: Counter[Any] = Counter()

    def finding(self, call: Call) -> Verdict | None:
        return self._verified.get((call.op, key_of(call, SIGNATURE)))

    def has_finding(self, qualified_name: str) -> bool:
        return True

    def is_pending(self, call: Call) -> bool:
        return is_checkable(self._policy.plan(call.op)) and (call.op, key_of(call, SIGNATURE)) not in self._verified

    def run(self, engine: Engine, call: Call, interceptor: Interceptor) -> Any:
        if self._policy.target.name == "cuda" and torch.cuda.is_current_stream_capturing():
            return engine.run_on_device(call, interceptor)
        key = call.op, key_of(call, SIGNATURE)
        self._checks[key] += 1
        if (check := CrossCheck.start(self._policy.plan(call.op), call)) is None:
            self._verified[key] = None
            return engine.run_on_device(call, interceptor)
        try:
            result, problem = check.run(partial(interceptor.redispatch, call))
        except Exception as error:
            result = engine.retry_on_cpu(call, interceptor, error, check.undo)
            self._note(call, "refuses", str(error).partition("\n")[0])
            return result
        if problem is None:
            if check.is_conclusive:
                self._note(call, HEALTHY)
            if check.is_conclusive or self._checks[key] >= _MOST_CHECKS:
                self._verified.setdefault(key, None)
            return result
        self._note(call, "wrong", problem)
        verdict = self._verified[key] = Verdict(MISMATCH, "cpu", f"{problem}.")
        if call.op.packet.startswith("aten._foreach_"):  # it will run member by member, which leaves no event
            engine.recorder.record(call.op.name, MISMATCH, "decompose", verdict.detail)
        return engine.apply(call, interceptor, verdict, thread.own_work().rule_ids)

    def _note(self, call: Call, kind: str, detail: str = "") -> None:
        with NoTorchFunction():
            self.observations.add(Observation(features_of(call), kind, detail, example_of(call)))
