"""CPU versions of the ops that exist for MPS alone, or for the devices that extensions add."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import AUTOGRAD, VERSION_COUNTING, keys_allowed
from dispatchguard._torch.operators import find_operator
from dispatchguard._torch.tensors import TWISTER_WORDS, attention_math, lstm
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.cpu.rng import Seed, draw_seed, drawing_from

aten = torch.ops.aten
_LSTM_OPTIONS = ("has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first")


def _linear_backward(call: Call) -> tuple[Tensor | None, ...]:
    features, grad, weight, wanted = call["self"], call["grad_output"], call["weight"], call["output_mask"]
    matrix = weight if weight.dim() == 2 else weight.unsqueeze(0)
    rows = features.shape[:-1].numel()  # not -1, which is ambiguous when there are no features
    grad_rows = grad.reshape(rows, matrix.shape[0])
    return (
        (grad_rows @ matrix.conj()).reshape(features.shape) if wanted[0] else None,
        (grad_rows.T @ features.reshape(rows, matrix.shape[1]).conj()).reshape(weight.shape) if wanted[1] else None,
        grad_rows.sum(0) if wanted[2] else None,
    )


def _max_pool2d_backward(call: Call) -> Tensor:
    window = [call[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    _, indices = aten.max_pool2d_with_indices(call["self"], *window)
    return aten.max_pool2d_with_indices_backward(call["grad_output"], call["self"], *window, indices)


def _attention(call: Call) -> tuple[Tensor, Tensor]:
    arguments = {name: call[name] for name in call.op.arguments}
    # The CPU op adds its mask to the scores, whatever the mask's dtype.
    if (mask := call["attn_mask"]) is not None and mask.dtype == torch.bool:
        arguments["attn_mask"] = torch.zeros_like(mask, dtype=call["query"].dtype).masked_fill_(~mask, -torch.inf)
    return attention_math(**arguments)


def _gradients(forward: Callable[[list[Tensor]], Any], inputs: list[Tensor], given: list[Any]) -> tuple[Tensor, ...]:
    """Runs the forward pass again, so that nothing depends on what the device saved."""
    with torch.inference_mode(False), keys_allowed(AUTOGRAD | VERSION_COUNTING), torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        outputs = forward(leaves)
        seeds = [torch.zeros_like(out) if grad is None else grad for out, grad in zip(outputs, given, strict=True)]
        return torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)


def _attend(call: Call, tensors: list[Tensor]) -> tuple[Tensor]:
    if call["dropout_p"]:
        raise GuardError(f"{call} cannot repeat the device's dropout on the CPU. Use the math backend of attention.")
    query, key, value, *bias = tensors
    options = {"is_causal": call["is_causal"], "scale": call["scale"], "enable_gqa": query.size(-3) != key.size(-3)}
    return (attention_math(query, key, value, *bias, **options)[0],)


def _attention_inputs(call: Call) -> list[Any]:
    return [call[name] for name in ("query", "key", "value", "attn_bias") if call[name] is not None]


def _by_position(heads: Any) -> Any:
    """In the layout of the op's meta kernel, with the heads of one position together. Compiled code asserts it."""
    return heads.transpose(-3, -2).contiguous().transpose(-3, -2)


def _efficient_attention(call: Call) -> tuple[Tensor, ...]:
    """The layout of the log-sum-exp is each device's own. An empty one brings the backward op to the CPU too."""
    query, (result,) = call["query"], _attend(call, _attention_inputs(call))
    states = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    return _by_position(result), query.new_empty(*query.shape[:-2], 0, dtype=torch.float32), *states


def _efficient_attention_backward(call: Call) -> tuple[Tensor | None, ...]:
    grads = [*_gradients(partial(_attend, call), _attention_inputs(call), [call["grad_out_"]]), None]
    grads[:3] = map(_by_position, grads[:3])
    return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, call["grad_input_mask"], strict=False))


def _geometry(call: Call) -> tuple[Any, ...]:
    extra = call.get("output_padding")
    transposed = call["transposed"] if "transposed" in call.op.arguments else extra is not None
    return call["stride"], call["padding"], call["dilation"], transposed, extra or [0], call["groups"]


