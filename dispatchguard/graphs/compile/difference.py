"""How one run of a compiled graph differs from the eager run, beyond what rounding can do to that graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from dispatchguard._torch.fx import tree_leaves
from dispatchguard.graphs.compile.eager_graph import EagerGraph, is_draw, name_of
from dispatchguard.graphs.compile.reference import Reference, Variant, is_float, unknowable
from dispatchguard.intercept.state import thread
from dispatchguard.verification import tolerances
from dispatchguard.verification.comparison import host_tensor
from dispatchguard.verification.sampling import WHOLE_ELEMENTS
from dispatchguard.verification.tolerances import is_inexact, widened

_VARIANTS = (1, -1, 0, 2, -2, 3, -3, 4, -4)
_MARGIN = 4
_EDGE = 2048  # elements at either end, where a kernel's last block and its bounds checks are


class Difference(NamedTuple):
    """The outcome of comparing a compiled run with the eager one."""

    problem: str = ""
    is_conclusive: bool = False  # whether code that is wrong throughout would have shown
    is_all_finite: bool = False
    is_comparable: bool = True  # False: every result rests on a random draw


def sample_of(tensor: Tensor, count: int = WHOLE_ELEMENTS) -> Tensor:
    """A copy on the host: of all its elements, or of both ends and an even spread. Layout plays no part."""

    def take() -> Tensor:
        flat = tensor
        if tensor.numel() > count:
            flat, edge = tensor.flatten(), min(_EDGE, count // 4)
            flat = torch.cat([flat[:edge], tolerances.thinned(flat, count // 4), flat[-edge:]])
        return host_tensor(flat).flatten().clone()  # type: ignore[union-attr]

    return thread.run_as_own(take, guarded=True, trial=True)


def has_overflow(tensor: Tensor) -> bool:
    """Whether there is a NaN or a positive infinity. Minus infinity does not count, as masks are made of it."""
    return is_float(tensor) and tensor.numel() > 0 and not tensor.max() < torch.inf


@dataclass
class _Suspect:
    """A result with elements that one op's rounding does not explain. Samples stand for the tensors."""

    actual: Tensor
    expected: Tensor
    before: Tensor | None  # for an input that is written
    epsilon: float
    follows_overflow: bool
    variants: list[Tensor] = field(default_factory=list)

    def far(self, values: Tensor, slack: float = 0.0) -> Tensor:
        far = tolerances.far_elements(values, self.expected, self.epsilon, slack, False, self.before)
        return far & widened(self.expected).isfinite()

    def is_explained(self) -> bool:
        """Whether the variants stray as far, in about as many elements. A flipped comparison strays by any amount."""
        slack = 0.0
        if is_inexact(self.expected.dtype):
            shifts = (widened(each) - widened(self.expected) for each in self.variants)
            slack = _MARGIN * max((_median(shift) for shift in shifts), default=0.0)
        strays = max((int(self.far(each, slack).sum()) for each in self.variants), default=0)
        return int(self.far(self.actual, slack).sum()) <= _MARGIN * strays


def _median(shift: Tensor) -> float:
    """Zero where few elements have moved at all, as those are counted."""
    return tolerances.typical(shift) if _MARGIN * int(shift.count_nonzero()) > shift.numel() else 0.0


def difference(graph: EagerGraph, before: list[Any], after: list[Any], results: Any) -> Difference:
    """`before` are the inputs as the compiled run found them, and `after` as it left them. It may draw numbers."""
    pairs = zip(graph.outputs, tree_leaves(results), strict=True)
    given = {node: value for node, value in pairs if isinstance(node, Node) and isinstance(value, Tensor)}
    earlier = dict(zip(graph.inputs, before, strict=True))
    actual = given | {node: value for node, value in zip(graph.inputs, after, strict=True) if node in graph.written}
    unknown = unknowable(graph)
    has_loose_sizes = any(node.meta.get("unbacked_bindings") for node in graph.nodes)
    suspects: dict[Node, _Suspect] = {}
    problems: list[str] = []
    telling: list[bool] = []
    finite: list[bool] = []

    def see(node: Node, value: Tensor) -> None:
        if node in unknown:
            if _is_lost(node, actual[node], value) and not reference.has_overflowed:
                problems.append(f"{_named(node)} is NaN throughout")
            return
        if (value.dtype, value.shape) != (actual[node].dtype, actual[node].shape):
            given.pop(node, None)
            shapes = (f"{each.dtype}{list(each.shape)}" for each in (actual[node], value))
            problems.extend(["{} is {}, and not {}".format(_named(node), *shapes)] * (not has_loose_sizes))
            return
        old = sample_of(earlier[node]) if node in earlier else None
        epsilon = tolerances.epsilon_of([value.dtype])
        each = _Suspect(sample_of(actual[node]), sample_of(value), old, epsilon, reference.has_overflowed)
        wanted = widened(each.expected)
        shown = (wanted != 0) & wanted.isfinite() if old is None else (wanted != widened(old)) & wanted.isfinite()
        telling.append(bool(shown.any()))
        finite.append(not wanted.isnan().any())
        if not torch.equal(widened(each.actual), wanted) and each.far(each.actual).any():
            suspects[node] = each
            if not is_inexact(value.dtype):
                given.pop(node, None)  # a wrong index may be out of range

    def see_variant(node: Node, value: Tensor) -> None:
        if (suspect := suspects.get(node)) is not None:
            if value.shape == actual[node].shape:
                suspect.variants.append(sample_of(value).to(suspect.expected.dtype))
            if value.shape != actual[node].shape or suspect.is_explained():
                del suspects[node]

    reference = Reference(graph, given, see)
    reference.results(list(before))
    for seed in _VARIANTS:
        if suspects:
            variant = Variant(graph, reference, see_variant, seed)
            thread.run_as_own(partial(variant.results, list(before)), guarded=True, trial=True)
    if not suspects and not problems:
        return Difference("", any(telling), all(finite), bool(telling))
    # Right kernels differ over infinite operands, as in a step that GradScaler skips.
    if thread.run_as_own(lambda: any(map(has_overflow, before)), guarded=True, trial=True):
        return Difference()
    problems += [_described(node, each) for node, each in suspects.items() if not each.follows_overflow]
    return Difference(next(iter(problems), ""))


def _is_lost(node: Node, actual: Tensor, expected: Tensor) -> bool:
    """All that can be told of a result that rests on other random numbers."""
    source = node.all_input_nodes[0] if not name_of(node) and node.all_input_nodes else node
    if not is_float(actual) or not actual.numel() or (source is not node and (not is_draw(source) or node.args[1])):
        return False
    return bool(sample_of(actual, _EDGE).isnan().all() and sample_of(expected).isfinite().all())


def _named(node: Node) -> str:
    return "an input that it writes" if node.op == "placeholder" else f"its result `{node.name}`"


def _described(node: Node, suspect: _Suspect) -> str:
    found = tolerances.describe(suspect.far(suspect.actual), suspect.actual, suspect.expected) or ""
    return f"in {_named(node)}, " + found.replace("the CPU's", "the eager")
