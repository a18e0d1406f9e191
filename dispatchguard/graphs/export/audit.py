"""`audit` and `OperatorSupport`: which nodes of an exported program a target can run."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.operator_support import OperatorSupportBase

from dispatchguard._torch.fx import higher_order_name
from dispatchguard._util import printable
from dispatchguard.errors import GuardError
from dispatchguard.graphs.export import programs
from dispatchguard.graphs.export.lowering import Inspector, Step
from dispatchguard.graphs.export.report import AuditReport, reason_of
from dispatchguard.graphs.export.targets import ExportTarget, Ids, Rules
from dispatchguard.graphs.nodes import source_line, traced_call_of, value_of
from dispatchguard.policy.ops.call import TracedCall

log = logging.getLogger("dispatchguard")

# Lowering inlines these regions. Each entry is the position of the body among the arguments; its inputs follow it.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def audit(
    program: ExportedProgram | torch.nn.Module,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    target: str | ExportTarget,
    dynamic_shapes: Any = None,
    rules: Rules = (),
    ignore: Ids = (),
) -> AuditReport:
    """Reports each node of an exported program that a target cannot run as it is.

    It needs no such device, and changes nothing.

    Args:
        program: a result of :func:`torch.export.export`, or a module, which is exported first.
        args: example positional inputs, for a module.
        kwargs: example keyword inputs, for a module.
        target: ``"executorch-vulkan"`` or ``"executorch-metal"``.
        dynamic_shapes: as for :func:`torch.export.export`, for a module.
        rules: further rule files, as for :func:`guard`.
        ignore: ids of rules to lift, as for :func:`guard`.

    Returns:
        A :class:`Report` with one event for each node and cause. It also has ``nodes``, ``unsupported_nodes``,
        ``supported_share`` and ``partitions``.

    Raises:
        GuardError: if the target is unknown, or a module comes without example inputs.

    Example::

        >>> report = dispatchguard.audit(torch.nn.ReLU(), (torch.ones(2, 3),), target="executorch-vulkan")
        >>> report.nodes, report.unsupported_nodes
        (1, 0)
    """
    auditor = _Auditor(target if isinstance(target, ExportTarget) else ExportTarget(target, rules, ignore))
    auditor.count_partitions(programs.exported(program, args, kwargs, dynamic_shapes).graph_module)
    return auditor.report


def _judged_call(node: Node) -> TracedCall | None:
    call = traced_call_of(node)
    if call is not None and call.op.tensor_arguments and any("val" not in n.meta for n in _call_inputs(node)):
        raise GuardError(f"Node {node.name} has inputs of unknown shape and dtype. Make the graph with torch.export.")
    return call


def _call_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if each.op != "get_attr"]


class _Stage(NamedTuple):
    """The target and the CPU take turns. A value is ready after so many turns of the target."""

    turns: int = 0
    on_target: bool = False

    def next_turn(self) -> int:
        """The first turn of the target in which the value can be read."""
        return self.turns if self.on_target else self.turns + 1


def _latest(stages: list[_Stage]) -> _Stage:
    return max(stages, key=lambda stage: (stage.turns, not stage.on_target), default=_Stage())


def _after(stages: list[_Stage], on_target: bool) -> _Stage:
    latest = _latest(stages)
    return _Stage(latest.next_turn() if on_target else latest.turns, on_target)


class _Auditor:
    """One pass over the graph. Torch's partitioner would give the count too, but in more than linear time."""

    def __init__(self, target: ExportTarget) -> None:
        self.report = AuditReport(target.name)
        self._inspector = Inspector(target)
        self._turns = 0

    def count_partitions(self, module: GraphModule) -> None:
        outer, self._turns = self._turns, 0
        self._walk(module, [])
        self.report.partitions += self._turns
        self._turns = outer

    def _walk(self, module: GraphModule, inputs: list[_Stage]) -> _Stage:
        stages = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
        for node in module.graph.nodes:
            if node not in stages:
                stages[node] = self._visit(node, stages)
        return stages[module.graph.output_node()]

    def _visit(self, node: Node, stages: dict[Node, _Stage]) -> _Stage:
        ready = [stages[each] for each in node.all_input_nodes]
        if (call := _judged_call(node)) is not None and (steps := self._inspector.steps(call)):
            self._count(node, call, steps)
            by_value = {id(value_of(each)): stages[each] for each in node.all_input_nodes}
            known = [by_value.get(id(tensor), _Stage()) for _, tensor in call.tensors]
            for step in steps:
                known.append(_after([known[source] for source in step.sources], step.judgement is None))
                self._turns = max(self._turns, known[-1].turns)
            return known[-1]
        if (name := higher_order_name(node.target)) in _REGIONS:
            body, *operands = node.args[_REGIONS[name] :]
            assert isinstance(body, Node)
            return self._walk(value_of(body), [stages[o] if isinstance(o, Node) else _Stage() for o in operands])
        if name is not None:  # control flow runs on the CPU, and each branch is partitioned apart
            for branch in _bodies(node):
                self.count_partitions(branch)
            return _after(ready, on_target=False)
        return _latest(ready)

    def _count(self, node: Node, call: TracedCall, steps: list[Step]) -> None:
        causes: dict[object, list[Step]] = {}
        for step in steps:
            if step.judgement is not None:
                causes.setdefault((step.call.op, step.judgement.verdict.entry.id), []).append(step)
        self.report.nodes += 1
        self.report.unsupported_nodes += bool(causes)
        for alike in causes.values():
            self.report.add(node, call.op.name, alike[0], len(alike))


