"""Carries out what `decide` says. Both interceptors hand it the calls that their fast path does not know."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction, untraced
from dispatchguard._torch.operators import EXPLICIT
from dispatchguard._torch.tensors import version_of
from dispatchguard.errors import GuardError
from dispatchguard.intercept import refusals
from dispatchguard.intercept.checker import NOT_RUN, Checker, Need
from dispatchguard.intercept.messages import STOPS, error_for
from dispatchguard.intercept.op_cache import Clearance, OpCaches, key_of
from dispatchguard.intercept.options import (
    RESULT_CONVERSIONS,
    for_new_float64,
    forbids_cpu,
    may_set_lowered_tensor,
    verdict_for_set,
)
from dispatchguard.intercept.state import CHECK, FALLBACK, REMEDY, thread
from dispatchguard.policy.decide import Verdict, decide, involves_device, is_resident
from dispatchguard.policy.fast_path import holds_for_signature
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.ops.signatures import SHAPE
from dispatchguard.policy.policy import MISMATCH, Policy
from dispatchguard.policy.rules.schema import DtypeGap
from dispatchguard.remedies import mixed
from dispatchguard.remedies.actions import RunGuarded, run_remedy
from dispatchguard.remedies.cpu.fallback import raise_if_cpu_refuses, transfer_for
from dispatchguard.remedies.foreach import member_calls
from dispatchguard.remedies.substitution import holding_ctrl_c
from dispatchguard.report.recorder import Recorder
from dispatchguard.settings import Settings

_CHECKS = (Need.SHAPE, Need.CLASS)


class Interceptor(Protocol):
    """The dispatch mode or the hook that met a call. Each has its own way to pass the call on."""

    def redispatch(self, call: Call) -> Any:
        """Runs the call as it would have run without this guard."""

    def run_cleared(self, call: Call, engine: Engine, clearance: Clearance | None) -> Any:
        """Runs a call that needs nothing now, and puts those that the clearance covers on the fast path."""

    def run_decomposed(self, call: Call) -> Any:
        """Runs the op's composite kernel, with the ops inside it guarded."""

    def run_guarded(self, work: Callable[[], Any]) -> Any:
        """Runs a remedy, with the ops that it issues guarded in turn."""


class Observer(Protocol):
    """Sees each call of the program's own that has a verdict."""

    def note_device_use(self) -> None: ...

    def remedying(self, call: Call, verdict: Verdict) -> AbstractContextManager[None]: ...


