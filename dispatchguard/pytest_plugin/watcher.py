"""Keeps the guard on in a process that runs tests, and turns what the guard does into findings."""

from __future__ import annotations

import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from dispatchguard import simulator
from dispatchguard._torch.dispatch import NoTorchFunction, current_autograd_node
from dispatchguard._torch.simulator import is_given_default_device, with_host_aliaser
from dispatchguard._util import first_line
from dispatchguard.errors import GuardError
from dispatchguard.guards import Guard, guard, process
from dispatchguard.intercept.refusals import mark_not_retryable
from dispatchguard.intercept.state import thread
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import CPU_GENERATOR
from dispatchguard.pytest_plugin.findings import Finding, Kind
from dispatchguard.pytest_plugin.outcomes import WIDE, Outcome, PlainMac
from dispatchguard.pytest_plugin.source import Line, Project
from dispatchguard.remedies.cpu.shared_memory import is_unified
from dispatchguard.remedies.mixed import MIXED
from dispatchguard.report.location import callers, is_program_code
from dispatchguard.report.recorder import log
from dispatchguard.simulator.memory import host_alias

_NAMES_WIDE_DTYPE = re.compile(r"float64|complex128|\.c?double\b|Double")
_COPIES_DTYPE = re.compile(r"dtype|_like\(|_as\(|\.new_|\.type\(")
_NUMPY = "device type tensor to numpy"
_MIXES = re.compile(r"tensors (to be on|are not at) the same device")  # as `nn.GRU` says before any op
_LACKS = re.compile(r"The MPS simulator lacks [^.]*|getPinnedMemoryAllocator")
# Torch's errors for a tensor that was meant to stay on the CPU.
_WANTS_CPU = re.compile(
    rf"{_NUMPY}|the same device|attribute 'device' do not match|device type for generator|1D CPU int64 tensor"
    r"|to be on cpu|must be a torch.ByteTensor|CPU tensors can be pinned|legacy constructor expects device"
    r"|only available on CPU"
    r"|^assert (?=.*\bmps\b)(?=.*\bcpu\b)"
)


