"""Common composites whose inner ops are known, so that a call need not be met twice."""

from __future__ import annotations

from dispatchguard._torch.operators import Operator, find_operator
from dispatchguard.policy.ops.names import aten, keys_of
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.rules.schema import Test


def _each(names: str, inner: str) -> dict[str, frozenset[str]]:
    return dict.fromkeys(aten(names), aten(inner))


# By op or overload. The jobs inside see the outer op's operands or result and no other tensor.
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
    **{f"aten.{name}.Scalar": aten(f"{name}.Tensor") for name in "add sub mul div add_ sub_ mul_ div_".split()},
}
_LOWER_CASE = frozenset(map(str.lower, _INNER_OPS))


def _inner_ops(op: Operator) -> list[Operator] | None:
    names = _INNER_OPS.get(op.name, _INNER_OPS.get(op.packet))
    return None if names is None or any(argument.is_out for argument in op.written) else list(map(find_operator, names))


def has_rules_of_its_own(policy: Policy, op: Operator) -> bool:
    """Whether some rule on this op would not be met again, with the same meaning, on the one job inside it."""
    inner = _inner_ops(op) or []
    shared = [rule for rule, _ in policy.rules_for(inner[0]).rules] if len(inner) == 1 else []
    return any(
        rule not in shared or any(isinstance(expected, Test) for expected in rule.when.values())
        for rule, _ in policy.rules_for(op).rules
    )


def has_known_inner_ops(qualified_name: str) -> bool:
    return not _LOWER_CASE.isdisjoint(keys_of(qualified_name))


def repeats_its_inner_calls(op: Operator) -> bool:
    """Whether the calls inside follow from the operands' metadata alone: no value or backend flag steers them."""
    return _inner_ops(op) is not None or op.name in ("aten.linear.default", "aten.matmul.default")
