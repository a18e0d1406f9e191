"""`rewrite`: traces the on-device remedies into a copy of an exported program."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from dispatchguard._torch.fx import following_replacements, with_graph
from dispatchguard.graphs.export import programs
from dispatchguard.graphs.export.lowering import Inspector
from dispatchguard.graphs.export.targets import ExportTarget, Ids, Rules
from dispatchguard.graphs.nodes import graph_modules, traced_call_of
from dispatchguard.graphs.splicing import has_constants, remedy_for, splice, traced
from dispatchguard.graphs.symbolic import Judgement, assuming
from dispatchguard.policy.ops.call import Call, TracedCall
from dispatchguard.remedies.device.actions import ON_DEVICE

log = logging.getLogger("dispatchguard")


def rewrite(
    program: ExportedProgram | torch.nn.Module,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    target: str,
    dynamic_shapes: Any = None,
    rules: Rules = (),
    ignore: Ids = (),
) -> ExportedProgram:
    """Replaces nodes that a target cannot run with equivalent ones that it can, where a rule says how.

    It takes the arguments of :func:`audit`, which tells what is left.

    Returns:
        A new ``ExportedProgram``, which shares the weights of the old one. The old one is unchanged.

    Example::

        >>> class Pick(torch.nn.Module):
        ...     def forward(self, logits):
        ...         return logits.argmax(-1)
        >>> program = torch.export.export(Pick(), (torch.ones(2, 5000, dtype=torch.bfloat16),))
        >>> dispatchguard.audit(program, target="executorch-metal").unsupported_nodes
        1
        >>> program = dispatchguard.rewrite(program, target="executorch-metal")
        >>> dispatchguard.audit(program, target="executorch-metal").unsupported_nodes
        0
    """
    inspector = Inspector(ExportTarget(target, rules, ignore))
    original = programs.exported(program, args, kwargs, dynamic_shapes)
    root, signature = _copy_of(original.graph_module), copy.deepcopy(original.graph_signature)
    rewriter = _Rewriter(inspector, functional=original.dialect != "TRAINING")
    with following_replacements(root, signature):
        for module in graph_modules(root):
            for node in list(module.graph.nodes):
                rewriter.repair(node, frozenset())
            module.recompile()
    return with_graph(original, root, signature)


def _copy_of(module: GraphModule) -> GraphModule:
    """With the same node names, which the signature refers to and a deep copy may change."""
    graph = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name
    duplicate = GraphModule(module, graph)
    duplicate.meta = dict(module.meta)
    for name, child in list(duplicate.named_children()):
        if isinstance(child, GraphModule):
            setattr(duplicate, name, _copy_of(child))
    return duplicate


def _has_remedy(judgement: Judgement | None) -> bool:
    return judgement is not None and judgement.verdict.action in ON_DEVICE


class _Rewriter:
    def __init__(self, inspector: Inspector, functional: bool) -> None:
        self._inspector = inspector
        self._functional = functional

    def repair(self, node: Node, applying: frozenset[str]) -> None:
        """`applying` are the rules whose remedies made this node."""
        target, call = self._inspector.target, traced_call_of(node)
        if call is None or not any(_has_remedy(step.judgement) for step in self._inspector.steps(call)):
            return
        if (judgement := target.judge(call, applying)) is None:
            if target.decomposes(call.op) and not call.op.written:
                self._replace(node, call, target.inside, applying)
        elif _has_remedy(judgement):
            self._replace(node, call, remedy_for(judgement.verdict), applying | {judgement.verdict.entry.id})

    def _replace(self, node: Node, call: TracedCall, compute: Callable[[Call], Any], applying: frozenset[str]) -> None:
        with assuming((call.args, call.kwargs, call.result), {}) as assumed:
            graph = traced(node, compute, None, self._functional)
        # A trace that had to assume something of a symbolic size would be right for some inputs only.
        if graph is None or assumed or has_constants(graph):
            log.info("dispatchguard: no remedy serves %s for every input; node %s is left as it is", call, node.name)
            return
        for added in splice(node, graph):
            self.repair(added, applying)
