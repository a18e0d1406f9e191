"""Turns evidence into few rules, each covering every faulty call and as few healthy ones as it can."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.rules.conditions import compile_rule
from dispatchguard.policy.rules.examples import example_call
from dispatchguard.policy.rules.schema import Example, Rule
from dispatchguard.verification.observations import HEALTHY, UNFORESEEN, CallFeatures, Fact, Observation

_LAYOUTS: dict[str, tuple[str, dict[str, Any]]] = {
    "": ("", {}),
    "strided": (" with a non-contiguous operand", {"operand": {"contiguous": False}}),
    "offset": (" with an operand at a storage offset", {"operand": {"offset": {"above": 0}}}),
    "empty": (" with an empty operand", {"operand": {"elements": 0}}),
    "empty result": (" with an empty result", {"result": {"elements": 0}}),
}
_EMPTY = ("empty", "empty result")
# The gravest first.
_KINDS = {"aborts": "aborts on", "hangs": "hangs on", "wrong": "gives a wrong result for", "refuses": "refuses"}
_MOST_FACTS = 2


class _Condition(NamedTuple):
    layout: str = ""
    facts: tuple[Fact, ...] = ()
    above: int | None = None  # elements


def _holds(fact: Fact, features: CallFeatures) -> bool:
    name, key, value = fact
    return any((name, "", option) in features.facts for option in value) if key == "one_of" else fact in features.facts


def _shared_facts(faulty: list[CallFeatures]) -> list[Fact]:
    words: dict[str, set[str]] = defaultdict(set)
    for name, key, value in (facts := frozenset().union(*(features.facts for features in faulty))):
        if not key and isinstance(value, str):
            words[name].add(value)
    choices = [(name, "one_of", tuple(sorted(options))) for name, options in words.items() if len(options) > 1]
    return sorted((fact for fact in (*facts, *choices) if all(_holds(fact, features) for features in faulty)), key=repr)


def _narrowed(layout: str, faulty: list[CallFeatures], healthy: list[CallFeatures]) -> _Condition:
    """A fact is used only if all faulty calls share it and it clears most of the healthy ones: less may be chance."""
    common = _shared_facts(faulty)
    facts: list[Fact] = []
    while healthy and common and len(facts) < _MOST_FACTS:
        fact = min(common, key=lambda fact: sum(_holds(fact, features) for features in healthy))
        left = [features for features in healthy if _holds(fact, features)]
        if 2 * len(left) > len(healthy):
            break
        facts.append(fact)
        healthy, common = left, [other for other in common if other[0] != fact[0]]
    largest = max((features.size_class for features in healthy), default=None)
    if not layout and largest and largest < min(features.size_class for features in faulty):
        return _Condition(layout, tuple(facts), 2**largest - 1)
    return _Condition(layout, tuple(facts))


def _conditions(
    faults: list[Observation], healthy: list[CallFeatures]
) -> Iterator[tuple[_Condition, list[Observation]]]:
    """For one overload in one dtype."""
    layouts = {fault.features.layout for fault in faults}
    layout_explains = "plain" not in layouts and any(features.layout == "plain" for features in healthy)
    groups: dict[str, list[Observation]] = defaultdict(list)
    for fault in faults:
        layout = fault.features.layout
        groups[layout if layout in (*_EMPTY, UNFORESEEN) or layout_explains else ""].append(fault)
    for layout, group in sorted(groups.items()):
        if layout in _EMPTY:
            condition = _Condition(layout)
        else:
            layout = layout.removeprefix(UNFORESEEN)
            peers = [
                features
                for features in healthy
                if (features.layout == layout if layout else features.layout not in _EMPTY)
            ]
            condition = _narrowed(layout, [fault.features for fault in group], peers)
        yield condition, group
        if condition == _Condition():
            return


def _op_names(overloads: set[str]) -> list[str]:
    """Adds each overload's `out=` form, and names the op alone where that leaves out no other kernel."""
    names = set()
    for op in map(find_operator, overloads):
        siblings = op.siblings()
        meant = [sibling.inputs() for sibling in siblings if sibling.name in overloads]
        chosen = [sibling for sibling in siblings if sibling.inputs() in meant]
        is_whole = not any(sibling.has_kernel("CPU") for sibling in siblings if sibling not in chosen)
        names |= {op.packet} if is_whole else {sibling.name for sibling in chosen}
    return sorted(names)


