"""Every intervention is counted by op, rule and the user's line."""

import inspect
import json
import logging
import pickle
import re
from html.parser import HTMLParser

import pytest
import torch
from support import run_on_device, sample

from dispatchguard import Event, GuardError, Report
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.cpu.shared_memory import is_unified
from dispatchguard.report import at_exit, costs
from dispatchguard.report.recorder import Recorder


def here(offset=0):
    return f"test_report.py:{inspect.currentframe().f_back.f_lineno + offset}"


def event(line=1, seconds=1.0, op="op", rule="rule", action="cpu", count=1, library=""):
    return Event(op, rule, action, "Why.", f"app.py:{line}", "app.py", count, seconds=seconds, library=library)


def report_of(*events, elapsed=None):
    report = Report()
    report.merge(events, [], elapsed)
    return report


def tables(text):
    """The rows of each table, as lists of cells."""
    blocks = [[re.split(r" *\| *", row) for row in block.splitlines() if "|" in row] for block in text.split("\n\n")]
    return [rows[1:] for rows in blocks if rows]


def test_counts_by_op_rule_and_line(protect, device):
    matrix = sample(3, 3, device=device)
    with protect() as guard:
        for _ in range(3):
            torch.special.log_ndtr(matrix)
        torch.special.log_ndtr(matrix)
        lines = here(-2), here(-1)
    moved = 0 if is_unified(device) else matrix.nbytes + matrix.nbytes
    assert [(e.op, e.rule, e.action, e.count, e.location, e.bytes_moved) for e in guard.report.events] == [
        ("aten.special_log_ndtr.default", "missing-kernel", "cpu", 3, lines[0], 3 * moved),
        ("aten.special_log_ndtr.default", "missing-kernel", "cpu", 1, lines[1], moved),
    ]
    document = json.loads(json.dumps(guard.report.to_dict()))
    assert document.keys() - {"notes", "overhead"} == {"version", "events", "elapsed"}
    assert all(0 < event["seconds"] < document["elapsed"] for event in document["events"])
    assert (document["version"], document["events"][0]["count"], document["events"][0]["file"]) == (1, 3, __file__)
    for text in (*lines, "aten.special_log_ndtr.default", "no kernel"):
        assert text in str(guard.report)


def test_the_line_is_the_users_inside_modules_and_in_backward(protect, device, rule_file):
    leaf = sample(3, device=device).requires_grad_()
    with protect(rules=[rule_file('ops = ["tanh", "tanh_backward"]', 'action = "cpu"')]) as guard:
        loss = torch.nn.Sequential(torch.nn.Tanh())(leaf).sum()
        loss.backward()
        assert [event.location for event in guard.report.events] == [here(-2), here(-1)]


def test_the_first_fallback_of_each_op_is_logged_once(protect, device, caplog):
    matrix = sample(3, 3, device=device)
    with protect(), caplog.at_level(logging.INFO, "dispatchguard"):
        torch.special.log_ndtr(matrix), matrix[:0].sum()
        torch.special.log_ndtr(matrix)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "aten.special_log_ndtr.default" in record.message


def test_generated_lines_cannot_grow_it_without_end(monkeypatch):
    monkeypatch.setattr("dispatchguard.report.report.MAX_EVENTS", 10)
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


def test_the_costliest_line_is_first_though_no_one_op_of_it_is():
    spread = [event(line=7, seconds=1, op=f"op{n}", library=f"lib/a.py:{n}") for n in range(3)]
    report = report_of(event(line=2, seconds=0.5), event(line=3, seconds=2), *spread, elapsed=11)
    assert repr(report) == "<Report: 5 interventions took 5.500 s, 50% of 11.000 s; the costliest line is app.py:7>"
    lines, events = tables(str(report))
    assert [row[:2] for row in lines] == [["app.py:7", "3.0000"], ["app.py:3", "2.0000"], ["app.py:2", "0.5000"]]
    assert [float(row[1]) for row in events] == [2, 1, 1, 1, 0.5]
    assert events[1][-1] == "lib/a.py:0"


def test_a_long_table_is_cut_with_totals_and_keeps_what_is_alarming():
    alarming = [event(200, 0, rule="verify"), event(201, 0, action="reject")]
    report = report_of(*(event(line, seconds=line) for line in range(1, 101)), event(202, 0, rule="rare"), *alarming)
    (rows,) = tables(str(report))
    assert [row[0] for row in rows[:-2]] == [f"app.py:{line}" for line in (*range(100, 80, -1), 200, 201)]
    assert [row[:3] for row in rows[-2:]] == [["(81 more)", "3240.0000", "81"], ["(total)", "5050.0000", "103"]]
    assert "rare: Why." in str(report)
    assert len(tables(report.text(whole=True))[0]) == 103


