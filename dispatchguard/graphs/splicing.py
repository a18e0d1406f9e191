"""Replaces a node with the trace of a function of its call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from dispatchguard._torch.fx import Decompositions, operator_behind, trace, tree_leaves
from dispatchguard.graphs.nodes import arguments_of, value_of
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.device.actions import ON_DEVICE

# What describes a node's own value and arguments. The rest says where it came from, and passes to its replacements.
_OWN_META = frozenset({"val", "tensor_meta", "eager_input_vals", "unbacked_bindings"})


class _Declined(Exception):
    pass


def inherit(new: Node, old: Node, value: Any) -> Node:
    new.meta = {key: item for key, item in old.meta.items() if key not in _OWN_META} | {"val": value}
    return new


def traced(
    node: Node, compute: Callable[[Call], Any], decompositions: Decompositions | None, functional: bool
) -> torch.fx.Graph | None:
    """The graph of `compute`, taking the node's inputs and giving a flat list. None if it returns NotImplemented."""
    op, inputs = operator_behind(node.target), node.all_input_nodes
    assert op is not None

    def function(*values: Any) -> list[Any]:
        result = compute(Call(op, *arguments_of(node, dict(zip(inputs, values, strict=True)).__getitem__)))
        if result is NotImplemented:
            raise _Declined
        return [_like(*pair) for pair in zip(tree_leaves(result), tree_leaves(value_of(node)), strict=True)]

    try:
        return trace(function, list(map(value_of, inputs)), decompositions, functional).graph
    except _Declined:
        return None


def _like(result: Any, model: Any) -> Any:
    """Later nodes were traced for the original's dtype and strides."""
    if not isinstance(result, torch.Tensor) or not isinstance(model, torch.Tensor) or result.dim() != model.dim():
        return result
    return in_dim_order(result if result.dtype == model.dtype else result.to(model.dtype), model.dim_order())


def in_dim_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def remedy_for(verdict: Verdict) -> Callable[[Call], Any]:
    return lambda call: ON_DEVICE[verdict.action](call, verdict.entry)


def splice(node: Node, graph: torch.fx.Graph) -> list[Node]:
    """Puts a graph from `traced` in the node's place, and returns the new nodes."""
    placeholders = [each for each in graph.nodes if each.op == "placeholder"]
    copies = dict(zip(placeholders, node.all_input_nodes, strict=True))
    added = []
    with node.graph.inserting_before(node):
        for each in graph.nodes:
            if each.op not in ("placeholder", "output"):
                copy = copies[each] = node.graph.node_copy(each, copies.__getitem__)
                added.append(inherit(copy, node, value_of(each)))
    replace(node, [result and copies[result] for result in tree_leaves(graph.output_node().args)])
    return added


def has_constants(graph: torch.fx.Graph) -> bool:
    return any(node.op == "get_attr" for node in graph.nodes)


def replace(node: Node, results: list[Any]) -> None:
    """`results` has a node for each of the node's results, or None for a gradient that was not asked for."""
    if isinstance(value_of(node), list | tuple):
        for user in list(node.users):
            source, position = user.args
            assert user.target is operator.getitem and source is node and isinstance(position, int)
            user.replace_all_uses_with(results[position])
            node.graph.erase_node(user)
    elif node.users:
        node.replace_all_uses_with(results[0])
    node.graph.erase_node(node)
