"""Checks every ATen call behind a sample, so that a fault is laid at the door of the op that has it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard._util import first_line
from dispatchguard.intercept.engine import Engine, thread
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.op_cache import Interceptor, OpCache
from dispatchguard.policy.decide import Verdict, involves_device
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import parse_dtype
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import EMPTY, policy_for
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.policy.screen import clears_nothing
from dispatchguard.policy.target import backend_named, local_target
from dispatchguard.probe.pool import Channel
from dispatchguard.probe.workers import VARIANTS, wait_for_device
from dispatchguard.remedies.cpu.fallback import cpu_kernel
from dispatchguard.report.recorder import Recorder
from dispatchguard.verification.cross_check import is_checkable, is_dense
from dispatchguard.verification.observations import (
    HEALTHY,
    CallFeatures,
    Observation,
    Observations,
    example_of,
    features_of,
)
from dispatchguard.verification.verifier import start_check, unguarded

_DETOUR = Verdict(Entry(id="probe", reason="The sample goes on with the CPU's answer."), "cpu")
_WATCHED = (Role.KERNEL, Role.TRANSFER, Role.COMPOSITE_EXPLICIT)


class Checkpoint(NamedTuple):
    case: int
    features: CallFeatures | None = None  # of the call that the device is running
    example: dict[str, Any] | None = None
    is_on_device: bool = True


class Unexplained(NamedTuple):
    """A sample failed outside any op that a rule could name."""

    detail: str


class Missing(NamedTuple):
    op: str


def kind_of(error: Exception) -> str:
    # By name, since only entry points import the simulator.
    return "aborts" if type(error).__name__ == "SimulatedAbort" else "refuses"


class Prober(Engine):
    """Keeps of the guard only what needs no evidence: limits, dtype gaps and missing kernels."""

    channel: Channel
    checkpoint: Checkpoint
    crashing_calls: Collection[CallFeatures]

    def __init__(self, device: str) -> None:
        target = local_target(backend_named(device))
        own = policy_for(target)
        lifted = [EMPTY.id, *(entry.id for entry in (*own.rules, *own.refusals))]
        super().__init__(policy_for(target, ignore=lifted), Recorder(), keep=lambda policy, tensor: None)
        self._told = Observations()
        self._examples: dict[CallFeatures, dict[str, Any]] = {}

    def route(self, op: Operator) -> OpCache:
        if (route := self._routes.get(op)) is None:
            route = super().route(op)
            if route.plan.role in (*_WATCHED, Role.COMPOSITE_IMPLICIT):
                route.clears = clears_nothing
            elif route.plan.role is Role.MISSING:
                self.channel.send(Missing(op.packet))
        return route

    def set_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.channel.note(checkpoint)

    def handle(self, route: OpCache, call: Call, site: Interceptor) -> Any:
        is_watched = route.plan.role in _WATCHED and involves_device(self.policy, call) and is_dense(call)
        outer = self.checkpoint
        self.set_checkpoint(Checkpoint(outer.case))
        try:
            if thread.moving_bytes or not is_watched or self.judge(route, call):
                return super().handle(route, call, site)
            return self._try(route, call, site)
        finally:
            self.set_checkpoint(outer)

    def _try(self, route: OpCache, call: Call, site: Interceptor) -> Any:
        check = start_check(route, call) if is_checkable(route.plan) else None
        features = features_of(call, check is not None and check.has_empty_result)
        if features.coarse() in self.crashing_calls:
            return self._apply(route, call, site, _DETOUR)
        example = self._examples.get(features) or self._examples.setdefault(features, example_of(call))
        self.set_checkpoint(Checkpoint(self.checkpoint.case, features, example))
        try:
            result = site.native(call)
            wait_for_device(self.policy.target.name)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            wait_for_device(self.policy.target.name)
            self.set_checkpoint(Checkpoint(self.checkpoint.case))
            if cpu_kernel(call.op) is None:
                raise  # an enclosing op is the one to name
            result = self._apply(route, call, site, _DETOUR)  # raises if the CPU refuses too
            self._tell(Observation(features, kind_of(error), first_line(error), example_of(call)))
            return result
        if check is None:
            if not is_checkable(route.plan):
                self._tell(Observation(features, HEALTHY, "", example))  # as far as can be known
            return result
        self.set_checkpoint(Checkpoint(self.checkpoint.case))
        with unguarded():
            if (problem := check.difference(result)) is None:
                if check.is_conclusive:
                    self._tell(Observation(features, HEALTHY, "", example))
                return result
            check.undo()
        self._tell(Observation(features, "wrong", problem, example_of(call)))
        return self._apply(route, call, site, _DETOUR)

    def _tell(self, observation: Observation) -> None:
        if self._told.add(observation):
            self.channel.send(observation)


_prober = cache(Prober)


@dataclass
class EntryTask:
    device: str
    entry: str
    dtype: str
    crashing_calls: set[CallFeatures]  # calls that have killed a worker
    most_samples: int | None = None
    start: int = 0

    def __call__(self, channel: Channel) -> None:
        from dispatchguard.probe import samples

        prober = _prober(self.device)
        prober.channel, prober.crashing_calls = channel, self.crashing_calls
        cases = samples.cases_of(self.entry, parse_dtype(self.dtype), VARIANTS, self.most_samples)
        for at, case in list(enumerate(cases))[self.start :]:
            prober.set_checkpoint(Checkpoint(at, is_on_device=False))
            if case.is_sparse or (reference := samples.on_cpu(case, backward=True)) is None:
                continue
            prober.set_checkpoint(Checkpoint(at))
            scope.enter(prober)
            try:
                case.run(self.device, backward=reference[1])
            except Exception as error:
                channel.send(Unexplained(first_line(error)))
            finally:
                scope.leave(prober)
            wait_for_device(self.device)
