"""A torch.compile backend that shows what a compiler would have been asked to generate."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.utils._pytree import tree_leaves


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
