"""The workers' part of test_modules.py: torch's own catalogues of modules and optimizers, run on any device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map

Trial = Callable[[str], dict[str, Any]]  # from a device to named results

_CALLS = 3
_TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-9}
# module_db has only the lazy convolutions. Each with its arguments and the rank of its input.
_LAZY = {
    "LazyLinear": ((3,), 2),
    **{f"Lazy{kind}Norm{count}d": ((), count + 2) for kind in ("Batch", "Instance") for count in (1, 2, 3)},
}


def _run_module(build: Callable[[], nn.Module], inputs: Any, device: str) -> dict[str, Any]:
    moved: dict[int, Any] = {}

    def move(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=leaf.data.detach()).to(device)
        if isinstance(leaf, Tensor) and id(leaf) not in moved:  # attention asks whether its inputs are one tensor
            moved[id(leaf)] = leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        return moved.get(id(leaf), leaf)

    def call() -> list[Tensor]:
        moved.clear()
        args, kwargs = tree_map(move, inputs, is_leaf=lambda leaf: isinstance(leaf, PackedSequence))
        return [leaf for leaf in tree_leaves(module(*args, **kwargs)) if isinstance(leaf, Tensor)]

    module, results = build().to(device), {}
    if isinstance(
        module, nn.modules.lazy.LazyModuleMixin
    ):  # each device draws its own first weights, so they are replaced
        call()
        for parameter in module.parameters():
            parameter.detach().copy_(_ramp(parameter))
    for at in range(1, _CALLS + 1):
        before = torch.get_rng_state()
        with torch.set_grad_enabled(at < _CALLS):  # without gradients, some modules take a fused path
            outputs = call()
        results["draws"] = results.get("draws") or not before.equal(torch.get_rng_state())
        leaves = [leaf for leaf in (*moved.values(), *module.parameters()) if leaf.requires_grad]
        if tracked := [output for output in outputs if output.requires_grad and at < _CALLS]:
            gradients = torch.autograd.grad(tracked, leaves, list(map(_ramp, tracked)), allow_unused=True)
            results[f"call {at}, gradient"] = _fetched(gradients)
        results |= {f"call {at}, output": _fetched(outputs), f"call {at}, buffer": _fetched(module.buffers())}
    return results


def _ramp(like: Tensor) -> Tensor:
    return torch.linspace(-0.5, 1.5, like.numel()).to(like.dtype).view(like.shape).to(like.device)


def _fetched(tensors: Any) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach().to("cpu", copy=True).to_dense() for tensor in tensors]


def _module_trials(info: Any, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for each in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training):
            if each.forward_input is not None:
                made = each.constructor_input
                module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
                inputs = each.forward_input.args, each.forward_input.kwargs
                yield f"{each.desc} training={training}", partial(_run_module, partial(copy.deepcopy, module), inputs)


def _lazy_trials(name: str, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    arguments, rank = _LAZY[name]
    inputs = (torch.randn([3] * rank, dtype=dtype, requires_grad=True),), {}
    yield "", partial(_run_module, partial(getattr(nn, name), *arguments, dtype=dtype), inputs)


def _run_optimizer(info: Any, options: dict[str, Any], starts: list[Tensor], device: str) -> dict[str, Any]:
    parameters = [start.to(device, copy=True).requires_grad_() for start in starts]
    optimizer = info.optim_cls(parameters, **copy.deepcopy(options))

    def loss() -> Tensor:
        optimizer.zero_grad()
        (total := sum((parameter - _ramp(parameter)).square().sum() for parameter in parameters)).backward()
        for parameter in parameters if info.only_supports_sparse_grads else ():
            parameter.grad = parameter.grad.to_sparse()
        return total

    for _ in range(_CALLS):
        optimizer.step(loss)
    return {"parameter": _fetched(parameters)}


def _optimizer_trials(info: Any, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    starts = [torch.randn(shape, dtype=dtype) for shape in ((4, 3), (2, 5))]
    forms = [{}] + [{form: True} for form in info.supported_impls if form != "differentiable"]
    for each in info.optim_inputs_func(device="cpu", dtype=dtype):
        for form in forms:
            yield f"{each.desc} {form}", partial(_run_optimizer, info, each.kwargs | form, starts)


CATALOGUE = {
    **{info.name: partial(_module_trials, info) for info in module_db},
    **{f"nn.{name}": partial(_lazy_trials, name) for name in _LAZY},
    **{f"optim.{info.name}": partial(_optimizer_trials, info) for info in optim_db},
}


def difference(actual: dict[str, Any], expected: dict[str, Any], dtype: torch.dtype) -> str | None:
    """Where the CPU has drawn random numbers, only shapes and dtypes can be compared."""
    for name in [name for name in expected if name != "draws"]:
        got, wanted = actual.get(name, []), expected[name]
        sizes = [float(each.abs().nan_to_num(0, 0).max()) for each in wanted if each is not None and each.numel()]
        bound = float("inf") if expected.get("draws") else _TOLERANCES[dtype] * max([1.0, *sizes])
        try:
            torch.testing.assert_close(got, wanted, rtol=0, atol=bound, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return f"{name}: {' '.join(str(error).split())[:200]}"
    return None