def _keys(condition: _Condition, holder: str, dtypes: tuple[str, ...]) -> dict[str, Any]:
    when: dict[str, Any] = msgspec.to_builtins(
        {name: {key: value} if key else value for name, key, value in condition.facts}
    )
    if holder:
        when[holder] = when.get(holder, {}) | {"dtype": {"one_of": list(dtypes)}}
    keys: dict[str, Any] = {"dtypes": list(dtypes)} if all(dtypes) and not holder else {}
    keys |= {"when": when} if when else {}
    return keys | (
        {"operand": {"elements": {"above": condition.above}}} if condition.above else _LAYOUTS[condition.layout][1]
    )


def _family(op: str) -> str:
    return op.split(".")[1].strip("_")


def _as_example(observation: Observation) -> Example:
    return Example(op=observation.features.op.removesuffix(".default"), args=observation.example or {})


def _matches(rule: Rule, observation: Observation) -> bool:
    call = example_call(_as_example(observation))
    holds = compile_rule(rule, call.op)
    return holds is not None and holds(call)


def rules_from(observations: Iterable[Observation], prefix: str) -> list[Rule]:
    faults: dict[tuple[str, str, str], list[Observation]] = defaultdict(list)
    healthy: dict[str, list[Observation]] = defaultdict(list)
    # In an order that does not depend on which worker came first, and that puts small, plain examples in front.
    for seen in sorted(
        observations, key=lambda s: (s.features.op, s.features.layout != "plain", len(str(s.example)), str(s[1:]))
    ):
        features = seen.features
        (healthy[features.op] if seen.kind == HEALTHY else faults[features.op, features.dtype, features.holder]).append(
            seen
        )

    by_op: dict[tuple[str, str, _Condition, str], list[Observation]] = defaultdict(list)
    for (op, dtype, holder), found in faults.items():
        peers = [seen.features for seen in healthy[op] if seen.features.dtype == dtype]
        for condition, group in _conditions(found, peers):
            kind = next(kind for kind in _KINDS if any(fault.kind == kind for fault in group))
            by_op[op, kind, condition, holder].append(next(fault for fault in group if fault.kind == kind))

    merged: dict[tuple[str, str, _Condition, str, tuple[str, ...]], list[Observation]] = defaultdict(list)
    for (op, kind, condition, holder), group in by_op.items():
        # An empty call costs nothing to answer, so one rule for all dtypes is no loss.
        dtypes = ("",) if condition.layout in _EMPTY else tuple(sorted({fault.features.dtype for fault in group}))
        # Refusals come by the dozen. Any other fault gets a rule, and so an id to ignore, of its own.
        family = "" if kind == "refuses" or condition.layout in _EMPTY else _family(op)
        merged[family, kind, condition, holder if all(dtypes) else "", dtypes] += group

    rules, taken = [], Counter[str]()
    for (_, kind, condition, holder, dtypes), group in merged.items():
        first, ops = group[0], _op_names({fault.features.op for fault in group})
        topic = _family(ops[0]) if len(set(map(_family, ops))) == 1 else "-".join(dtypes[:2])
        topic = condition.layout if condition.layout in _EMPTY else topic or "several"
        name = f"{prefix}-{topic}-{kind}".lower().replace("_", "-").replace(" ", "-")
        taken[name] += 1
        reason = f"The device {_KINDS[kind]} these calls{_LAYOUTS[condition.layout][0]}"
        keys = {"id": f"{name}-{taken[name]}".removesuffix("-1"), "ops": ops, "action": "cpu"}
        keys["reason"] = f"{reason}. In the example: {first.detail.rstrip('.')}." if first.detail else f"{reason}."
        rule = msgspec.convert(keys | _keys(condition, holder, dtypes), Rule)
        rule.example = _as_example(first)
        spared = (seen for fault in group for seen in healthy[fault.features.op] if not _matches(rule, seen))
        rule.near_miss = next(map(_as_example, spared), None)
        rules.append(rule)
    return sorted(rules, key=lambda rule: (rule.ops, rule.id))
