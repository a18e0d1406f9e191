"""Checks every ATen call behind a sample, so that a fault is laid at the door of the op that has it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard.intercept import blocks
from dispatchguard.intercept.engine import Engine, thread
from dispatchguard.intercept.route import Route, Site
from dispatchguard.intercept.verify import start_check, unguarded
from dispatchguard.policy.call import Call
from dispatchguard.policy.decide import Verdict, involves_device
from dispatchguard.policy.model import Entry
from dispatchguard.policy.names import parse_dtype
from dispatchguard.policy.policy import EMPTY, policy_for
from dispatchguard.policy.roles import Role
from dispatchguard.policy.screen import clears_nothing
from dispatchguard.policy.target import backend_named, local_target
from dispatchguard.probe.pool import Channel
from dispatchguard.probe.workers import VARIANTS, first_line, wait_for_device
from dispatchguard.remedies.cpu import cpu_kernel
from dispatchguard.report.recorder import Recorder
from dispatchguard.verification.check import is_checkable, is_dense
from dispatchguard.verification.evidence import HEALTHY, Evidence, Sighting, Traits, example_of, traits_of

_DETOUR = Verdict(Entry(id="probe", reason="The sample goes on with the CPU's answer."), "cpu")
_WATCHED = (Role.JOB, Role.TRANSFER, Role.COMPOSITE)


class Intent(NamedTuple):
    case: int
    traits: Traits | None = None  # of the call that the device is running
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
    intent: Intent
    deadly: Collection[Traits]

    def __init__(self, device: str) -> None:
        target = local_target(backend_named(device))
        own = policy_for(target)
        lifted = [EMPTY.id, *(entry.id for entry in (*own.rules, *own.refusals))]
        super().__init__(policy_for(target, ignore=lifted), Recorder(), keep=lambda policy, tensor: None)
        self._told = Evidence()
        self._examples: dict[Traits, dict[str, Any]] = {}

    def route(self, op: Operator) -> Route:
        if (route := self._routes.get(op)) is None:
            route = super().route(op)
            if route.plan.role in (*_WATCHED, Role.DECOMPOSED):
                route.clears = clears_nothing
            elif route.plan.role is Role.MISSING:
                self.channel.send(Missing(op.packet))
        return route

    def intend(self, intent: Intent) -> None:
        self.intent = intent
        self.channel.note(intent)

    def handle(self, route: Route, call: Call, site: Site) -> Any:
        is_watched = route.plan.role in _WATCHED and involves_device(self.policy, call) and is_dense(call)
        outer = self.intent
        self.intend(Intent(outer.case))
        try:
            if thread.moving_bytes or not is_watched or self.judge(route, call):
                return super().handle(route, call, site)
            return self._try(route, call, site)
        finally:
            self.intend(outer)

    def _try(self, route: Route, call: Call, site: Site) -> Any:
        check = start_check(route, call) if is_checkable(route.plan) else None
        traits = traits_of(call, check is not None and check.has_empty_result)
        if traits.coarse() in self.deadly:
            return self._apply(route, call, site, _DETOUR)
        example = self._examples.get(traits) or self._examples.setdefault(traits, example_of(call))
        self.intend(Intent(self.intent.case, traits, example))
        try:
            result = site.native(call)
            wait_for_device(self.policy.target.name)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            wait_for_device(self.policy.target.name)
            self.intend(Intent(self.intent.case))
            if cpu_kernel(call.op) is None:
                raise  # an enclosing op is the one to name
            result = self._apply(route, call, site, _DETOUR)  # raises if the CPU refuses too
            self._tell(Sighting(traits, kind_of(error), first_line(error), example_of(call)))
            return result
        if check is None:
            if not is_checkable(route.plan):
                self._tell(Sighting(traits, HEALTHY, "", example))  # as far as can be known
            return result
        self.intend(Intent(self.intent.case))
        with unguarded():
            if (problem := check.difference(result)) is None:
                if check.is_telling:
                    self._tell(Sighting(traits, HEALTHY, "", example))
                return result
            check.undo()
        self._tell(Sighting(traits, "wrong", problem, example_of(call)))
        return self._apply(route, call, site, _DETOUR)

    def _tell(self, sighting: Sighting) -> None:
        if self._told.add(sighting):
            self.channel.send(sighting)


_prober = cache(Prober)


@dataclass
class EntryTask:
    device: str
    entry: str
    dtype: str
    deadly: set[Traits]  # calls that have killed a worker
    most_samples: int | None = None
    start: int = 0

    def __call__(self, channel: Channel) -> None:
        from dispatchguard.probe import samples

        prober = _prober(self.device)
        prober.channel, prober.deadly = channel, self.deadly
        cases = samples.cases_of(self.entry, parse_dtype(self.dtype), VARIANTS, self.most_samples)
        for at, case in list(enumerate(cases))[self.start :]:
            prober.intend(Intent(at, is_on_device=False))
            if case.is_sparse or (reference := samples.on_cpu(case, backward=True)) is None:
                continue
            prober.intend(Intent(at))
            blocks.enter(prober)
            try:
                case.run(self.device, backward=reference[1])
            except Exception as error:
                channel.send(Unexplained(first_line(error)))
            finally:
                blocks.leave(prober)
            wait_for_device(self.device)
