"""Small calls of a family on values that ordinary calls lack: thousands, integers above 2^24, a wholly masked row.

Kernels overflow on these inside, in a square or an exponential, or pass integers through float32.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import TRANSFERS
from dispatchguard.policy.ops.subscripts import is_elementwise
from dispatchguard.remedies.cpu.fallback import transfer_for
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.verification import sampling
from dispatchguard.verification.own_values import is_data
from dispatchguard.verification.proof import MASKS

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int32, torch.int64)
_LADDER = (11.3, 17.7, 23.5, 46.5, 90.5, 130.5, 300.5, 710.5, 1500.5, 3900.5)
_MOST_ELEMENTS, _LEAST_ELEMENTS = 1 << 12, 4
_SPARSE = 37  # in float16 a sum of many large values overflows, and then shows nothing
_ELEMENTWISE_LENGTH = 3 * 2 * len(_LADDER)
# An integer that overflows is whatever the kernel makes of it, and a probability is never large.
_OVERFLOWS_INTEGERS = re.compile(r"pow|prod|lcm|shift|square|ldexp|bincount")
_MULTIPLIES = re.compile(r"mul|mm|mv|dot|addr|linear|conv|sum|cross|trace|_add|reduce|pool")
_BOUNDED = re.compile(r"cross_entropy|logit|grid_sampler|fused_|_amp_|attention_backward|lstm_mps_backward")
# What an activation's backward op is given of its forward result is bounded too.
_FORWARD_RESULTS = ("output", "result", "self_or_result")
_STATISTICS = re.compile(r"running_|save_")


def is_worth_trying(call: Call) -> bool:
    """Whether large values mean anything to the family."""
    if call.op.namespace != "aten" or uses_randomness(call) or call.op.writes_lists or _BOUNDED.search(call.op.packet):
        return False
    return any(_can_be_large(call, *each) for each in call.tensors)


def _can_be_large(call: Call, argument: Argument, tensor: Tensor) -> bool:
    if argument.is_out or argument.name in _FORWARD_RESULTS or _STATISTICS.search(argument.name):
        return False
    if tensor.dtype in _INTEGERS:
        packet = call.op.packet
        if _OVERFLOWS_INTEGERS.search(packet) or (tensor.dtype == torch.int32 and _MULTIPLIES.search(packet)):
            return False
    return tensor.dtype in _FLOATS + _INTEGERS and is_data(call, argument, tensor)


def _values(count: int, dtype: torch.dtype, is_large: Tensor | bool, seed: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    unit = torch.rand(count, generator=generator, device="cpu", dtype=torch.float64)
    steps = torch.arange(count, device="cpu") + seed // 2
    if dtype.is_floating_point:
        signs = 1 - steps // len(_LADDER) % 2 * 2
        ladder = torch.tensor(_LADDER, device="cpu", dtype=torch.float64)
        large = ladder[(len(_LADDER) - 1 - steps) % len(_LADDER)] * signs * (1 - unit / 64)
        modest = 0.1 + 0.8 * unit
    else:
        large = (1 << 24) + (8 * unit).long() + (steps % 5 == 4) * (1 << (33 if dtype == torch.int64 else 26))
        modest = 1 + (3 * unit).long()
    return torch.where(torch.as_tensor(is_large, device="cpu"), large, modest).to(dtype)


def calls_on_large_values(call: Call) -> Iterator[Call]:
    """None where this call cannot be made small, or is too small to hold them. Another of its family may do."""
    is_reshaped = (is_elementwise(call.op) and call.op.packet not in TRANSFERS) or call.op.packet == "aten._to_copy"
    small = call if is_reshaped else sampling.shrunk(call, _MOST_ELEMENTS)
    if small is None or not (is_reshaped or sampling.elements(small, []) >= _LEAST_ELEMENTS):
        return
    large = [argument.name for argument, tensor in small.tensors if _can_be_large(small, argument, tensor)]
    is_product = not small.operands[0].is_floating_point() and _MULTIPLIES.search(call.op.packet)
    if is_reshaped:
        yield _elementwise(small, large, bool(is_product))
        return
    yield _filled(small, large[:1], every=_SPARSE if small.operands[0].dtype == torch.float16 else 1)
    if (len(set(large)) > 1 or small.operands[0].dtype == torch.float16) and not is_product:
        yield _filled(small, large)
    if mask := next((name for name in MASKS if small.get(name) is not None), None):
        yield _with_masked_row(_filled(small, []), mask)


def _elementwise(call: Call, large: list[str], is_product: bool) -> Call:
    """In one third the first operand is large, in one the others are, and in one all are."""
    thirds = torch.arange(_ELEMENTWISE_LENGTH, device="cpu") * 3 // _ELEMENTWISE_LENGTH
    has_dims, seeds = any(tensor.dim() for tensor in call.operands), iter(range(1 << 30))

    def fresh(argument: Argument, tensor: Tensor) -> Tensor:
        is_number = has_dims or argument.name == "value" or (tensor.is_cpu and len(call.operands) > 1)
        if not tensor.dim() and not argument.written and is_number:
            return tensor  # with dimensions it would promote in another way
        is_first = argument.name == large[0]
        is_large = (thirds != 1 if is_first else thirds == 1 if is_product else thirds != 0) & (argument.name in large)
        is_plain = tensor.dtype in _FLOATS + _INTEGERS
        values = _values(_ELEMENTWISE_LENGTH, tensor.dtype if is_plain else torch.int64, is_large, next(seeds))
        return (values % 2 if tensor.dtype == torch.bool else values).to(tensor.dtype).to(tensor.device)

    return call.map_tensors(fresh)


def _filled(call: Call, large: list[str], every: int = 1) -> Call:
    seeds = iter(range(0, 1 << 30, 6))

    def fresh(argument: Argument, tensor: Tensor) -> Tensor:
        if not _can_be_large(call, argument, tensor):
            return tensor
        is_large = (torch.arange(tensor.numel(), device="cpu") % every == 0) & (argument.name in large)
        values = _values(tensor.numel(), tensor.dtype, is_large, next(seeds))
        return values.view(tensor.shape).to(tensor.device)

    return call.map_tensors(fresh)


def _with_masked_row(call: Call, name: str) -> Call:
    mask = call[name]
    host = torch.ones(mask.shape, dtype=torch.bool, device="cpu")
    host.view(-1, mask.shape[-1])[-1] = False
    if mask.is_floating_point():
        host = torch.zeros_like(host, dtype=mask.dtype).masked_fill(~host, -torch.inf)
    # CUDA's kernels want each row of a mask to start at a multiple of 8 elements.
    padded = torch.nn.functional.pad(
        host, (0, -mask.shape[-1] % 8 * (mask.stride(-2) % 8 == 0 if mask.dim() > 1 else 0))
    )
    return call.replace(**{name: padded.to(transfer_for(call).device)[..., : mask.shape[-1]]})
