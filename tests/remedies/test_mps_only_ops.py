"""The CPU versions of MPS-only ops agree with what the CPU does for the same layer."""

import pytest
import torch
import torch.nn.functional as F
from support import sample

from dispatchguard import GuardError
from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS

assert_close = torch.testing.assert_close


def twin(name, *args, **kwargs):
    return MPS_ONLY_CPU_KERNELS[f"aten.{name}"](Call(find_operator(f"aten.{name}"), args, kwargs))


def leaves(*shapes, dtype=torch.float32):
    values = [sample(*shape, seed=n) for n, shape in enumerate(shapes)]
    return [(v * (1 + 2j) if dtype.is_complex else v).requires_grad_() for v in values]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shapes", [((2, 5, 4), (3, 4)), ((4,), (3, 4)), ((2, 0), (3, 0)), ((2, 4), (0, 4))])
def test_linear_backward(shapes, dtype):
    x, weight, bias = leaves(*shapes, shapes[1][:1], dtype=dtype)
    out = F.linear(x, weight, bias)
    grad = out.detach() + 1
    assert_close(
        twin("linear_backward", x, grad, weight, [True] * 3), torch.autograd.grad(out, (x, weight, bias), grad)
    )


def test_max_pool2d_backward():
    (x,) = leaves((1, 2, 7, 7))
    out = F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
    expected = torch.autograd.grad(out, x, out)[0]
    assert_close(twin("max_pool2d_backward", out, x, [3, 3], [2, 2], [1, 1], [1, 1], True), expected)


@pytest.mark.parametrize("mask", [None, torch.ones(5, 5, dtype=torch.bool).tril(), sample(5, 5)])
def test_attention(mask):
    q, k, v = leaves(*[(1, 2, 5, 8)] * 3)
    actual = twin("_scaled_dot_product_attention_math_for_mps", q, k, v, mask, scale=0.3)[0]
    assert_close(actual, F.scaled_dot_product_attention(q, k, v, mask, scale=0.3))


def test_convolution():
    x, weight, bias = leaves((2, 4, 8, 8), (6, 2, 3, 3), (6,))
    geometry = [1, 2], [2, 1], [1, 2], 2  # padding, stride, dilation, groups
    out = F.conv2d(x, weight, bias, padding=(1, 2), stride=(2, 1), dilation=(1, 2), groups=2)
    assert_close(twin("_mps_convolution", x, weight, bias, *geometry), out)
    expected = torch.autograd.grad(out, (x, weight, bias), out)
    assert_close(twin("mps_convolution_backward", x, out, weight, *geometry, [True] * 3), (*expected[:2], None))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_convolution_of_an_extensions_device(transposed):
    x, weight, bias = leaves((2, 4, 6, 6), (4, 4, 3, 3), (4,))
    geometry = [2, 1], [1, 0], [1, 1], transposed, [0, 0], 1
    out = torch.convolution(x, weight, bias, *geometry)
    assert_close(twin("convolution_overrideable", x, weight, bias, *geometry), out)
    expected = torch.autograd.grad(out, (x, weight, bias), out)
    assert_close(twin("convolution_backward_overrideable", out, x, weight, *geometry, [True] * 3), expected)


def test_transposed_convolution():
    x, weight = leaves((2, 4, 5, 5), (4, 3, 3, 3))
    geometry = [1, 0], [1, 0], [2, 1], [1, 1], 1  # padding, output padding, stride, dilation, groups
    out = F.conv_transpose2d(x, weight, padding=(1, 0), output_padding=(1, 0), stride=(2, 1))
    assert_close(twin("_mps_convolution_transpose", x, weight, *geometry), out)
    expected = torch.autograd.grad(out, (x, weight), out)
    assert_close(twin("mps_convolution_transpose_backward", x, out, weight, *geometry, [True] * 2), expected)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_lstm(dropout):
    layer = torch.nn.LSTM(3, 4, num_layers=2, dropout=dropout, bidirectional=True, batch_first=True)
    x, *state = leaves((2, 5, 3), (4, 2, 4), (4, 2, 4))
    weights, options = list(layer.parameters()), (True, 2, dropout, True, True, True)
    out, hidden, cell, seed, *saved = twin("_lstm_mps", x, state, weights, *options)
    if not dropout:
        assert_close((out, (hidden, cell)), layer(x, tuple(state)))
    grads = twin("lstm_mps_backward", out, None, cell, seed, saved[0], x, saved[1], state, weights, *options)
    expected = torch.autograd.grad((out, cell), (x, *state, *weights), (out, cell))
    assert_close([grads[0], *grads[1], *grads[2]], list(expected))


def test_lstm_backward_does_not_guess_the_devices_dropout():
    x = sample(2, 2)
    with pytest.raises(GuardError, match="dropout"):
        twin("lstm_mps_backward", x, None, None, x, x, x, x, [x, x], [x], True, 2, 0.5, True, False, False)