def as_convolution(call: Call) -> Call:
    """The call of `aten.convolution` that a backend's own convolution stands for."""
    arguments = call.operands[0], call["weight"], call.get("bias"), *_geometry(call)
    return Call(find_operator("aten.convolution"), arguments, {})


def _convolution(call: Call) -> Tensor:
    return as_convolution(call).run()


def convolution_backward(grad: Tensor, source: Tensor, weight: Tensor, bias_sizes: Any, stride: Any, *rest: Any) -> Any:
    """On few channels that lie last, oneDNN's weight gradient of a strided 1x1 convolution writes out of bounds."""
    tensors = [grad, source, weight]
    if max(stride) > 1 and weight.shape[2:].numel() == 1:
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    return aten.convolution_backward(*tensors, bias_sizes, stride, *rest)


def _convolution_backward(call: Call) -> tuple[Tensor | None, ...]:
    """Metal's op leaves the bias gradient undefined whatever the mask says: its caller sums that."""
    wanted, tensors = call["output_mask"], (call["grad_output"], call["self"], call["weight"])
    grads = convolution_backward(*tensors, None, *_geometry(call), [*wanted[:2], False])
    return (*grads[:2], None)[: len(wanted)]


def _overrideable_convolution_backward(call: Call) -> tuple[Tensor, ...]:
    tensors = call["grad_output"], call["input"], call["weight"]
    return convolution_backward(*tensors, [tensors[0].shape[1]], *_geometry(call), call["output_mask"])


def _run_lstm(call: Call, tensors: list[Tensor], seed: Seed) -> tuple[Tensor, Tensor, Tensor]:
    run = partial(lstm, tensors[0], tensors[1:3], tensors[3:], *(call[name] for name in _LSTM_OPTIONS))
    return drawing_from(seed, run) if call["dropout"] and call["train"] else run()


def _lstm(call: Call) -> tuple[Tensor, ...]:
    """In place of Metal's saved states, returns the dropout seed and two empty tensors.

    The empty ones bring the backward op to the CPU too, where the seed lets it repeat this pass.
    """
    seed = draw_seed("cpu") if call["dropout"] and call["train"] else torch.zeros(TWISTER_WORDS, device="cpu")
    nothing = call["input"].new_empty(0)
    return *_run_lstm(call, [call["input"], *call["hx"], *call["params"]], seed), seed.float(), nothing, nothing


def _lstm_backward(call: Call) -> tuple[Any, ...]:
    ran_here = call["cell_state_fwd"].numel() == 0 and call["z_state"].numel() == TWISTER_WORDS
    if call["dropout"] and call["train"] and not ran_here:
        raise GuardError(f"{call} cannot repeat the device's dropout on the CPU. Route aten._lstm_mps there as well.")
    run = partial(_run_lstm, call, seed=call["z_state"] if ran_here else 0)
    given = [call[name] for name in ("grad_y", "grad_hy", "grad_cy")]
    grads = _gradients(run, [call["input"], *call["hx"], *call["params"]], given)
    return grads[0], list(grads[1:3]), list(grads[3:])


MPS_ONLY_CPU_KERNELS: dict[str, Callable[[Call], Any]] = {
    "aten.linear_backward": _linear_backward,
    "aten.max_pool2d_backward": _max_pool2d_backward,
    "aten._scaled_dot_product_attention_math_for_mps": _attention,
    "aten._scaled_dot_product_efficient_attention": _efficient_attention,
    "aten._scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
    "aten._mps_convolution": _convolution,
    "aten._mps_convolution_transpose": _convolution,
    "aten.mps_convolution_backward": _convolution_backward,
    "aten.mps_convolution_transpose_backward": _convolution_backward,
    "aten.convolution_overrideable": _convolution,
    "aten.convolution_backward_overrideable": _overrideable_convolution_backward,
    "aten._lstm_mps": _lstm,
    "aten.lstm_mps_backward": _lstm_backward,
}
