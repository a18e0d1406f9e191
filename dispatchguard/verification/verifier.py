"""The engine behind `verify=True`: it checks the first call of each signature against the CPU."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from dispatchguard._torch.dispatch import ABOVE_KERNELS, ExcludeKeys, NoTorchFunction
from dispatchguard._torch.operators import Operator
from dispatchguard.intercept.engine import Engine, thread
from dispatchguard.intercept.op_cache import Interceptor, OpCache
from dispatchguard.intercept.signatures import write_signature
from dispatchguard.policy.decide import Verdict, involves_device, is_plain_copy
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.policy.screen import covers_inner_ops
from dispatchguard.verification.cross_check import CrossCheck, is_checkable, is_dense
from dispatchguard.verification.observations import HEALTHY, Observation, Observations, example_of, features_of
from dispatchguard.verification.rule_writer import save_findings

log = logging.getLogger("dispatchguard")

VERIFY = Entry(id="verify", reason="The device's answer differed from the CPU's:")
# A result of zeros proves little, so the signature gets this many chances to show another.
_MOST_CHECKS = 3


@contextmanager
def unguarded() -> Iterator[None]:
    """For a check's own copies and arithmetic, which neither the guard nor autograd nor autocast may see."""
    was_moving = thread.moving_bytes
    try:
        thread.moving_bytes = True
        with NoTorchFunction(), ExcludeKeys(ABOVE_KERNELS):
            yield
    finally:
        thread.moving_bytes = was_moving


def start_check(route: OpCache, call: Call) -> CrossCheck | None:
    """None where there is nothing to check, or the CPU has no answer."""
    with unguarded():
        if not is_dense(call) or (
            route.plan.role is Role.TRANSFER and (call.get("non_blocking") or is_plain_copy(call))
        ):
            return None
        try:
            return CrossCheck(call)
        except Exception as error:
            log.debug("dispatchguard: %s is not checked, since the CPU cannot run it: %s", call, error)
            return None


class _Watch:
    """What is known of one overload's signatures."""

    def __init__(self, route: OpCache) -> None:
        self.settled: set[Hashable] = {None}
        self.signature, route.clears = write_signature(route.plan.op, self.settled, route.clears)
        self.is_checkable = is_checkable(route.plan)
        self.wrong: dict[Hashable, Verdict] = {}
        self.checks: Counter[Hashable] = Counter()

    def settle(self, key: Hashable) -> None:
        if key not in self.wrong:  # a hook below the mode, or another thread, may have mended this very call
            self.settled.add(key)


class VerifyingEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._watches: dict[Operator, _Watch] = {}
        self._evidence = Observations()
        self._doubts = 0  # calls so far that have left their signature unsettled
        for report in self.recorder.reports:
            report.rule_writer = partial(save_findings, {self.policy.target: self._evidence})

    def route(self, op: Operator) -> OpCache:
        if (route := self._routes.get(op)) is None:
            route = super().route(op)
            if is_checkable(route.plan) or covers_inner_ops(self.policy, op):
                self._watches[op] = _Watch(route)
        return route

    def judge(self, route: OpCache, call: Call) -> Verdict | None:
        verdict = super().judge(route, call)
        if verdict is None and (watch := self._watches.get(call.op)) and watch.wrong:
            with NoTorchFunction():
                if involves_device(self.policy, call):
                    return watch.wrong.get(watch.signature(call.args, call.kwargs))
        return verdict

    def handle(self, route: OpCache, call: Call, site: Interceptor) -> Any:
        if thread.moving_bytes or (watch := self._watches.get(call.op)) is None:
            return super().handle(route, call, site)
        with NoTorchFunction():
            key = watch.signature(call.args, call.kwargs)
            is_new = key not in watch.settled and involves_device(self.policy, call)
            if not is_new and all(tensor.is_cpu for _, tensor in call.tensors):
                watch.settle(key)
        if not is_new or _is_capturing(self.policy.target.name):
            return super().handle(route, call, site)
        if watch.is_checkable:
            result = self._check(watch, key, route, call, site)
        else:
            # The mode does not look inside this composite once it is cleared, so the ops inside must settle first.
            doubts = self._doubts
            result = super().handle(route, call, site)
            if doubts == self._doubts:
                watch.settle(key)
        self._doubts += key not in watch.settled
        return result

    def _check(self, watch: _Watch, key: Hashable, route: OpCache, call: Call, site: Interceptor) -> Any:
        if (verdict := self.judge(route, call)) is not None:
            return self._apply(route, call, site, verdict)
        watch.checks[key] += 1
        if (check := start_check(route, call)) is None:
            if watch.checks[key] >= _MOST_CHECKS:  # the next call may be a valid one
                watch.settle(key)
            return super().handle(route, call, site)
        try:
            result = site.native(call)
        except Exception as error:
            return self.rescue(route, call, site, error)
        with unguarded():
            if (problem := check.difference(result)) is None:
                route.cleared += 1
                if check.is_conclusive:
                    self._note(call, HEALTHY)
                if check.is_conclusive or watch.checks[key] >= _MOST_CHECKS:
                    watch.settle(key)
                return result
            check.undo()
        self._note(call, "wrong", problem)
        watch.wrong[key] = verdict = Verdict(VERIFY, "cpu", f"{problem}.")
        watch.settled.discard(key)
        if call.op.packet.startswith("aten._foreach_"):  # it will run member by member, which leaves no event
            self.recorder.record(call.op.name, VERIFY, "decompose", verdict.detail)
        return self._apply(route, call, site, verdict)

    def rescue(self, route: OpCache, call: Call, site: Interceptor, error: Exception) -> Any:
        result = super().rescue(route, call, site, error)
        if is_checkable(route.plan):
            self._note(call, "refuses", str(error).partition("\n")[0])
        return result

    def _note(self, call: Call, kind: str, detail: str = "") -> None:
        with NoTorchFunction():
            self._evidence.add(Observation(features_of(call), kind, detail, example_of(call)))


def _is_capturing(device: str) -> bool:
    """While a CUDA graph is being captured nothing runs, and reading a tensor would spoil the capture."""
    return device == "cuda" and torch.cuda.is_current_stream_capturing()
