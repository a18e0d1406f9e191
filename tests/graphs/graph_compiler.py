"""Backends for torch.compile: one shows what a compiler is asked to generate, and one generates it wrongly."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.utils._pytree import tree_leaves, tree_map_only


class Compiler:
    """Lowers as Inductor does, and runs the graphs as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []
        self.backend = aot_autograd(
            fw_compiler=self._keep, decompositions=select_decomp_table(), keep_inference_input_mutations=True
        )

    def _keep(self, module, inputs):
        self.graphs.append(module)
        return make_boxed_func(module.forward)

    def __call__(self, function, **options):
        return torch.compile(function, backend=self.backend, **options)

    def kernels(self):
        """The name and tensors of each node that a compiler would generate code for."""
        for graph in self.graphs:
            for node in (node for module in graph.modules() for node in module.graph.nodes):
                is_op = getattr(node.target, "namespace", "") in ("aten", "prims")
                if is_op and not node.target.is_view and "sym_" not in node.target.name():
                    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
                    yield node.target.__name__.split(".")[0], [v for v in values if isinstance(v, torch.Tensor)]

    def names(self, has=lambda tensor: True):
        return {name for name, tensors in self.kernels() if any(not t.is_cpu and has(t) for t in tensors)}


def is_double(tensor):
    return tensor.dtype == torch.float64


def doubled(result):
    result.mul_(2)


class Generator:
    """Its code computes on the host, as unseen by the guard as a shader is. `damage` spoils each result of one op."""

    def __init__(self, op="", damage=None, on_compile=lambda: None):
        torch.compiler.reset()
        self.runs = 0
        self._op, self._damage, self._on_compile = op, damage, on_compile

    def __call__(self, function, dynamic=False):
        backend = aot_autograd(fw_compiler=self._compile, keep_inference_input_mutations=True)
        return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)

    def _compile(self, module, _):
        self._on_compile()
        interpreter = torch.fx.Interpreter(module)
        interpreter.call_function = self._kernel

        def run(*inputs):
            self.runs += 1
            return interpreter.run(*inputs)

        return make_boxed_func(run)

    def _kernel(self, target, args, kwargs):
        device = next((each.device for each in tree_leaves(args) if isinstance(each, torch.Tensor)), None)
        if getattr(target, "namespace", "") != "aten" or target.is_view or target._schema.is_mutable or not device:
            return target(*args, **kwargs)
        result = target(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
        if target.__name__.split(".")[0] == self._op:
            self._damage(result)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), result)
