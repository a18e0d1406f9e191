"""A graph's inputs with values of the guard's own, for when the user's prove little."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from dispatchguard._torch.fx import higher_order_name, tree_leaves
from dispatchguard.graphs.compile.difference import has_overflow, sample_of
from dispatchguard.graphs.compile.eager_graph import EagerGraph, is_draw, name_of, op_of
from dispatchguard.graphs.compile.reference import is_float, is_fusible, makes_integers
from dispatchguard.graphs.nodes import value_of
from dispatchguard.remedies import raw_bytes
from dispatchguard.verification.tolerances import widened

_ASSERTS = re.compile(r"_assert_(async|scalar)|binary_cross_entropy|linalg|cholesky|fractional_max_pool")
_TAKES_PROBABILITIES = re.compile(r"bernoulli|multinomial|poisson|binomial|gamma|normal")
_TAKES_INDICES = re.compile(r"index|scatter|div|remainder|fmod")
_SAMPLE, _PERIOD = 1024, 8191


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())


def replaceable(graph: EagerGraph) -> list[int]:
    """The positions of the inputs that take any values: no index, size or assertion is computed from them."""
    kept: set[Node] = set()  # whatever their dtype
    indices: set[Node] = set()
    for node in reversed(graph.nodes[:-1]):
        name, op = name_of(node), op_of(node)
        is_strict = _ASSERTS.search(name) or (is_draw(node) and _TAKES_PROBABILITIES.search(name))
        if "sym_size" in name:
            continue
        if node in kept or is_strict or (node in indices and makes_integers(node)) or higher_order_name(node.target):
            kept.update(node.all_input_nodes)
        elif op and op.namespace not in ("aten", "prims"):  # its floats may be indices, as the boxes of `roi_align` are
            operands = [each for each in tree_leaves((node.args, node.kwargs)) if isinstance(each, Node)]
            kept.update(each for at, each in enumerate(operands) if at or not is_float(value_of(each)))
        elif node in indices or not (op and (op.is_view or is_fusible(node))) or _TAKES_INDICES.search(name):
            indices.update(each for each in node.all_input_nodes if _is_integer(value_of(each)))
    values = {at: value_of(node) for at, node in enumerate(graph.inputs) if node not in kept | indices}
    return [at for at, value in values.items() if is_float(value) or _is_integer(value)]


def is_weak(tensor: Any) -> bool:
    """Whether code could ignore or misread much of it and still be right: zeros, one value throughout, or NaN."""
    if not (is_float(tensor) or _is_integer(tensor)) or not tensor.numel():
        return False
    values = widened(sample_of(raw_bytes.unexpanded(tensor), _SAMPLE))
    if not is_float(tensor):
        return not values.any()
    is_uniform = len(values) > 1 and bool((values == values[0]).all())
    return is_uniform or 4 * int(values.count_nonzero()) < len(values) or has_overflow(tensor)


def fill(tensor: Tensor, seed: int, is_signed: bool, keeps_telling_values: bool) -> None:
    """Overwrites a private copy."""
    if not (tensor := raw_bytes.unexpanded(tensor)).numel():
        return
    count = tensor.numel()
    unit = torch.rand(_PERIOD, generator=torch.Generator("cpu").manual_seed(seed), device="cpu", dtype=torch.float32)
    if is_float(tensor):
        pattern = (0.1 + 0.8 * unit) * (torch.where(unit * 64 % 1 < 0.5, -2, 2) if is_signed and count > 1 else 1)
    else:
        pattern = unit < 0.5 if tensor.dtype == torch.bool else 1 + (7 * unit).floor()
    values = pattern.to(tensor.dtype)[:count].to(tensor.device).repeat(-(-count // _PERIOD))[:count].view(tensor.shape)
    if keeps_telling_values and is_float(tensor):
        # A weight or a variance of 1 keeps its sign and its scale.
        values = torch.where((tensor != 0) & (tensor < torch.inf), tensor * (1 - values.abs() / 4), values)
    tensor.copy_(values)
