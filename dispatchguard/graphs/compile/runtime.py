"""Runs a compiled graph: reports its traced remedies, has it checked, and spares healthy runs the dispatch mode."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from dispatchguard._torch.dispatch import mode_at, mode_depth, modes_lifted
from dispatchguard._torch.fx import higher_order_name
from dispatchguard._torch.patching import Args, Kwargs
from dispatchguard._util import clear_if_full
from dispatchguard.graphs.compile.checked_graph import CheckedGraph
from dispatchguard.graphs.compile.eager_op import frame_at
from dispatchguard.intercept.active import active_engine
from dispatchguard.intercept.mode.mode import GuardMode
from dispatchguard.intercept.state import thread
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import NUMBERS
from dispatchguard.report.events import Location

_MAX_REMEMBERED = 1024


class Applied(NamedTuple):
    """A remedy that was traced into the graph."""

    op: str
    verdict: Verdict
    where: Location
    in_backward: bool


def repeats_its_calls(module: GraphModule) -> bool:
    """Whether inputs with the same metadata always lead to the same calls: no data steers it, and no foreign op."""
    return not any(
        node.meta.get("unbacked_bindings")
        or higher_order_name(node.target)
        or getattr(node.target, "namespace", "aten") not in ("aten", "prims")
        or getattr(node.meta.get("val"), "layout", torch.strided) is not torch.strided
        for node in module.graph.nodes
    )


class Runner:
    """Runs a compiled graph under the dispatch mode once, and later runs like it without, if the mode did nothing.

    Generated code leaves matrix products and the like to the dispatcher, where the device may yet refuse them.
    """

    def __init__(self, applied: list[Applied], repeats: bool, graph: CheckedGraph) -> None:
        self._applied = applied
        self._repeats = repeats
        self._graph = graph

    def run(self, compiled: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        engine, inputs = active_engine(), args[0] if len(args) == 1 and type(args[0]) is list else list(args)
        if engine is not None:
            for op, verdict, where, _ in self._applied:
                frame_at(where)(partial(engine.recorder.record, op, verdict.entry, verdict.action, verdict.detail))
        if not self._graph.is_settled(engine, inputs):
            return self._graph.run(engine, inputs)
        if (
            engine is None
            or not self._repeats
            or engine.options.verify
            or mode_depth() != 1
            or type(mode_at(0)) is not GuardMode
        ):
            return compiled(*args, **kwargs)
        kind, clean = (self, _unchecked_by_dynamo(inputs)), engine.caches.clean_graphs
        if kind in clean:
            with modes_lifted():
                return compiled(*args, **kwargs)
        watch = thread.watch()
        result = compiled(*args, **kwargs)
        if not watch.saw():
            clear_if_full(clean, _MAX_REMEMBERED)
            clean.add(kind)
        return result


def _unchecked_by_dynamo(inputs: list[Any]) -> Hashable:
    """Dynamo checks dtypes, shapes and strides, up to symbols, whose values come as inputs. That leaves offsets."""
    return tuple([x.storage_offset() if isinstance(x, Tensor) else x if type(x) in NUMBERS else None for x in inputs])
