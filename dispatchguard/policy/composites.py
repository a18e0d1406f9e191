"""Common composites whose insides are known, so that a call need not be met twice."""

from __future__ import annotations

from dispatchguard._torch.operators import Operator, find_operator
from dispatchguard.policy.ops.roles import TRANSFERS, Role
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.rules.schema import Rule, Test


def _each(names: str, inner: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys((f"aten.{name}" for name in names.split()), tuple(f"aten.{name}" for name in inner.split()))


# By op or overload. The jobs inside see the outer op's operands or result and no other tensor.
# Should one of them be missing, the refusal sends the outer op to the CPU.
_INNER_OPS = {
    **_each("empty_like new_empty new_empty_strided chunk narrow.default", ""),
    **_each("zeros zeros_like new_zeros", "zero_ fill_.Scalar"),
    **_each("ones ones_like new_ones full full_like new_full scalar_tensor", "fill_.Scalar"),
    **_each("slice_backward select_backward", "zero_ fill_.Scalar copy_"),
    **_each("arange", "arange.start_out"),
    **_each("embedding", "index_select"),
    **_each("reshape contiguous flatten", "clone"),
    **_each("to type_as", "_to_copy"),
    **_each("_to_copy", "copy_"),
    **_each("item is_nonzero", "_local_scalar_dense"),
    **_each("softmax", "_softmax _to_copy"),
    **_each("_safe_softmax", "_softmax _to_copy isneginf all.dim fill_.Scalar where.self_out"),
    **_each("dropout", "native_dropout bernoulli_.float div_.Tensor mul.Tensor"),
    **_each("convolution", "_mps_convolution _mps_convolution_transpose"),
    **_each("convolution_backward", "mps_convolution_backward mps_convolution_transpose_backward"),
    **_each("layer_norm", "native_layer_norm"),
    **{f"aten.{name}.Scalar": (f"aten.{name}.Tensor",) for name in "add sub mul div add_ sub_ mul_ div_".split()},
}


def _inner_ops(op: Operator) -> list[Operator] | None:
    names = _INNER_OPS.get(op.name, _INNER_OPS.get(op.packet))
    return None if names is None or any(argument.is_out for argument in op.written) else list(map(find_operator, names))


def rules_inside(policy: Policy, op: Operator) -> list[Rule] | None:
    """The rules that the jobs inside a composite could meet; None where those jobs are not known."""
    if (
        policy.plan(op).role not in (Role.COMPOSITE_EXPLICIT, Role.COMPOSITE_IMPLICIT)
        or (inner := _inner_ops(op)) is None
    ):
        return None
    return [rule for each in inner for rule, _ in policy.plan(each).rules]


def only_copies(op: Operator) -> bool:
    inner = _inner_ops(op)
    return inner is not None and all(each.packet in TRANSFERS for each in inner)


def has_rules_of_its_own(policy: Policy, op: Operator) -> bool:
    """Whether some rule on this op would not be met again, with the same meaning, on the one job inside it."""
    inner = _inner_ops(op) or []
    shared = [rule for rule, _ in policy.plan(inner[0]).rules] if len(inner) == 1 else []
    return any(
        rule not in shared or any(isinstance(expected, Test) for expected in rule.when.values())
        for rule, _ in policy.plan(op).rules
    )


def has_known_inner_ops(packet: str, overload: str) -> bool:
    return packet in _INNER_OPS or overload in _LOWER_CASE


_LOWER_CASE = frozenset(map(str.lower, _INNER_OPS))
