"""The recipes of `chunk` and `decompose` against the CPU's own kernels, with the size limits scaled down."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention

from dispatchguard._torch.operators import operator_of
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.rules.schema import Rule
from dispatchguard.remedies.device import attention
from dispatchguard.remedies.device.actions import ON_DEVICE

aten = torch.ops.aten
chunk, decompose = "chunk", "decompose"
LIMITS = {"max_elements": 24, "max_inner": 4, "max_extent": 2, "max_unfolded": 200}


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def remedied(remedy, op, *args, limits=LIMITS, **kwargs):
    rule = Rule(id="test", reason="A test.", ops=[str(op)], action=remedy, parameters=limits)
    return ON_DEVICE[remedy](Call(operator_of(op), args, kwargs), rule)


def assert_like_cpu(remedy, op, *args, limits=LIMITS, **kwargs):
    expected = op(*map_tensors(torch.clone, args), **{key: map_tensors(torch.clone, v) for key, v in kwargs.items()})
    torch.testing.assert_close(remedied(remedy, op, *args, limits=limits, **kwargs), expected)


def case(remedy, op, *args, **kwargs):
    return pytest.param(remedy, op, args, kwargs, id=f"{remedy}-{op}")


FIVE_D = rand(3, 2, 4, 3, 2)
NANS = torch.full((2, 3, 5), math.nan, dtype=torch.float64)
CASES = [
    case(chunk, aten.mm.default, rand(7, 9), rand(9, 11)),
    case(chunk, aten.bmm.default, rand(5, 7, 9), rand(5, 11, 9).mT),
    case(chunk, aten.bmm.out, rand(5, 2, 3), rand(5, 3, 2), out=rand(0)),
    case(chunk, aten.addmm.default, rand(11), rand(7, 9), rand(9, 11), beta=2, alpha=3),
    case(chunk, aten.baddbmm_.default, rand(2, 3, 5), rand(2, 3, 9), rand(2, 9, 5), beta=0.5),
    case(chunk, aten.baddbmm.default, NANS, rand(2, 3, 9), rand(2, 9, 5), beta=0, alpha=2),
    case(chunk, aten.addbmm.default, rand(3, 5), rand(2, 3, 9), rand(2, 9, 5), alpha=2),
    case(chunk, aten.cat.default, [rand(2, 3).float(), rand(0), rand(2, 4).int()], -1),
    case(chunk, aten.cat.out, [rand(2, 3), rand(1, 3)], out=rand(0)),
    case(chunk, aten.copy_.default, rand(5, 9, 8)[:, ::2, 1:4], rand(5, 3).int()),
    case(chunk, aten.copy_.default, rand(8, 9), rand(9, 40).T[::5]),
    case(decompose, aten.abs.default, torch.tensor([-(2**63), -(2**63) + 1, -(2**24) - 1, 0, 2**40 + 1])),
    case(decompose, aten.abs_.default, torch.tensor([-(2**24) - 1, 7], dtype=torch.int32)),
    case(decompose, aten.clamp.Tensor, rand(4, 5), rand(5), rand(4, 1)),
    case(decompose, aten.eye.m, 3, 5, dtype=torch.int16),
    case(decompose, aten.baddbmm.default, NANS, rand(2, 3, 4), rand(2, 4, 5), beta=0, alpha=2),
    case(decompose, aten.baddbmm_.default, NANS.clone(), rand(2, 3, 4), rand(2, 4, 5), beta=0),
    case(decompose, aten.linear.default, rand(2, 3, 4), rand(4, 5).T, rand(5)),
    case(decompose, aten.linear.default, rand(2, 3, 4), rand(5, 4), rand(3, 5)),
    case(decompose, aten.linear.default, rand(4), rand(5, 4)),
    case(decompose, aten.cumsum.default, FIVE_D.int(), 0),
    case(decompose, aten.cumsum_.default, FIVE_D.int(), -5),
    case(decompose, aten.cumprod.out, FIVE_D, 0, out=rand(0)),
    case(decompose, aten.sort.stable, FIVE_D.round(), stable=True, dim=0, descending=True),
    case(decompose, aten.sort.values, FIVE_D, 0, values=rand(0), indices=rand(0).long()),
    case(decompose, aten.topk.default, FIVE_D, 2, 0, False),
    case(decompose, aten.kthvalue.default, FIVE_D, 2, 0),
    case(decompose, aten.median.dim, FIVE_D, -5, True),
    case(decompose, aten.constant_pad_nd.default, FIVE_D[None], [1, 0, -1, 2, 2, 1], 7),
    case(decompose, aten.reflection_pad3d.default, FIVE_D, [1, 0, 1, 2, 2, 1]),
    case(decompose, aten.replication_pad3d.out, FIVE_D, [1] * 6, out=rand(0)),
    case(decompose, aten.reflection_pad3d_backward.default, rand(3, 2, 6, 5, 4), FIVE_D, [1] * 6),
    case(decompose, aten.replication_pad3d_backward.default, rand(3, 2, 6, 5, 4), FIVE_D, [1] * 6),
]


@pytest.mark.parametrize(("remedy", "op", "args", "kwargs"), CASES)
def test_recipe(remedy, op, args, kwargs):
    assert_like_cpu(remedy, op, *args, **kwargs)


@pytest.mark.parametrize(
    ("remedy", "op", "args", "kwargs"),
    [
        case(chunk, aten.sum.default, rand(3)),
        case(chunk, aten.cat.default, [rand(2, 3), rand(2, 1)]),
        case(chunk, aten.bmm.default, rand(2, 3, 4), rand(1, 4, 5)),
        case(chunk, aten.mm.default, rand(3, 9), rand(9, 5).float()),
        case(chunk, aten.mm.out, rand(3, 4), rand(4, 5), out=rand(3, 5).int()),
        case(decompose, aten.abs.default, rand(3)),
        case(decompose, aten.baddbmm.default, NANS, rand(2, 3, 4), rand(2, 4, 5)),
        case(decompose, aten.median.default, FIVE_D),
    ],
)
def test_calls_that_no_recipe_serves_are_declined(remedy, op, args, kwargs):
    assert remedied(remedy, op, *args, **kwargs) is NotImplemented


def test_writes_go_to_the_callers_tensor():
    out = rand(0)
    assert remedied(chunk, aten.mm.out, rand(3, 9), rand(9, 5), out=out) is out


def test_partial_sums_are_not_rounded_to_half_precision():
    left, right = torch.ones(1, 4000, dtype=torch.bfloat16), torch.ones(4000, 1, dtype=torch.bfloat16)
    assert remedied(chunk, aten.mm.default, left, right, limits={"max_inner": 4}).item() == 4000


def test_no_piece_of_a_product_passes_the_limits():
    graph = make_fx(lambda a, b: remedied(chunk, aten.bmm.default, a, b))(rand(3, 7, 9), rand(3, 9, 11)).graph
    jobs = [node for node in graph.nodes if node.target in (aten.bmm.default, aten.baddbmm.default)]
    assert max(node.args[-1].meta["val"].shape[-2] for node in jobs) <= LIMITS["max_inner"]
    assert max(each.meta["val"].numel() for node in jobs for each in (node, *node.args)) <= LIMITS["max_elements"]


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-3, 12), (2, 3)])
@pytest.mark.parametrize("values", [[5, 5], list(range(-7, 20)) * 2])
def test_integer_histogram(values, low, high):
    numbers = torch.tensor(values, dtype=torch.int32)
    expected = torch.histc(numbers.double(), 4, low, high).int()
    torch.testing.assert_close(remedied(decompose, aten.histc.default, numbers, 4, low, high), expected)


GEOMETRY = pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 0, 1), (2, 3, 1), (3, 1, 2), (5, 0, 1)])


@GEOMETRY
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("image", "weight"), [((5, 6, 17), (6, 6, 3)), ((1, 2, 9, 7), (2, 2, 2, 3))])
def test_convolution_in_pieces(image, weight, transposed, stride, padding, dilation):
    geometry = [stride], [padding], [dilation], transposed, [stride - 1 if transposed else 0], 1
    assert_like_cpu(
        chunk,
        aten.convolution.default,
        rand(*image),
        rand(*weight),
        rand(weight[0]),
        *geometry,
        limits={"max_extent": 2},
    )


@GEOMETRY
@pytest.mark.parametrize("bias", [None, rand(6)])
@pytest.mark.parametrize(("image", "weight", "groups"), [((2, 4, 17), (6, 4, 5), 1), ((2, 4, 9, 8), (6, 2, 3, 2), 2)])
def test_convolution_as_product(image, weight, groups, bias, stride, padding, dilation):
    geometry = [stride], [padding], [dilation], False, [0], groups
    assert_like_cpu(decompose, aten.convolution.default, rand(*image), rand(*weight), bias, *geometry)


def test_convolution_backward_in_pieces():
    tensors, geometry = (rand(5, 3, 4), rand(5, 2, 6), rand(3, 2, 3)), ([1], [0], [1], False, [0], 1)
    assert_like_cpu(chunk, aten.convolution_backward.default, *tensors, [3], *geometry, [True, True, True])


@pytest.mark.parametrize("remedy", [chunk, decompose])
@pytest.mark.parametrize("value_head", [3, 4, 6])
@pytest.mark.parametrize("mask", ["none", "causal", (5, 7), (2, 1, 1, 7)])
def test_attention(device, remedy, value_head, mask):
    operands = [rand(2, 1, 5, 4).float(), rand(2, 1, 7, 4).float(), rand(2, 1, 7, value_head).float().flip(0)]
    args = (*operands, rand(*mask).float() if isinstance(mask, tuple) else None, 0.0, mask == "causal")
    op = aten._scaled_dot_product_attention_math_for_mps.default
    limits = {"max_elements": 42 if remedy == chunk else 24}
    result, _ = remedied(remedy, op, *map_tensors(lambda tensor: tensor.to(device), args), limits=limits)
    torch.testing.assert_close(result.cpu(), scaled_dot_product_attention(*args))


@pytest.mark.parametrize("keys", [9, 12, 20])
def test_a_causal_mask_stays_small(device, monkeypatch, keys):
    masks, build = [], attention._causal_mask
    monkeypatch.setattr(attention, "_MAX_MASK", 40)
    monkeypatch.setattr(attention, "_causal_mask", lambda *args: masks.append(build(*args)) or masks[-1])
    args = (
        rand(2, 3, 12, 4).float(),
        rand(2, 3, keys, 4).float(),
        rand(2, 3, keys, 4).float().flip(0),
        None,
        0.0,
        True,
    )
    op = aten._scaled_dot_product_attention_math_for_mps.default
    result, _ = remedied(decompose, op, *map_tensors(lambda tensor: tensor.to(device), args), limits={})
    torch.testing.assert_close(result.cpu(), scaled_dot_product_attention(*args))
    assert max(mask.numel() for mask in masks) <= 40
