"""OpInfo's samples and their variants, runnable on any device. Only workers import this."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from dispatchguard._torch.opinfo import ENTRIES, tree_leaves, tree_map
from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.verification.tolerances import is_inexact

# Entries with a thousand samples repeat themselves, so only this many get each variant.
_MOST_VARIED = {"strided": 32, "transposed": 16, "offset": 16, "empty": 12, "in-place": 12}
# Torch wants these arguments on the CPU whatever the device.
_STAYS_ON_CPU = {"tensor_split": 1}


class Outcome(NamedTuple):
    outputs: list[Any]
    gradients: list[Any]


class Case(NamedTuple):
    """One OpInfo sample, or a variant of it, that can be run on any device."""

    entry: Any
    variant: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Maps the outputs to something whose gradient is well defined.
    before_backward: Callable[[Any], Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def is_sparse(self) -> bool:
        return "sparse" in self.entry.name or any(tensor.layout is not torch.strided for tensor in self.tensors)

    def changed(self, variant: str, change: Callable[[Tensor], Tensor]) -> Case:
        def apply(leaf: Any) -> Any:
            return change(leaf.detach()).requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf

        args, kwargs = tree_map(apply, (self.args, self.kwargs))
        return self._replace(variant=variant, args=args, kwargs=kwargs)

    def run(self, device: str, backward: bool) -> Outcome:
        """Runs on fresh copies, so that the case can run again."""
        made: dict[int, Tensor] = {}
        if (position := _STAYS_ON_CPU.get(self.entry.name)) is not None:
            made[id(self.args[position])] = self.args[position]

        def place(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                if id(leaf) not in made:
                    made[id(leaf)] = copy_to(leaf, device).requires_grad_(backward and leaf.requires_grad)
                return made[id(leaf)]
            return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

        args, kwargs = tree_map(place, (self.args, self.kwargs))
        if self.entry.is_factory_function or not self.tensors:
            kwargs = {**kwargs, "device": device}
        result = (self.entry.inplace_variant if self.variant == "in-place" else self.entry.op)(*args, **kwargs)
        leaves = [leaf for leaf in made.values() if isinstance(leaf, Tensor) and leaf.requires_grad]
        return Outcome(tree_leaves(result), _gradients(self.before_backward(result), leaves) if leaves else [])

    def __str__(self) -> str:
        def brief(leaf: Any) -> Any:
            return f"{dtype_name(leaf.dtype)}{list(leaf.shape)}" if isinstance(leaf, Tensor) else leaf

        args, kwargs = tree_map(brief, (self.args, self.kwargs))
        return f"{self.variant} ({', '.join([*map(str, args), *(f'{k}={v}' for k, v in kwargs.items())])})"


def copy_to(tensor: Tensor, device: str) -> Tensor:
    """A copy with the same strides and offset, which `Tensor.to` would not keep."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.to(device, copy=True)
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return whole.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _gradients(result: Any, leaves: list[Tensor]) -> list[Any]:
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad]
    outputs = [output if output.layout is torch.strided else output.to_dense() for output in outputs]
    if not outputs:
        return []
    weights = [
        torch.linspace(0.5, 1.5, output.numel()).to(output.dtype).view(output.shape).to(output.device)
        for output in outputs
    ]
    return list(torch.autograd.grad(outputs, leaves, weights, allow_unused=True))


def _with_gaps(tensor: Tensor) -> Tensor:
    """The same values with gaps between them. A kernel that reads a gap gets another number."""
    if not tensor.is_contiguous():
        return tensor
    filler = torch.full_like(tensor, torch.nan if is_inexact(tensor.dtype) else 1)
    return torch.stack([tensor, filler], -1)[..., 0]


def _transposed(tensor: Tensor) -> Tensor:
    """The same values, dense, in another order: channels last for images, and otherwise reversed."""
    order = [0, *range(2, tensor.dim()), 1] if tensor.dim() > 3 else list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])


def _at_an_offset(tensor: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(tensor), tensor])[1]


def _emptied(dim: int, size: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(dim, 0, 0).clone() if tensor.dim() and tensor.shape[dim] == size else tensor


_LAYOUTS = {"strided": _with_gaps, "transposed": _transposed, "offset": _at_an_offset}


def _layouts(case: Case) -> list[object]:
    return [(tensor.is_contiguous() or tensor.stride(), tensor.storage_offset()) for tensor in case.tensors]


def _variants(case: Case, variant: str) -> Iterator[Case]:
    if case.is_sparse or not case.tensors:
        return
    first = case.tensors[0]
    if variant in _LAYOUTS and "as_strided" not in case.entry.name:  # those address the storage itself
        if _layouts(changed := case.changed(variant, _LAYOUTS[variant])) != _layouts(case):
            yield changed
    elif variant == "empty" and first.numel() and "resize" not in case.entry.name:  # new memory is uninitialised
        for dim in (0, -1)[: first.dim()]:
            yield case.changed(variant, partial(_emptied, dim, first.shape[dim]))
    elif variant == "in-place" and case.entry.inplace_variant is not None:
        args, kwargs = tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, case[2:4])
        yield case._replace(variant=variant, args=args, kwargs=kwargs)


def _some(cases: list[Case], count: int) -> list[Case]:
    # Samples come from nested loops, so every nth one could have the same flags.
    return list(cases) if len(cases) <= count else random.Random(0).sample(cases, count)


def cases_of(name: str, dtype: torch.dtype, variants: Collection[str], most: int | None = None) -> list[Case]:
    """The same cases, in the same order, in every process. `most` bounds the number of OpInfo's own samples."""
    entry, cases = ENTRIES[name], []
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    differentiable = dtype in entry.supported_backward_dtypes("cpu")
    with suppress(Exception):  # some sample makers need a GPU, or fail part of the way
        for sample in entry.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False):
            args = (sample.input, *sample.args)
            cases.append(Case(entry, "plain", args, sample.kwargs, sample.output_process_fn_grad))
    plain = _some(cases, most or len(cases))
    cases = list(plain)
    for variant in variants:
        for case in _some(plain, min(_MOST_VARIED[variant], (most or sys.maxsize) // 4 + 1)):
            with suppress(NotImplementedError):  # the CPU cannot lay out every dtype
                cases += _variants(case, variant)
    return cases


def on_cpu(case: Case, backward: bool) -> tuple[Outcome, bool] | None:
    """The CPU's outcome, and whether it includes the backward pass. None: the CPU cannot run the case."""
    for differentiates in dict.fromkeys((backward, False)):
        with suppress(Exception):
            return case.run("cpu", differentiates), differentiates
    return None
