"""One call on the CPU, how the device's outputs differ from its own, and what their agreement would prove."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.axes import Operand, members
from dispatchguard.policy.ops.call import NUMBERS, Call
from dispatchguard.policy.ops.roles import TRANSFERS, is_overwritten, is_written
from dispatchguard.policy.ops.subscripts import is_elementwise
from dispatchguard.remedies.cpu.fallback import cpu_kernel, transfer_for
from dispatchguard.remedies.cpu.rng import run_seeded, uses_randomness
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.empty import CPU_EMPTY_FIXES
from dispatchguard.verification import proof, tolerances
from dispatchguard.verification.invariants import has_no_one_answer, invariant_of
from dispatchguard.verification.odd_values import has_non_finite_operand, overflowing, without_subnormals
from dispatchguard.verification.tolerances import is_inexact, widened

# In half precision, the CPU's kernels for these are very slow, or refuse the float32 tensors that a device saves.
_IN_FLOAT32 = re.compile(r"convolution|\.(add|badd)?b?mm$|\.linear|norm_backward|softmax")
_HALVES = (torch.float16, torch.bfloat16)
_TELLING_DRAWS = 256


def outputs_of(call: Call, result: Any) -> list[Any]:
    """The results, then whatever else the op wrote."""
    results = list(result) if isinstance(result, tuple) else [result] * bool(call.op.result_count)
    if len(outs := [tensor for argument, tensor in call.tensors if argument.is_out]) == len(results):
        # The caller gets its `out=` tensors back, whatever the kernel returns.
        results = [out if value is None else value for out, value in zip(outs, results, strict=True)]
    if wanted := call.get("output_mask") or call.get("grad_input_mask"):
        results = [value if is_wanted else None for value, is_wanted in zip(results, wanted, strict=False)]
    for argument, tensor in call.tensors:
        is_returned = call.op.result_count and (argument.is_out or argument.position == 0)
        if is_written(call, argument) and not is_returned:
            results.append(tensor)
    return [member for value in results for member in (value if isinstance(value, list) else [value])]


def host_tensor(value: Any) -> Tensor | None:
    if not isinstance(value, Tensor):
        return torch.tensor(value, device="cpu") if isinstance(value, int | float | complex) else None
    if value.layout is not torch.strided or value.is_quantized:
        return value.cpu().dequantize() if value.is_quantized else value.cpu().to_dense()
    return (value if value.is_cpu else HostTransfer(value.device).download(value)).resolve_conj().resolve_neg()


def _is_widened(call: Call) -> bool:
    if call.op.written or not _IN_FLOAT32.search(call.op.packet):
        return False
    return call.get("input_dtype") in _HALVES or any(tensor.dtype in _HALVES for tensor in call.operands)


def cpu_outputs(call: Call, seed: int = 0, earlier: dict[int, tuple[Tensor, bool]] | None = None) -> list[Any]:
    """Fills `earlier`, by the id of each tensor written, with what it held and whether the op reads that."""

    def scratch_for(argument: Any, tensor: Tensor) -> Tensor:
        if not is_written(call, argument):
            return tensor
        scratch = tensor.clone()
        if earlier is not None:
            earlier[id(scratch)] = tensor, not is_overwritten(call, argument)
        return scratch

    if _is_widened(call):
        call = tolerances.at_least(torch.float32, call)
    if "native_group_norm" in call.op.packet and not call.op.written:  # the CPU's kernel refuses a slice with gaps
        call = call.map_tensors(lambda _, tensor: tensor.contiguous())
    is_empty = any(tensor.numel() == 0 for tensor in call.operands[:2])
    kernel: Any = (is_empty and CPU_EMPTY_FIXES.get(call.op.name)) or cpu_kernel(call.op)
    scratch = call.map_tensors(scratch_for)
    result = (partial(run_seeded, kernel, seed) if uses_randomness(call) else kernel)(scratch)
    return list(map(host_tensor, outputs_of(scratch, result)))


def has_same_bytes(first: Tensor, second: Tensor) -> bool:
    """Compares bit for bit, so that a NaN equals itself, as it does not for `torch.equal`."""
    flat = (each.resolve_conj().resolve_neg().reshape(-1, 1).contiguous() for each in (first, second))
    runs = [each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in flat]
    # `torch.equal` takes one element at a time, whatever its size.
    is_aligned = all(each.numel() and not (each.numel() % 8 or each.storage_offset() % 8) for each in runs)
    return torch.equal(*(each.view(torch.int64) if is_aligned else each for each in runs))


class Comparison:
    """Runs a call on the CPU when it is made, and raises what the CPU raises."""

    def __init__(
        self,
        call: Call,
        is_strict: bool = True,
        left_out: frozenset[int] = frozenset(),
        has_infinite_operand: Callable[[], bool] | None = None,
        knows_earlier: bool = True,
    ) -> None:
        """`left_out` are the positions of results that are not to be compared.

        Where the call is a slice, `has_infinite_operand` speaks of the whole. Without `knows_earlier`, what the op
        overwrites is gone already.
        """
        self._is_strict, self._left_out = is_strict, left_out
        self._has_infinite_operand = has_infinite_operand or partial(has_non_finite_operand, call)
        transfer = transfer_for(call)
        overwritten = [t for each, t in call.tensors if knows_earlier and is_overwritten(call, each) and not t.is_cpu]
        self._before = transfer.to_host(call, {id(t): transfer.download(t) for t in overwritten if t.numel()})
        self._earlier: dict[int, tuple[Tensor, bool]] = {}
        self._expected = cpu_outputs(self._before, earlier=self._earlier)
        self._earlier = {key: each for key, each in self._earlier.items() if knows_earlier or each[1]}
        self._is_undefined = False

    @property
    def has_empty_result(self) -> bool:
        return any(first is not None and first.numel() == 0 for first in self._expected[:1])

    @cached_property
    def _compared(self) -> dict[int, Tensor]:
        try:
            expected = self._canonical_outputs(self._before, self._expected)
        except RuntimeError:
            return {}  # such as a factor of a singular matrix
        return {at: output for at, output in enumerate(expected) if output is not None and at not in self._left_out}

    def _held(self, output: Tensor) -> tuple[Tensor | None, bool]:
        """What a written tensor held before, if that is known, and whether the op reads it."""
        earlier, is_read = self._earlier.get(id(output), (None, False))
        return (earlier, is_read) if earlier is not None and earlier.shape == output.shape else (None, False)

    @cached_property
    def _telling(self) -> list[list[Tensor]]:
        """The outputs that a proof rests on, each with what it held before if that is known."""
        found: list[list[Tensor]] = []
        for output in self._compared.values():
            if not found or is_inexact(output.dtype):  # an index or a status is often rightly zero
                found.append([output] if (earlier := self._held(output)[0]) is None else [output, earlier])
        return found

    @cached_property
    def is_conclusive(self) -> bool:
        """Whether a kernel that is wrong throughout would have shown. Ask after `difference`."""
        if self._is_undefined or not self._telling:
            return False
        if not (count := self._telling[0][0].numel()):
            return "dynamic_output_shape" not in self._before.op.tags
        is_tiny_draw = uses_randomness(self._before) and count < _TELLING_DRAWS
        return not is_tiny_draw and any(proof.tells(*each) for each in self._telling)

    def weak_operands(self) -> set[Operand]:
        """The operands whose values prove little: zeros, padding, one value throughout, NaN, or repeated indices."""
        read = (each for each in members(self._before) if not is_overwritten(self._before, each[0]))
        return {operand for argument, operand, tensor in read if proof.is_weak(argument.name, tensor)}

    def has_blind_spot(self) -> bool:
        """Whether a kernel that is wrong in one part of an output could have passed."""
        return not all(proof.tells(*edge) for each in self._telling if each[0].numel() for edge in proof.edges(*each))

    def is_echo(self) -> bool:
        """Whether the result of an op that writes nothing is next to its first operand, or to a constant."""
        call = self._before
        if call.op.written or call.op.packet in TRANSFERS or not (call.operands and self._telling):
            return False
        return not uses_randomness(call) and proof.echoes(self._telling[0][0], call.operands[0])

    def draws(self, seed: int) -> Tensor:
        """The first output of a random op on the CPU."""
        return cpu_outputs(self._before, seed)[0]

    def difference(self, device_outputs: list[Any], only_gross_numbers: bool = False) -> str | None:
        """`only_gross_numbers`: count only a NaN or an infinity where the CPU is finite, or another integer."""
        outputs = [
            self._expected[at] if at in self._left_out else host_tensor(each) for at, each in enumerate(device_outputs)
        ]
        if len(outputs) != len(self._expected):
            return f"there are {len(outputs)} results where the CPU has {len(self._expected)}"
        if not self._compared or not (problem := self._difference(outputs, only_gross_numbers)):
            return None
        if has_no_one_answer(self._before):
            self._is_undefined = True
            return None
        if (flushed := without_subnormals(self._before)) is not None:  # Apple's GPUs read those as zero
            self._before, self._earlier = flushed, {}
            self._expected = cpu_outputs(flushed, earlier=self._earlier)
            del self._compared
            return self._difference(outputs, only_gross_numbers) and problem
        return problem

    def _difference(self, outputs: list[Any], only_gross_numbers: bool) -> str | None:
        try:
            actual = self._canonical_outputs(self._before, outputs)
        except (RuntimeError, IndexError) as error:
            return f"the results do not fit the operands: {str(error).splitlines()[0]}"
        pairs = {at: (actual[at], expected) for at, expected in self._compared.items()}
        if _is_widened(self._before):
            dtypes = {self._before.get("input_dtype"), *(tensor.dtype for tensor in self._before.operands)}
            for at, (got, wanted) in pairs.items():
                is_narrowed = got is not None and got.dtype in dtypes and not self._before.get("half_to_float")
                pairs[at] = got, wanted.to(got.dtype) if is_narrowed else wanted
        for got, wanted in pairs.values():
            if problem := "a result is missing" if got is None else tolerances.form_difference(got, wanted):
                return problem
        if uses_randomness(self._before):
            # Draws that are summed with other draws follow no distribution that one sample could show.
            self._is_undefined = bool(self._before.get("dropout_p") or self._before.get("dropout"))
            found: Iterator[str | None] = (
                tolerances.distribution_difference(*pair) for pair in pairs.values() if not self._is_undefined
            )
        else:
            found = (self._value_difference(at, *pair, only_gross_numbers) for at, pair in pairs.items())
        return next(filter(None, found), None)

    @staticmethod
    def _canonical_outputs(call: Call, outputs: list[Any]) -> list[Any]:
        invariant = invariant_of(call)
        has_data = all(tensor.numel() for tensor in call.operands[:1])
        return outputs if invariant is None else invariant(call, outputs) if has_data else outputs[:1]

    def _value_difference(self, at: int, actual: Tensor, expected: Tensor, only_gross_numbers: bool) -> str | None:
        if has_same_bytes(actual, expected):
            return None

        def rerun(call: Call, seed: int = 0) -> Tensor:
            return self._canonical_outputs(call, cpu_outputs(call, seed))[at]

        call = self._before
        if not only_gross_numbers:
            earlier, is_read = self._held(expected)
            before = earlier if is_read and not _is_unary(call) else None
            far = tolerances.beyond_rounding(call, actual, expected, rerun, self._is_strict, before)
        elif is_inexact(actual.dtype):
            far = widened(expected).isfinite() & ~widened(actual).isfinite()
        else:
            far = (actual != expected) & (not any(is_inexact(tensor.dtype) for tensor in call.operands))
        if far.any() and is_inexact(actual.dtype):
            far &= ~overflowing(call, actual, expected, self._has_infinite_operand)
        # An op on which the CPU disagrees with itself has no answer to compare with.
        if far.any() and has_same_bytes(rerun(call, seed=1).to(expected.dtype), expected):
            return tolerances.describe(far, actual, expected)
        return None


def _is_unary(call: Call) -> bool:
    """Such as `sin_`, which adds nothing to its operand, and whose error is no share of what it changes."""
    has_numbers = any(type(call[name]) in NUMBERS for name in call.op.arguments)
    return is_elementwise(call.op) and len(call.operands) == 1 and not has_numbers
