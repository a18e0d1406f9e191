"""The eager run that a compiled one is compared with, and variants of it that round differently."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from dispatchguard._torch.fx import higher_order_name, tree_map
from dispatchguard.graphs.compile.eager_graph import (
    EagerGraph,
    EagerRun,
    base_of,
    is_draw,
    name_of,
    op_of,
    written_by,
)
from dispatchguard.graphs.compile.eager_op import op_inside
from dispatchguard.graphs.nodes import value_of
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.remedies import raw_bytes

# After the first, their results are saved for the backward op: seeds, workspaces and padded sums.
_SAVES_STATE = re.compile(r"attention|rnn|lstm|batch_norm(?!_legit_functional)|embedding_bag|ctc_loss")
_UNINITIALISED = re.compile(r"\.(new_)?empty")
_PRODUCTS = re.compile(r"mm\b|mv\b|conv(?!ert)|linear|attention|rnn|lstm|dot\b")
_CONVERTS = re.compile(r"convert_element_type|_to_copy")
_FUSED = re.compile(r"\.(sum|mean|prod|var|var_mean|a?max|a?min|cumsum|cat|clone|index|index_put|scatter_add|fma)\.")
_MAKES_MASKS = re.compile(r"\.(full|scalar_tensor|where|masked_fill|lift_fresh_copy)|empty")
_HALVES = (torch.float16, torch.bfloat16)
_NEAR_OVERFLOW = torch.finfo(torch.float16).max / 8
# Several times what honest rounding does. Products may use TF32, and another algorithm in another layout.
_NOISE, _NOISE_IN_PRODUCTS, _STEPS_OF_NOISE = 2.0**-17, 2.0**-9, 2
_PERIOD = 8191


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1


def is_fusible(node: Node) -> bool:
    """Whether it is plain arithmetic, which a compiler generates code for."""
    op = op_of(node)
    return op is not None and bool("pointwise" in op.tags or _CONVERTS.search(op.name) or _FUSED.search(op.name))


def makes_integers(node: Node) -> bool:
    """Whether the node makes integers out of floats. A device may abort over such an index if it is out of range."""
    if not _CONVERTS.search(name_of(node)) or not isinstance(result := value_of(node), Tensor):
        return False
    is_whole = not (result.is_floating_point() or result.is_complex() or result.dtype == torch.bool)
    return is_whole and any(is_float(value_of(each)) for each in node.all_input_nodes)


def _mask_of(node: Node) -> Node | None:
    """For a dropout whose mask is among the graph's results."""
    if name_of(node) != "aten.native_dropout.default" or op_inside(node) or not is_draw(node):
        return None
    return next((each for each in node.users if each.args[1] == 1 and any(u.op == "output" for u in each.users)), None)


def _has_no_one_answer(graph: EagerGraph, node: Node) -> bool:
    if node.target is operator.getitem and isinstance(source := node.args[0], Node):
        name = name_of(source)
        return node is _mask_of(source) or bool(node.args[1] and _SAVES_STATE.search(name) and "backward" not in name)
    if _UNINITIALISED.search(name := name_of(node)):
        return not is_float(value_of(node))  # the others are filled with NaN, which is never compared
    if higher_order_name(node.target):
        return graph.draws
    return (is_draw(node) and not _mask_of(node)) or "grouped_mm" in name  # which leaves spare rows unwritten


def unknowable(graph: EagerGraph) -> set[Node]:
    """The nodes that rest on a random draw or on unwritten memory, with no result of the graph in between."""
    found: set[Node] = set()
    results = {each for each in graph.outputs if isinstance(each, Node)}
    for node in graph.nodes:
        inherits = any(each in found and each not in results for each in node.all_input_nodes)
        if (inherits and "sym_size" not in name_of(node)) or _has_no_one_answer(graph, node):
            found.add(node)
    return found | {each for node in found for each in written_by(node)}


