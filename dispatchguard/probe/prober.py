"""Checks every ATen call behind a sample, so that a fault is put down to the very op that has it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from dispatchguard._util import first_line
from dispatchguard.intercept.checker import NOT_RUN, Kernel, Need, Outcome, Remedy
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.op_cache import OpCaches
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import parse_dtype
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import DEVICE_ERROR, EMPTY, MISSING, policy_for
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.policy.target import backend_named, local_target
from dispatchguard.probe.pool import Channel
from dispatchguard.probe.workers import VARIANTS, wait_for_device
from dispatchguard.remedies.cpu.fallback import cpu_kernel
from dispatchguard.report.recorder import Recorder
from dispatchguard.verification.cross_check import CrossCheck, Trial, is_dense_layout, is_mere_copy, obstacle_to, own
from dispatchguard.verification.observations import (
    HEALTHY,
    CallFeatures,
    Observation,
    Observations,
    example_of,
    features_of,
)

_FALLBACK = Verdict(Entry(id="probe", reason="The sample goes on with the CPU's answer."), "cpu")
_WATCHED = (Role.KERNEL, Role.TRANSFER, Role.COMPOSITE_EXPLICIT)


class Checkpoint(NamedTuple):
    """Where a worker is, so that the parent can name the call if the worker dies."""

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


class _MissingKernels(Recorder):
    def __init__(self, tell: Callable[[str], object]) -> None:
        super().__init__()
        self._tell = tell

    def record(self, op: str, entry: Entry, *details: Any, **more: Any) -> None:
        if entry is MISSING:
            self._tell(op.rpartition(".")[0])


class Prober:
    """The engine's checker for a probe, which checks every call and tells the parent process what it sees."""

    is_thorough = True
    channel: Channel
    checkpoint: Checkpoint
    crashing_calls: Collection[CallFeatures]

    def __init__(self, device: str) -> None:
        target = local_target(backend_named(device))
        shipped = policy_for(target)
        # Only what needs no evidence stays: limits, dtype gaps and missing kernels.
        lifted = [EMPTY.id, DEVICE_ERROR.id, *(entry.id for entry in (*shipped.rules, *shipped.refusals))]
        recorder = _MissingKernels(lambda op: self.channel.send(Missing(op)))
        caches = OpCaches(policy_for(target, ignore=lifted))
        self.engine = Engine(caches, recorder, lambda policy, tensor: None, checker=self)
        self._told = Observations()
        self._examples: dict[CallFeatures, dict[str, Any]] = {}

    def set_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.channel.announce(checkpoint)

    def finding(self, call: Call) -> None:
        return None

    def has_finding(self, qualified_name: str) -> bool:
        return False

    def is_out_of_time(self) -> bool:
        return False

    def on_refusal(self, call: Call, error: Exception) -> None:
        """Does nothing, since a probe's engine retries nothing."""

    def need(self, call: Call, interceptor: type) -> Need:
        is_watched = self.engine.caches[call.op].rules.role in _WATCHED and is_dense_layout(call)
        return Need.SHAPE if is_watched else Need.NOTHING

    def check(self, call: Call, interceptor: type, kernel: Kernel, remedy: Remedy) -> Outcome:
        outer = self.checkpoint
        self.set_checkpoint(Checkpoint(outer.case))
        try:
            return self._try(call, kernel, remedy)
        finally:
            self.set_checkpoint(outer)

    def _try(self, call: Call, kernel: Kernel, remedy: Remedy) -> Outcome:
        rules, device = self.engine.caches[call.op].rules, self.engine.policy.target.name
        check = None if obstacle_to(rules, call) else CrossCheck(call)
        features = features_of(call, bool(check and own(call, lambda: check.whole.has_empty_result)))
        if features.coarse() in self.crashing_calls:
            return Outcome(verdict=_FALLBACK)
        example = self._examples.get(features) or self._examples.setdefault(features, example_of(call))

        def on_device(call: Call) -> Any:
            self.set_checkpoint(Checkpoint(self.checkpoint.case, features, example))
            try:
                return kernel(call)
            finally:
                wait_for_device(device)
                self.set_checkpoint(Checkpoint(self.checkpoint.case))

        try:
            trial = check.run(on_device, draws_for_user=True) if check else Trial(call)
            if trial.problem is None and (trial.result is NOT_RUN or trial.ran is not call):
                trial.result = on_device(call)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or cpu_kernel(call.op) is None:
                raise  # an enclosing op is the one to name
            result = remedy(call, _FALLBACK)  # raises if the CPU refuses too
            self._tell(Observation(features, kind_of(error), first_line(error), example_of(call)))
            return Outcome(result)
        if trial.problem is not None:
            self._tell(Observation(features, "wrong", trial.problem, example_of(call)))
            return Outcome(verdict=_FALLBACK)
        if trial.is_conclusive if check else not is_mere_copy(rules, call):  # the latter as far as can be known
            self._tell(Observation(features, HEALTHY, "", example))
        return Outcome(trial.result)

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
            scope.enter(prober.engine)
            try:
                case.run(self.device, backward=reference[1])
            except Exception as error:
                channel.send(Unexplained(first_line(error)))
            finally:
                scope.leave(prober.engine)
            wait_for_device(self.device)
