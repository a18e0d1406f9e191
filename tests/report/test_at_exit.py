"""What a process leaves behind, however it ends."""

import json
import os
import random
import signal

import pytest
from support import run_on_device, run_python

from dispatchguard import Report
from dispatchguard.report.live_file import LiveFile

WORK = """
import ctypes, os, signal, subprocess, sys, threading, time
def work():
    with dispatchguard.guard():
        for _ in range(3):
            torch.ones(1, device="mps")[:0].sum()
def terminate(): os.kill(os.getpid(), signal.SIGTERM)
"""
ENDINGS = {
    "default action": ("work(); assert signal.getsignal(15) == signal.SIG_DFL; terminate()", -signal.SIGTERM),
    "handler set before": ("signal.signal(15, lambda *_: sys.exit(7)); work(); terminate()", 7),
    "handler set after, with no clean-up": ("work(); signal.signal(15, lambda *_: os._exit(7)); terminate()", 7),
    "ignored": ("signal.signal(15, signal.SIG_IGN); work(); terminate()", 0),
    "on another thread": ("t = threading.Thread(target=lambda: (work(), terminate())); t.start(); t.join()", -15),
    "blocked in C with the GIL": (
        "work(); subprocess.Popen(['sh', '-c', 'sleep 0.3; kill $PPID']); libc = ctypes.PyDLL(None); "
        "libc.sleep(60); libc._exit(9)",
        -signal.SIGTERM,
    ),
    "killed": ("work(); os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_report_is_whole_and_the_program_ends_as_it_would(tmp_path, ending):
    code, returncode = ENDINGS[ending]
    child = run_on_device(WORK + code, cwd=tmp_path, DISPATCHGUARD_REPORT="out.json")
    assert (child.returncode, child.stderr) == (returncode, "")
    (path,) = tmp_path.iterdir()
    assert [(event["action"], event["count"]) for event in json.loads(path.read_text())["events"]] == [("empty", 3)]


def test_the_live_file_equals_the_report_after_every_step(tmp_path):
    choose, report, live = random.Random(0).choice, Report(), LiveFile(tmp_path / "out.json")
    for step in range(200):
        where = choose(["a.py", 'é"%s\n.py']), choose(range(1, 9))
        live.update(report.record("op", "rule", "cpu", "Why.", where, choose([0, 10**12]), choose([0.25, 1000.0])))
        if step % 50 == 7:
            report.add_note(str(step), f'note "{step}"')
            live.set_notes(report._notes.values())
        document = json.loads((tmp_path / "out.json").read_text())
        assert document["events"] == report.to_dict()["events"]
        assert document.get("notes", []) == list(report._notes.values())
    live.close()


def test_the_live_file_is_still_json_when_the_disk_fills_up(tmp_path, monkeypatch):
    report, live, write = Report(), LiveFile(tmp_path / "out.json"), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: write(file, data[: 500 - offset], offset))
    with pytest.raises(OSError):
        for line in range(1, 9):
            live.update(report.record("op", "rule", "cpu", "Why.", ("a.py", line)))
    live.close()
    assert json.loads((tmp_path / "out.json").read_text())["events"] == report.to_dict()["events"][:-1] != []


@pytest.mark.parametrize("uses_the_device", [False, True])
def test_only_a_process_that_used_the_device_replaces_the_last_report(tmp_path, uses_the_device):
    (tmp_path / "out.json").write_text('{"events": "last"}')
    code = f"torch.ones(2, device={'mps' if uses_the_device else 'cpu'!r}).sum()"
    child = run_on_device(code, cwd=tmp_path, DISPATCHGUARD=1, DISPATCHGUARD_REPORT="out.json")
    assert (child.returncode, child.stderr) == (0, "")
    assert json.loads((tmp_path / "out.json").read_text())["events"] == ([] if uses_the_device else "last")


def test_without_the_device_there_is_still_a_file_to_read(tmp_path):
    run_python("import torch", cwd=tmp_path, DISPATCHGUARD=1, DISPATCHGUARD_REPORT="out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == {"version": 1, "events": []}


def test_the_variable_alone_gives_one_line_for_time_lost_to_the_cpu():
    child = run_on_device(
        """
        from dispatchguard.guards import process
        torch.ones(2, device="mps").sum()
        process.guard.report.record("op", "mps-float64", "cpu", "Why.", ("/app/fit.py", 12), seconds=3600)
        """,
        DISPATCHGUARD=1,
    )
    (line,) = child.stderr.splitlines()
    for part in ("3600.0 s (100% of the time)", "fit.py:12", "DISPATCHGUARD_FLOAT64=float32", "dispatchguard run"):
        assert part in line
