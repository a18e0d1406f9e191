"""One call on the device, checked against the same call on the CPU."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from dispatchguard._torch.tensors import storage_id
from dispatchguard.intercept.state import raise_if_from_user, thread
from dispatchguard.policy.decide import is_plain_copy
from dispatchguard.policy.ops.axes import axes_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import READS_DEVICE_NOTES, Role, is_overwritten, is_written
from dispatchguard.policy.policy import OpRules
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.fallback import cpu_kernel, transfer_for
from dispatchguard.remedies.cpu.rng import run_seeded, uses_randomness
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.empty import CPU_EMPTY_FIXES
from dispatchguard.remedies.substitution import take_layout
from dispatchguard.verification import slices, tolerances
from dispatchguard.verification.invariants import invariant_of, reads_private_notes

log = logging.getLogger("dispatchguard")

# What runs inside these exists for one device only, so the whole is all that the CPU can repeat.
_WHOLE_COMPOSITES = frozenset({"aten.convolution", "aten.convolution_backward"})
_UNINITIALISED = re.compile(r"empty|resize")


def launches_kernel(rules: OpRules) -> bool:
    return rules.role in (Role.KERNEL, Role.TRANSFER) or rules.op.packet in _WHOLE_COMPOSITES


def is_checkable(rules: OpRules) -> bool:
    op = rules.op
    if not launches_kernel(rules):
        return False
    if op.namespace != "aten":
        return op.has_kernel("CPU")  # a kernel for all devices would only be compared with itself
    return (
        cpu_kernel(op) is not None and not _UNINITIALISED.search(op.packet) and not READS_DEVICE_NOTES.search(op.packet)
    )


def is_strided(call: Call) -> bool:
    return call.is_strided and not any(t.is_nested or t.is_quantized for _, t in call.tensors)


def _outputs(call: Call, result: Any) -> list[Any]:
    """The results, then whatever else the op wrote."""
    results = list(result) if isinstance(result, tuple) else [result] * bool(call.op.result_count)
    if wanted := call.get("output_mask") or call.get("grad_input_mask"):
        results = [value if is_wanted else None for value, is_wanted in zip(results, wanted, strict=False)]
    for argument, tensor in call.tensors:
        is_returned = call.op.result_count and (argument.is_out or argument.position == 0)
        if is_written(call, argument) and not is_returned:
            results.append(tensor)
    return [member for value in results for member in (value if isinstance(value, list) else [value])]


def _host_tensor(value: Any) -> Tensor | None:
    if not isinstance(value, Tensor):
        return torch.tensor(value, device="cpu") if isinstance(value, int | float | complex) else None
    if value.layout is not torch.strided or value.is_quantized:
        return value.cpu().dequantize() if value.is_quantized else value.cpu().to_dense()
    return (value if value.is_cpu else HostTransfer(value.device).download(value)).resolve_conj().resolve_neg()


def _cpu_outputs(call: Call, seed: int = 0) -> list[Any]:
    is_empty = any(tensor.numel() == 0 for tensor in call.operands[:2])
    kernel: Any = (is_empty and CPU_EMPTY_FIXES.get(call.op.name)) or cpu_kernel(call.op)
    # The user's random stream must not move, and a library's op need not say that it draws from it.
    is_seeded = uses_randomness(call) or call.op.namespace != "aten"
    scratch = call.map_tensors(lambda argument, tensor: tensor.clone() if is_written(call, argument) else tensor)
    result = (partial(run_seeded, kernel, seed) if is_seeded else kernel)(scratch)
    return list(map(_host_tensor, _outputs(scratch, result)))


def _has_same_bytes(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this holds of NaN."""
    flat = (each.resolve_conj().resolve_neg().reshape(-1, 1).contiguous() for each in (first, second))
    return torch.equal(*(each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in flat))


