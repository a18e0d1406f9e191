"""Finds the ops that a node lowers to, and judges them, without lowering the program."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import ABOVE_KERNELS, ExcludeKeys, QuietMode
from dispatchguard._torch.fx import SYMBOLS, fake_mode_for, tree_leaves
from dispatchguard._torch.operators import operator_of
from dispatchguard._util import first_line
from dispatchguard.graphs.export.targets import ExportTarget
from dispatchguard.graphs.symbolic import UNDECIDED, Judgement, assuming
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call, TracedCall, tensors_in
from dispatchguard.policy.rules.schema import Entry

_OPAQUE = Entry(id=UNDECIDED.entry.id, reason="What this op lowers to cannot be told from shapes and dtypes alone.")

# These state facts about metadata, or mark where autograd stops. No kernel comes of them.
_NO_KERNEL = frozenset(
    f"aten.{name}"
    for name in "sym_size sym_numel sym_stride sym_storage_offset sym_constrain_range sym_constrain_range_for_size "
    "_assert_scalar _assert_tensor_metadata _assert_async detach detach_ lift_fresh_copy lift_fresh".split()
)


class Step(NamedTuple):
    """One op that a node lowers to, and why the target cannot run it, if it cannot."""

    call: TracedCall
    judgement: Judgement | None
    # Where its operands come from: the node's own, numbered from 0, and then the steps before this one.
    sources: tuple[int, ...]


def runs_a_kernel(call: Call) -> bool:
    return call.op.packet not in _NO_KERNEL


class _DecompositionMode(QuietMode):
    def __init__(self, target: ExportTarget, call: Call) -> None:
        super().__init__()
        self.target = target
        self.steps: list[Step] = []
        self._first_step = len(call.tensors)
        self._sources = {id(tensor): at for at, (_, tensor) in enumerate(call.tensors)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # how a fake tensor is asked for its device
            return func(*args, **kwargs or {})
        call = Call(operator_of(func), args, kwargs or {})
        if not runs_a_kernel(call):
            return args[0] if "detach" in call.op.packet else func(*args, **call.kwargs)
        if self.target.decomposes(call.op):
            with self:
                if (result := self.target.inside(call)) is not NotImplemented:
                    return result
        result = func(*args, **call.kwargs)
        sources = tuple(self._sources[id(tensor)] for _, tensor in call.tensors if id(tensor) in self._sources)
        self._sources |= {id(tensor): self._first_step + len(self.steps) for tensor in tensors_in(result)}
        self.steps.append(Step(TracedCall(call.op, args, call.kwargs, result), None, sources))
        return result

    def live_steps(self, result: Any) -> list[Step]:
        """Lowering drops what a decomposition computes and nobody reads."""
        live = {self._sources.get(id(tensor)) for tensor in tensors_in(result)}
        numbers = {at: at for at in range(self._first_step)}
        numbered = list(enumerate(self.steps, self._first_step))
        for number, step in reversed(numbered):
            if number in live or step.call.op.written or isinstance(step.call.result, SYMBOLS):
                live |= {number, *step.sources}
        kept = [(number, step) for number, step in numbered if number in live]
        numbers |= {number: at for at, (number, _) in enumerate(kept, self._first_step)}
        return [step._replace(sources=tuple(numbers[source] for source in step.sources)) for _, step in kept]


class Inspector:
    """Finds and judges the steps of each node. It caches them, since a model repeats its layers."""

    def __init__(self, target: ExportTarget) -> None:
        self.target = target
        self._known: dict[Hashable, list[Step]] = {}

    def steps(self, call: TracedCall) -> list[Step]:
        if not runs_a_kernel(call):
            return []
        key = call.op, _signature((call.args, sorted(call.kwargs.items())))
        if key not in self._known:
            self._known[key] = self._inspect(call)
        return self._known[key]

    def _inspect(self, call: TracedCall) -> list[Step]:
        whole = [Step(call, self.target.judge(call), tuple(range(len(call.tensors))))]
        if whole[0].judgement is not None or not self.target.decomposes(call.op):
            return whole
        values = tree_leaves((call.args, call.kwargs, call.result))
        try:
            with assuming(values, {}), fake_mode_for(values), ExcludeKeys(ABOVE_KERNELS):
                # Aliases: an op inside may change its operand's metadata, and one tensor may fill two arguments.
                fresh = call.map_tensors(lambda argument, tensor: tensor.detach())
                with _DecompositionMode(self.target, fresh) as decomposition:
                    result = self.target.inside(fresh)
        except Exception as error:
            said = first_line(error)
            return [whole[0]._replace(judgement=Judgement(Verdict(_OPAQUE, "cpu", f"Torch said: {said}")))]
        if result is NotImplemented:
            return [whole[0]._replace(judgement=self.target.judge(call, as_whole=True))]
        steps = decomposition.live_steps(result)
        return [step._replace(judgement=self.target.judge(step.call, as_whole=True)) for step in steps]


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        layout = (value.stride(), value.storage_offset()) if value.layout is torch.strided else value.layout
        return value.dtype, str((value.shape, layout))
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), str(value) if isinstance(value, SYMBOLS) or not isinstance(value, Hashable) else value
