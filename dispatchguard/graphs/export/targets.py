"""The backends that exported programs are judged for."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from dispatchguard import settings
from dispatchguard._torch.fx import core_decompositions, is_composite
from dispatchguard._torch.operators import Operator, find_operator
from dispatchguard.errors import GuardError
from dispatchguard.graphs.symbolic import Judgement, for_any_size
from dispatchguard.policy.decide import Verdict, decide
from dispatchguard.policy.ops.call import Call, TracedCall
from dispatchguard.policy.ops.names import did_you_mean, op_key
from dispatchguard.policy.policy import EMPTY, policy_for
from dispatchguard.policy.rules.loading import shipped_names
from dispatchguard.policy.rules.schema import DtypeGap, Rule
from dispatchguard.policy.target import Target
from dispatchguard.settings import Source

# Wherever a program's tensors were when it was exported, they are bound for the target.
_EVERY_DEVICE = frozenset({"cpu", "meta", "mps", "cuda", "xpu"})

Rules = Source | Iterable[Source]
Ids = str | Iterable[str]


def target_names() -> list[str]:
    return [name for name in shipped_names() if name.startswith("executorch-")]


class ExportTarget:
    """Judges traced calls for an ExecuTorch backend, from its rule pack alone, so that no such device is needed."""

    def __init__(self, name: str, rules: Rules = (), ignore: Ids = (), **facts: Any) -> None:
        """`facts` are the `torch`, `macos` and `chip` of the machine, for the rules that have such ranges."""
        self.name = str(name).strip().lower()
        if self.name not in (names := target_names()):
            raise GuardError(f"unknown target {name!r}: use {' or '.join(names)}{did_you_mean(self.name, names)}")
        options = settings.resolve(rules, ignore, strict=False, verify=False)
        # Empty jobs are a hazard of torch's own Metal kernels, which ExecuTorch does not use.
        self.policy = policy_for(
            Target(self.name, _EVERY_DEVICE, compiled=True, **facts), options.rules, (*options.ignore, EMPTY.id)
        )
        self._whole = {op_key(name) for loaded in self.policy.packs for name in loaded.pack.composites_with_kernels}

    def decomposes(self, op: Operator) -> bool:
        """Whether lowering replaces the op with the ops inside it."""
        op = _functional(op)
        if op.packet in self._whole or op.namespace != "aten":
            return False
        # A pack that lists its kernels lists those of Core ATen.
        is_above_core = bool(self.policy.kernels) and op.overload in core_decompositions()
        return is_above_core or (is_composite(op) and "core" not in op.tags)

    def inside(self, call: Call) -> object:
        """Runs the ops inside one that lowering `decomposes`."""
        op = _functional(call.op)
        decompose = core_decompositions().get(op.overload) if self.policy.kernels else None
        result = (decompose or op.overload.decompose)(*call.args, **call.kwargs)
        return op.overload.decompose(*call.args, **call.kwargs) if result is NotImplemented else result

    def judge(self, call: TracedCall, skip: frozenset[str] = frozenset(), as_whole: bool = False) -> Judgement | None:
        """Why the target cannot run the call, or None. An op that `decomposes` meets only the rules that name it."""
        decomposes, op, kwargs = not as_whole and self.decomposes(call.op), _functional(call.op), call.kwargs
        if decomposes and not self.policy.rules_for(op).rules:
            return None
        if self.policy.kernels and not decomposes:
            op = _copying(op)
        if "device" in op.arguments and op.arguments["device"].keyword_only and not call.tensors:
            kwargs = {**kwargs, "device": call.result.device}
        rules = self.policy.rules_for(op)

        def verdict_on(lowered: Call) -> Verdict | None:
            verdict = decide(self.policy, rules, lowered, skip)
            if verdict is not None and isinstance(verdict.entry, DtypeGap):
                verdict = verdict._replace(action=verdict.entry.action)  # there is no storing it as bytes here
            return None if verdict is None or (decomposes and not isinstance(verdict.entry, Rule)) else verdict

        lowered = TracedCall(op, call.args, kwargs, call.result)
        return for_any_size(verdict_on, lowered, (call.args, kwargs, call.result))


def _sibling(op: Operator, packet: str) -> Operator:
    try:
        sibling = find_operator(f"{packet}.{op.overload_name}")
    except AttributeError:
        return op
    return sibling if list(sibling.arguments) == list(op.arguments) else op


@cache
def _functional(op: Operator) -> Operator:
    """Lowering turns `add_` into `add`."""
    return _sibling(op, op.packet.removesuffix("_")) if op.written and op.packet.endswith("_") else op


@cache
def _copying(op: Operator) -> Operator:
    """ExecuTorch's kernels have no views: `permute` becomes `permute_copy`."""
    return _sibling(op, f"{op.packet}_copy") if op.is_view else op
