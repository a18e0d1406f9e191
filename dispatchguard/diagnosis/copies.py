"""A private copy of a model and its arguments, on another device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dispatchguard.errors import GuardError


def copied_to(device: torch.device, model: nn.Module, arguments: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy of both, with each tensor on the device. Tied weights stay tied, and no tensor is copied twice."""
    held = {id(each): each for each in _held_by((model, arguments))}
    on_host = {id(each) for each in _meant_for_host(arguments)}
    memo: dict[int, Any] = {}
    for key, tensor in held.items():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            moved = change(tensor.detach().to("cpu" if key in on_host else device, copy=True))
            if isinstance(tensor, nn.Parameter):
                memo[key] = nn.Parameter(moved, tensor.requires_grad)
            else:  # no leaf, since the model may write to it
                memo[key] = moved.requires_grad_().clone() if tensor.requires_grad else moved
    variables = _detach_functions(held, memo)
    try:
        with torch.no_grad():  # or TorchScript's copies would send their gradients back to the originals
            copies = copy.deepcopy((model, arguments), memo)
            for assign, value in variables:
                assign(copy.deepcopy(value, memo))
    except (TypeError, RuntimeError, copy.Error) as error:
        raise GuardError(
            f"compare works on copies, and the model or its arguments cannot be copied: {error}"
        ) from error
    _point_at(device, copies[0], {each.device.type for each in model.parameters()} | {device.type})
    return copies


def _held_by(things: Any) -> Iterator[Any]:
    """Through containers and the attributes of objects, such as modules and KV caches."""
    pending, seen = [things], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, nn.Module) or not (callable(value) or isinstance(value, ModuleType | Tensor)):
            pending += getattr(value, "__dict__", {}).values()


def _meant_for_host(arguments: Any) -> list[Tensor]:
    """The lengths of sequences, which torch wants on the CPU. A caller shows them by leaving them there."""
    held = list(_held_by(arguments))
    tensors = [each for each in held if isinstance(each, Tensor)]
    if any(not each.is_cpu for each in tensors):
        return [each for each in tensors if each.is_cpu and each.dtype == torch.int64]
    return [each.batch_sizes for each in held if isinstance(each, PackedSequence)]


def _detach_functions(held: dict[int, Any], memo: dict[int, Any]) -> list[tuple[Callable[[Any], None], Any]]:
    """`deepcopy` shares functions, so `lambda x: self.norm(x)` would run the original, and change it.

    Puts a twin of each such function in the memo. Returns a setter for each of its variables, with the original.
    """
    variables: list[tuple[Callable[[Any], None], Any]] = []

    def is_copied(value: Any) -> bool:
        owner = value.__self__ if isinstance(value, MethodType) else value
        return id(owner) in held and isinstance(owner, nn.Module | Tensor)

    def own(cell: CellType) -> CellType:
        with suppress(ValueError):  # it is empty
            if is_copied(value := cell.cell_contents):
                variables.append((partial(setattr, cell := CellType(), "cell_contents"), value))
        return cell

    for key, function in held.items():
        if not isinstance(function, FunctionType):
            continue
        count, scope = len(variables), function.__globals__
        if names := [name for name in function.__code__.co_names if name in scope and is_copied(scope[name])]:
            scope = dict(scope)
            variables += [(partial(scope.__setitem__, name), scope[name]) for name in names]
        cells = tuple(map(own, function.__closure__ or ()))
        if len(variables) > count:
            twin = memo[key] = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
            twin.__kwdefaults__ = function.__kwdefaults__
            vars(twin).update(vars(function))
    return variables


def _point_at(device: torch.device, model: nn.Module, homes: set[str]) -> None:
    """Many models keep their device in an attribute, which `to` leaves as it is."""
    for module in model.modules():
        for name, value in vars(module).items():
            kind = str(value).partition(":")[0] if isinstance(value, torch.device | str) else ""
            # Under another name, the CPU may be where it offloads to.
            if kind in homes and (name.strip("_") == "device" or (kind != "cpu" and not isinstance(value, str))):
                vars(module)[name] = device.type if isinstance(value, str) else device
