"""The report says roughly what the guard itself cost."""

import copy
import json

from support import sample

from dispatchguard.report import Report, files


def test_healthy_calls_are_counted_and_saved(protect, device, tmp_path):
    matrix = sample(3, 3, device=device)
    with protect(verify=False) as guard:
        for _ in range(200):
            matrix.mm(matrix)
    with protect(verify=False):
        matrix.mm(matrix)  # another guard's
    calls, seconds = guard.report.overhead
    assert 199 <= calls <= 1000  # a kernel that is written in Python makes calls of its own
    assert seconds > 0
    assert f"{calls:,} intercepted calls" in str(guard.report)
    assert copy.deepcopy(guard.report).overhead == (calls, seconds)

    files.save(guard.report, path := tmp_path / "report.json")
    assert json.loads(path.read_text())["overhead"] == {"calls": calls, "seconds": seconds}
    saved, merged = files.load(path), Report()
    for _ in range(2):
        merged.merge(saved.events, saved.notes, saved.elapsed, saved.evidence, saved.overhead)
    assert merged.overhead == (2 * calls, 2 * seconds)


def test_the_checks_are_part_of_it(protect, device):
    with protect(verify=True) as guard:
        sample(3, 3, device=device).cumsum(0)
    assert guard.report.overhead.seconds > guard.report.evidence.seconds > 0


def test_another_guards_checks_are_no_part_of_it(protect, device):
    matrix = sample(3, 3, device=device)
    with protect() as first:
        matrix.mm(matrix)
    before = first.report.overhead
    with protect():
        matrix.cumsum(0)
    with protect() as third:
        matrix.mm(matrix)
    assert first.report.overhead == before
    assert third.report._own_check_seconds() == 0
