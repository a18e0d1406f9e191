"""One call of an operator, with its arguments bound by schema name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard._torch.operators import Argument, Operator, wrapped_number
from dispatchguard._torch.tensors import as_readable

NUMBERS = frozenset({bool, int, float, complex})


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def with_wrapped_numbers(op: Operator, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Python sees a wrapped scalar as a plain number; most entry points want the tensor back."""
    if NUMBERS.isdisjoint(map(type, args)):
        return args
    wrapped = [*args]
    for argument in op.tensor_arguments:
        at = argument.position
        if at < len(args) and type(args[at]) in NUMBERS:
            wrapped[at] = wrapped_number(args[at])
    return tuple(wrapped)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Call:
    """One call of an op, whose arguments can be read by their schema names.

    The dispatcher passes an argument by position or by keyword, or omits it. Rules and remedies need not know which.
    """

    __slots__ = ("_tensors", "args", "kwargs", "op")

    def __init__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self._tensors: list[tuple[Argument, Tensor]] | None = None

    def __getitem__(self, name: str) -> Any:
        """The argument's value, whether it came by position, by keyword or not at all."""
        argument = self.op.arguments[name]
        if argument.position < len(self.args):
            return self.args[argument.position]
        return self.kwargs.get(name, argument.default)

    def get(self, name: str) -> Any:
        return self[name] if name in self.op.arguments else None

    @property
    def device(self) -> torch.device | None:
        """The device that the call asks for, if it does."""
        return self["device"] if self.op.takes_device else None

    @property
    def tensors(self) -> list[tuple[Argument, Tensor]]:
        """Every tensor, `out=` and list members included, with the argument that holds it."""
        if self._tensors is None:
            found: list[tuple[Argument, Tensor]] = []
            args = self.args
            for argument in self.op.tensor_arguments:
                value = args[at] if (at := argument.position) < len(args) else self.kwargs.get(argument.name)
                if isinstance(value, Tensor):
                    found.append((argument, value))
                elif value is not None:
                    found += [(argument, tensor) for tensor in tensors_in(value)]
            self._tensors = found
        return self._tensors

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for argument, tensor in self.tensors if not argument.is_out]

    @property
    def is_strided(self) -> bool:
        for _, tensor in self.tensors:  # noqa: SIM110 - a generator costs more than the test, on every fallback
            if tensor.layout is not torch.strided:
                return False
        return True

    def replace(self, /, **values: Any) -> Call:
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in values.items():
            position = self.op.arguments[name].position
            if position < len(args):
                args[position] = value
            else:
                kwargs[name] = value
        return Call(self.op, tuple(args), kwargs)

    def map_tensors(self, change: Callable[[Argument, Tensor], Any]) -> Call:
        args, kwargs = list(self.args), dict(self.kwargs)
        for argument in self.op.tensor_arguments:
            holder: Any = args if argument.position < len(args) else kwargs
            place = argument.position if holder is args else argument.name
            value = args[argument.position] if holder is args else kwargs.get(argument.name)
            if isinstance(value, Tensor):
                holder[place] = change(argument, value)
            elif isinstance(value, list | tuple):
                holder[place] = [change(argument, t) if isinstance(t, Tensor) else t for t in value]
        return Call(self.op, tuple(args), kwargs)

    def readable(self) -> Call:
        """The call with operands whose metadata can be read without running a subclass's code."""
        if self.op.namespace != "aten" or all(type(tensor) is Tensor for _, tensor in self.tensors):
            return self
        keeps_written = "inplace_view" in self.op.tags  # as for `out=`, an alias would not pass a new shape on

        def readable(argument: Argument, tensor: Tensor) -> Tensor:
            return tensor if argument.is_out or (argument.written and keeps_written) else as_readable(tensor)

        with NoTorchFunction():
            return self.map_tensors(readable)

    def run(self) -> Any:
        """Dispatch this call afresh."""
        args = self.args if self.op.takes_numbers else with_wrapped_numbers(self.op, self.args)
        return self.op.run(*args, **self.kwargs)

    def __str__(self) -> str:
        shown = [f"{argument.name}={_describe(tensor)}" for argument, tensor in self.tensors[:6]]
        if len(self.tensors) > len(shown):
            shown.append("...")
        if not shown and self.args:
            shown = [repr(value) for value in self.args]
        if isinstance(dtype := self.get("dtype"), torch.dtype):
            shown.append(f"dtype={dtype_name(dtype)}")
        return f"{self.op.name}({', '.join(shown)})"


def _describe(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{'[nested]' if tensor.is_nested else list(tensor.shape)}"


class TracedCall(Call):
    """A call in a graph, whose result is known as a fake tensor before anything runs."""

    __slots__ = ("result",)

    def __init__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        super().__init__(op, args, kwargs)
        self.result = result


def results_of(call: Call) -> list[Tensor]:
    """The result tensors of a traced call. Empty for an eager one, which is yet to run."""
    return list(tensors_in(call.result)) if isinstance(call, TracedCall) else []
