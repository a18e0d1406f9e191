"""Fake tensors, symbolic sizes, decompositions and tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode as GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

from dispatchguard._torch import private
from dispatchguard._torch.dispatch import INDUCTOR_MODULES, HigherOrderOperator, modes_lifted
from dispatchguard._torch.operators import Operator, OpOverload, operator_of

Decompositions = Mapping[Any, Callable[..., Any]]
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def operator_behind(target: Any) -> Operator | None:
    """Also for the ops of ExecuTorch's Edge dialect, each of which wraps an ordinary one."""
    overload = target if isinstance(target, OpOverload) else getattr(target, "_op", None)
    return operator_of(overload) if isinstance(overload, OpOverload) else None


def higher_order_name(target: Any) -> str | None:
    return target.name() if isinstance(target, HigherOrderOperator) else None


def is_composite(op: Operator) -> bool:
    """Tracing also opens ops that are composites in Python alone, such as `native_batch_norm`."""
    return op.overload._can_decompose()


@cache
def core_decompositions() -> Decompositions:
    """What brings an op that has a kernel of its own down to Core ATen, as ExecuTorch does it."""
    from torch import _decomp

    extra = _decomp.get_decompositions([torch.ops.aten.linalg_vector_norm.default])
    return {**private("_decomp._core_aten_decompositions_post_autograd")(), **extra}


def _fake_mode_of(values: Any) -> Any:
    return detect_fake_mode(tree_leaves(values))


def shape_environment(values: Any) -> Any:
    """What holds the ranges of these values' symbols, or None if they have none."""
    for value in tree_leaves(values):
        if isinstance(value, SYMBOLS):
            return value.node.shape_env
        if getattr(value, "_has_symbolic_sizes_strides", False):
            return value.fake_mode.shape_env
    return None


@contextmanager
def fake_mode_for(values: Any) -> Iterator[None]:
    """A context in which ops on these fake values only propagate metadata."""
    with modes_lifted():
        mode = _fake_mode_of(values) or private("_subclasses.FakeTensorMode")()
        quiet = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
        with mode, quiet, enable_python_dispatcher(), torch.no_grad(), private("_C._DisableAutocast")():
            yield


@contextmanager
def override_size_guards(environment: Any, answer: Callable[[Any, bool], bool]) -> Iterator[None]:
    """Has `answer(condition, value in the example)` settle what the symbols' ranges do not, and adds no guard."""

    def evaluate(
        expression: Any,
        hint: Any = None,
        fx_node: Any = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        **_: Any,
    ) -> Any:
        if (known := environment._maybe_evaluate_static(expression)) is not None:
            return known
        if fallback_value is not None:  # the asker is content with either answer
            return fallback_value
        if getattr(expression, "is_Relational", False) or getattr(expression, "is_Boolean", False):
            return answer(expression, bool(hint))
        if hint is None:
            raise GuardOnDataDependentSymNode(expression, f"{expression} is not known")
        answer(_equality(expression, hint), True)
        return hint

    environment.evaluate_expr = evaluate
    # Meta kernels restate what they require of sizes, which would narrow the ranges.
    environment.guard_or_defer_runtime_assert = lambda *args, **kwargs: True
    try:
        yield
    finally:
        del environment.evaluate_expr, environment.guard_or_defer_runtime_assert


def _equality(expression: Any, value: Any) -> Any:
    import sympy  # type: ignore[import-untyped]

    return sympy.Eq(expression, value)


def trace(
    function: Callable[..., Any], values: Sequence[Any], decompositions: Decompositions | None, functional: bool
) -> torch.fx.GraphModule:
    """The graph of `function(*values)`: a functional one, or one that keeps composites and mutation as written."""
    if functional:
        function = torch.func.functionalize(function)
    with fake_mode_for(values):
        module = make_fx(function, decomposition_table=decompositions, pre_dispatch=not functional)(*values)
    module.graph.eliminate_dead_code()
    return module


def default_partitioner() -> Callable[..., Any]:
    return private("_functorch.partitioners.default_partition")


def no_aot_cache() -> AbstractContextManager[Any]:
    config = private("_functorch.config")
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def with_graph(program: Any, module: torch.fx.GraphModule, signature: Any) -> Any:
    """A program like this one, sharing its weights."""
    return program._update(module, signature)


def following_replacements(module: torch.fx.GraphModule, signature: Any) -> AbstractContextManager[Any]:
    """Keeps a signature's output names in step with the graph."""
    return module._set_replace_hook(signature.get_replace_hook())


def steers_dynamo(error: Exception) -> bool:
    """Whether a backend raised it to have the frame traced again, or skipped."""
    return isinstance(error, (private("_dynamo.exc.RestartAnalysis"), private("_dynamo.exc.SkipFrame")))


def donated_inputs() -> list[int]:
    """While a backward graph is being compiled: the positions of the saved tensors that its code may overwrite."""
    context = private("_guards.TracingContext").try_get()
    return list(getattr(getattr(context, "fw_metadata", None), "bw_donated_idxs", None) or ())


def backend_identity(compiler: Any) -> tuple[str, bool]:
    """What tells one compiler and its options from another, in any process; and whether it records CUDA graphs."""
    compiler = getattr(compiler, "compiler_fn", compiler)
    while isinstance(compiler, partial):
        compiler = compiler.func
    named = compiler if hasattr(compiler, "__qualname__") else type(compiler)
    name = f"{named.__module__}.{named.__qualname__}"
    if not name.startswith(INDUCTOR_MODULES):
        return name, "cudagraphs" in name
    config = private("_inductor.config")
    options = {key: each for key, each in config.save_config_portable().items() if isinstance(each, int | float | str)}
    return f"{name} {sorted(options.items())}", bool(config.triton.cudagraphs)


def is_boxed(compiled: Any) -> bool:
    """Whether it takes its inputs as one list, which it may clear."""
    return getattr(compiled, "_boxed_call", False)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    marked: Any = partial(function)
    marked._boxed_call = True
    return marked