class Comparison:
    """A call on the CPU, and how outputs from the device differ from its own. It raises what the CPU raises."""

    def __init__(self, call: Call, is_strict: bool = True, left_out: frozenset[int] = frozenset()) -> None:
        """`left_out` are the positions of results that are not to be compared."""
        self._is_strict, self._left_out = is_strict, left_out
        self._before = transfer_for(call).to_host(call)
        self._expected = _cpu_outputs(self._before)

    @property
    def has_empty_result(self) -> bool:
        return any(first is not None and first.numel() == 0 for first in self._expected[:1])

    @property
    def is_conclusive(self) -> bool:
        """Whether agreement says anything: a kernel that writes nothing often leaves the zeros that were wanted."""
        compared = (output for at, output in enumerate(self._expected) if at not in self._left_out)
        first = next((output for output in compared if output is not None), None)
        return first is None or not first.numel() or bool(tolerances.as_double(tolerances.thinned(first)).any())

    def difference(self, device_outputs: list[Any]) -> str | None:
        if reads_private_notes(self._before):
            return None
        outputs = [
            self._expected[at] if at in self._left_out else _host_tensor(each) for at, each in enumerate(device_outputs)
        ]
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
        if uses_randomness(self._before):
            is_mixed = self._before.get("dropout_p") or self._before.get("dropout")  # draws summed with other draws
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
        if _has_same_bytes(actual, expected):
            return None

        def rerun(call: Call, seed: int = 0) -> Tensor:
            return self._canonical_outputs(call, _cpu_outputs(call, seed))[at]

        far = tolerances.beyond_rounding(self._before, actual, expected, rerun, self._is_strict)
        # An op on which the CPU disagrees with itself has no answer to compare with.
        if far.any() and _has_same_bytes(rerun(self._before, seed=1), expected):
            return tolerances.describe(far, actual, expected)
        return None


class CrossCheck:
    """Make one before the device runs the call: it keeps what the call is about to overwrite."""

    def __init__(self, call: Call, is_strict: bool = True) -> None:
        """Unless it is strict, it looks for gross differences only, and at slices of a large call."""
        self.call = call
        self.is_conclusive = self.is_large = self.may_tell_more = False
        self._is_strict = is_strict
        written = {storage_id(tensor) for argument, tensor in call.tensors if is_written(call, argument)}
        needed = (t for argument, t in call.tensors if storage_id(t) in written and not is_overwritten(call, argument))
        self._saved = {id(tensor): (tensor, tensor.clone()) for tensor in needed}
        self._before = call.map_tensors(lambda _, tensor: self._saved.get(id(tensor), (tensor, tensor))[1])

    @classmethod
    def start(cls, rules: OpRules, call: Call, is_strict: bool = True) -> Self | None:
        """None where there is nothing to check, or no memory to check it in."""

        def start() -> Self | None:
            is_copy = rules.role is Role.TRANSFER and (call.get("non_blocking") or is_plain_copy(call))
            if not is_checkable(rules) or not is_strided(call) or is_copy:
                return None
            is_too_large = not is_strict and slices.elements(call, []) > slices.MAX_ELEMENTS and not axes_of(call)
            is_too_large &= bool(call.op.written)  # only then does starting cost a copy
            return None if is_too_large else cls(call, is_strict)

        return _or_none(call, start)

    @cached_property
    def whole(self) -> Comparison:
        return Comparison(self._before, self._is_strict)

    def has_empty_result(self) -> bool:
        """By the CPU, which can be asked before the device is."""
        return bool(_or_none(self.call, lambda: self.whole.has_empty_result))

    def difference(self, result: Any) -> str | None:
        """How the device's result, or what it wrote, is wrong."""
        self.is_conclusive = self.may_tell_more = False
        results = list(result) if isinstance(result, tuple) else [result] * bool(self.call.op.result_count)
        whole = slices.Slice(self._before, self.call, results)
        try:
            parts = [whole] if self._is_strict else list(slices.slices_of(whole))
        except slices.WrongShape as error:
            return str(error)
        for part in parts:
            self.is_large, self.may_tell_more = part is not whole, True
            comparison = self.whole if part is whole else Comparison(part.before, False, part.whole)
            if problem := comparison.difference(_outputs(part.after, tuple(part.results))):
                return f"in a slice, {problem}" if self.is_large else problem
            self.is_conclusive |= comparison.is_conclusive
        return None

    def undo(self) -> None:
        """Puts back what the device has overwritten, so that the call can run again."""
        for tensor, before in self._saved.values():
            take_layout(tensor, before)
            raw_bytes.unexpanded(tensor).copy_(before[tuple(map(slice, raw_bytes.unexpanded(tensor).shape))])

    def run(self, work: Callable[[], Any]) -> tuple[Any, str | None]:
        """Runs, compares, and undoes a wrong result. Returns the result, and what is wrong with it."""
        if (result := work()) is NotImplemented:
            return result, None
        if problem := _or_none(self.call, partial(self.difference, result)):
            thread.run_as_own(self.undo)
        return result, problem


def _or_none(call: Call, work: Callable[[], Any]) -> Any:
    """A check that fails must not stop the user's call."""
    try:
        return thread.run_as_own(work)
    except Exception as error:
        if call.op.namespace == "aten":  # a library's kernel is the user's code too
            raise_if_from_user(error)
        log.debug("dispatchguard: %s is not checked: %s", call, error)
        return None
