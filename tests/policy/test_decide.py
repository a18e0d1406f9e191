"""`decide`, the fast path in front of it, and the result shapes that it relies on."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchguard._torch.operators import operator_of
from dispatchguard.policy.decide import decide
from dispatchguard.policy.fast_path import holds_for_signature
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import result_shape, shape_function
from dispatchguard.policy.ops.signatures import SIGNATURE, key_function
from dispatchguard.policy.policy import policy_for
from dispatchguard.policy.rules import schema
from dispatchguard.policy.rules.conditions import TEST_KEYS
from dispatchguard.policy.rules.examples import example_call
from dispatchguard.policy.rules.loading import load
from dispatchguard.policy.rules.schema import Entry, Example
from dispatchguard.policy.target import Target

META = Target("mps", frozenset({"meta"}))


@pytest.mark.parametrize(
    ("target", "ranges", "expected"),
    [
        ({"torch": "2.13.0+cpu"}, {"torch": ">=2.10,<2.14"}, True),
        ({"torch": "2.14.0"}, {"torch": "<2.14"}, False),
        ({"torch": "2.14.0.dev20260901"}, {"torch": "<2.14"}, True),
        ({"torch": "2.14.0a0+git1234"}, {"torch": ">=2.14"}, True),
        ({"macos": "15.0"}, {"macos": "<15.1"}, True),
        ({"macos": "26.2.1"}, {"macos": "<15.1"}, False),
        ({"chip": "Apple M1 Max"}, {"chips": ["m1", "M2"]}, True),
        ({"chip": "Apple M10"}, {"chips": ["M1"]}, False),
        ({}, {"macos": ">=99", "chips": ["M1"]}, True),
    ],
)
def test_ranges(target, ranges, expected):
    assert META._replace(**target).is_covered_by(Entry(id="x", reason="y", **ranges)) is expected


@pytest.mark.parametrize(
    ("condition", "matching", "other"),
    [
        ("when = { dim = 1 }", {"dim": [1]}, {"dim": [0, 1]}),
        ("when = { dim = [0, 1] }", {"dim": [0, 1]}, {"dim": [1, 0]}),
        ("when = { dim = { length = { above = 1 } } }", {"dim": [0, 1]}, {"dim": [0]}),
        ("when = { dim = { below = 0 } }", {"dim": [0, -1]}, {"dim": [0]}),
        ("when = { dim = { given = false } }", {}, {"dim": [0]}),
        ("when = { dtype = { none_of = ['half', 'torch.int8'] } }", {"dtype": "int16"}, {"dtype": "float16"}),
        ("when = { self = { size = { -1 = 3, 5 = 1 } } }", {"self": "int8[1,1,1,1,1,1,3]"}, {}),
        ("operand = { bytes = { above = 24 } }", {"self": "int64[2,3]"}, {}),
        ("operand = { contiguous = false, offset = 2 }", {"self": "int8[2,3] strides=1,2 offset=2"}, {}),
        ("dtypes = ['int16']", {"dtype": "int16"}, {}),
    ],
)
def test_conditions(rule_file, condition, matching, other):
    policy = policy_for(META, [rule_file("ops = ['sum']", "action = 'cpu'", condition)])
    for args, expected in ((matching, True), (other, False)):
        call = example_call(Example(op="aten.sum.dim_IntList", args={"self": "float32[2,3]"} | args))
        plan = policy.rules_for(call.op)
        assert (decide(policy, plan, call) is not None) is expected
        assert not (expected and holds_for_signature(policy, plan, call))


EXAMPLES = [
    example_call(example)
    for rule in load("mps").pack.rule
    for example in (rule.example, rule.near_miss)
    if example.op.startswith("aten.")
]
SIZES = st.sampled_from([0, 1, 3, 16, 300, 2**15, 2**16 + 1, 2**31])
DTYPES = st.sampled_from([torch.float32, torch.half, torch.bfloat16, torch.int64, torch.uint16, torch.float64])


@settings(max_examples=1500)
@given(st.data(), st.sampled_from(EXAMPLES), st.sampled_from(["2.10.0", "2.13.0", "2.14.1"]))
def test_the_fast_path_never_clears_what_decide_would_act_on(data, example, version):
    def vary(argument, tensor):
        change = data.draw(st.sampled_from(["none", "none", "dtype", "size"]))
        if change == "dtype":
            return torch.empty_like(tensor, dtype=data.draw(DTYPES))
        if change == "size" and tensor.is_meta and tensor.dim() and tensor.numel() < 2**30:
            shape = list(tensor.shape)
            shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(SIZES)
            return tensor.new_empty(shape)
        return tensor

    def reshaped(argument, tensor):
        """Often of the same signature."""
        if not tensor.is_contiguous() or not tensor.is_meta or not tensor.dim():
            return tensor
        count = max(tensor.numel() - data.draw(st.integers(0, 2)), 0)
        shapes = [
            tensor.shape,
            tensor.shape[::-1],
            [count] + [1] * (tensor.dim() - 1),
            [1] * (tensor.dim() - 1) + [count],
        ]
        return tensor.new_empty(data.draw(st.sampled_from(shapes)))

    policy, call = policy_for(META._replace(torch=version)), example.map_tensors(vary)
    plan, signature = policy.rules_for(call.op), key_function(call.op, SIGNATURE)
    other = call.map_tensors(reshaped)
    if signature(call.args, call.kwargs) == signature(other.args, other.kwargs):
        for first, second in (call, other), (other, call):
            if decide(policy, plan, first) is None and holds_for_signature(policy, plan, first):
                assert decide(policy, plan, second) is None


def test_each_key_of_a_test_is_defined():
    assert set(schema.Test.__struct_fields__) == set(TEST_KEYS)


class ShapeChecker(TorchDispatchMode):
    checked = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        op = operator_of(func)
        if (predicted := result_shape(Call(op, args, kwargs or {}), shape_function(op))) is not None:
            assert tuple(predicted) == (result[0] if isinstance(result, tuple) else result).shape, op
            self.checked += 1
        return result


N, IMAGE = st.integers(0, 5), torch.ones(2, 4, 7, 8)


@pytest.mark.parametrize(
    "compute",
    [
        lambda a, b, c: torch.arange(a, a + b, 0.7 + c),
        lambda a, b, c: (torch.eye(a), torch.eye(a, b), torch.linspace(0, 1, c), torch.hann_window(a)),
        lambda a, b, c: (torch.tril_indices(a, b, c - 3), torch.triu_indices(a, b, 2 - c)),
        lambda a, b, c: IMAGE[0].repeat(a, 1, b, c),
        lambda a, b, c: torch.ops.aten.cat([IMAGE[:, :, :a], torch.ones(0), IMAGE[:, :, :b]], -2),
        lambda a, b, c: (F.pad(IMAGE, (a, -b, -c, 0)), F.pad(IMAGE, (a, b, c, 0), "reflect")),
        lambda a, b, c: F.interpolate(IMAGE.clone().requires_grad_(), (a + 1, b + 1)).sum().backward(),
        lambda a, b, c: F.conv2d(IMAGE, IMAGE[:, :2, :2, :3], None, a + 1, (b, c), 2, groups=2),
        lambda a, b, c: F.conv_transpose2d(IMAGE, torch.ones(4, 3, 3, 3), None, a + 2, b % 3, 1, groups=2),
        lambda a, b, c: F.fold(F.unfold(IMAGE, 2, 1, a, b + 1), (7, 8), 2, 1, a, b + 1),
        lambda a, b, c: (IMAGE.topk(a, -1 - b % 2), F.pixel_shuffle(IMAGE, 2), F.pdist(IMAGE[0, 0, :c])),
        lambda a, b, c: (torch.ones(a, b) @ torch.ones(b, c), torch.ones(a, 1, c) + torch.ones(b, 1)),
        lambda a, b, c: (torch.fft.irfft(torch.ones(3, dtype=torch.cfloat), a + 1), IMAGE.nonzero_static(size=b)),
    ],
)
@settings(max_examples=25)
@given(N, N, N)
def test_result_shapes_are_the_cpus(compute, a, b, c):
    with ShapeChecker() as checker:
        compute(a, b, c)
    assert checker.checked


def test_log_sigmoid_backward_with_the_empty_buffer_of_a_gpu_stays_on_the_device():
    def verdict(gradient):
        arguments = {"grad_output": gradient, "self": gradient, "buffer": "float32[0]"}
        call, policy = example_call(Example(op="aten.log_sigmoid_backward", args=arguments)), policy_for(META)
        return decide(policy, policy.rules_for(call.op), call)

    with pytest.raises(RuntimeError, match="size of tensor"):
        torch.ops.aten.log_sigmoid_backward(torch.ones(3), torch.ones(3), torch.ones(0))
    assert verdict("float32[3]") is None
    assert verdict("float32[0]").action == "empty"
