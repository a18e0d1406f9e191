"""Keeps a node out of generated kernels: it becomes an op that no compiler can see into, which runs it eagerly.

The eager guard then meets it like any other call, so fallbacks, `strict`, errors and the report need nothing more.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from dispatchguard._torch.fx import SYMBOLS, GuardOnDataDependentSymNode, tree_leaves, tree_map
from dispatchguard._torch.operators import EXPLICIT, Operator
from dispatchguard._torch.tensors import storage_id
from dispatchguard.graphs.nodes import arguments_of, source_line, value_of
from dispatchguard.graphs.splicing import in_dim_order, inherit, replace
from dispatchguard.intercept.active import active_engine
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.op_cache import OpCaches
from dispatchguard.policy.ops.call import Call, TracedCall, tensors_in
from dispatchguard.policy.policy import Policy
from dispatchguard.report.events import Location


@dataclass(frozen=True)
class _Slot:
    """An argument that comes at run time, from one of the opaque op's lists."""

    source: str
    position: int


class _CallSite(NamedTuple):
    op: Operator
    arguments: Any  # args and kwargs
    layouts: tuple[tuple[int, tuple[int, ...] | None], ...]  # each tensor among the results: its place and dim order
    where: Location
    needs_compiled_rules: bool


# Generated code names a site by a digest of its content, so code from Inductor's cache finds the right one.
_sites: dict[str, _CallSite] = {}


@cache
def frame_at(where: Location) -> Callable[[Callable[[], Any]], Any]:
    """Calls a function from a frame that stands on that line, for reports and tracebacks to find."""
    file, line = where
    return eval(compile("\n" * (line - 1) + "lambda call: call()", file, "eval")) if line else operator.call


def _call_at(site: _CallSite, **lists: list[Any]) -> Call:
    filled = tree_map(lambda item: lists[item.source][item.position] if type(item) is _Slot else item, site.arguments)
    return Call(site.op, *filled)


def _results(site: _CallSite, call: Call, outcome: Any) -> list[Tensor]:
    """As the compiler expects them: laid out as traced, aligned, and sharing memory with nothing."""
    leaves, results = tree_leaves(outcome), []
    taken = {storage_id(tensor) for _, tensor in call.tensors}
    for place, order in site.layouts:
        result = leaves[place] if order is None else in_dim_order(leaves[place], order)
        if storage_id(result) in taken or (order is not None and result.storage_offset() != 0):
            result = result.clone()
        taken.add(storage_id(result))
        results.append(result)
    return results


@lru_cache(maxsize=8)
def _with_compiled_rules(engine: Engine) -> Engine:
    target = engine.policy.target._replace(compiled=True)
    policy = Policy(target, engine.policy.packs, engine.policy.ignore)
    options = engine.options._replace(float64=engine.options.float64.replace("float32", "exact"))  # as it was traced
    return Engine(OpCaches(policy), engine.recorder, engine.track, options, engine.checker)


def _run(key: str, device: torch.device, read: list[Tensor], numbers: list[Any], written: Any = ()) -> list[Tensor]:
    site, engine = _sites[key], active_engine()
    call = _call_at(site, read=read, numbers=numbers, written=written)
    if engine is None or not (site.needs_compiled_rules or engine.options.float64 == "float32"):
        return frame_at(site.where)(lambda: _results(site, call, call.run()))
    scope.enter(compiled_engine := _with_compiled_rules(engine))
    try:
        return frame_at(site.where)(lambda: _results(site, call, call.run()))
    finally:
        scope.leave(compiled_engine)


def _fake(key: str, device: torch.device, read: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    call = _call_at(_sites[key], read=read, numbers=numbers)
    return _results(_sites[key], call, call.op.overload(*call.args, **call.kwargs))


def _run_in_place(*arguments: Any) -> None:
    _run(*arguments)


# `device` tells the mode that a call with no tensors is its business too.
_INPUTS = "str site, Device device, Tensor[] read, Scalar[] numbers"
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)
_library = torch.library.Library("dispatchguard", "FRAGMENT")


