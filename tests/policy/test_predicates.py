"""The branches of each predicate that the shipped rules' own examples do not reach."""

import pytest

from dispatchguard.policy.rules.examples import example_call
from dispatchguard.policy.rules.loading import load, shipped_names
from dispatchguard.policy.rules.predicates import PREDICATES, bind
from dispatchguard.policy.rules.schema import Example

ATTENTION = "_scaled_dot_product_attention_math_for_mps"


def attention(queries, keys, head, value_head=None, **more):
    shapes = {"query": (queries, head), "key": (keys, head), "value": (keys, value_head or head)}
    return {name: f"float16[1,2,{length},{size}]" for name, (length, size) in shapes.items()} | more


def linear_backward(rows, inputs, outputs):
    shapes = {"self": (rows, inputs), "grad_output": (rows, outputs), "weight": (outputs, inputs)}
    return {name: f"float32{list(shape)}" for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("name", "op", "args", "holds"),
    [
        ("converts_on_download", "_to_copy", {"self": "float32[2]", "device": "cpu", "dtype": "int32"}, True),
        ("converts_on_download", "_to_copy", {"self": "float32[2]", "device": "cpu", "dtype": "float32"}, False),
        ("converts_on_download", "_to_copy", {"self": "float32[2]", "dtype": "int32"}, False),
        ("converts_on_download", "copy_", {"self": "float32[2]", "src": "int32[2] cpu"}, False),
        ("converts_on_download", "copy_", {"self": "float32[2]", "src": 3}, False),
        ("same_gaps", "copy_", {"self": "int8[2,3] strides=1,2 cpu", "src": "int8[2,3] strides=1,2"}, False),
        ("strided_past_2p32", "copy_", {"self": "int8[3]", "src": "int8[3] strides=2147483648"}, True),
        ("strided_past_2p32", "copy_", {"self": "int8[65537,65536]", "src": "int8[65537,65536]"}, False),
        ("leading_dim", "cumsum", {"self": "float32[2,2,2,2,2,2]", "dim": -5}, True),
        ("leading_dim", "cumsum", {"self": "float32[2,2,2,2,2]", "dim": 5}, False),
        ("leading_dim", "median", {"self": "float32[2,2,2,2,2]"}, False),
        ("any_leading_dim", "_fft_r2c", {"self": "float32[2,2,2,2,2]", "dim": [-1, -5]}, True),
        ("draws_by_exponential", "multinomial", {"self": "float32[9]", "num_samples": 3}, True),
        ("draws_by_exponential", "multinomial", {"self": "float32[9]", "num_samples": 1, "replacement": True}, True),
        ("channels_last_with_gaps", "native_batch_norm", {"input": "float32[1,2,3,3] strides=36,1,12,4"}, True),
        ("uneven_windows", "adaptive_max_pool2d", {"self": "float32[1,2,2]", "output_size": [4, 4]}, True),
        ("uneven_windows", "adaptive_max_pool2d_backward", {"grad_output": "half[1,2,2]", "self": "half[1,4,5]"}, True),
        ("large_padded_frame", "constant_pad_nd", {"self": "float32[1,1,1,1,65535]", "pad": [1, 0]}, True),
        ("large_padded_frame", "constant_pad_nd", {"self": "float32[1,1,1,256,256]", "pad": [1, 0, 1, 0]}, False),
        ("large_padded_frame", "constant_pad_nd", {"self": "float32[1,1,1,256,256]", "pad": [1] * 8}, False),
        ("large_padded_frame", "reflection_pad3d", {"self": "float32[1,1,2,254,254]", "padding": [1] * 6}, True),
        ("long_inner_dim", "addmm", {"self": "half[16]", "mat1": "half[16,32767]", "mat2": "half[32767,16]"}, True),
        ("long_inner_dim", "mm", {"self": "float32[32767]", "mat2": "float32[32767]"}, False),
        ("long_inner_dim", "linear", {"input": "float32[16,16]", "weight": "float32[50000,16]"}, False),
        ("long_inner_dim", "linear_backward", linear_backward(16, 16, 50000), True),
        ("long_inner_dim", "linear_backward", linear_backward(50000, 16, 16), True),
        ("long_inner_dim", "linear_backward", linear_backward(16, 50000, 16), False),
        ("one_output_feature", "linear_backward", linear_backward(4, 3, 1), True),
        ("weight_in_no_memory_format", "convolution", {"weight": "float32[2,3,4] strides=12,1,3"}, True),
        ("weight_in_no_memory_format", "convolution", {"weight": "float32[2,3,2,2,2] strides=24,1,12,6,3"}, False),
        ("unfused_attention", ATTENTION, attention(9, 9, 80), False),
        ("unfused_attention", ATTENTION, attention(8, 9, 80), True),
        ("unfused_attention", ATTENTION, attention(8, 7, 64), True),
        ("unfused_attention", ATTENTION, attention(9, 9, 64, 32), True),
        ("unfused_attention", ATTENTION, attention(9, 9, 64, attn_mask="float32[9,9]"), True),
        ("unfused_attention", ATTENTION, attention(9, 9, 64, attn_mask="bool[9,9]"), False),
        ("side_indexed_by_uint16", "eye.m", {"n": 2, "m": 300}, True),
        ("side_indexed_by_uint16", "eye", {"n": 65536}, False),
    ],
)
def test_predicate(name, op, args, holds):
    rule = next(rule for rule in load("mps").pack.rule if rule.predicate == name)
    assert bind(PREDICATES[name], rule.parameters)(example_call(Example(op=f"aten.{op}", args=args))) is holds


def test_every_predicate_serves_a_shipped_rule():
    used = {rule.predicate for name in shipped_names() for rule in load(name).pack.rule}
    assert set(PREDICATES) <= used
