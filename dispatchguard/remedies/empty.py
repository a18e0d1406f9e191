"""Answers a call that has an empty operand or result, with no device job and no copy of a large operand.

An empty input need not give an empty or zero output, so the CPU kernel answers. For listed ATen ops, whose results are
known not to depend on a large operand's values, it gets untouched zero pages in their place.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.roles import SELECTORS
from dispatchguard.policy.ops.shapes import span
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.fallback import cpu_kernel, refuse_mixed_devices, run_on_cpu
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.substitution import RunGuarded

# With nothing to write, these leave `self` as it is.
_SCATTERS = frozenset(
    "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce scatter scatter_add "
    "scatter_reduce masked_scatter put embedding_renorm".split()
)
# With nothing to sum over, these give `beta * self`.
_PRODUCT_SUMS = frozenset({"addmm", "addmv", "addbmm", "baddbmm"})
# With an empty operand, their results do not depend on the other floating-point operands' values.
_VALUE_FREE = frozenset(
    "mm bmm mv dot vdot embedding index_select index gather take masked_select _embedding_bag topk repeat "
    "_embedding_bag_forward_only bucketize searchsorted isin equal _cdist_forward grid_sampler_2d grid_sampler_3d "
    "native_layer_norm native_layer_norm_backward".split()
)
_LARGE_BYTES = 1 << 16


def short_circuit(call: Call, transfer: HostTransfer) -> Any:
    """The result, or the device work on what is not empty that yields it.

    NotImplemented: only the device itself knows this op.
    """
    if cpu_kernel(call.op) is None:
        return NotImplemented
    if call.op.namespace != "aten":
        return run_on_cpu(call, transfer)
    refuse_mixed_devices(call, transfer.device)
    name = call.op.packet.removeprefix("aten.").removesuffix("_")
    if call.op.name == "aten.zeros.default" and call["dtype"] is torch.float32 and _is_plain_factory(call):
        return torch.empty(call["size"], dtype=torch.float32, device=transfer.device)  # an empty cache's gradient
    has_out = any(argument.is_out for argument in call.op.written)
    if name.startswith("_fused_") and call.op.written and not call.op.result_count:
        return RunGuarded(partial(_step_of_the_rest, call))
    if name == "batch_norm_backward" and call["input"].numel():  # the same op, but for its empty `reserve`
        return RunGuarded(Call(find_operator("aten.native_batch_norm_backward"), call.args[:-1], {}).run)
    if name == "native_batch_norm_backward" and not call["train"] and call["input"].numel():
        return RunGuarded(call.replace(save_mean=None, save_invstd=None).run)  # eval mode ignores these placeholders
    if name in _SCATTERS and not has_out and call["self"].numel():
        _on_zeros(_in_place_form(call, name), transfer)  # for its errors alone
        layout = torch.contiguous_format if call.op.is_structured or name == "masked_scatter" else torch.preserve_format
        return call["self"] if call.op.written else RunGuarded(partial(call["self"].clone, memory_format=layout))
    if name in _PRODUCT_SUMS and not has_out and call["self"].nbytes > _LARGE_BYTES:
        return RunGuarded(partial(_scaled_self, call, _on_zeros(call, transfer).shape))
    placeholders = _zero_placeholders(call) if _is_value_free(call, name) else {}
    return run_on_cpu(call, transfer, _cpu_reference, placeholders)


def _is_plain_factory(call: Call) -> bool:
    return call["layout"] in (None, torch.strided) and not call["pin_memory"]


def _is_value_free(call: Call, name: str) -> bool:
    if name in _VALUE_FREE or name in _PRODUCT_SUMS or "pointwise" in call.op.tags:
        return not (name in _PRODUCT_SUMS and call["self"].nbytes > _LARGE_BYTES)
    # With no input features, these give the bias, and the bias has a gradient.
    if name == "linear":
        return 0 in (*call["input"].shape[:-1], *call["weight"].shape[:-1])
    if name == "convolution":
        return 0 in call["input"].shape[:1]
    if name in ("linear_backward", "convolution_backward"):
        return not call["grad_output"].numel()
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return 0 in (*call["query"].shape[-2:-1], *call["key"].shape[-2:-1])  # heads of size 0 give the values' mean
    return False


def _cpu_reference(call: Call) -> Any:
    kernel: Any = CPU_EMPTY_FIXES.get(call.op.name) or cpu_kernel(call.op)
    return kernel(call)


def _zero_pages(like: Tensor) -> Tensor:
    pages = mmap.mmap(-1, span(like.shape, like.stride()) * like.element_size(), access=mmap.ACCESS_COPY)
    return raw_bytes.tensor_over(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), 0, like)


def _zero_placeholders(call: Call, even_self: bool = False) -> dict[int, Tensor]:
    """For large operands that are only read, by id. Indices keep their values, since a wrong one must still raise."""
    kept = {id(t) for argument, t in call.tensors if argument.written or argument.name in (*SELECTORS, "sorter")}
    return {
        id(tensor): _zero_pages(tensor)
        for argument, tensor in call.tensors
        if tensor.layout is torch.strided and not tensor.is_cpu
        if (tensor.nbytes > _LARGE_BYTES and id(tensor) not in kept) or (even_self and argument.name == "self")
    }


def _on_zeros(call: Call, transfer: HostTransfer) -> Any:
    """What the CPU makes of the call's shapes. Nothing is written back."""
    return _cpu_reference(transfer.to_host(call, _zero_placeholders(call, even_self=True)))


