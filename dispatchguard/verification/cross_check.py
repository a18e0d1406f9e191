"""One call on the device, checked against the same call on the CPU."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import OpRules
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.fallback import cpu_kernel, transfer_for
from dispatchguard.remedies.cpu.rng import run_seeded, uses_randomness
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.empty import CPU_EMPTY_FIXES
from dispatchguard.remedies.substitution import is_written
from dispatchguard.verification import tolerances
from dispatchguard.verification.invariants import invariant_of, reads_private_notes

# What runs inside these exists for one device only, so the whole is all that the CPU can repeat.
_WHOLE_COMPOSITES = frozenset({"aten.convolution", "aten.convolution_backward"})
# The first two leave memory uninitialised. The rest are given notes whose layout only the device's own kernel knows.
_NEVER_CHECKED = re.compile(r"empty|resize|(embedding_bag|ctc_loss|log_sigmoid).*_backward")


def is_checkable(plan: OpRules) -> bool:
    op = plan.op
    if plan.role not in (Role.KERNEL, Role.TRANSFER) and op.packet not in _WHOLE_COMPOSITES:
        return False
    if op.namespace != "aten":
        return op.has_kernel("CPU")  # a kernel for all devices would only be compared with itself
    return cpu_kernel(op) is not None and not _NEVER_CHECKED.search(op.packet)


def is_dense(call: Call) -> bool:
    return all(t.layout is torch.strided and not (t.is_nested or t.is_quantized) for _, t in call.tensors)


def _on_host(call: Call) -> Call:
    """A copy of the call that shares nothing writable with it."""
    hosts = HostTransfer(transfer_for(call).device, may_alias=False).lend(call, {})
    for argument, tensor in call.tensors:
        if tensor.is_cpu and is_written(call, argument):
            hosts[id(tensor)] = tensor.clone()
    host_call = call.map_tensors(lambda _, tensor: hosts.get(id(tensor), tensor))
    return host_call.replace(device=torch.device("cpu")) if call.op.takes_device else host_call


def _outputs(call: Call, result: Any) -> list[Any]:
    """The results, then whatever else the op wrote, each as a CPU tensor or None."""
    results = list(result) if isinstance(result, tuple | list) else [result] * bool(call.op.result_count)
    if wanted := call.get("output_mask") or call.get("grad_input_mask"):
        results = [value if is_wanted else None for value, is_wanted in zip(results, wanted, strict=False)]
    for argument, tensor in call.tensors:
        is_returned = call.op.result_count and (argument.is_out or argument.position == 0)
        if is_written(call, argument) and not is_returned:
            results.append(tensor)
    members = (member for value in results for member in (value if isinstance(value, list) else [value]))
    return [_host_tensor(member) for member in members]


def _host_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        host = value.cpu()
        return host.dequantize() if host.is_quantized else host.to_dense().resolve_conj().resolve_neg()
    return torch.tensor(value, device="cpu") if isinstance(value, int | float | complex) else None


def _cpu_outputs(call: Call, seed: int = 0) -> list[Any]:
    is_empty = any(tensor.numel() == 0 for tensor in call.operands[:2])
    kernel: Any = (is_empty and CPU_EMPTY_FIXES.get(call.op.name)) or cpu_kernel(call.op)
    # The user's random stream must not move, and a library's op need not say that it draws from it.
    is_seeded = uses_randomness(call) or call.op.namespace != "aten"
    return _outputs(call, (partial(run_seeded, kernel, seed) if is_seeded else kernel)(call))


class CrossCheck:
    """Make one before the device runs the call. It raises what the CPU raises."""

    def __init__(self, call: Call) -> None:
        self._call = call
        writes = any(is_written(call, argument) for argument, _ in call.tensors)
        self._before = _on_host(call)
        self._expected = _cpu_outputs(_on_host(call) if writes else self._before)
        self._is_comparable = not reads_private_notes(self._before)

    @property
    def has_empty_result(self) -> bool:
        return any(first is not None and first.numel() == 0 for first in self._expected[:1])

    @property
    def is_conclusive(self) -> bool:
        """Whether agreement says anything: a kernel that writes nothing often leaves the zeros that were wanted."""
        first = next((output for output in self._expected if output is not None), None)
        return first is None or not first.numel() or bool(tolerances.widened(tolerances.thinned(first)).any())

    def undo(self) -> None:
        """Puts back what the device has overwritten, so that the call can run again."""
        for (argument, tensor), (_, before) in zip(self._call.tensors, self._before.tensors, strict=True):
            if is_written(self._call, argument) and tensor.shape == before.shape and tensor.numel():
                raw_bytes.copy_bits(raw_bytes.unexpanded(tensor), raw_bytes.unexpanded(before))

    def difference(self, result: Any) -> str | None:
        """How the device's result, or what it wrote, is wrong."""
        if not self._is_comparable:
            return None
        outputs = _outputs(self._call, result)
        if len(outputs) != len(self._expected):
            return f"there are {len(outputs)} results where the CPU has {len(self._expected)}"
        try:
            expected = self._canonical_outputs(self._before, self._expected)
        except RuntimeError:
            return None  # such as a factor of a singular matrix
        try:
            actual = self._canonical_outputs(self._before, outputs)
        except (RuntimeError, IndexError) as error:
            return f"the results do not fit the operands: {str(error).splitlines()[0]}"
        pairs = {at: pair for at, pair in enumerate(zip(actual, expected, strict=False)) if pair[1] is not None}
        for got, wanted in pairs.values():
            if problem := "a result is missing" if got is None else tolerances.form_difference(got, wanted):
                return problem
        if uses_randomness(self._call):
            is_mixed = self._call.get("dropout_p") or self._call.get("dropout")  # draws summed with other draws
            found = (tolerances.distribution_difference(*pair) for pair in pairs.values() if not is_mixed)
        else:
            found = (self._value_difference(at, *pair) for at, pair in pairs.items())
        return next(filter(None, found), None)

    @staticmethod
    def _canonical_outputs(call: Call, outputs: list[Any]) -> list[Any]:
        invariant = invariant_of(call)
        has_data = all(tensor.numel() for tensor in call.operands[:1])
        return outputs if invariant is None else invariant(call, outputs) if has_data else outputs[:1]

    def _value_difference(self, at: int, actual: Tensor, expected: Tensor) -> str | None:
        if torch.equal(raw_bytes.as_bits(actual), raw_bytes.as_bits(expected)):
            return None

        def rerun(call: Call, seed: int = 0) -> Tensor:
            scratch = call.map_tensors(lambda argument, t: t.clone() if is_written(call, argument) else t)
            return self._canonical_outputs(call, _cpu_outputs(scratch, seed))[at]

        far = tolerances.beyond_rounding(self._before, actual, expected, rerun)
        # An op on which the CPU disagrees with itself has no answer to compare with.
        if far.any() and torch.equal(raw_bytes.as_bits(rerun(self._before, seed=1)), raw_bytes.as_bits(expected)):
            return tolerances.describe(far, actual, expected)
        return None
