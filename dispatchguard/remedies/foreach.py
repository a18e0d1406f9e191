"""Splits a call of a `_foreach_` op, whose members each have a dtype, a layout and errors of their own."""

from __future__ import annotations

from dispatchguard.policy.ops.call import Call


def member_calls(call: Call) -> list[Call]:
    """A call of the same op for each member. Empty where there is but one, or the lists differ in length."""
    names = [name for name, argument in call.op.arguments.items() if "List" in argument.type or name == "scalars"]
    counts = {len(call[name]) for name in names}
    if len(counts) != 1 or (count := counts.pop()) < 2:
        return []
    return [call.replace(**{name: call[name][at : at + 1] for name in names}) for at in range(count)]
