"""The ops in which test_triggered_faults.py plants faults, each with operands of any length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Op(NamedTuple):
    kernel: str
    # Shapes, in which n is the length that varies. "+" before one asks for positive values, "<m" after it for indices.
    operands: str
    call: Callable[..., Any]  # takes the operands, then the argument if the op has one
    integers: tuple[int, ...] = ()
    has_rate: bool = False  # its argument is a rate, and with 0 it changes nothing
    takes_integers: bool = False


def _gradient(forward: Callable[..., Tensor]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        leaves = [arg.requires_grad_() for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
        result = forward(*args)
        return torch.autograd.grad(result, leaves, result.detach())

    return call


def _fused_sgd(weight: Tensor, grad: Tensor, rate: float) -> Tensor:
    weight.grad = grad
    torch.optim.SGD([weight], rate, fused=True).step()
    return weight


def _attend(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, key, mask)


def _conv(signal: Tensor, weight: Tensor, dilation: int) -> Tensor:
    return F.conv1d(signal, weight, padding=dilation, dilation=dilation)


def _layer_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight)


def _pool(x: Tensor, window: int) -> Tensor:
    return F.max_pool2d(x, window, padding=window // 2)


_ONE, _TWO, _THREE, _CUBE, _IMAGE = "12 n", "12 n, 12 n", "12 n, 12 n, +12 n", "4 6 n", "4 2 6 n"
_DIMS, _STEPS = (0, 1, 2), (2, 3, 4, 5)
OPS = [
    *(Op(name, _ONE, getattr(torch, name)) for name in "sin tanh erf asinh expm1 sigmoid sinc atan".split()),
    *(Op(name, f"+{_ONE}", getattr(torch, name)) for name in "sqrt log1p lgamma".split()),
    *(Op(name, _ONE, getattr(F, name)) for name in "gelu silu softplus mish elu hardswish".split()),
    *(Op(name, _TWO, getattr(torch, name)) for name in "atan2 logaddexp hypot".split()),
    *(Op(name, _TWO, getattr(torch, name), takes_integers=True) for name in "mul maximum".split()),
    Op("remainder", "12 n, +12 n", torch.remainder, takes_integers=True),
    Op("abs", _ONE, torch.abs, takes_integers=True),
    Op("clamp", _ONE, lambda x, k: x.clamp(min=-k), (1, 2, 3), takes_integers=True),
    Op("pow", _ONE, torch.pow, (2, 3, 4)),
    Op("where", _TWO, lambda x, y: torch.where(x > 0, x, y), takes_integers=True),
    Op("add", _TWO, lambda x, y, rate: x.add(y, alpha=rate), has_rate=True),
    Op("sub", _TWO, lambda x, y, rate: x.sub_(y, alpha=rate), has_rate=True),
    Op("lerp", _TWO, Tensor.lerp_, has_rate=True),
    Op("addcmul", _THREE, lambda x, y, z, rate: x.addcmul_(y, z, value=rate), has_rate=True),
    Op("addcdiv", _THREE, lambda x, y, z, rate: x.addcdiv_(y, z, value=rate), has_rate=True),
    Op("addmm", "12 n, 12 8, 8 n", lambda x, y, z, rate: x.addmm(y, z, alpha=rate), has_rate=True),
    Op("baddbmm", "4 6 n, 4 6 8, 4 8 n", lambda x, y, z, rate: x.baddbmm_(y, z, alpha=rate), has_rate=True),
    Op("addr", "12 n, 12, n", lambda x, y, z, rate: x.addr(y, z, alpha=rate), has_rate=True),
    Op("index_add", "12 n, 8<12, 8 n", lambda x, at, y, rate: x.index_add_(0, at, y, alpha=rate), has_rate=True),
    Op("_fused_sgd", _TWO, _fused_sgd, has_rate=True),
    *(Op(name, _CUBE, getattr(torch, name), _DIMS, takes_integers=True) for name in "sum amax cumsum max".split()),
    *(Op(name, _CUBE, getattr(torch, name), _DIMS) for name in "mean var argmax cumprod logcumsumexp".split()),
    Op("linalg_vector_norm", _CUBE, lambda x, k: torch.linalg.vector_norm(x, dim=k), _DIMS),
    Op("_softmax", _CUBE, torch.softmax, _DIMS),
    Op("_log_softmax", _CUBE, torch.log_softmax, _DIMS),
    Op("sort", _CUBE, lambda x, k: x.sort(k).values, _DIMS, takes_integers=True),
    Op("topk", "24 n", lambda x, k: x.topk(k, 0).values, (2, 5, 16, 17, 20), takes_integers=True),
    Op("flip", _CUBE, lambda x, k: x.flip(k), _DIMS, takes_integers=True),
    Op("roll", _ONE, lambda x, k: x.roll(k, 0), _STEPS, takes_integers=True),
    Op("tril", _ONE, torch.tril, (-2, 0, 1, 3), takes_integers=True),
    Op("cat", f"{_CUBE}, {_CUBE}", lambda x, y, k: torch.cat([x, y], k), _DIMS, takes_integers=True),
    Op("constant_pad_nd", _ONE, lambda x, k: F.pad(x, (k, k)), _STEPS, takes_integers=True),
    Op("reflection_pad1d", _CUBE, lambda x, k: F.pad(x, (k, k), "reflect"), _STEPS),
    Op("mm", "12 n, n 8", torch.mm),
    Op("bmm", "4 6 n, 4 n 8", torch.bmm),
    Op("linear", "4 6 n, 8 n", F.linear),
    Op("convolution", "4 6 n, 8 6 3", _conv, _STEPS),
    Op("convolution", "4 2 6 n, 2 4 3 3", lambda x, w, k: F.conv_transpose2d(x, w, stride=k), _STEPS),
    Op("max_pool2d", _IMAGE, _pool, _STEPS),
    Op("avg_pool2d", _IMAGE, lambda x, k: F.avg_pool2d(x, k, padding=k // 2), _STEPS),
    Op("upsample_bilinear2d", _IMAGE, lambda x, k: F.interpolate(x, (k, 8), mode="bilinear"), (3, 9, 12, 14)),
    Op("native_layer_norm", "12 n, n", _layer_norm),
    Op("native_batch_norm", _CUBE, lambda x: F.batch_norm(x, None, None, training=True)),
    Op("_scaled_dot_product_attention_math_for_mps", "4 2 6 n, 4 2 10 n, 4 2 6 10", _attend),
    Op("index_select", "12 n, 8<12", lambda x, at: x.index_select(0, at), takes_integers=True),
    Op("index", "12 n, 8<12", lambda x, at: x[at], takes_integers=True),
    Op("gather", "12 n, 8 n<12", lambda x, at: x.gather(0, at), takes_integers=True),
    Op("scatter_add", "12 n, 8 n<12, 8 n", lambda x, at, y: x.scatter_add(0, at, y), takes_integers=True),
    Op("scatter_reduce", "12 n, 8 n<12, 8 n", lambda x, at, y: x.scatter_reduce(0, at, y, "amax")),
    Op("_index_put_impl", "12 n, 8<12, 8 n", lambda x, at, y: x.index_put_((at,), y, accumulate=True)),
    Op("index_fill", "12 n, 8<12", lambda x, at: x.index_fill_(0, at, 2.0)),
    Op("nll_loss_forward", "n 12, n<12", lambda x, at: F.nll_loss(x, at, reduction="none")),
    Op("mse_loss", _TWO, F.mse_loss),
    Op("gelu_backward", _ONE, _gradient(F.gelu)),
    Op("_softmax_backward_data", _CUBE, _gradient(torch.softmax), _DIMS),
    Op("linear_backward", "4 6 n, 8 n", _gradient(F.linear)),
    Op("convolution_backward", "4 6 n, 8 6 3", _gradient(_conv), _STEPS),
    Op("max_pool2d_backward", _IMAGE, _gradient(_pool), _STEPS),
    Op("native_layer_norm_backward", "12 n, n", _gradient(_layer_norm)),
    Op("embedding_dense_backward", "12 n, 8<12", _gradient(lambda table, at: F.embedding(at, table))),
]
DRAWS = [
    *(Op(name, "n", getattr(Tensor, f"{name}_")) for name in "normal uniform exponential".split()),
    Op("normal", "n, +n", torch.normal),
    Op("bernoulli", "n", lambda x: x.bernoulli_(0.7)),
    Op("bernoulli", "n", lambda x: x.sigmoid().bernoulli()),
    Op("random", "n", lambda x: x.random_(1, 100)),
    Op("log_normal", "n", Tensor.log_normal_),
    Op("cauchy", "n", Tensor.cauchy_),
    Op("geometric", "n", lambda x: x.geometric_(0.2)),
    Op("native_dropout", "+n", lambda x: torch.native_dropout(x, 0.2, True)[0]),
    Op("multinomial", "n", lambda x: x.new_ones(50).multinomial(len(x), replacement=True)),
]
