"""Carries out what `decide` says. Both interceptors hand their uncleared calls to this."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import ABOVE_KERNELS, ExcludeKeys, NoTorchFunction
from dispatchguard._torch.operators import EXPLICIT, Operator
from dispatchguard.errors import GuardError, OversizeError
from dispatchguard.intercept import refusals
from dispatchguard.intercept.op_cache import Interceptor, OpCache
from dispatchguard.policy.decide import Verdict, decide, is_resident
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.names import keys_of, op_key, plain
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.screen import screen_for
from dispatchguard.remedies import emulated_dtypes
from dispatchguard.remedies.cpu.fallback import run_on_cpu, transfer_for
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.device.actions import ON_DEVICE
from dispatchguard.remedies.empty import short_circuit
from dispatchguard.remedies.small import is_small, run_small
from dispatchguard.report.recorder import Recorder
from dispatchguard.settings import Settings

_MAX_SIGNATURES = 256


class _Thread(threading.local):
    applying: frozenset[str] = frozenset()  # ids of the rules whose remedies are running on this thread
    moving_bytes = False  # the copies of a CPU detour are not judged, or a rule on `copy_` would never end


thread = _Thread()


class Engine:
    def __init__(
        self,
        policy: Policy,
        recorder: Recorder,
        keep: Callable[[Policy, Tensor], None],
        options: Settings = Settings(),  # noqa: B008 - immutable
    ) -> None:
        """`keep` is told of each tensor whose dtype the device cannot compute in."""
        self.policy = policy
        self.recorder = recorder
        self.options = options
        self.trusts = not (options.strict or options.verify)
        self._keep = keep
        self._routes: dict[Operator, OpCache] = {}

    def route(self, op: Operator) -> OpCache:
        if (route := self._routes.get(op)) is None:
            self.recorder.note_device_use()
            plan = self.policy.plan(op)
            route = self._routes[op] = OpCache(plan, screen_for(self.policy, plan))
        return route

    def forget(self, qualified_name: str) -> None:
        """A kernel of this op has come or gone."""
        for op in [op for op in list(self._routes) if op.qualified_name == qualified_name]:
            self._routes.pop(op, None)

    def judge(self, route: OpCache, call: Call) -> Verdict | None:
        with NoTorchFunction():
            return decide(self.policy, route.plan, call, thread.applying) or refusals.recall(self.policy, route, call)

    def handle(self, route: OpCache, call: Call, site: Interceptor) -> Any:
        if thread.moving_bytes:
            return site.native(call)
        # A verdict depends on metadata alone, so a call just like an earlier detour needs no new one.
        if route.detours and not thread.applying and (known := route.detours.get(call.signature())):
            earlier, is_quick = known
            result = self._repeat_small(call, earlier) if is_quick else NotImplemented
            return self._apply(route, call, site, earlier) if result is NotImplemented else result
        if (verdict := self.judge(route, call)) is not None:
            return self._apply_and_remember(route, call, site, verdict)
        route.cleared += 1
        try:
            return site.native(call)
        except Exception as error:
            return self.rescue(route, call, site, error)

    def rescue(self, route: OpCache, call: Call, site: Interceptor, error: Exception) -> Any:
        """Retries on the CPU what the device has cleanly refused, and raises anything else again."""
        with NoTorchFunction():
            if thread.moving_bytes or (verdict := refusals.as_refusal(self.policy, call, error)) is None:
                raise error
            if refusals.may_have_written(route, call, error):
                refusals.remember(route, call, verdict)
                raise GuardError(
                    f"The device refused {call} and may have written part of it, so it was not retried. "
                    f'{verdict.detail} Later calls run on the CPU; a rule with action = "cpu" routes the first too. '
                    f"[{verdict.entry.id}]"
                ) from error
        result = self._apply(route, call, site, verdict)
        refusals.remember(route, call, verdict)
        return result

    def _apply(self, route: OpCache, call: Call, site: Interceptor, verdict: Verdict) -> Any:
        is_list_kernel = route.plan.role is Role.KERNEL and call.op.packet.startswith("aten._foreach_")
        if is_list_kernel and verdict.entry not in self.policy.rules and call.op.has_kernel(EXPLICIT):
            return site.opened(call)  # so that each member is judged alone
        with NoTorchFunction(), ExcludeKeys(ABOVE_KERNELS):
            if verdict.action in ("reject", "oversize") or (verdict.action == "cpu" and self._forbids(call, verdict)):
                self.recorder.record(call.op.name, verdict.entry, "reject", verdict.detail)
                raise _stop(call, verdict)
            started, transfer = perf_counter(), transfer_for(call)
            try:
                result = self._remedy(route, call, site, verdict, transfer)
            except Exception as error:
                refusals.mark_final(error)
                raise
            if result is NotImplemented:
                return self._try_the_next(route, call, site, verdict)
            made = self._keep_results(result)
        if verdict.action != "store" or not thread.applying:  # a remedy's own views and buffers are no news
            self.recorder.record(
                call.op.name,
                verdict.entry,
                verdict.action,
                verdict.detail,
                transfer.bytes_moved,
                made,
                perf_counter() - started,
            )
        return result

    def _apply_and_remember(self, route: OpCache, call: Call, site: Interceptor, verdict: Verdict) -> Any:
        if verdict.action != "cpu" or thread.applying:
            return self._apply(route, call, site, verdict)
        signature, is_quick = call.signature(), is_small(call)  # first, since the op may resize its `out=`
        result = self._apply(route, call, site, verdict)
        if len(route.detours) >= _MAX_SIGNATURES:
            route.detours.clear()
        route.detours[signature] = verdict, is_quick
        return result

    def _repeat_small(self, call: Call, verdict: Verdict) -> Any:
        started = perf_counter()
        with NoTorchFunction(), ExcludeKeys(ABOVE_KERNELS):
            transfer = HostTransfer(call.args[0].device)
            try:
                thread.moving_bytes = True
                result = run_small(call, transfer)
            except Exception as error:
                refusals.mark_final(error)
                raise
            finally:
                thread.moving_bytes = False
            self._keep_results(result)
        if result is not NotImplemented:
            self.recorder.record(
                call.op.name, verdict.entry, "cpu", verdict.detail, transfer.bytes_moved, None, perf_counter() - started
            )
        return result

    def _keep_results(self, result: Any) -> torch.dtype | None:
        """Returns the dtype of a result that the device cannot compute in, if there is one."""
        made = None
        for tensor in (result,) if type(result) is Tensor else tensors_in(result):
            if tensor.dtype in self.policy.gaps and is_resident(self.policy, tensor):
                self._keep(self.policy, tensor)
                made = tensor.dtype
        return made

    def _forbids(self, call: Call, verdict: Verdict) -> bool:
        if not self.options.strict:
            return False
        names = {verdict.entry.id.lower(), *keys_of(call.op.qualified_name)}
        return not any(plain(name) in names or op_key(name) in names for name in self.options.allow)

    def _remedy(self, route: OpCache, call: Call, site: Interceptor, verdict: Verdict, transfer: HostTransfer) -> Any:
        applying = thread.applying
        try:
            if verdict.action in ON_DEVICE:
                thread.applying = applying | {verdict.entry.id}
                outcome: Any = partial(ON_DEVICE[verdict.action], call, verdict.entry)
            else:
                thread.moving_bytes = True
                outcome = _on_host(route, call, site, verdict, transfer)
                thread.moving_bytes = False
            return site.guarded(outcome) if isinstance(outcome, partial) else outcome
        finally:
            thread.applying, thread.moving_bytes = applying, False

    def _try_the_next(self, route: OpCache, call: Call, site: Interceptor, declined: Verdict) -> Any:
        """Another rule may serve the call. Failing that it takes the CPU, since the device is known to be wrong."""
        applying = thread.applying
        try:
            thread.applying = applying | {declined.entry.id}
            if (verdict := self.judge(route, call)) is None and declined.action == "empty":
                return site.native(call)
            if verdict is None or verdict == declined:
                verdict = declined._replace(action="cpu")
            return self._apply(route, call, site, verdict)
        finally:
            thread.applying = applying


def _on_host(route: OpCache, call: Call, site: Interceptor, verdict: Verdict, transfer: HostTransfer) -> Any:
    if verdict.action == "empty":
        return short_circuit(call, transfer)
    if verdict.action == "cpu":
        return run_on_cpu(call, transfer)
    if route.plan.role is Role.RETYPING:
        return site.native(call)
    return (
        emulated_dtypes.allocate(call) if route.plan.role is Role.ALLOCATION else emulated_dtypes.copy(call, transfer)
    )


def _stop(call: Call, verdict: Verdict) -> GuardError:
    entry = verdict.entry
    lift = f'pass ignore=["{entry.id}"] to let the device try'
    if verdict.action == "oversize":
        return OversizeError(
            f"{call} is too large for the device. {verdict.detail} {entry.reason} "
            f"Reshape the tensor, work on it in chunks or on the CPU, or {lift}."
        )
    if verdict.action == "reject":
        return GuardError(f"{call} is rejected by rule {entry.id}: {entry.reason} Avoid this call, or {lift}.")
    why = f"{entry.reason} {verdict.detail}".strip()
    return GuardError(
        f"{call} would run on the CPU, which strict mode forbids. Rule {entry.id}: {why} "
        f"Avoid this call, turn strict off, or {lift}."
    )
