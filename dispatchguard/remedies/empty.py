"""Answers a call that has an empty operand or result, with no device job and no copy of a large operand.

An empty input need not give an empty or zero output, so the CPU kernel is the oracle. Where the values of a large
operand cannot matter, it gets untouched zero pages in their place.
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
from dispatchguard.remedies.cpu.fallback import cpu_kernel, refuse_mixed_devices
from dispatchguard.remedies.cpu.rng import run_seeded, uses_randomness
from dispatchguard.remedies.cpu.transfer import HostTransfer

# With nothing to write, these leave `self` as it is.
_SCATTERS = frozenset(
    "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce scatter scatter_add "
    "scatter_reduce masked_scatter put embedding_renorm".split()
)
# With nothing to sum over, these give `beta * self`.
_PRODUCT_SUMS = frozenset({"addmm", "addmv", "addbmm", "baddbmm"})
# With an empty operand, their results do not depend on the other operands' values.
_VALUE_FREE = frozenset(
    "_embedding_bag _embedding_bag_forward_only bucketize searchsorted isin equal "
    "_scaled_dot_product_attention_math_for_mps".split()
)


def short_circuit(call: Call, transfer: HostTransfer) -> Any:
    """The result, or the device work on what is not empty that yields it.

    NotImplemented: only the device itself knows this op.
    """
    if cpu_kernel(call.op) is None:
        return NotImplemented
    refuse_mixed_devices(call, transfer.device)
    name = call.op.packet.removeprefix("aten.").removesuffix("_")
    has_out = any(argument.is_out for argument in call.op.written)
    if name.startswith("_fused_") and call.op.written and not call.op.result_count:
        return partial(_step_of_the_rest, call)
    if name == "batch_norm_backward" and call["input"].numel():  # the same op, but for its empty `reserve`
        return partial(Call.run, Call(find_operator("aten.native_batch_norm_backward"), call.args[:-1], {}))
    if name == "native_batch_norm_backward" and not call["train"] and call["input"].numel():
        return partial(Call.run, call.replace(save_mean=None, save_invstd=None))  # eval mode ignores these placeholders
    if name in _SCATTERS and not has_out and call["self"].numel():
        _on_blanks(_in_place_form(call, name), transfer, blank_self=True)  # for its errors alone
        return call["self"] if call.op.written else partial(Tensor.clone, call["self"])
    if name in _PRODUCT_SUMS and not has_out and call["self"].nbytes > raw_bytes.SMALL_BYTES:
        return partial(_scaled_self, call, _on_blanks(call, transfer).shape)

    blanks = _blanks(call)
    if blanks and not any(argument.written and id(tensor) in blanks for argument, tensor in call.tensors):
        sums_nothing = "backward" in name and any(a.name.startswith("grad") and not t.numel() for a, t in call.tensors)
        try:
            if (
                name in _VALUE_FREE
                or sums_nothing
                or not any(t.numel() for t in tensors_in(_on_blanks(call, transfer)))
            ):
                return transfer.run(call, _cpu_reference, blanks)
        except RuntimeError:
            pass  # zeros can be at fault, as in a singular matrix: let the true values decide
    return transfer.run(call, _cpu_reference)


def _cpu_reference(call: Call) -> Any:
    kernel: Any = CPU_EMPTY_FIXES.get(call.op.name) or cpu_kernel(call.op)
    # Drawing a seed from the device would be a job, and there is nothing to be random about.
    return (partial(run_seeded, kernel, 0) if uses_randomness(call) else kernel)(call)


def _zero_pages(model: Tensor) -> Tensor:
    pages = mmap.mmap(-1, span(model.shape, model.stride()) * model.element_size(), access=mmap.ACCESS_COPY)
    return raw_bytes.tensor_over(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), 0, model)


def _blanks(call: Call, blank_self: bool = False) -> dict[int, Tensor]:
    """Stand-ins for large operands, by id. Indices keep their values, since a wrong one must still raise."""
    return {
        id(tensor): _zero_pages(tensor)
        for argument, tensor in call.tensors
        if tensor.layout is torch.strided and not tensor.is_cpu and not argument.is_out
        if (tensor.nbytes > raw_bytes.SMALL_BYTES and argument.name not in SELECTORS)
        or (blank_self and argument.name == "self")
    }


def _on_blanks(call: Call, transfer: HostTransfer, blank_self: bool = False) -> Any:
    """What the CPU makes of the call's shapes. Nothing is written back."""
    blanks = _blanks(call, blank_self)
    copying = HostTransfer(transfer.device, may_alias=False)
    hosts = copying.lend(call, blanks)
    transfer.bytes_moved += copying.bytes_moved
    on_host = call.map_tensors(lambda argument, t: hosts.get(id(t), t.clone() if argument.written and t.is_cpu else t))
    return _cpu_reference(on_host)


def _in_place_form(call: Call, name: str) -> Call:
    """The functional form would fill a copy of `self`, only for it to be thrown away."""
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


CPU_EMPTY_FIXES: dict[str, Callable[[Call], Any]] = {
    "aten._pdist_backward.default": lambda call: torch.zeros_like(call["self"]),  # segfaults
    "aten.native_batch_norm_backward.default": _batch_norm_backward,  # divides by zero in eval mode
    "aten.multilabel_margin_loss_forward.default": _margin_loss,
    "aten.multi_margin_loss.default": _margin_loss,
}
