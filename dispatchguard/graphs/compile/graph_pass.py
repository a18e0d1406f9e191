"""The pass that guards one torch.compile graph, forward and backward together."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import wrapt
from torch.fx import GraphModule, Node

from dispatchguard._torch.fx import (
    Decompositions,
    GuardOnDataDependentSymNode,
    backend_identity,
    default_partitioner,
    no_aot_cache,
    operator_behind,
)
from dispatchguard._torch.patching import Args, Kwargs
from dispatchguard.graphs.compile.checked_graph import CheckedGraph, Pair
from dispatchguard.graphs.compile.eager_op import can_run_eagerly, replace_with_eager_op
from dispatchguard.graphs.compile.runtime import Applied, Runner, repeats_its_calls
from dispatchguard.graphs.nodes import graph_modules, source_line, traced_call_of
from dispatchguard.graphs.splicing import has_constants, remedy_for, splice, traced
from dispatchguard.graphs.symbolic import UNDECIDED
from dispatchguard.policy.decide import Verdict, decide, gap_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.rules.schema import Rule
from dispatchguard.remedies.device.actions import ON_DEVICE

log = logging.getLogger("dispatchguard")


@lru_cache(maxsize=32)
def _for_graphs(policy: Policy) -> Policy:
    # No dispatch table: a compiler generates kernels for composites too, and for ops that the device lacks.
    return Policy(policy.target._replace(dispatch_key=None, compiled=True), policy.packs, policy.ignore)


class Compilation:
    """Applies the rules to one graph as a backend compiles it, since generated kernels bypass the dispatcher."""

    def __init__(self, policy: Policy | None, kept: list[Policy]) -> None:
        """`kept` are the policies of guards that have gone, but whose float64 tensors and the like have not."""
        self._policy = policy and _for_graphs(policy)
        self._kept = list(map(_for_graphs, kept))
        self._decompositions: Decompositions = {}
        self._applied: list[Applied] = []

    def lower(self, lower: Callable[..., Any], args: Args, options: Kwargs) -> Any:
        """Calls AOTAutograd with the pass put ahead of each of the backend's own steps."""
        forward, decompositions = options["fw_compiler"], options.get("decompositions") or {}
        self._decompositions = {op: self._unless_hazardous(op, function) for op, function in decompositions.items()}
        self._pair = Pair(*backend_identity(forward))
        guarded = {
            "decompositions": self._decompositions,
            "partition_fn": partial(self._partition, options.get("partition_fn") or default_partitioner()),
            "fw_compiler": partial(self._compile, forward, "forward"),
            "bw_compiler": partial(self._compile, options.get("bw_compiler") or forward, "backward"),
            "inference_compiler": partial(self._compile, options.get("inference_compiler") or forward, "inference"),
        }
        # That cache is keyed on the graph before this pass. Inductor's own is keyed on the graph after it.
        with no_aot_cache():
            return lower(*args, **options | guarded)

    def _judge(self, call: Call) -> Verdict | None:
        """On symbolic sizes, each comparison with a rule's bound becomes a check that Dynamo makes before reuse."""
        try:
            if self._policy and (verdict := decide(self._policy, self._policy.rules_for(call.op), call)):
                return verdict
            verdicts = (
                decide(policy, policy.rules_for(call.op), call) for policy in self._kept if gap_of(policy, call)
            )
            return next(filter(None, verdicts), None)
        except GuardOnDataDependentSymNode:
            return UNDECIDED

    def _unless_hazardous(self, overload: Any, decompose: Callable[..., Any]) -> Callable[..., Any]:
        """Rules name the op as the user called it, so it must reach the pass whole."""

        def decomposition(*args: Any, **kwargs: Any) -> Any:
            op = operator_behind(overload)
            is_hazardous = op is not None and not op.written and self._judge(Call(op, args, kwargs))
            return NotImplemented if is_hazardous else decompose(*args, **kwargs)

        return decomposition

    def _partition(self, partition: Callable[..., Any], joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        self._guard_graph(joint, writes=False)
        return partition(joint, *args, **kwargs)

    def _compile(self, compiler: Callable[..., Any], kind: str, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if kind == "inference":
            self._guard_graph(module, writes=False)
        self._guard_graph(module, writes=True)  # only now, since the partitioner knows a write by its op
        applied = [each for each in self._applied if each.in_backward == (kind == "backward")]
        graph = CheckedGraph(module, self._pair, kind == "backward")
        runner = Runner(applied, repeats_its_calls(module), graph)
        return wrapt.FunctionWrapper(graph.compile(partial(compiler, module, *args, **kwargs)), runner.run)

    def _guard_graph(self, root: GraphModule, writes: bool) -> None:
        for module in graph_modules(root):
            changes = [self._guard_node(node, writes, frozenset()) for node in list(module.graph.nodes)]
            if any(changes):
                module.recompile()

    def _guard_node(self, node: Node, writes: bool, applying: frozenset[str]) -> bool:
        call = traced_call_of(node)
        if call is None or call.op.namespace == "dispatchguard" or bool(call.op.written) != writes:
            return False
        if (verdict := self._judge(call)) is None:
            return False
        entry = verdict.entry
        if not writes and entry.id not in applying and (graph := self._traced_remedy(node, verdict)):
            in_backward = node.meta.get("partitioner_tag") == "is_backward"
            self._applied.append(Applied(call.op.name, verdict, source_line(node), in_backward))
            for added in splice(node, graph):
                self._guard_node(added, writes, applying | {entry.id})
        elif can_run_eagerly(node, call):
            replace_with_eager_op(
                node, call, verdict is UNDECIDED or (isinstance(entry, Rule) and entry.scope == "compiled")
            )
        else:
            return False
        return True

    def _traced_remedy(self, node: Node, verdict: Verdict) -> Any:
        """None where the remedy is better run than traced."""
        # A compiler drops the copies that `contiguous` makes, and cannot hold a dtype that the device lacks at all.
        if verdict.action not in ON_DEVICE or verdict.action == "contiguous" or not isinstance(verdict.entry, Rule):
            return None
        try:
            graph = traced(node, remedy_for(verdict), self._decompositions, functional=True)
        except Exception:
            log.debug("dispatchguard: the remedy of %s cannot be traced", verdict.entry.id, exc_info=True)
            return None
        return None if graph is None or has_constants(graph) else graph