def _bodies(node: Node) -> list[GraphModule]:
    values = (value_of(each) for each in node.all_input_nodes if each.op == "get_attr")
    return [value for value in values if isinstance(value, GraphModule)]


class OperatorSupport(OperatorSupportBase):
    """Tells torch's ``CapabilityBasedPartitioner`` which nodes a target can run.

    It takes graphs from :mod:`torch.export`, in any dialect down to ExecuTorch's Edge, and logs at ``INFO`` why each
    other node is skipped.

    Args:
        target: ``"executorch-vulkan"`` or ``"executorch-metal"``.
        rules: further rule files, as for :func:`guard`.
        ignore: ids of rules to lift, as for :func:`guard`.

    Attributes:
        skipped (dict): the reason for each node that was turned down.

    Example::

        >>> from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
        >>> module = torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),)).graph_module
        >>> support = dispatchguard.OperatorSupport("executorch-vulkan")
        >>> partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
        >>> len(partitioner.propose_partitions()), support.skipped
        (1, {})
    """

    def __init__(self, target: str, rules: Rules = (), ignore: Ids = ()) -> None:
        super().__init__()
        self._inspector = Inspector(ExportTarget(target, rules, ignore))
        self.skipped: dict[Node, str] = {}  # the reason for each

    def is_node_supported(self, submodules: Mapping[str, torch.nn.Module], node: Node) -> bool:
        """Returns whether the target can run the node. If a rule says no, the reason is added to ``skipped``.

        Args:
            submodules: unused; the partitioner passes it.
            node: a node of an exported graph.

        Raises:
            GuardError: if the shapes and dtypes of the node's inputs are not known.
        """
        if node.op != "call_function":
            return False
        if node.target is operator.getitem and isinstance(source := node.args[0], Node):
            return self.is_node_supported(submodules, source)
        if (reason := self._objection(node)) is None:
            return True
        if node not in self.skipped:
            self.skipped[node] = reason
            file, line = source_line(node)
            message = f"{self._inspector.target.name} skips {node.name} at {file}:{line}: {reason}"
            log.info("dispatchguard: %s", printable(message))
        return False

    def _objection(self, node: Node) -> str | None:
        if higher_order_name(node.target):
            return "It holds graphs of its own, which are partitioned apart."
        call = _judged_call(node)
        for step in self._inspector.steps(call) if call else ():
            if step.judgement is not None:
                return f"{step.call} [{step.judgement.verdict.entry.id}] {reason_of(step)}"
        return None
