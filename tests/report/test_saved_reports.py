"""`dispatchguard report` shows and merges saved reports.

Of those in `released/`, commit eb2a78f wrote `verified.json`, and c75372e the others.
"""

import json
import pickle
from pathlib import Path

import pytest
import torch
from support import run_python, sample

import dispatchguard
from dispatchguard.cli import main
from dispatchguard.report import costs

RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def show(capsys):
    def show(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return show


def saved(path, elapsed=10, **fields):
    event = {"op": "op", "rule": "rule", "action": "cpu", "reason": "Why.", "location": "a.py:1", "count": 1} | fields
    path.write_text(json.dumps({"version": 1, "events": [event], "elapsed": elapsed}))
    return path


@pytest.mark.parametrize("name", ["fit.json", "three_guards.json", "audit.json", "verified.json"])
def test_a_released_report_opens_whole(show, name):
    old, new = json.loads((RELEASED / name).read_text()), json.loads(show(RELEASED / name, "--json"))
    assert new.pop("events") == [{"seconds": 0} | event for event in old["events"]]
    assert set(new.pop("notes", [])) >= set(old.get("notes", []))
    assert new == {key: value for key, value in old.items() if key not in ("events", "notes")}
    text = show(RELEASED / name)
    assert all(event[key] in text for event in old["events"] for key in ("op", "rule", "reason", "location"))


def test_a_released_audit_looks_as_it_did(show):
    assert show(RELEASED / "audit.json") == (RELEASED / "audit.txt").read_text()


def test_a_report_of_today_comes_back_the_same(show, device, tmp_path):
    with dispatchguard.guard() as guard:
        sample(3, device=device).double().sin()
    report = pickle.loads(pickle.dumps(guard.report))
    (tmp_path / "out.json").write_text(json.dumps(report.to_dict()))
    assert json.loads(show(tmp_path / "out.json", "--json")) == report.to_dict()
    assert show(tmp_path / "out.json") == f"{report}\n"


def test_an_audit_has_a_repr_and_html_and_pickles():
    program = torch.export.export(torch.nn.LogSigmoid(), (torch.ones(2, dtype=torch.float64),))
    report = dispatchguard.audit(program, target="executorch-vulkan")
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()
    assert repr(report).startswith("<AuditReport: executorch-vulkan supports 0 of 1 nodes")
    assert "float64[2]" in report._repr_html_()


def test_like_events_are_added_up_and_advice_is_for_the_whole(show, tmp_path):
    slow = saved(tmp_path / "slow.json", seconds=9, count=2, bytes_moved=5)
    slow.write_text(show(slow, "--json"))
    assert costs.USE_CPU in json.loads(slow.read_text())["notes"]
    quick = saved(tmp_path / "quick.json", elapsed=90, seconds=1, bytes_moved=1)
    other = saved(tmp_path / "other.json", library="lib/a.py:1")
    merged = json.loads(show(slow, quick, other, tmp_path / "." / "slow.json", "--json"))
    assert [(e["count"], e["bytes_moved"], e["seconds"]) for e in merged["events"]] == [(3, 6, 10), (1, 0, 0)]
    assert (merged["elapsed"], merged.get("notes")) == (110, None)


@pytest.mark.parametrize("order", [1, -1])
def test_no_share_is_given_unless_every_run_was_timed(show, tmp_path, order):
    files = [RELEASED / "fit.json", saved(tmp_path / "new.json", seconds=9)][::order]
    assert show(*files).startswith("dispatchguard: 154 interventions took 9.000 s; the costliest line is a.py:1\n")


def test_audits_merge_with_their_like_only(show, capsys, tmp_path):
    (tmp_path / "again.json").write_bytes((RELEASED / "audit.json").read_bytes())
    files = [RELEASED / "audit.json", RELEASED / "fit.json", tmp_path / "again.json"]
    assert [line for line in show(*files).splitlines() if line.startswith("dispatchguard")] == [
        "dispatchguard: executorch-vulkan supports 4 of 14 nodes (28.5%), in 2 partitions",
        "dispatchguard: 153 interventions",
    ]
    assert main(["report", "--json", *map(str, files)]) == 2
    assert "only audits for one target" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_an_editor_may_save_it(show, tmp_path, encoding):
    (tmp_path / "FIT.JSON").write_text((RELEASED / "fit.json").read_text(), encoding, newline="\r\n")
    assert show(tmp_path / "FIT.JSON") == show(RELEASED / "fit.json")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot read"),
        (b"", "is not a JSON report"),
        (b"\xff\x00\x80", "is not a JSON report"),
        (b"[1]", "Expected `object`"),
        (b'{"version": 2}', "upgrade dispatchguard"),
        (b'{"version": 1, "events": [{}]}', "missing required field `op`"),
        (b'{"version": 1, "events": [], "elapsed": NaN}', "out of range"),
        ((RELEASED / "audit.json").read_bytes().replace(b"lowered_op", b"other"), "lowered_op"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_one_line(capsys, tmp_path, content, expected):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    assert main(["report", str(RELEASED / "fit.json"), str(tmp_path / "bad.json")]) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert "bad.json" in error and expected in error


def test_reading_a_report_does_not_import_torch():
    code = (
        f"import sys, dispatchguard.cli as c; c.main(['report', {str(RELEASED / 'fit.json')!r}]); print(*sys.modules)"
    )
    words = run_python(code, DISPATCHGUARD_SIMULATE="").stdout.split()
    assert "aten.sin.default" in words and "torch" not in words
