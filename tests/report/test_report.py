"""Every intervention is counted by op, rule and the user's line."""

import inspect
import json
import logging

import torch
from support import sample

from dispatchguard import Report
from dispatchguard.report import events


def here(offset=0):
    return f"test_report.py:{inspect.currentframe().f_back.f_lineno + offset}"


def test_counts_by_op_rule_and_line(protect, device):
    matrix = sample(3, 3, device=device)
    with protect() as guard:
        for _ in range(3):
            torch.special.log_ndtr(matrix)
        torch.special.log_ndtr(matrix)
        lines = here(-2), here(-1)
    moved = matrix.nbytes + matrix.nbytes
    assert [(e.op, e.rule, e.action, e.count, e.location, e.bytes_moved) for e in guard.report.events] == [
        ("aten.special_log_ndtr.default", "missing-kernel", "cpu", 3, lines[0], 3 * moved),
        ("aten.special_log_ndtr.default", "missing-kernel", "cpu", 1, lines[1], moved),
    ]
    document = json.loads(json.dumps(guard.report.to_dict()))
    assert document.keys() == {"version", "events"}
    assert (document["version"], document["events"][0]["count"], document["events"][0]["file"]) == (1, 3, __file__)
    for text in (*lines, "aten.special_log_ndtr.default", "no kernel"):
        assert text in str(guard.report)


def test_the_line_is_the_users_inside_modules_and_in_backward(protect, device, rule_file):
    leaf = sample(3, device=device).requires_grad_()
    with protect(rules=[rule_file('ops = ["tanh", "tanh_backward"]', 'action = "cpu"')]) as guard:
        loss = torch.nn.Sequential(torch.nn.Tanh())(leaf).sum()
        loss.backward()
        assert [event.location for event in guard.report.events] == [here(-2), here(-1)]


def test_the_first_detour_of_each_op_is_logged_once(protect, device, caplog):
    matrix = sample(3, 3, device=device)
    with protect(), caplog.at_level(logging.INFO, "dispatchguard"):
        torch.special.log_ndtr(matrix), matrix[:0].sum()
        torch.special.log_ndtr(matrix)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "aten.special_log_ndtr.default" in record.message


def test_generated_lines_cannot_grow_it_without_end(monkeypatch):
    monkeypatch.setattr(events, "MAX_EVENTS", 10)
    report = Report()
    for line in range(1, 100):
        report.record("op", "rule", "cpu", "why", ("<generated>", line))
    assert (len(report.events), sum(event.count for event in report.events)) == (11, 99)


def test_users_text_stays_text():
    report = Report()
    report.record("op", "[bold]id[/bold] :smile:", "cpu", "red \x1b[31m\nnext", ("a[1].py", 1))
    assert "[bold]id[/bold] :smile:" in str(report).splitlines()[3]
    assert "a[1].py:1" in str(report)
    assert r"red \x1b[31m\nnext" in str(report)


def test_an_empty_report():
    assert (Report().to_dict(), str(Report())) == ({"version": 1, "events": []}, "dispatchguard: no interventions")