@pytest.mark.parametrize(
    ("spent", "elapsed", "advice", "has_exit_line"),
    [
        (event(seconds=6), 10, [costs.USE_CPU], True),
        (event(seconds=2), 10, [], True),
        (event(seconds=2), 100, [], False),
        (event(seconds=0.01), 0.011, [], False),
        (event(seconds=0.01, count=100), 0.011, [costs.USE_CPU], False),
        (event(seconds=9, action="upcast"), 10, [], False),
        (event(seconds=2, rule="missing-kernel"), 10, [costs.REPLACE_OP], True),
        (event(seconds=2, rule="missing-kernel"), 100, [], False),
        (event(seconds=9, rule="mps-float64"), 10, [costs.LOWER_FLOAT64, costs.USE_CPU], True),
        (event(seconds=0, rule="mps-float64"), None, [costs.LOWER_FLOAT64], False),
        (event(seconds=9, rule="mps-float64", action="float32"), 10, [], False),
    ],
)
def test_advice_follows_the_share_of_time(spent, elapsed, advice, has_exit_line):
    report = report_of(spent, elapsed=elapsed)
    assert (report.notes, at_exit.summary_line(report) is not None) == (advice, has_exit_line)


def test_the_clock_runs_from_the_first_use_of_the_device_until_it_is_stopped(monkeypatch):
    now = 5
    monkeypatch.setattr("dispatchguard.report.report.perf_counter", lambda: now)
    report = Report()
    assert report.elapsed is None
    for now in (10, 12):  # noqa: B007
        Recorder(report).note_device_use()
    report.stop_clock()
    now = 20
    assert report.elapsed == 2
    report.resume_clock()
    assert report.elapsed == 10


def test_a_lowered_value_is_placed():
    report = Report()
    Recorder(report).record("aten.ones.default", Entry(id="mps-float64", reason="Why."), "float32")
    assert report.notes == [f"float64 was first lowered to float32 at {here(-1)}, in aten.ones.default."]


@pytest.mark.parametrize("found_by", ["verify", "aborted"])
@pytest.mark.parametrize("action", ["cpu", "decompose", "contiguous"])
def test_a_fault_is_one_warning_for_each_op(caplog, found_by, action):
    recorder = Recorder(Report())
    recorder.record("aten.a", Entry(id="other", reason="Why."), "cpu")
    caplog.clear()
    for op in ("aten.a", "aten.b", "aten.a"):
        recorder.record(op, Entry(id=found_by, reason="Why."), action, "two\nlines")
    line = here(-1)
    assert [(record.levelname, record.message.split()[1]) for record in caplog.records] == [
        ("WARNING", "aten.a"),
        ("WARNING", "aten.b"),
    ]
    assert all(line in record.message and "\n" not in record.message for record in caplog.records)


def test_recording_works_when_nothing_can_be_imported(tmp_path):
    child = run_on_device(
        """
        import logging, os, sys
        from dispatchguard.policy.rules.schema import Entry
        from dispatchguard.report import Report, at_exit
        from dispatchguard.report.recorder import Recorder

        class Importing(logging.Handler):
            def emit(self, record):
                import wave

        class Late:
            def __del__(self, write=os.write, is_finalizing=sys.is_finalizing):
                self.recorder.record("aten.late", self.entry, "cpu", made=self.dtype)
                write(1, b"%d %d" % (is_finalizing(), len(self.recorder.reports[0].events)))

        logging.getLogger("dispatchguard").addHandler(Importing())
        late = Late()
        late.recorder = Recorder(Report(), *at_exit.requested_reports())
        late.entry, late.dtype = Entry(id="verify", reason="Why."), torch.float64
        sys.modules["holder"] = type(sys)("holder")
        sys.modules["holder"].late = late
        del late
        """,
        DISPATCHGUARD_REPORT=tmp_path / "out.json",
    )
    assert (child.returncode, child.stdout, child.stderr) == (0, "1 1", "")


def test_users_text_stays_text_in_html():
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    tags, texts, report = set(), [], Report()
    report.record("<op>", "<b>&amp;", "cpu", "<script>x()</script>", ("<i>.py", 1), seconds=1, library="<u>.py:1")
    report.add_note("topic", "<img src=x>")
    Reader().feed(report._repr_html_())
    assert tags == {"div", "p", "table", "tr", "th", "td"}
    assert {"<op>", "<b>&amp;: <script>x()</script>", "<i>.py:1", "<u>.py:1", "<img src=x>"} <= set(texts)


def test_a_report_pickles_as_plain_data(protect, device):
    with protect(verify=True) as guard:
        sample(3, device=device).cumsum(0).double().sin()
        saved = pickle.dumps(guard.report)
    copy = pickle.loads(saved)
    assert b"torch" not in saved.replace(__file__.encode(), b"")
    assert copy.events == guard.report.events != []
    assert copy.to_dict() == pickle.loads(saved).to_dict()
    assert 0 < copy.elapsed < guard.report.elapsed
    assert copy.evidence.compared == guard.report.evidence.compared > 0
    with pytest.raises(GuardError, match="verify"):
        copy.save_rules("unwritten.toml")