def _in_place_form(call: Call, name: str) -> Call:
    """The functional form would fill a copy of `self`, only for it to be thrown away."""
    if not raw_bytes.is_dense(call["self"]):
        return call  # such as an expanded gradient, which could not be written
    try:
        return Call(find_operator(f"aten.{name}_.{call.op.overload_name}"), call.args, call.kwargs)
    except AttributeError:
        return call


def _scaled_self(call: Call, shape: torch.Size) -> Tensor:
    bias, beta = call["self"], call["beta"]
    result = bias if call.op.written else bias.new_empty(shape)
    if not result.numel():
        return result
    return result.zero_() if beta == 0 else torch.mul(bias.expand(shape), beta, out=result)


def _step_of_the_rest(call: Call) -> None:
    """A fused optimizer step without its empty parameters."""
    kept = [at for at, parameter in enumerate(call["self"]) if parameter.numel()]
    lists = {name: call[name] for name, argument in call.op.arguments.items() if argument.type == "List[Tensor]"}
    if kept:
        call.replace(**{name: [members[at] for at in kept] for name, members in lists.items() if members}).run()


_NO_REDUCTION, _MEAN = 0, 1


def _batch_norm_backward(call: Call) -> tuple[Tensor | None, ...]:
    if call["input"].numel():
        return call.run()
    features, weight = call["input"], call["weight"]
    per_channel = (features if weight is None else weight).new_zeros(features.shape[1])
    grads = torch.zeros_like(features), per_channel, per_channel.clone()
    return tuple(grad if wanted else None for grad, wanted in zip(grads, call["output_mask"], strict=True))


def _margin_loss(call: Call) -> Any:
    result = call.run()  # its checks and shapes are right; it only leaves the loss unwritten
    if call["reduction"] != _NO_REDUCTION:
        next(tensors_in(result)).fill_(torch.nan if call["reduction"] == _MEAN else 0)
    return result


# On empty input these CPU kernels themselves crash or return garbage.
CPU_EMPTY_FIXES: dict[str, Callable[[Call], Any]] = {
    "aten._pdist_backward.default": lambda call: torch.zeros_like(call["self"]),  # segfaults
    "aten.native_batch_norm_backward.default": _batch_norm_backward,  # divides by zero in eval mode
    "aten.multilabel_margin_loss_forward.default": _margin_loss,
    "aten.multi_margin_loss.default": _margin_loss,
}
