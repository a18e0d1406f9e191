"""One run of a private copy of a model, with what went into and came out of each submodule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
import wrapt
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dispatchguard._torch.tensors import version_of
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.call import map_tensors


class Step(NamedTuple):
    """One side of one call of a submodule."""

    path: str
    call: int  # counted from 0
    side: Literal["in", "out"]


Values = dict[Any, Tensor]  # on the CPU, by their place among the arguments or results, or a parameter's name


def tensors_of(value: Any) -> Iterator[Tensor]:
    return (each for each in _leaves(value) if isinstance(each, Tensor))


def results_in(value: Any) -> Iterator[Tensor]:
    """Numbers and arrays too, and the tensors that an object such as a distribution holds."""
    for leaf in _leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, Number | list) or hasattr(leaf, "__array_interface__"):
            with suppress(TypeError, ValueError, RuntimeError):  # such as an array of strings
                yield torch.tensor(leaf.copy() if hasattr(leaf, "copy") else leaf, device="cpu")
        else:
            yield from _attributes_of(leaf, set())


def _attributes_of(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) not in seen and not callable(value) and not isinstance(value, ModuleType):
        seen.add(id(value))
        for leaf in _leaves(getattr(value, "__dict__", {})):
            yield from [leaf] if isinstance(leaf, Tensor) else _attributes_of(leaf, seen)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list) and value and all(isinstance(item, Number) for item in value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _leaves([getattr(value, each.name, None) for each in fields(value)])
    else:
        yield value


def _switch_off_dropout(module: nn.Module) -> None:
    """Two devices never draw the same mask."""
    is_dropout = "drop" in type(module).__name__.lower()
    for name, value in vars(module).items():
        if type(value) is float and 0 < value <= 1 and ("drop" in name.lower() or (is_dropout and name == "p")):
            setattr(module, name, 0.0)


class ModuleRun:
    """Wraps each `forward` of its own copy. Hooks would switch off the fast paths that are to be compared.

    A module that draws random numbers gives the output that it gave in `reference`, so that later ones can be compared.
    """

    def __init__(self, model: nn.Module, has_gradients: bool, reference: ModuleRun | None = None) -> None:
        self.values: dict[Step, Values] = {}  # in the order in which they came
        self.gradients: dict[Step, Values] = {}
        self.callers: dict[Step, Step | None] = {}  # the "in" side of the call around each
        self.kinds = {path: type(module).__name__ for path, module in model.named_modules()}
        self.random: set[Step] = set()
        self._model, self._has_gradients, self._reference = model, has_gradients, reference
        self._counts: Counter[str] = Counter()
        self._open: list[Step] = []
        self._copies = WeakIdKeyDictionary()
        self._stream = torch.get_rng_state()
        self._is_recording = True
        for path, module in model.named_modules():
            _switch_off_dropout(module)
            if not isinstance(module, torch.jit.ScriptModule) or not path:
                vars(module)["forward"] = wrapt.FunctionWrapper(module.forward, partial(self._forward, path))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModuleRun:
        with torch.set_grad_enabled(self._has_gradients):
            result = self._model(*args, **kwargs)
            self._is_recording = False  # a checkpoint runs its modules again
            self._record_buffers()
            if self._has_gradients:
                self._backward([each for each in results_in(result) if each.requires_grad and not each.is_nested])
        for module in self._model.modules():
            vars(module).pop("forward", None)
        del self._model, self._copies
        return self

    def _forward(self, path: str, forward: Callable[..., Any], _: object, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_recording:
            return forward(*args, **kwargs)
        entry = Step(path, self._counts[path], "in")
        self._counts[path] += 1
        if self._has_gradients:  # through a view of its own flows this module's share of a gradient alone
            args, kwargs = _changed(lambda each: each.view_as(each) if _is_plain_variable(each) else each, args, kwargs)
        self._record(entry, (args, kwargs))
        self._open.append(entry)
        try:
            result = forward(*args, **kwargs)
            self._note_draws()
        finally:
            self._open.pop()
        end = entry._replace(side="out")
        if self._reference is not None and entry in self._reference.random:
            for at, tensor in enumerate(tensors_of(result)):
                _overwrite(tensor, self._reference.values[end].get(at))
        self._record(end, result)
        return result

    def _note_draws(self) -> None:
        if self._open and not torch.equal(stream := torch.get_rng_state(), self._stream):
            self._stream = stream
            self.random.add(self._open[-1])

    def _record(self, step: Step, value: Any) -> None:
        self._note_draws()
        self.callers[step] = self._open[-1] if self._open else None
        # A number that was drawn cannot be overwritten with the reference's.
        is_result = step.side == "out" and step._replace(side="in") not in (self._reference or self).random
        tensors = dict(enumerate(results_in(value) if is_result else tensors_of(value)))
        if self._reference is not None and step.side == "in" and self.callers[step] in self._reference.random:
            for at, tensor in tensors.items():
                _overwrite(tensor, self._reference.values.get(step, {}).get(at))
        self.values[step] = {at: self._on_cpu(tensor) for at, tensor in tensors.items()}
        for at, tensor in tensors.items():
            if _is_plain_variable(tensor):
                tensor.register_hook(partial(self._note_gradient, step, at))

    def _record_buffers(self) -> None:
        """As results of their module's last call: wrong running statistics show in no output of this run."""
        random = {step.path for step in (self._reference or self).random}
        for name, buffer in self._model.named_buffers():
            last = Step(owner := self._owner_of(name), self._counts[owner] - 1, "out")
            if owner not in random and last in self.values:
                self.values[last][name] = buffer.detach().to("cpu", copy=True)

    def _owner_of(self, name: str) -> str:
        """The nearest module that ran: attention reads the weights of `out_proj` without calling it."""
        while name and Step(name := name.rpartition(".")[0], 0, "in") not in self.values:
            pass
        return name

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        """One module's output is the next one's input, and is kept once."""
        version, kept = self._copies.get(tensor, (None, None))
        if version is None or version != version_of(tensor):
            kept = tensor.detach().to("cpu", copy=True)
            self._copies[tensor] = version_of(tensor), kept
        return kept

    def _note_gradient(self, step: Step, at: int | str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients.setdefault(step, {})[at] = gradient.detach().to("cpu", copy=True)

    def _backward(self, outputs: list[Tensor]) -> None:
        """From seeded random gradients: ones would leave those of a softmax or a norm at zero."""
        if not outputs:
            raise GuardError("there are no gradients to compare: no output of the model depends on one that takes them")
        generator = torch.Generator("cpu").manual_seed(0)
        seeds = [torch.randn(each.shape, generator=generator, device="cpu").to(each) for each in outputs]
        torch.autograd.backward(outputs, seeds)
        for name, parameter in self._model.named_parameters():
            self._note_gradient(Step(self._owner_of(name), 0, "in"), name, parameter.grad)


def _changed(change: Callable[[Tensor], Tensor], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A tensor that is given twice stays one tensor, as attention asks `query is key`."""
    made: dict[int, Tensor] = {}

    def once(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return map_tensors(once, value) if type(value) is tuple and all(map(torch.is_tensor, value)) else value
        return made[id(value)] if id(value) in made else made.setdefault(id(value), change(value))

    return tuple(map(once, args)), {name: once(value) for name, value in kwargs.items()}


def _is_plain_variable(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.layout is torch.strided and not tensor.is_nested


def _overwrite(tensor: Tensor, values: Tensor | None) -> None:
    if values is not None and not tensor.is_nested and tensor.shape == values.shape:
        with suppress(RuntimeError):  # an expanded tensor cannot be written
            tensor.data.copy_(values)
