"""The report of an audit."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch.fx import Node

from dispatchguard._util import printable
from dispatchguard.graphs.export.lowering import Step
from dispatchguard.graphs.nodes import source_line
from dispatchguard.policy.ops.call import dtype_name, results_of
from dispatchguard.report.events import Event, Report


def reason_of(step: Step) -> str:
    assert step.judgement is not None
    verdict, condition = step.judgement
    return " ".join(filter(None, (verdict.entry.reason, verdict.detail, condition and f"This holds if {condition}.")))


class AuditReport(Report):
    """One event for each node and cause, so no events means that the target supports the whole program."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self.target = target
        self.nodes = 0  # those that call an operator
        self.unsupported_nodes = 0
        self.partitions = 0  # the fewest pieces in which the target can run what it supports
        self._findings: list[Event] = []

    @property
    def events(self) -> list[Event]:
        return list(self._findings)

    @property
    def supported_share(self) -> float:
        return 1 - self.unsupported_nodes / self.nodes if self.nodes else 1.0

    def add(self, node: Node, op: str, step: Step, count: int) -> None:
        """`count` is how many steps like this one the node lowers to."""
        assert step.judgement is not None
        (verdict, condition), call = step.judgement, step.call
        tensors = call.operands or results_of(call)
        details = {
            "node": node.name,
            "lowered_op": call.op.name,
            "shapes": [[size if type(size) is int else str(size) for size in tensor.shape] for tensor in tensors],
            "dtypes": [dtype_name(tensor.dtype) for tensor in tensors],
        } | ({"condition": condition} if condition else {})
        event = Report().record(op, verdict.entry.id, verdict.action, reason_of(step), source_line(node), count=count)
        event.details = details
        self._findings.append(event)

    def clear(self) -> None:
        self._findings = []

    @property
    def notes(self) -> list[str]:
        return []

    def to_dict(self) -> dict[str, Any]:
        totals = ("target", "nodes", "unsupported_nodes", "supported_share", "partitions")
        return super().to_dict() | {name: getattr(self, name) for name in totals}

    def __str__(self) -> str:
        from dispatchguard.report.tables import table_text

        supported = self.nodes - self.unsupported_nodes
        percent = 1000 * supported // self.nodes / 10 if self.nodes else 100  # rounded down: 100% means all
        summary = (
            f"dispatchguard: {self.target} supports {supported} of {self.nodes} nodes ({percent:g}%), "
            f"in {self.partitions} partition{'s' * (self.partitions != 1)}"
        )
        if not self._findings:
            return summary
        rows = Counter((_op(e), _operands(e), e.action, e.rule, e.location) for e in self._findings)
        table = table_text(
            ("op", "operands", "action", "rule", "location", "nodes"), [(*row, count) for row, count in rows.items()]
        )
        reasons = dict.fromkeys(printable(f"{event.rule}: {event.reason}") for event in self._findings)
        return "\n".join([summary, table, "", *reasons])


def _op(event: Event) -> str:
    inner = event.details["lowered_op"]
    return event.op if inner == event.op else f"{event.op} > {inner}"


def _operands(event: Event) -> str:
    pairs = zip(event.details["dtypes"], event.details["shapes"], strict=True)
    shown = [f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pairs]
    return " ".join(shown[:4]) + " ..." * (len(shown) > 4)
