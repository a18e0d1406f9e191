"""Follows each NaN and infinity from the op that made it, to tell one that spreads from one that is meant."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from dispatchguard._torch.autograd import OVERFLOW_CHECK
from dispatchguard._torch.dispatch import is_in_backward
from dispatchguard.diagnosis.causes import Cause, Kind, Oddity, can_be_odd, cause_of, oddities_among, oddities_in
from dispatchguard.diagnosis.marks import Marks
from dispatchguard.diagnosis.places import Place, innermost_module
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.roles import DATA_MOVERS, TRANSFERS, is_overwritten, is_written
from dispatchguard.policy.ops.subscripts import is_elementwise
from dispatchguard.remedies.cpu.fallback import transfer_for
from dispatchguard.verification.comparison import outputs_of

_MOST_KEPT = 16
_MOVERS = DATA_MOVERS | TRANSFERS
_CHOICES = re.compile(r"aten\.(arg(min|max)|multinomial|topk|sort|bernoulli_?|max\.dim|min\.dim)(\.|$)")
# What these save for their backward ops is partly uninitialised, or infinite by design.
_SAVES_STATE = re.compile(r"(attention|ctc_loss|log_sigmoid)(?!.*backward)")
_NO_DATA = frozenset({"logsumexp", "log_alpha", "buffer", "ord", "p"})  # in the last two, infinity names a norm
_TESTS = aten("isnan eq ne lt le gt ge nan_to_num nan_to_num_")
_TESTS_FOR_INFINITY = aten("isinf isposinf eq ne")
_DIVISIONS = aten("div div_ rsqrt rsqrt_ reciprocal reciprocal_")
_PADS = re.compile(r"aten\.(_foreach_)?(add|clamp|clamp_min)_?$")  # with which a small constant keeps zero away
_HALF_ZERO = 2.0**-25  # float16 rounds this, and anything smaller, to zero


@dataclass(eq=False)
class Origin:
    """The call that made a NaN or an infinity, which later results only inherit."""

    order: int
    place: Place
    made: Oddity
    cause: Cause
    is_in_backward: bool
    source: Origin | None = None  # of an infinity that was meant, and has turned into this
    reached: str = ""
    is_marker: bool = False  # the program supplied it, and has only moved it about, or it is a mask's infinity
    is_skipped: bool = False  # GradScaler has seen it, and has left the step out


class Spread:
    """Knows for each storage which call is behind its NaN or infinity. That knowledge ends with the storage.

    Masks and GradScaler make infinities in healthy runs, so one counts only once it has reached something that matters.
    """

    def __init__(self, order: itertools.count[int]) -> None:
        self.harmful: list[Origin] = []  # the earliest first
        self.first_harmless: Origin | None = None
        self.skipped_steps = 0
        self._order = order
        self._origins: Marks[tuple[Oddity, Origin]] = Marks()
        self._tested: Marks[Origin] = Marks()  # booleans and counts that tell of one
        self._unpadded: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()  # by an `eps` that was lost
        self._last_skipped = -1

    def before(self, call: Call) -> Call:
        """Looks at what the call is about to be fed. Returns it with operands that it will not overwrite."""
        for tensor in _read(call) if self._origins else ():
            origin = self._origin_of(tensor)
            if origin is not None and (not origin.reached or call.op.packet == OVERFLOW_CHECK):
                self._feed(call, tensor, origin)
        changed = [t for each, t in call.tensors if is_written(call, each) and not is_overwritten(call, each)]
        if call.op.packet in DATA_MOVERS:
            return call
        saved = {id(t): t.clone() if t.is_cpu else transfer_for(call).download(t) for t in filter(can_be_odd, changed)}
        return call.map_tensors(lambda _, tensor: saved.get(id(tensor), tensor)) if saved else call

    def failed(self, call: Call) -> None:
        """The call has raised an error, as `binary_cross_entropy` does for a NaN."""
        for tensor in _read(call):
            if (origin := self._origin_of(tensor)) is not None and Oddity.NAN in oddities_in(tensor):
                self._reach(origin, f"{call.op.packet}, which raised an error", True)

    def _origin_of(self, tensor: Tensor) -> Origin | None:
        """Where it has several, the one that wrote the worst of what it holds now."""
        if len(marks := self._origins.on(tensor)) > 1:
            held = oddities_in(tensor)
            marks.sort(key=lambda mark: (-(mark[0] & held).value, mark[1].is_marker, mark[1].order))
        return marks[0][1] if marks else None

    def _feed(self, call: Call, tensor: Tensor, origin: Origin) -> None:
        packet, what = call.op.packet, ""
        if packet == OVERFLOW_CHECK:
            if origin.is_in_backward and origin.cause.kind in (Kind.OVERFLOW, Kind.UNEXPLAINED):
                self.skipped_steps += origin.order > self._last_skipped
                origin.is_skipped, self._last_skipped = True, next(self._order)
            elif oddities_in(tensor):
                self._reach(origin, "the gradients, so that GradScaler skipped the step", True)
        elif _CHOICES.match(call.op.name):
            what = f"a choice that {packet} made"
        elif packet in TRANSFERS and not _dtype_made(call).is_floating_point and _dtype_made(call) != torch.bool:
            what = "" if _dtype_made(call).is_complex else "a conversion to integers"
        elif packet in _TESTS and origin.place.module is not None and not is_in_backward():
            what = "" if innermost_module() is not None or origin.is_in_backward else "the model's output"
        if what and Oddity.NAN in oddities_in(tensor):
            self._reach(origin, what, True)
        if packet in _DIVISIONS and origin.cause.kind is Kind.OVERFLOW and not origin.is_in_backward:
            # As in a norm whose squares overflow. A sigmoid that is written with `exp` rightly gives zero.
            is_divisor = tensor is call.operands[-1] and isinstance(call.get("other"), Tensor | None)
            if is_divisor and not re.search("exp|cosh|pow.Scalar", origin.place.op) and oddities_in(tensor):
                self._reach(origin, "a division, which made zeros of it")

    def after(self, call: Call, before: Call, result: Any, place: Callable[[], Place]) -> None:
        """`before` is what that method returned."""
        if call.op.packet == OVERFLOW_CHECK:
            return
        outputs, made_here = outputs_of(call, result), None
        if call.get("non_blocking"):
            torch.get_device_module(transfer_for(call).device.type).synchronize()
        for position, output in enumerate(outputs[:1] if _SAVES_STATE.search(call.op.packet) else outputs):
            if not isinstance(output, float | complex) and not can_be_odd(output):
                self._follow_exact(call, output)
                continue
            origin = None
            if found := oddities_in(output):
                inputs = _inputs(call, before, position if call.op.packet.startswith("aten._foreach_") else None)
                origin = self._inherited(call, inputs, found, place)
                if origin is None or (origin.cause.kind is Kind.MEANT and not _only_passes_on(call, inputs, found)):
                    origin = made_here = made_here or self._made(call, before, position, output, found, origin, place())
                if found is Oddity.NAN and isinstance(output, Tensor) and call.op.packet not in _MOVERS:
                    origin.is_marker = False
                if not isinstance(output, Tensor) or output.is_cpu:
                    self._reach(origin, "a result that the program read")
                elif isinstance(output, torch.nn.Parameter) and call.op.packet not in DATA_MOVERS:
                    self._reach(origin, "a parameter", True)
                elif output is call.get("running_var"):
                    self._reach(origin, "a norm's running statistics")
            if isinstance(output, Tensor):
                self._remember(call, output, (found, origin) if origin else None)

    def _follow_exact(self, call: Call, output: Any) -> None:
        """Booleans and integers hold no NaN, but may tell of one, as in `isnan(loss).any()`, or be its bytes."""
        if not (self._origins or self._tested) or not isinstance(output, Tensor | int):
            return
        output = output if isinstance(output, Tensor) else torch.tensor(output, device="cpu")
        is_read = output.is_cpu
        read = [tensor for each, tensor in call.tensors if not is_overwritten(call, each)]
        if call.op.packet in TRANSFERS and read and read[-1].dtype == torch.uint8:  # `torch.save` and `deepcopy`
            marks = self._origins.on(read[-1])
            for found, origin in marks:
                if is_read and found is not Oddity.MINUS_INFINITY:  # a mask may be among a model's buffers
                    self._reach(origin, "a tensor that the program saved")
            self._origins.write(output, marks[0] if marks else None)
        origins = [origin for tensor in read for origin in self._tested.on(tensor)]
        origins += filter(None, (self._found_by_test(call, tensor) for tensor in read))
        first = min(origins, key=lambda each: each.order, default=None)
        if not is_read:
            self._tested.write(output, first)
        elif first is not None:
            self._reach(first, "a test whose outcome the program read")

    def _found_by_test(self, call: Call, tensor: Tensor) -> Origin | None:
        if call.op.packet not in _TESTS | _TESTS_FOR_INFINITY or not (origin := self._origin_of(tensor)):
            return None
        # A model that looks for its own overflow goes on to clamp it.
        is_alarm = call.op.packet in _TESTS_FOR_INFINITY and origin.cause.kind is Kind.OVERFLOW
        sought = Oddity.NAN | Oddity.INFINITY if is_alarm and innermost_module() is None else Oddity.NAN
        return origin if not origin.is_marker and oddities_in(tensor) & sought else None

    def _remember(self, call: Call, output: Tensor, mark: tuple[Oddity, Origin] | None) -> None:
        self._origins.write(output, mark)
        if output.dtype == torch.float16 and (_loses_constant(call) or self._passes_on_zero(call)):
            self._unpadded[output.untyped_storage()] = True

    def _passes_on_zero(self, call: Call) -> bool:
        """As in `(variance + eps).sqrt()`."""
        return bool(self._unpadded) and "sqrt" in call.op.packet and is_elementwise(call.op) and self._is_unpadded(call)

    def _is_unpadded(self, call: Call) -> bool:
        return any(tensor.untyped_storage() in self._unpadded for tensor in _read(call))

    def _inherited(
        self, call: Call, inputs: list[tuple[Any, Any]], found: Oddity, place: Callable[[], Place]
    ) -> Origin | None:
        """That of the worst input. None if all were finite."""
        candidates = []
        for value, held in inputs:
            if not (oddities := oddities_in(held)):
                continue
            origin = self._origin_of(value) if isinstance(value, Tensor) else None
            if origin is None:
                is_constant = not isinstance(value, Tensor) or Oddity.NAN not in oddities
                cause = Cause(Kind.MEANT if is_constant else Kind.GIVEN)
                origin = Origin(next(self._order), place(), oddities, cause, is_in_backward(), is_marker=True)
            # A gradient that is infinite already explains a backward op, whatever the forward pass saved for it.
            is_gradient, is_made = origin.is_in_backward and not origin.is_marker, origin.cause.kind is not Kind.MEANT
            rank = is_gradient, Oddity.NAN in oddities, is_made, oddities.value, -origin.order
            candidates.append((rank, origin))
        return max(candidates, key=lambda pair: pair[0])[1] if candidates else None

    def _made(
        self, call: Call, before: Call, position: int, output: Any, found: Oddity, source: Origin | None, place: Place
    ) -> Origin:
        dtype = output.dtype if isinstance(output, Tensor) else torch.float64
        cause = cause_of(before, transfer_for(call), position, found, dtype)
        if cause.kind is Kind.ARITHMETIC and self._is_unpadded(call):
            cause = Cause(Kind.UNDERFLOW, torch.float16, torch.float32)
        origin = Origin(next(self._order), place, found, cause, is_in_backward(), source)
        if found is Oddity.NAN and (self.first_harmless is None or self.first_harmless.is_skipped):
            self.first_harmless = origin
        return origin

    def _reach(self, origin: Origin, what: str, does_damage: bool = False) -> None:
        """Without damage it has only been read, as a marker for missing data may be."""
        if origin.reached or (origin.is_marker and not does_damage):
            return
        origin.reached = what
        kept = [each for each in self.harmful if not each.is_skipped]
        self.harmful = sorted([*kept, origin], key=lambda each: each.order)[:_MOST_KEPT]


def _read(call: Call) -> list[Tensor]:
    return [tensor for each, tensor in call.tensors if can_be_odd(tensor) and not is_overwritten(call, each)]


def _inputs(call: Call, before: Call, member: int | None) -> list[tuple[Any, Any]]:
    """Each tensor and number that the call read, with what it held. Of a list op, those for one of its results."""
    pairs = []
    for name, argument in call.op.arguments.items():
        if not is_overwritten(call, argument) and name not in _NO_DATA:
            values, held = (
                each[name] if isinstance(each[name], list | tuple) else [each[name]] for each in (call, before)
            )
            both = list(zip(values, held, strict=True))
            pairs += both[member : member + 1] if member is not None and len(both) > 1 else both
    return pairs


def _only_passes_on(call: Call, inputs: list[tuple[Any, Any]], found: Oddity) -> bool:
    """Whether the output has nothing that the inputs lacked, apart from a mask's change of sign."""
    if is_in_backward() and call.op.packet not in _MOVERS and innermost_module() is None:
        return False  # no gradient is meant to be infinite
    given = oddities_among(held for _, held in inputs)
    return (
        found in given
        or Oddity.NAN in given
        or (Oddity.NAN not in found and call.op.packet in ("aten.neg", "aten.abs"))
    )


def _dtype_made(call: Call) -> torch.dtype:
    return call.get("dtype") or call["self"].dtype


def _loses_constant(call: Call) -> bool:
    numbers = (call.get(name) for name in ("other", "scalar", "min")) if _PADS.match(call.op.packet) else ()
    return any(type(number) is float and 0 < abs(number) <= _HALF_ZERO for number in numbers)
