"""One compute job: check it as the device would, then run the CPU's kernel on the same bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import counters, generator, limits, memory, refusals
from dispatchguard.simulator.mac import Mac
from dispatchguard.simulator.releases import Release

_MAY_BE_ON_HOST = frozenset({"input_lengths", "target_lengths"})
# Placeholders that the CPU's forward kernels leave empty and autograd hands to the backward ones.
_MAY_BE_EMPTY = frozenset({"save_mean", "save_invstd", "save_var", "reserve", "offset2bag", "layersOutputs"})
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


# The device tensors of one call, each with its view on the host, by the device tensor's id.
Loans = dict[int, tuple[torch.Tensor, torch.Tensor]]


class Job:
    """The device kernel of one overload. `compute` takes CPU tensors, and is the op itself unless given."""

    def __init__(self, op: private.Op, mac: Mac, release: Release, compute: Callable[..., Any] | None = None) -> None:
        schema = private.schema(op)
        name = schema.name.partition("::")[2]
        self.name: str = counters.PUBLIC_NAMES.get(name, name)
        self.compute = compute or private.entry_point_of(op)
        self.names: list[str] = [a.name for a in schema.arguments]
        self.written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        self.never_empty = set(self.names) - {a.name for a in schema.arguments if a.is_out} - _MAY_BE_EMPTY
        types = {a.name: str(a.type) for a in schema.arguments}
        self.tensors = [name for name in self.names if "Tensor" in types[name]]
        self.lend = memory.lend if self.written else memory.lend_as_it_is
        self.on_host = _MAY_BE_ON_HOST | {name for name in self.names if types[name] == "List[Optional[Tensor]]"}
        self.takes_numbers = private.takes_numbers_as_tensors(self.name)
        pointwise = torch.Tag.pointwise in op.tags
        self.check_shape = limits.shape_check(self.name, pointwise, mac.worst_case)
        self.check_call = None if mac.worst_case else refusals.checker(self.name, mac, release)
        self.survives_empty = not mac.worst_case or limits.survives_empty(self.name, pointwise)
        # Only running the job can show that such a result is empty.
        self.result_may_be_empty = self.survives_empty or torch.Tag.dynamic_output_shape in op.tags
        self.borrows_stream = torch.Tag.nondeterministic_seeded in op.tags and "generator" not in self.names
        self.result_sizes = limits.RESULT_SIZES.get(self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loans: Loans = {}
        arguments = dict(zip(self.names, args, strict=False), **kwargs)
        self._move_to_host(arguments, loans)
        fault = self._admit(arguments, loans)
        positional = [*map(arguments.pop, self.names[: len(args)])]
        try:
            if self.borrows_stream:
                with generator.as_cpu_default():
                    result = self.compute(*positional, **arguments)
            else:
                result = self.compute(*positional, **arguments)
        finally:
            # A kernel that fails may already have resized its output, and so freed the old memory.
            if self.written:
                for tensor, host in loans.values():
                    memory.settle(tensor, host)
        return self._take_back(result, loans, fault)

    def _move_to_host(self, arguments: dict[str, Any], loans: Loans) -> None:
        for name in self.tensors:
            if (value := arguments.get(name)) is None:
                continue
            if isinstance(value, torch.Tensor):
                arguments[name] = self._operand(name, value, loans)
            elif isinstance(value, (list, tuple)):
                arguments[name] = [item if item is None else self._operand(name, item, loans) for item in value]
            elif not self.takes_numbers:
                arguments[name] = self._as_tensor(value, arguments)
        if "device" in self.names:
            arguments["device"] = memory.CPU
        if "generator" in self.names:
            arguments["generator"] = generator.checked(arguments.get("generator"))

    def _operand(self, name: str, tensor: torch.Tensor, loans: Loans) -> torch.Tensor:
        if tensor.is_cpu or tensor.is_meta:
            if tensor.is_cpu and (name in self.on_host or (tensor.dim() == 0 and name not in self.written)):
                return tensor
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"mps:0 and {tensor.device}!"
            )
        if tensor.dtype in limits.ABSENT_DTYPES:
            limits.check_computable(tensor.dtype)
        self.check_shape(tensor.shape)
        if not self.survives_empty and tensor.numel() == 0 and name in self.never_empty:
            raise limits.abort(f"{name!r} is an empty operand", self.name)
        if (loan := loans.get(id(tensor))) is None:
            loan = loans[id(tensor)] = tensor, self.lend(tensor)
        return loan[1]

    def _as_tensor(self, number: complex, arguments: dict[str, Any]) -> torch.Tensor:
        """Torch unwraps scalars on their way into Python. This dtype promotes as the scalar would have."""
        exact = torch.tensor(number, dtype=_WIDEST[type(number)])
        operands = (value for name, value in arguments.items() if name in self.tensors and name != "condition")
        peer = next((value for value in operands if isinstance(value, torch.Tensor)), number)
        return exact.to(torch.result_type(peer, number))

    def _admit(self, arguments: dict[str, Any], loans: Loans) -> str | None:
        if self.result_sizes:
            self.check_shape(self.result_sizes(arguments))
        if self.check_call:
            self.check_call(arguments)
        fault = counters.planted_fault(self.name, loans.values())
        if fault == "abort":
            raise limits.abort("a kernel broken by break_op", self.name)
        if fault == "raise":
            raise RuntimeError(f"Failed to create function state object for: {self.name}")
        if fault == "complain":
            raise RuntimeError(f"{self.name}: the simulator has words of its own for refusing this")
        counters.count_job(self.name)
        return fault

    def _take_back(self, result: Any, loans: Loans, fault: str | None, is_first: bool = True) -> Any:
        if not isinstance(result, torch.Tensor):
            if isinstance(result, (list, tuple)):
                return type(result)(self._take_back(each, loans, fault, at == 0) for at, each in enumerate(result))
            return result
        self.check_shape(result.shape)
        # Later results are often placeholders, which the CPU leaves empty.
        if is_first and not self.result_may_be_empty and result.numel() == 0:
            raise limits.abort("an empty result", self.name)
        if fault == "wrong":
            result.zero_()
        if fault == "tail" and is_first and result.dim():  # as when an index wraps
            result[len(result) * 3 // 4 :].zero_()
        for tensor, host in loans.values():
            if host is result:
                return tensor
        limits.check_storable(result.dtype)
        if result.layout is torch.strided:
            storage = result.untyped_storage()
            for tensor, host in loans.values():
                if not host.is_sparse and host.untyped_storage() is storage:
                    return private.tensor_on_storage(tensor.untyped_storage(), private.geometry_of(result), False)
        return memory.adopt(result)
