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
_MAY_BE_EMPTY = frozenset({"save_mean", "save_invstd", "save_var", "reserve", "offset2bag"})
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class HostViews:
    """The device tensors of one call, each with its view on the host."""

    def __init__(self) -> None:
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        for known, host in self.pairs:
            if known is tensor:
                return host
        host = memory.lend(tensor)
        self.pairs.append((tensor, host))
        return host

    def take_back(self, result: Any) -> Any:
        if isinstance(result, (list, tuple)):
            return type(result)(map(self.take_back, result))
        if not isinstance(result, torch.Tensor):
            return result
        for tensor, host in self.pairs:
            if host is result:
                return tensor
        limits.check_storable(result.dtype)
        for tensor, host in self.pairs:
            if host.layout is result.layout is torch.strided and host.untyped_storage() is result.untyped_storage():
                return private.tensor_on_storage(tensor.untyped_storage(), result)
        return memory.adopt(result)


class Job:
    """The device kernel of one overload. `compute` takes CPU tensors, and is the op itself unless given."""

    def __init__(self, op: private.Op, mac: Mac, release: Release, compute: Callable[..., Any] | None = None) -> None:
        schema = private.schema(op)
        self.name: str = schema.name.partition("::")[2]
        self.compute = compute or op
        self.names: list[str] = [a.name for a in schema.arguments]
        self.written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        self.never_empty = set(self.names) - {a.name for a in schema.arguments if a.is_out} - _MAY_BE_EMPTY
        types = {a.name: str(a.type) for a in schema.arguments}
        self.tensors = {name for name in self.names if "Tensor" in types[name]}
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
        loan = HostViews()
        arguments = dict(zip(self.names, args, strict=False), **kwargs)
        self._move_to_host(arguments, loan)
        fault = self._admit(arguments, loan)
        positional = [arguments.pop(name) for name in self.names[: len(args)]]
        try:
            if self.borrows_stream:
                with generator.as_cpu_default():
                    result = self.compute(*positional, **arguments)
            else:
                result = self.compute(*positional, **arguments)
        finally:
            # A kernel that fails may already have resized its output, and so freed the old memory.
            if self.written:
                for tensor, host in loan.pairs:
                    memory.settle(tensor, host)
        self._inspect(result if isinstance(result, (list, tuple)) else (result,), fault)
        return loan.take_back(result)

    def _move_to_host(self, arguments: dict[str, Any], loan: HostViews) -> None:
        for name, value in arguments.items():
            if name not in self.tensors or value is None:
                continue
            if isinstance(value, torch.Tensor):
                arguments[name] = self._operand(name, value, loan)
            elif isinstance(value, (list, tuple)):
                arguments[name] = [item if item is None else self._operand(name, item, loan) for item in value]
            elif not self.takes_numbers:
                arguments[name] = self._as_tensor(value, arguments)
        if "device" in self.names:
            arguments["device"] = memory.CPU
        if "generator" in self.names:
            arguments["generator"] = generator.checked(arguments.get("generator"))

    def _operand(self, name: str, tensor: torch.Tensor, loan: HostViews) -> torch.Tensor:
        if tensor.device != memory.device():
            if tensor.is_cpu and (name in self.on_host or (tensor.dim() == 0 and name not in self.written)):
                return tensor
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"mps:0 and {tensor.device}!"
            )
        limits.check_computable(tensor.dtype)
        self.check_shape(tensor.shape)
        if not self.survives_empty and tensor.numel() == 0 and name in self.never_empty:
            raise limits.abort(f"{name!r} is an empty operand", self.name)
        return loan.lend(tensor)

    def _as_tensor(self, number: complex, arguments: dict[str, Any]) -> torch.Tensor:
        """Torch unwraps scalars on their way into Python. This dtype promotes as the scalar would have."""
        exact = torch.tensor(number, dtype=_WIDEST[type(number)])
        operands = (value for name, value in arguments.items() if name in self.tensors and name != "condition")
        peer = next((value for value in operands if isinstance(value, torch.Tensor)), number)
        return exact.to(torch.result_type(peer, number))

    def _admit(self, arguments: dict[str, Any], loan: HostViews) -> str | None:
        if self.result_sizes:
            self.check_shape(self.result_sizes(arguments))
        if self.check_call:
            self.check_call(arguments)
        fault = counters.planted_fault(self.name, (host for _, host in loan.pairs))
        if fault == "abort":
            raise limits.abort("a kernel broken by break_op", self.name)
        if fault == "raise":
            raise RuntimeError(f"Failed to create function state object for: {self.name}")
        if fault == "complain":
            raise RuntimeError(f"{self.name}: the simulator has words of its own for refusing this")
        counters.count_job(self.name)
        return fault

    def _inspect(self, results: list[Any] | tuple[Any, ...], fault: str | None) -> None:
        for position, result in enumerate(results):
            if isinstance(result, torch.Tensor):
                self.check_shape(result.shape)
                # Later results are often placeholders, which the CPU leaves empty.
                if position == 0 and not self.result_may_be_empty and result.numel() == 0:
                    raise limits.abort("an empty result", self.name)
                if fault == "wrong":
                    result.zero_()
                if fault == "tail" and position == 0 and result.dim():  # as when an index wraps
                    result[len(result) * 3 // 4 :].zero_()