class Reference(EagerRun):
    """Writes to no input, and goes on from each result of the compiled run once it has made its own.

    So errors do not add up past a saved activation, and a saved dropout mask is the same in both runs.
    """

    def __init__(self, graph: EagerGraph, given: dict[Node, Tensor], see: Callable[[Node, Tensor], object]) -> None:
        """`see` is shown each result, and what is written to each input."""
        super().__init__(graph)
        self.given, self._see = given, see
        self.ranges: dict[Node, tuple[Tensor, Tensor]] = {}  # of the nodes that make integers
        self.has_overflowed = False  # in float16, where a fused kernel has float32
        self._results = {each for each in graph.outputs if isinstance(each, Node) and base_of(each).op != "placeholder"}

    def compute(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "_assert_" in (name := name_of(node)):
            return None  # the compiled run has made it
        if written := written_by(node):
            copies = {id(self.env[each]): self.env[each].clone() for each in written}
            result = super().compute(node, map_tensors(lambda t: copies.get(id(t), t), args), kwargs)
            for each in written:
                self._see(each, copies[id(self.env[each])])
            return result
        if (mask := _mask_of(node)) is not None and mask in self.given:
            return args[0] * self.given[mask] * (1 / (1 - args[1]) if args[1] < 1 else 0), self.given[mask]
        result = self.vary(node, args, kwargs)
        if _UNINITIALISED.search(name) and is_float(result):
            raw_bytes.unexpanded(result).fill_(torch.nan)
        if node in self._results and isinstance(result, Tensor):
            self._see(node, result)
        return self.given.get(node, result) if node in self._results else result

    def vary(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().compute(node, args, kwargs)
        if isinstance(result, Tensor) and result.numel():
            if makes_integers(node):
                self.ranges[node] = result.min(), result.max()
            elif result.dtype == torch.float16 and base_of(node) is node and not _MAKES_MASKS.search(name_of(node)):
                self.has_overflowed = self.has_overflowed or not result.max() < _NEAR_OVERFLOW
        return result


class Variant(Reference):
    """As right as the reference. How far it lands from that shows how far a right compiler may.

    With seed 0 it keeps float32 between fusible ops. With another, it nudges each operand and breaks ties the other
    way. Opposite seeds nudge in opposite directions, so that one of them crosses a threshold that is near.
    """

    def __init__(self, graph: EagerGraph, like: Reference, see: Callable[[Node, Tensor], object], seed: int) -> None:
        super().__init__(graph, like.given, see)
        self.ranges, self._seed, self._nudges = like.ranges, seed, 0
        unit = torch.rand(_PERIOD, generator=torch.Generator("cpu").manual_seed(abs(seed)), device="cpu").float()
        self._noise = {device: ((2 * unit - 1) * (1 if seed > 0 else -1)).to(device) for device in graph.devices}

    def vary(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = op_of(node)
        if node.target is operator.getitem or (op is not None and op.is_view and "dtype" not in op.name):
            return EagerRun.compute(self, node, args, kwargs)
        if self._seed == 0 and is_fusible(node) and not op_inside(node):
            args, kwargs = tree_map(_widened, (args, kwargs))
        elif self._seed == 0:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._as_traced)
        elif op is not None and not op.is_view and not is_draw(node) and "binary_cross_entropy" not in op.name:
            least = _NOISE_IN_PRODUCTS if _PRODUCTS.search(op.packet) else _NOISE
            args = map_tensors(lambda tensor: self._nudged(tensor, least), args)
            if not op_inside(node) and (result := _with_other_ties(Call(op, args, kwargs))) is not None:
                return result
        result = EagerRun.compute(self, node, args, kwargs)
        return result.clamp(*self.ranges[node]) if node in self.ranges else result

    def _as_traced(self, node: Node) -> Any:
        value = self.env[node]
        return value.to(value_of(node).dtype) if is_float(value) else value

    def _nudged(self, tensor: Tensor, least: float) -> Tensor:
        if not is_float(tensor) or not tensor.numel():
            return tensor
        values, self._nudges = raw_bytes.unexpanded(tensor), self._nudges + 1
        noise = self._noise[tensor.device].roll(self._nudges * 2731).repeat(values.numel() // _PERIOD + 1)
        size = max(least, _STEPS_OF_NOISE * torch.finfo(tensor.dtype).eps)
        moved = (values * noise[: values.numel()].view(values.shape).mul_(size).add_(1)).to(tensor.dtype)
        # In the same layout, which attention may insist on. A mask's lowest number must not overflow.
        room = raw_bytes.allocate(values.shape, values.stride(), tensor.dtype, tensor.device)
        return room.copy_(torch.where(moved.isfinite(), moved, values)).expand(tensor.shape)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _with_other_ties(call: Call) -> Any:
    """For an op that may order equal keys, or writes to one place, as it likes. None for any other."""
    packet = call.op.packet
    if packet in ("aten.sort", "aten.topk") and not call.get("stable") and call["self"].dim():
        values, indices = call.replace(self=call["self"].flip(call["dim"])).run()
        return values, call["self"].shape[call["dim"]] - 1 - indices
    if call.op.name == "aten.scatter.src" and call["index"].dim() and call["index"].shape == call["src"].shape:
        return call.replace(index=call["index"].flip(call["dim"]), src=call["src"].flip(call["dim"])).run()
    if packet.endswith("index_put") and not call["accumulate"]:
        indices, values = call["indices"], call["values"]
        is_plain = all(each is not None and each.dtype == torch.int64 and each.dim() == 1 for each in indices)
        if is_plain and values.dim() == call["self"].dim() - len(indices) + 1:
            return call.replace(indices=[each.flip(0) for each in indices], values=values.flip(0)).run()
    return None