class Engine:
    """The slow path of both interceptors: judges a call, then runs, checks or remedies it, and records that.

    All of that is in one place so that `guard()` and `enable()` cannot treat a call differently.
    """

    def __init__(
        self,
        caches: OpCaches,
        recorder: Recorder,
        track: Callable[[Policy, Tensor | None], None],
        options: Settings = Settings(),  # noqa: B008 - immutable
        checker: Checker | None = None,
    ) -> None:
        """`track` has the hooks look after a tensor whose dtype the device cannot compute in."""
        self.policy = caches.policy
        self.caches = caches
        self.recorder = recorder
        self.track = track
        self.options = options
        self.checker = checker
        self.observer: Observer | None = None
        self._moves = options.mixed == "move"
        self.trusts = not (options.strict or options.verify or self._moves or (checker and checker.is_thorough))

    def judge(self, call: Call, skip: frozenset[str] = frozenset()) -> Verdict | None:
        """What must be done in place of the call, or None. `skip` has the ids of the rules whose remedies issued it."""
        with NoTorchFunction():
            if not involves_device(self.policy, call):
                return None
            self.recorder.note_device_use()
            if self.observer is not None:
                self.observer.note_device_use()
            cache = self.caches.for_device_call(call.op)
            if self._moves and (verdict := mixed.verdict_for(self.policy, cache.rules.role, call)):
                return verdict
            verdict = decide(self.policy, cache.rules, call, skip) if skip else cache.decide(call)
            if verdict := verdict or refusals.cached_refusal(cache, call):
                return verdict
            if verdict := verdict_for_set(self.options, self.policy, call):
                return verdict
            found = self.checker.finding(call) if self.checker else None
            return found._replace(action="cpu") if found and found.entry.id in skip else found

    def clearance(self, call: Call, interceptor: Interceptor) -> Clearance | None:
        """Which calls like this one may be cached as needing nothing of the guard. None: this one does."""
        return None if self.judge(call) else self._clearance(call, self._need(call, interceptor))

    def _clearance(self, call: Call, need: Need) -> Clearance | None:
        """For a call without a verdict."""
        with NoTorchFunction():
            if need in _CHECKS or key_of(call, SHAPE) is None:
                return None
            if not involves_device(self.policy, call):
                # A key tells the CPU from the device, but not a meta tensor.
                return Clearance(is_exact=False) if all(tensor.is_cpu for _, tensor in call.tensors) else None
            if may_set_lowered_tensor(self.options, call):
                return None
            cache = self.caches[call.op]
            if mixed.verdict_for(self.policy, cache.rules.role, call):
                return None  # the device is about to raise, and a guard that would mend that may share this cache
            is_exact = bool(cache.refusals) or not holds_for_signature(self.policy, cache.rules, call)
            if self.checker is None or need is Need.NOTHING:
                return Clearance(is_exact)
            return Clearance(is_exact, need is Need.SEEN, self.checker.is_out_of_time)

    def _need(self, call: Call, interceptor: Interceptor) -> Need:
        with NoTorchFunction():
            if self.checker is None or not involves_device(self.policy, call):
                return Need.NOTHING
            return self.checker.need(call, type(interceptor))

    @untraced
    def handle(self, call: Call, interceptor: Interceptor) -> Any:
        work = thread.own_work()
        verdict = self.judge(call, work.rule_ids)
        # A fault that a check has found is tried again now and then.
        need = self._need(call, interceptor) if verdict is None or verdict.entry.id == MISMATCH.id else Need.NOTHING
        if need in _CHECKS and not (work.is_trial or thread.under_check is call.op or sys.is_finalizing()):
            return self._check(call, interceptor, work.rule_ids)
        if verdict is not None:
            return self.apply(call, interceptor, verdict, work.rule_ids)
        if (clearance := self._clearance(call, need)) is None:
            thread.deeds[CHECK] += 1  # so that no call around this one is cached as safe
        return interceptor.run_cleared(call, self, clearance)

    def _check(self, call: Call, interceptor: Interceptor, skip: frozenset[str]) -> Any:
        def remedy(trial: Call, verdict: Verdict) -> Any:
            return self.attempt(trial, interceptor, verdict, skip)[0]

        assert self.checker is not None
        outer = thread.under_check
        thread.deeds[CHECK] += 1
        try:
            thread.under_check = call.op
            result, verdict, error, is_untouched = self.checker.check(
                call, type(interceptor), interceptor.redispatch, remedy
            )
        finally:
            thread.under_check = outer
        if error is not None:
            try:
                result = self.retry_on_cpu(call, interceptor, error, is_untouched)
                self.checker.on_refusal(call, error)
                return result
            finally:
                del error  # its traceback holds this frame, and that cycle would keep the user's tensors alive
        if verdict is None:
            return self.run_on_device(call, interceptor) if result is NOT_RUN else result
        if call.op.packet.startswith("aten._foreach_"):  # it will run member by member, which leaves no event
            self.recorder.record(call.op.name, verdict.entry, "decompose", verdict.detail)
        return self.apply(call, interceptor, verdict, skip)

    def run_on_device(self, call: Call, interceptor: Interceptor) -> Any:
        try:
            return interceptor.redispatch(call)
        except Exception as error:
            return self.retry_on_cpu(call, interceptor, error)

    @untraced
    def retry_on_cpu(self, call: Call, interceptor: Interceptor, error: Exception, is_untouched: bool = False) -> Any:
        """Raises again what the CPU cannot mend. `is_untouched`: the device is known to have written nothing."""
        thread.deeds[CHECK] += 1
        work, cache = thread.own_work(), self.caches[call.op]
        with NoTorchFunction():
            if work.is_unguarded or (verdict := refusals.as_refusal(self.policy, call, error)) is None:
                try:
                    raise error
                finally:
                    del error  # so that a program that has run out of memory gets its tensors' memory back at once
            key = refusals.refusal_key(call, verdict)
            is_unsafe = not is_untouched and refusals.may_have_written(cache, call, verdict, error)
        if call.op.namespace == "aten" and (is_unsafe or forbids_cpu(self.options, call, verdict)):
            _raise_if_mistake(call)
        if is_unsafe:
            cache.add_refusal(key, verdict)
            raise GuardError(
                f"The device refused {call} and may have written part of it, so it was not retried. "
                f'{verdict.detail} Later calls run on the CPU; a rule with action = "cpu" routes the first too. '
                f"[{verdict.entry.id}]"
            ) from error
        result = self.apply(call, interceptor, verdict, work.rule_ids)
        cache.add_refusal(key, verdict)
        return result

    def apply(self, call: Call, interceptor: Interceptor, verdict: Verdict, skip: frozenset[str]) -> Any:
        if self.observer is None or skip or thread.is_in_trial():
            return self._apply(call, interceptor, verdict, skip)
        with self.observer.remedying(call, verdict):
            return self._apply(call, interceptor, verdict, skip)

    def _move(self, call: Call, interceptor: Interceptor, verdict: Verdict) -> Any:
        started, work = perf_counter(), partial(interceptor.run_guarded, partial(mixed.moved, self.policy, call))
        call, nbytes = thread.run_as_own(work, guarded=True)
        self.recorder.record(
            call.op.name, verdict.entry, "move", verdict.detail, nbytes, None, perf_counter() - started
        )
        return self.handle(call, interceptor)

    def _apply(self, call: Call, interceptor: Interceptor, verdict: Verdict, skip: frozenset[str]) -> Any:
        started, op, entry = perf_counter(), call.op, verdict.entry
        thread.deeds[FALLBACK if verdict.action == "cpu" else REMEDY] += 1
        if verdict.action == "move":
            return self._move(call, interceptor, verdict)
        role, is_foreach = self.caches.judged_role(op), op.packet.startswith("aten._foreach_")
        if is_foreach and role is Role.KERNEL and entry not in self.policy.rules and op.has_kernel(EXPLICIT):
            return holding_ctrl_c(partial(interceptor.run_decomposed, call))  # so that each member is judged alone
        with NoTorchFunction():
            entry = (verdict := for_new_float64(self.options, self.policy, role, call, verdict)).entry
            if verdict.action in (*STOPS, "no float64") or forbids_cpu(self.options, call, verdict):
                if not thread.is_in_trial():
                    self.recorder.record(op.name, entry, "reject", verdict.detail)
                raise error_for(call, verdict)
            if isinstance(entry, DtypeGap) and _is_sparse(call):
                self.track(self.policy, None)  # a sparse tensor allocates inside its constructor, where only hooks see
            if is_foreach and entry in self.policy.rules and (members := member_calls(call)):
                results = holding_ctrl_c(lambda: [self.handle(member, interceptor) for member in members])
                return list(tensors_in(results)) if op.result_count else None
            versions = _versions(call) if is_foreach else []
            result, bytes_moved = self.attempt(call, interceptor, verdict, skip)
            if result is NotImplemented:
                return self._try_the_next(call, interceptor, verdict, skip | {entry.id})
            made = self._track_results(result)
        if versions and not op.has_kernel("ADInplaceOrView"):  # it leaves counting writes to the ops inside
            torch.autograd.graph.increment_version([t for t, before in versions if version_of(t) == before])
        # The views and buffers that a remedy makes for itself are not reported.
        if (verdict.action not in ("store", "float32") or not skip) and not thread.is_in_trial():
            seconds = 0.0 if skip else perf_counter() - started  # the remedy around it counts that time
            self.recorder.record(op.name, entry, verdict.action, verdict.detail, bytes_moved, made, seconds)
        return result

    def attempt(self, call: Call, interceptor: Interceptor, verdict: Verdict, skip: frozenset[str]) -> tuple[Any, int]:
        """The remedy's result, or NotImplemented, and the bytes that it copied to and from the host."""
        transfer = transfer_for(call, RESULT_CONVERSIONS.get(self.options.float64))
        remedy = partial(run_remedy, call, verdict, self.caches.judged_role(call.op), transfer, interceptor.redispatch)
        try:
            if type(result := thread.run_as_own(remedy)) is RunGuarded:
                rule_ids = skip if verdict.action == "empty" else skip | {verdict.entry.id}
                result = thread.run_as_own(partial(interceptor.run_guarded, result.work), rule_ids, guarded=True)
        except Exception as error:
            refusals.mark_not_retryable(error)
            raise
        return result, transfer.bytes_moved

    def _try_the_next(self, call: Call, interceptor: Interceptor, declined: Verdict, skip: frozenset[str]) -> Any:
        """Another rule may serve the call. Failing that it takes the CPU, since the device is known to be wrong."""
        if (verdict := self.judge(call, skip)) is None and declined.action == "empty":
            return interceptor.redispatch(call)
        if verdict is None or verdict == declined:
            verdict = declined._replace(action="cpu")
        if declined.action == "decompose" and forbids_cpu(self.options, call, verdict) and call.op.has_kernel("CPU"):
            _raise_if_mistake(call)  # a recipe declines those too
        return self.apply(call, interceptor, verdict, skip)

    def _track_results(self, result: Any) -> torch.dtype | None:
        """Returns the dtype of a result that the device cannot compute in, if there is one."""
        made = None
        for tensor in (result,) if type(result) is Tensor else tensors_in(result):
            if tensor.dtype in self.policy.gaps and is_resident(self.policy, tensor):
                self.track(self.policy, tensor)
                made = tensor.dtype
        return made


def _raise_if_mistake(call: Call) -> None:
    try:
        thread.run_as_own(partial(raise_if_cpu_refuses, call))
    except Exception as mistake:  # which is no refusal
        refusals.mark_not_retryable(mistake)
        raise mistake from None


def _is_sparse(call: Call) -> bool:
    is_made = "sparse" in call.op.packet or call.kwargs.get("layout") is torch.sparse_coo
    return is_made or not call.is_strided


def _versions(call: Call) -> list[tuple[Tensor, int | None]]:
    return [(tensor, version_of(tensor)) for argument, tensor in call.tensors if argument.written]
