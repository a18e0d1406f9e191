"""The report of an audit."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch.fx import Node

from dispatchguard._util import printable
from dispatchguard.graphs.export.lowering import Step
from dispatchguard.graphs.nodes import source_line
from dispatchguard.policy.ops.call import dtype_name, results_of
from dispatchguard.report import Event, Report
from dispatchguard.report.files import Saved
from dispatchguard.report.layout import Page, Table, counted


def reason_of(step: Step) -> str:
    assert step.judgement is not None
    verdict, condition = step.judgement
    return " ".join(filter(None, (verdict.entry.reason, verdict.detail, condition and f"This holds if {condition}.")))


class AuditReport(Report):
    """What :func:`audit` returns: one event for each node and cause, so none if the target runs the whole program.

    Attributes:
        target (str): the target's name.
        nodes (int): how many nodes call an operator.
        unsupported_nodes (int): how many of those the target cannot run.
        partitions (int): the fewest pieces in which the target can run the rest.
    """

    def __init__(self, target: str) -> None:
        super().__init__()
        self.target = target
        self.nodes = 0
        self.unsupported_nodes = 0
        self.partitions = 0
        self._findings: list[Event] = []

    @property
    def events(self) -> list[Event]:
        return list(self._findings)

    @property
    def supported_share(self) -> float:
        """The share of ``nodes`` that the target can run, from 0 to 1."""
        return 1 - self.unsupported_nodes / self.nodes if self.nodes else 1.0

    def add(self, node: Node, op: str, step: Step, count: int) -> None:
        """Adds an event for a node that lowers to `count` unsupported steps like this one."""
        assert step.judgement is not None
        (verdict, condition), call = step.judgement, step.call
        tensors = call.operands or results_of(call)
        details = {
            "node": node.name,
            "lowered_op": call.op.name,
            "shapes": [[size if type(size) is int else str(size) for size in tensor.shape] for tensor in tensors],
            "dtypes": [dtype_name(tensor.dtype) for tensor in tensors],
        } | ({"condition": condition} if condition else {})
        event = Event.at(source_line(node), op, verdict.entry.id, verdict.action, reason_of(step))
        event.count, event.details = count, details
        self._findings.append(event)

    def add_saved(self, saved: Saved) -> None:
        """Adds the audit of another program for the same target."""
        self.nodes += saved.nodes
        self.unsupported_nodes += saved.unsupported_nodes
        self.partitions += saved.partitions
        self._findings += saved.events

    def clear(self) -> None:
        self._findings = []

    def _notes_after(self, elapsed: float | None) -> list[str]:
        return []

    def to_dict(self) -> dict[str, Any]:
        totals = ("target", "nodes", "unsupported_nodes", "supported_share", "partitions")
        return super().to_dict() | {name: getattr(self, name) for name in totals}

    def page(self, whole: bool = False) -> Page:
        """Never cut, since each row is something that the target cannot run."""
        supported = self.nodes - self.unsupported_nodes
        percent = 1000 * supported // self.nodes / 10 if self.nodes else 100  # rounded down: 100% means all
        headline = (
            f"{printable(self.target)} supports {supported} of {self.nodes} nodes ({percent:g}%), "
            f"in {counted(self.partitions, 'partition')}"
        )
        if not self._findings:
            return Page(headline)
        rows = Counter((_op(e), _operands(e), e.action, e.rule, e.location) for e in self._findings)
        headers = ("op", "operands", "action", "rule", "location", "nodes")
        reasons = dict.fromkeys(f"{event.rule}: {event.reason}" for event in self._findings)
        return Page(headline, [Table(headers, [(*row, count) for row, count in rows.items()])], list(reasons))


def _op(event: Event) -> str:
    inner = event.details["lowered_op"]
    return event.op if inner == event.op else f"{event.op} > {inner}"


def _operands(event: Event) -> str:
    pairs = zip(event.details["dtypes"], event.details["shapes"], strict=True)
    shown = [f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pairs]
    return " ".join(shown[:4]) + " ..." * (len(shown) > 4)
