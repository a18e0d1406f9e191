"""Puts into words what the guard would do with a call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dispatchguard._torch.operators import Operator
from dispatchguard.intercept.hooks.selection import is_hooked
from dispatchguard.policy.decide import decide, gap_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import Catalogue
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.rules.conditions import argument_named
from dispatchguard.policy.rules.examples import call_of, parse_tensor
from dispatchguard.policy.rules.validation import inner_ops

_OUTCOMES = {
    "cpu": "runs on the CPU",
    "reject": "raises GuardError",
    "oversize": "raises OversizeError",
    "empty": "is answered without a device job",
    "store": "is served as raw bytes on the device",
}


def explain(
    policy: Policy, name: str, tensor: str, values: dict[str, Any], missing: frozenset[str] | None = None
) -> Iterator[str]:
    """`tensor` describes each tensor argument that `values` leaves out, as in a rule's example.

    `missing` names the aten overloads that have no kernel, if that is not for the installed torch to say.
    """
    overloads = Catalogue().find(name)
    overloads = [op for op in overloads if not any(argument.is_out for argument in op.written)] or overloads
    fullest = max(overloads, key=lambda op: len(op.arguments))  # has the best hint for a misspelt name
    overloads = [op for op in overloads if all(argument_named(op, key) for key in values)] or [fullest]
    for op in overloads:
        call = call_of(op, _defaults(op, tensor) | values)
        yield ""
        yield str(call)
        yield from (f"  {line}" for line in _fate(policy, call, missing))


def _defaults(op: Operator, tensor: str) -> dict[str, Any]:
    model = parse_tensor(tensor)
    guesses = {"Tensor": tensor, "List[Tensor]": [tensor], "int": 0, "bool": False}
    values = {key: guesses[a.type] for key, a in op.arguments.items() if a.required and a.type in guesses}
    if not op.tensor_arguments:
        values |= {
            key: v for key, v in (("size", list(model.shape)), ("dtype", str(model.dtype))) if key in op.arguments
        }
    return values


def _fate(policy: Policy, call: Call, missing: frozenset[str] | None) -> Iterator[str]:
    plan = policy.rules_for(call.op)
    if missing is not None and call.op.namespace == "aten" and plan.role in (Role.KERNEL, Role.MISSING):
        is_missing = call.op.qualified_name.removeprefix("aten::") in missing
        plan = plan._replace(role=Role.MISSING if is_missing else Role.KERNEL)
    verdict = None
    with suppress(ArithmeticError, AttributeError, LookupError, TypeError):  # a predicate met a guessed argument
        verdict = decide(policy, plan, call)
    if verdict is not None:
        yield f"{_OUTCOMES.get(verdict.action) or f'stays on the device, by {verdict.action}'} [{verdict.entry.id}]"
        yield f"{verdict.entry.reason} {verdict.detail}".strip()
        if verdict.entry.source:
            yield verdict.entry.source
    elif plan.role in (Role.COMPOSITE_EXPLICIT, Role.COMPOSITE_IMPLICIT):
        inner = ", ".join(sorted(inner_ops(call.op))) if plan.role is Role.COMPOSITE_IMPLICIT else ""
        yield f"decomposes{f' into ops such as {inner}' if inner else ''}; each op inside is judged alone"
        if gap := gap_of(policy, call):
            yield f"those that compute in this dtype meet [{gap.id}]: {gap.reason}"
    elif plan.role is Role.UNGUARDED:
        yield "is left alone: it dispatches no job that the guard could judge"
    else:
        yield "runs on the device, and on the CPU should the device cleanly refuse it"
        key = policy.target.dispatch_key
        if key and plan.role is Role.KERNEL and not is_hooked(policy, True, key, call.op.qualified_name):
            yield "is trusted: once enable() has taken its hook off, a refusal stops the program"
    for rule, _ in plan.rules:
        if verdict is None or rule is not verdict.entry:
            yield f"other calls may meet [{rule.id}]: {rule.reason}"