class Watcher:
    """Turns what the guard does during an audit into findings. It starts before conftest.py, which may use `mps`."""

    def __init__(self, project: Project, options: dict[str, Any], default_device: bool, cleanup: ExitStack) -> None:
        self._project, self._default_device = project, default_device
        self._is_simulated = simulator.install_if_needed()
        simulator.export()
        if self._is_simulated:  # copies would be half the cost of each CPU fallback
            cleanup.enter_context(with_host_aliaser(host_alias))
            cleanup.callback(is_unified.cache_clear)
            is_unified.cache_clear()
        # The simulator computes with the CPU's kernels, so checking its answers would only cost time.
        checks = {"verify": False} if self._is_simulated else {}
        self.options: dict[str, Any] = {"strict": False, "float64": "exact", "mixed": "move", **options, **checks}
        self._guard = self.watch(guard(**self.options))
        engine = self._guard.engine()
        assert engine is not None
        self._caches, target = engine.caches, engine.policy.target
        self._wide_gap = engine.policy.gaps.get(torch.float64)
        self._mac = PlainMac(engine.policy, simulator.simulated_mac())
        self.mac = f"torch {target.torch.partition('+')[0]}, macOS {target.macos}, {target.chip}"
        self._found: dict[Finding, None] = {}
        self.has_wide_tensors = self._saw_device = False
        self._activity = 0
        cleanup.callback(process.set, process.guard)
        cleanup.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)  # the summary says it all, and a test may count log records
        if default_device:
            cleanup.callback(torch.set_default_device, None)
            if hasattr(os, "register_at_fork"):  # a Mac spawns its workers, so they start with the CPU as the default
                os.register_at_fork(after_in_child=partial(torch.set_default_device, None))
        self.start_test()

    def watch(self, new: Guard) -> Guard:
        if (engine := new.engine()) is not None:
            engine.observer = self
        return new

    def start_test(self, is_guarded: bool = True) -> None:
        """Also undoes what an earlier test may have done to the guard and the default device."""
        if process.guard is not (wanted := self._guard if is_guarded else None):
            process.set(wanted)
        if self._default_device and torch.get_default_device().type != "mps":
            torch.set_default_device("mps")
        if not self._is_simulated:
            self._caches.invalidate()  # a real device keeps no count, and the fast path tells nobody
        self._saw_device, self._activity = False, _activity()

    def reached_device(self) -> bool:
        return self._saw_device or _activity() != self._activity

    def has_findings(self) -> bool:
        return any(finding.kind == Kind.FINDING for finding in self._found)

    def take_findings(self) -> list[Finding]:
        found, self._found = self._found, {}
        return list(found)

    def note_device_use(self) -> None:
        self._saw_device = True

    @contextmanager
    def remedying(self, call: Call, verdict: Verdict) -> Iterator[None]:
        """A call that the CPU refuses too is the code's own mistake, or a test of one, and so is no finding."""
        with NoTorchFunction():
            # A Mac would have stopped where that tensor was made.
            is_sequel = self._mac.holds_wide_tensor(call)
        self.has_wide_tensors |= is_sequel
        outcome = None if is_sequel else thread.run_as_own(partial(self._mac.outcome_of, call, verdict))
        try:
            yield
        except GuardError as error:  # the guard cannot serve the call either
            if outcome is not None and not isinstance(error, simulator.NotSimulated):
                self._record(call, outcome)
            raise
        if outcome is not None:
            self._record(call, outcome)

    def _record(self, call: Call, outcome: Outcome) -> None:
        stack = [_line(frame, frame.f_lineno) for frame in callers()] or [Line("(unknown)", 0, "")]
        is_wide = self._wide_gap is not None and outcome.rule == self._wide_gap.id
        kind = self._kind_of(outcome, stack, is_wide)
        error = outcome.does if isinstance(outcome.does, Exception) else None
        if kind is Kind.FINDING and error is not None and self._project.catcher_of(error, stack):
            self._add(outcome._replace(kind=Kind.CAUGHT), stack)
            if call.op.written:  # the work is done, and the handler would do it again
                return
            mark_not_retryable(error)
            raise error  # so that the code goes the way that it goes on a Mac
        if not (is_wide and self.has_wide_tensors and _may_copy_dtype(call, stack[0])):
            self._add(outcome._replace(kind=kind), stack)
        self.has_wide_tensors |= is_wide

    def _kind_of(self, outcome: Outcome, stack: list[Line], is_wide: bool) -> Kind:
        if is_wide and self._is_simulated and _is_torchs_choice(stack[0]):
            return Kind.NOT_SIMULATED
        if self._default_device and outcome.kind is Kind.FINDING:
            is_tests_own = is_wide and self._project.is_test(stack[0].path)
            if is_tests_own or outcome.rule in (MIXED.id, CPU_GENERATOR.id) or is_given_default_device():
                return Kind.DEFAULT_DEVICE
        return outcome.kind

    def _add(self, outcome: Outcome, stack: list[Line]) -> Finding:
        project, own = self._project, self._project.own_line(stack)
        key = project.name_of(own.path), own.function, own.code, outcome.rule.lower(), outcome.op
        places = project.location_of(own), "" if own is stack[0] else project.location_of(stack[0])
        words = outcome.effect, outcome.reason, outcome.source, outcome.instead
        self._found[finding := Finding(outcome.kind.value, *key, *places, *words)] = None
        return finding

    def explain_failure(self, error: BaseException) -> Finding | None:
        """Records a test's error if it comes of the device, in a place where the guard cannot step in."""
        frames = traceback.walk_tb(error.__traceback__)
        stack = [_line(frame, number) for frame, number in frames if is_program_code(frame)][::-1]
        stack = [line for line in stack if not self._project.name_of(line.path).startswith("numpy/")]  # it only asked
        message = str(error)
        if not stack or not isinstance(error, Exception):
            return None
        if self._is_simulated and (lack := _LACKS.search(message)):
            reason = "The MPS simulator lacks pinned memory" if lack[0].startswith("get") else lack[0]
            return self._add(Outcome("simulator", "", error, "here", f"{reason}.", kind=Kind.NOT_SIMULATED), stack)
        if self._default_device and _WANTS_CPU.search(message):
            return self._add(
                Outcome("default-device", "", error, "", first_line(error), "", Kind.DEFAULT_DEVICE), stack
            )
        if _NUMPY in message and "mps" in message:
            return self._add(Outcome("numpy", "", error, "on every torch release", "NumPy cannot read a GPU."), stack)
        if _MIXES.search(message) and "mps" in message and not isinstance(error, GuardError):
            return self._add(Outcome(MIXED.id, "", error, "on every torch release", first_line(error)), stack)
        return None


def _line(frame: FrameType, number: int | None) -> Line:
    return Line(frame.f_code.co_filename, number or 0, frame.f_code.co_qualname)


def _activity() -> int:
    return simulator.jobs() + simulator.allocated_bytes() + simulator.copied_bytes()


def _is_torchs_choice(line: Line) -> bool:
    """Inside a few ops, torch takes float32 for MPS, and float64 for a custom device such as the simulator."""
    is_such_op = re.search("pinv|matrix_rank|quantile", line.code) or "Renorm" in type(current_autograd_node()).__name__
    return bool(is_such_op) and not _NAMES_WIDE_DTYPE.search(line.code)


def _may_copy_dtype(call: Call, line: Line) -> bool:
    """Whether the dtype may be that of a tensor which a Mac never lets exist, as in `zeros(3, dtype=x.dtype)`."""
    if _NAMES_WIDE_DTYPE.search(line.code):
        return False
    is_upload = any(tensor.is_cpu and tensor.dtype in WIDE for tensor in call.operands)
    return bool(_COPIES_DTYPE.search(line.code)) or not (is_upload or "from_numpy" in line.code)
