"""A graph as it was before a compiler had it, and its run op by op."""

from __future__ import annotations

import operator
import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from dispatchguard._torch.dispatch import AUTOCAST, ExcludeKeys
from dispatchguard._torch.fx import SYMBOLS, higher_order_name, operator_behind, tree_leaves
from dispatchguard._torch.operators import Operator
from dispatchguard.graphs.compile.eager_op import dim_order, op_inside
from dispatchguard.graphs.nodes import graph_modules, value_of
from dispatchguard.graphs.splicing import in_dim_order
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import Policy
from dispatchguard.verification.keys import digest

aten = torch.ops.aten

_SEEDED_DRAWS = re.compile(r"prims\.inductor_rand")
_READS_LAYOUT = re.compile(r"as_strided|view_as_complex|aten\.view\.dtype")
_CONTROL_FLOW = (None, "cond", "while_loop")
_RESIZES = ("aten.set_", "aten.resize_", "aten.resize_as_")
_ADDRESS = re.compile(r" at 0x\w+")


def op_of(node: Node) -> Operator | None:
    """For an opaque op, the one that it runs."""
    return (op_inside(node) or operator_behind(node.target)) if node.op == "call_function" else None


def name_of(node: Node) -> str:
    return op.name if (op := op_of(node)) else ""


def written_by(node: Node) -> list[Node]:
    if node.op != "call_function" or (op := operator_behind(node.target)) is None or not op.written:
        return []
    call = Call(op, node.args, node.kwargs)
    return [each for each in tree_leaves([call[argument.name] for argument in op.written]) if isinstance(each, Node)]


def base_of(node: Node) -> Node:
    """The node whose memory this one's result is."""
    op = operator_behind(node.target)
    is_alias = node.target is operator.getitem or (op is not None and (op.is_view or op.written))
    return base_of(first) if is_alias and isinstance(first := node.args[0], Node) else node


def _copy_of(module: GraphModule) -> GraphModule:
    """A copy that shares constants with the original, but no graph, since compilers rewrite those in place."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, _copy_of(child))
    return copy


class EagerGraph:
    """What a compiled graph is compared with, and what runs in its place if it is wrong."""

    def __init__(self, module: GraphModule, backend: str) -> None:
        self.module = _copy_of(module)
        self.nodes: list[Node] = list(self.module.graph.nodes)
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self.outputs = tree_leaves(self.nodes[-1].args)
        self.all_nodes = [node for each in graph_modules(self.module) for node in each.graph.nodes]
        self.written = [each for node in self.nodes for each in written_by(node)]
        self._tensors = [t for node in self.nodes for t in tree_leaves(node.meta.get("val")) if isinstance(t, Tensor)]
        self.devices = list(dict.fromkeys(tensor.device for tensor in self._tensors))
        operands = [(t.dtype, t.shape, t.device.type) for t in map(value_of, self.inputs) if isinstance(t, Tensor)]
        code = _ADDRESS.sub(
            "", repr([(node.name, str(node.target), node.args, node.kwargs) for node in self.all_nodes])
        )
        self.key = digest((backend, operands, code))

    @cached_property
    def draws(self) -> bool:
        return any(map(is_draw, self.all_nodes))

    @cached_property
    def repeats_draws(self) -> bool:
        """Whether it makes the forward graph's random numbers again from their seeds, as checkpointing has it do."""
        names = [name_of(node) for node in self.all_nodes]
        return any(map(_SEEDED_DRAWS.match, names)) and not any("inductor_seed" in name for name in names)

    def size_inputs(self) -> tuple[list[int], list[int]]:
        """The positions of the numbers that are its symbolic sizes, and of tensors that have further ones."""
        values = list(map(value_of, self.inputs))
        numbers = [at for at, value in enumerate(values) if isinstance(value, torch.SymInt)]
        known, tensors = {str(values[at]) for at in numbers}, []
        for at, value in enumerate(values):
            sizes = {str(size) for size in getattr(value, "shape", ()) if isinstance(size, SYMBOLS)}
            tensors += [at] * (not sizes <= known)
            known |= sizes
        return numbers, tensors

    def obstacle(self, policy: Policy) -> str:
        """Why it cannot be run a second time, or ""."""
        for node in self.all_nodes:
            if (name := higher_order_name(node.target)) not in _CONTROL_FLOW:
                return f"it calls {name}, which may not run twice"
            op = op_of(node)
            if op and ((op.namespace != "prims" and not policy.is_pure(op)) or op.packet in _RESIZES):
                return f"it calls {op.packet}, which may not run twice"
        if any(tensor.layout is not torch.strided for tensor in self._tensors):
            return "it has sparse tensors"
        if not all(isinstance(value_of(node), (Tensor, *SYMBOLS, int, float, type(None))) for node in self.inputs):
            return "it takes an object with a state of its own"
        changed: set[Node] = set()
        for node in self.nodes[:-1]:  # AOTAutograd puts writes last, and only inputs are written
            if any(each.op != "placeholder" for each in written_by(node)) or changed & {*node.all_input_nodes}:
                return "it is not functional"
            changed.update(written_by(node))
        return ""

    def run(self, inputs: list[Any]) -> Any:
        """Clears the list, so that each input is freed after its last use."""
        return EagerRun(self).results(inputs)


def is_draw(node: Node) -> bool:
    if (op := op_of(node)) is None or "backward" in op.packet:  # that of attention is given its forward op's seed
        return False
    if "nondeterministic_seeded" not in op.tags and "generator" not in op.arguments:
        return bool(_SEEDED_DRAWS.match(op.name))
    call = Call(op, node.args, node.kwargs)
    switches = () if op_inside(node) else (call.get(name) for name in ("dropout_p", "dropout", "train"))
    return all(switch is None or switch for switch in switches)


class EagerRun(Interpreter):
    """Takes inputs in any layout, since a compiled forward graph saves tensors in layouts of its own choice."""

    def __init__(self, graph: EagerGraph) -> None:
        super().__init__(graph.module)
        self.extra_traceback = False

    def results(self, inputs: list[Any]) -> Any:
        with torch.no_grad(), ExcludeKeys(AUTOCAST):
            return self.boxed_run(inputs)

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        return self.compute(node, *self.fetch_args_kwargs_from_env(node))

    def compute(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        name = "" if op_inside(node) else name_of(node)
        if name in ("aten.view.default", "aten._unsafe_view.default"):
            return aten.reshape.default(*args, **kwargs)
        if _READS_LAYOUT.search(name) and (order := dim_order(value_of(node.all_input_nodes[0]))) is not None:
            args = in_dim_order(args[0], order), *args[1:]
        elif name in ("prims.inductor_random.default", "prims.inductor_randint.default"):
            # Their own kernels ignore the seed, and a backward graph may need the same numbers again.
            is_whole = "randint" in name
            seed, draw = (args[3], torch.randint) if is_whole else (args[1], getattr(torch, args[2]))
            stream = torch.Generator(seed.device).manual_seed(int(seed))
            dtype = torch.int64 if is_whole else torch.float32
            return draw(*args[: 3 if is_whole else 1], generator=stream, dtype=dtype, device=seed.device)
        return target(*args, **kwargs)
