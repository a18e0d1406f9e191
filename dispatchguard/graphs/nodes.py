"""Reads FX nodes as calls."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from dispatchguard._torch.fx import operator_behind
from dispatchguard.policy.ops.call import TracedCall
from dispatchguard.report.events import Location
from dispatchguard.report.location import is_users_file

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def graph_modules(root: GraphModule) -> Iterator[GraphModule]:
    """The root, and the branches and bodies of its control flow."""
    return (module for module in list(root.modules()) if isinstance(module, GraphModule))


def substituted(argument: Any, value_of: Any) -> Any:
    """Like `fx.map_arg`, but with plain lists, as the dispatcher delivers them."""
    if isinstance(argument, Node):
        return value_of(argument)
    if isinstance(argument, list | tuple):
        return [substituted(item, value_of) for item in argument]
    return argument


def arguments_of(node: Node, value_of: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kwargs = {name: substituted(value, value_of) for name, value in node.kwargs.items()}
    return tuple(substituted(node.args, value_of)), kwargs


def value_of(node: Node) -> Any:
    """The fake tensor or symbol that stands for the node's result."""
    if "val" in node.meta or node.op != "get_attr":
        return node.meta.get("val")
    value: Any = node.graph.owning_module
    for name in str(node.target).split("."):
        value = getattr(value, name)
    return value


def traced_call_of(node: Node) -> TracedCall | None:
    """None for a node that is no operator call: an input, arithmetic on sizes, control flow."""
    if node.op != "call_function" or (op := operator_behind(node.target)) is None:
        return None
    return TracedCall(op, *arguments_of(node, value_of), node.meta.get("val"))


def source_line(node: Node) -> Location:
    """The innermost line outside torch that made the node; failing that, the innermost of all."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    return ([frame for frame in frames if is_users_file(frame[0])] or frames or [("(unknown)", 0)])[-1]