def _define(name: str, signature: str, run: Any, fake: Any, *tags: torch.Tag) -> Any:
    _library.define(f"{name}{signature}", tags=(*_TAGS, *tags))
    _library.impl(name, run, EXPLICIT)
    torch.library.register_fake(f"dispatchguard::{name}", fake, lib=_library)
    return getattr(torch.ops.dispatchguard, name).default


_EAGER = _define("eager", f"({_INPUTS}) -> Tensor[]", _run, _fake)
_RANDOM = _define("eager_random", f"({_INPUTS}) -> Tensor[]", _run, _fake, torch.Tag.nondeterministic_seeded)
_IN_PLACE = _define("eager_", f"({_INPUTS}, Tensor(a!)[] written) -> ()", _run_in_place, lambda *arguments: None)


def op_inside(node: Node) -> Operator | None:
    """The op that an opaque node runs, or None for any other node."""
    return _sites[str(node.args[0])].op if node.target in (_EAGER, _RANDOM, _IN_PLACE) else None


def can_run_eagerly(node: Node, call: TracedCall) -> bool:
    """False if the node gives numbers or sizes that depend on data. Compilers leave those to the dispatcher anyway."""
    results = tree_leaves(call.result)
    return (
        not node.meta.get("unbacked_bindings")
        and all(result is None or isinstance(result, Tensor) for result in results)
        and (bool(call.op.written) or any(isinstance(result, Tensor) for result in results))
        and all(isinstance(value_of(each), (Tensor, *SYMBOLS, int, float)) for each in node.all_input_nodes)
        and all(tensor.layout is torch.strided for tensor in tensors_in([call.operands, call.result]))
    )


def dim_order(tensor: Tensor) -> tuple[int, ...] | None:
    with suppress(GuardOnDataDependentSymNode):
        order = tensor.dim_order()
        return order if tensor.permute(order).is_contiguous() else None
    return None


def replace_with_eager_op(node: Node, call: TracedCall, needs_compiled_rules: bool) -> None:
    lists: dict[str, list[Node]] = {"read": [], "numbers": [], "written": []}
    changed = {id(tensor) for argument, tensor in call.tensors if argument.written}

    constants = []

    def slot(each: Node) -> Any:
        if call.op.packet == "aten.lift_fresh_copy":  # a compiler would build a small constant in a kernel
            constants.append(operator.attrgetter(str(each.target))(node.graph.owning_module))
            return constants[-1]
        value = value_of(each)
        source = "written" if id(value) in changed else "read" if isinstance(value, Tensor) else "numbers"
        lists[source].append(each)
        return _Slot(source, len(lists[source]) - 1)

    leaves = [] if changed else tree_leaves(call.result)
    layouts = tuple((place, dim_order(leaf)) for place, leaf in enumerate(leaves) if leaf is not None)
    site = _CallSite(call.op, arguments_of(node, slot), layouts, source_line(node), needs_compiled_rules)
    # With the node's name in it, two draws of random numbers are never taken for one.
    content = repr((node.name, site._replace(arguments=list(map(id, constants))) if constants else site))
    key = f"{call.op.name} {hashlib.sha256(content.encode()).hexdigest()[:16]}"
    _sites[key] = site

    devices = [tensor.device for tensor in tensors_in([call.result, call.operands])]
    inputs = key, next((device for device in devices if device.type != "cpu"), devices[0]), lists["read"]
    graph = node.graph
    with graph.inserting_before(node):
        if changed:
            opaque = inherit(graph.call_function(_IN_PLACE, (*inputs, lists["numbers"], lists["written"])), node, None)
            results: list[Any] = list(lists["written"])
        else:
            target = _RANDOM if "nondeterministic_seeded" in call.op.tags else _EAGER
            values = [leaves[place] for place, _ in layouts]
            opaque = inherit(graph.call_function(target, (*inputs, lists["numbers"])), node, values)
            results = [None] * len(leaves)
            for position, (place, _) in enumerate(layouts):
                results[place] = inherit(graph.call_function(operator.getitem, (opaque, position)), node, leaves[place])
    # Inductor holds the inputs to these strides, and so has no cause to copy them in a kernel of its own.
    opaque.meta["eager_input_vals"] = arguments_of(opaque, value_of)
    replace(node, results)
