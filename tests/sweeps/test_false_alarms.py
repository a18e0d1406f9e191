"""false_alarms.py is meant for a CUDA GPU. This keeps it working, on the stand-in."""

import json
import time
from collections import deque
from functools import partial

import false_alarms
import jobs
import pytest
from standin.running import child_on_standin

pytestmark = pytest.mark.slow


def sweep(folder, mode, *options):
    child = child_on_standin(false_alarms.__file__, mode, "--device", "mps", "--out", folder, *options)
    records = map(json.loads, (folder / f"{mode}.jsonl").read_text().splitlines())
    return child, [record for record in records if "end" not in record]


def test_only_a_broken_kernel_raises_an_alarm(tmp_path):
    child, records = sweep(tmp_path, "alarms", "--parts", "opinfo", "--ops", "addmm,cumsum", "--plant", "cumsum")
    assert [record["subject"] for record in records if record["alarms"]] == ["cumsum float32"]
    assert child.returncode == 1
    assert "ALARM aten.cumsum" in child.stdout
    assert "float32[5, 5, 5]" in child.stdout


def test_a_model_is_checked_once(tmp_path):
    pytest.importorskip("transformers")
    child, (first, second) = sweep(tmp_path, "cost", "--parts", "steps", "--size", "tiny", "--models", "gpt2")
    assert child.returncode == 0, child.stdout
    assert first["checks"] > 0
    assert second["checks"] == 0


def _slow():
    yield {"part": 1}
    time.sleep(600)


def test_the_deadline_keeps_what_was_sent():
    queue = deque([jobs.Job("broken", partial(int, "x")), jobs.Job("slow", _slow), jobs.Job("late", _slow)])
    context = jobs.context_for("cpu", ())
    found = [record.get("end", record) for _, record in jobs.results(queue, context, 1, time.monotonic() + 10)]
    assert found == ["failed", {"part": 1}, "out of time", "not started"]
