"""A call in the user's layout on values of the guard's own, for when the user's prove little.

A device may assert on a value that is out of range, and CUDA does not survive that. So what a kernel might read as an
index, a size or a probability is either drawn from its range or left as the user gave it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.axes import Operand, members
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import DATA_MOVERS, SELECTORS
from dispatchguard.policy.ops.shapes import span
from dispatchguard.policy.ops.subscripts import has_subscripts, is_elementwise
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.verification import sampling
from dispatchguard.verification.private_copies import Window, copied
from dispatchguard.verification.proof import MASKS
from dispatchguard.verification.tolerances import is_inexact

# In elements. Of a larger call only the weak operands are replaced, and nothing above the second.
MAX_REPLACED, MAX_WEAK = 1 << 19, 1 << 26
_PERIOD, _BLOCK = 8191, 1 << 20

# These ops want operands of a certain structure, such as a factor or a Hermitian spectrum.
_STRUCTURED = re.compile(r"linalg_(?!vector_norm|cross)|cholesky|triangular_solve|ormqr|geqrf|\.lu_|fft_c2r|quantize")
_KEPT = re.compile(r"scale|step|found_inf|growth|boundaries|sorted_sequence|bins|random_samples|noise|total_weight")
_POSITIVE = re.compile(r"var$|_sqs$|std|state_sums")
_TAKES_PROBABILITIES = re.compile(r"binary_cross_entropy|nll_loss|logit")
# The other backward ops read what the forward op saved, which must fit together. They get new gradients only.
_PLAIN_BACKWARD = re.compile(r"(linear|convolution|convolution_transpose|embedding_dense|softmax|max_pool2d)_backward")
_INTEGER_DATA = frozenset("self other src source values tensors mat2 input weight tensor1 tensor2 value".split())
_COUNTS_ANYTHING = re.compile(r"nonzero|unique|masked_select|local_scalar_dense|equal|isin")
_ACCUMULATES = re.compile(r"_add|_reduce|embedding_dense_backward")
_LOOKS_FOR_NAN = re.compile(r"\.is(nan|inf|posinf|neginf)|nan_to_num")
_ORDERS = re.compile(r"\.(sort|topk|mode|_?unique)")
_RATES = ("alpha", "value", "weight", "lr", "other", "scalar", "scale")

VARIED, AROUND_NUMBERS, ALIKE = FLAVOURS = ("varied", "around the call's numbers", "alike")


def is_data(call: Call, argument: Argument, tensor: Tensor) -> bool:
    """Whether the op takes any values in this operand."""
    name, packet = argument.name, call.op.packet
    if call.op.namespace != "aten":  # a library's floats may be indices too, as in the boxes of `roi_align`
        return argument.position == 0 and is_inexact(tensor.dtype)
    if argument.is_out:
        return True
    if (
        name in MASKS
        or _KEPT.search(name)
        or _STRUCTURED.search(packet)
        or not (call.op.result_count or call.op.written)
    ):
        return False
    if "backward" in packet and not (is_elementwise(call.op) or _PLAIN_BACKWARD.search(packet)):
        return name.startswith("grad") or (name == "weight" and "norm_backward" in packet)
    if is_inexact(tensor.dtype):
        return True
    if name in ("mask", "condition"):
        return "masked_scatter" not in packet
    is_known = packet in DATA_MOVERS or has_subscripts(call.op) or _COUNTS_ANYTHING.search(packet)
    return name in _INTEGER_DATA and bool(is_known)


def _index_bound(call: Call, operand: Operand) -> int | None:
    """What the values of an index must stay below, where that is known."""
    (name, member), packet, source = operand, call.op.packet, call.get("self")
    if name == "indices" and packet in ("aten.embedding", "aten.embedding_dense_backward"):
        return call.get("num_weights") or call["weight"].shape[0]
    if not isinstance(source, Tensor) or not source.dim() or "backward" in packet:
        return None
    if name == "index":
        return source.shape[call["dim"]] if isinstance(call.get("dim"), int) else source.numel()
    if name == "indices" and isinstance(indices := call["indices"], list | tuple):
        return None if any(each is not None and each.element_size() == 1 for each in indices) else source.shape[member]
    return source.shape[min(source.dim() - 1, 1)] if name == "target" and "nll_loss" in packet else None


def _indices(call: Call, index: Tensor, bound: int, seed: int) -> Tensor:
    """Distinct along the dimension that they pick in, but for pairs where the op adds up what meets."""
    shape = raw_bytes.unexpanded(index).shape
    places = torch.arange(shape.numel(), device="cpu").view(shape)
    if isinstance(dim := call.get("dim"), int) and len(shape) > 1:
        along = torch.arange(shape[dim], device="cpu").view(
            [size if at == dim % len(shape) else 1 for at, size in enumerate(shape)]
        )
        places = along + places.narrow(dim, 0, 1)
    if call.get("accumulate") or call.get("reduce") or _ACCUMULATES.search(call.op.packet):
        places = places * 3 // 4
    return (bound - 1 - seed - places) % bound


def _numbers(call: Call) -> list[float]:
    values = (call[name] for name, each in call.op.arguments.items() if "number" in each.type or each.type == "Tensor")
    return [value for value in values if type(value) in (int, float) and isfinite(value)]


def _pattern(call: Call, name: str, dtype: torch.dtype, flavour: str, seed: int) -> Tensor:
    is_unit = uses_randomness(call) or _TAKES_PROBABILITIES.search(call.op.packet) or _POSITIVE.search(name)
    numbers = []
    if flavour == AROUND_NUMBERS and dtype != torch.bool:
        most = min((torch.finfo if is_inexact(dtype) else torch.iinfo)(dtype).max / 16, 1e9)
        numbers = [number for number in _numbers(call) if abs(number) <= most and (number >= 0 or dtype.is_signed)]
        if is_inexact(dtype):
            numbers += [torch.nan, torch.inf, -torch.inf] if _LOOKS_FOR_NAN.search(call.op.packet) else []
        elif name != "self":
            numbers = [number or 1 for number in numbers]  # it may be a divisor
    values = _drawn(dtype, flavour, 0 if flavour == ALIKE else seed % 16, bool(is_unit), tuple(numbers[:4]))
    if _ORDERS.search(call.op.packet):
        values = values.clone()
        values[2::4] = values[:-2:4]  # ties
    return values


@lru_cache(maxsize=256)
def _drawn(dtype: torch.dtype, flavour: str, seed: int, is_unit: bool, numbers: tuple[float, ...]) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    unit = torch.rand(_PERIOD, generator=generator, device="cpu", dtype=torch.float32)
    if dtype == torch.bool:
        return (unit < 0.5) | (flavour == ALIKE)
    if is_unit and is_inexact(dtype):
        return (0.1 + 0.8 * unit).to(dtype)
    # Away from zero, so that no quotient is wild and every element tells.
    signs = torch.where(unit * 64 % 1 < 0.5, -1, 1) if flavour != ALIKE and dtype.is_signed else 1
    values = (0.25 + 1.75 * unit) * signs if is_inexact(dtype) else 1 + (7 * unit).floor()
    if flavour == AROUND_NUMBERS:
        values = values * max([1, *map(abs, filter(isfinite, numbers))]) * (1 if is_inexact(dtype) else signs)
        for at, number in enumerate(numbers):
            values[at::5] = number
    return (torch.complex(values, values.roll(1)) if dtype.is_complex else values).to(dtype)


def _tile(elements: Tensor, pattern: Tensor) -> None:
    count = elements.numel()
    block = raw_bytes.as_bits(pattern)
    if count > _PERIOD:
        block = torch.cat([block] * -(-min(count, _BLOCK) // _PERIOD))
    for start in range(0, count, len(block)):
        part = raw_bytes.as_bits(elements[start : start + len(block)])
        part.copy_(block[: len(part)])


def _with_telling_rates(call: Call, is_inconclusive: bool) -> Call:
    """A rate of zero changes nothing, and a tiny one too little to tell from rounding."""
    changes: dict[str, Any] = {}
    # An optimizer's momentum is no mere rate: with one, its kernel wants buffers.
    for name in (*_RATES, *["momentum"] * ("norm" in call.op.packet)) if call.op.namespace == "aten" else ():
        rate = call.get(name)
        is_tiny = is_inconclusive and type(rate) is float and abs(rate) <= 1
        if type(rate) in (int, float) and (
            is_tiny or (rate == 0 and name != "other") or (rate == 0 and is_inconclusive)
        ):
            changes[name] = 0.375 if type(rate) is float else 2
    return call.replace(**changes)


def _reach(tensors: Iterable[Tensor]) -> int:
    return sum(span(tensor.shape, tensor.stride()) for tensor in tensors)


class OwnValues:
    """The calls that stand in for one whose values proved little."""

    def __init__(self, call: Call, weak: Collection[Operand] | None = None, is_inconclusive: bool = True) -> None:
        """`weak` are the operands that must be replaced; None: all."""
        self._call = _with_telling_rates(call, is_inconclusive)
        self._bounds: dict[Operand, int] = {}
        chosen = {}
        is_small = sampling.elements(call, []) <= MAX_REPLACED
        for argument, operand, tensor in members(call):
            if not is_inexact(tensor.dtype) and argument.name in SELECTORS and (bound := _index_bound(call, operand)):
                self._bounds[operand] = bound
            elif not is_data(call, argument, tensor):
                continue
            if is_small or weak is None or operand in weak or is_inconclusive:
                chosen[operand] = tensor
        if weak and _reach(chosen.values()) > MAX_WEAK:
            chosen = {operand: tensor for operand, tensor in chosen.items() if operand in weak} or chosen
        self.is_too_large = _reach(chosen.values()) > MAX_WEAK
        chosen = {} if self.is_too_large else chosen
        self._chosen = {id(tensor) for tensor in chosen.values()}
        self.is_possible = bool(chosen)
        self.replaces_all = len(chosen) == len(call.tensors)

    def calls(self) -> Iterator[Call]:
        """A later one serves where the earlier gave a result that tells nothing, as `x > 100` does."""
        for flavour in FLAVOURS if self.is_possible else ():
            yield self._made(flavour)

    def _made(self, flavour: str) -> Call:
        call, seeds = self._call, iter(range(1, 1 << 30))
        indices = {operand: tensor for _, operand, tensor in members(call) if operand in self._bounds}

        def fill(window: Window) -> bool:
            (argument, view), seed = window.views[0], next(seeds)
            if all(is_data(call, *each) for each in window.views):
                _tile(window.elements, _pattern(call, argument.name, view.dtype, flavour, seed))
                return True
            bounds = [
                self._bounds[key] for key, t in indices.items() if key[0] == argument.name and t.shape == view.shape
            ]
            if len(window.views) > 1 or not bounds:
                return False
            host = torch.zeros(window.elements.shape, dtype=view.dtype, device="cpu")
            window.over(host, raw_bytes.unexpanded(view)).copy_(_indices(call, view, min(bounds), seed))
            window.elements.copy_(host)
            return True

        return copied(call, lambda _, tensor: id(tensor) in self._chosen, fill)[0]
