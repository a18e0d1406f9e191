"""Writes dispatchguard/simulator/data/<release>.toml, for the installed torch or for each wheel that is named.

    python tools/simulator_data.py [torch-2.14.1-cp311-cp311-macosx_14_0_arm64.whl ...]

Upstream records failures by OpInfo entry, and the simulator needs them by op. So every entry is traced on a simulator
that refuses nothing. A failure that no missing kernel explains is put down to a job that no passing entry runs.
"""

from __future__ import annotations

import difflib
import re
import sys
import textwrap
import zipfile
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import upstream_record
from upstream_record import Record

from dispatchguard import simulator
from dispatchguard.simulator import kernels, refusals, releases
from dispatchguard.simulator.mac import INSTALLED_TORCH, Mac, Version, major_minor

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 complex64".split()

Gap = tuple[str, str]


class Trace(NamedTuple):
    entry: Any
    dtype: torch.dtype
    overloads: set[str]
    jobs: dict[Gap, None]  # in the order of their first calls
    reported: set[refusals.Refusal]
    errors: list[Exception]  # such as for float64, which no release has


def trace_entries() -> list[Trace]:
    traces: list[Trace] = []

    class TracedJob(kernels.Job):
        def __init__(self, op: Any, *rest: Any) -> None:
            super().__init__(op, *rest)
            self.overload, self.check_call = op.name().removeprefix("aten::"), self.note

        def note(self, arguments: refusals.Arguments) -> None:
            op, trace = refusals.functional(self.name), traces[-1]
            trace.overloads.add(self.overload)
            trace.jobs.update(((form, refusals.dtype_of(arguments)), None) for form in refusals.forms_of(op, arguments))
            trace.reported.update(refusal for refusal in refusals.reported_for(op) if refusal.applies(arguments))

    with (
        mock.patch.object(kernels, "Job", TracedJob),
        mock.patch.object(releases, "nearest", lambda version: releases.Release(frozenset(), frozenset())),
    ):
        simulator.install(worst_case=False, torch="99")
        for entry, dtype in upstream_record.pairs([getattr(torch, name) for name in DTYPES]):
            traces.append(Trace(entry, dtype, set(), {}, set(), []))
            traces[-1].errors.extend(upstream_record.errors(entry, dtype))
    return traces


def find_gaps(traces: list[Trace], record: Record, missing: set[str], version: Version) -> set[Gap]:
    verdicts = [(trace, record.verdict(trace.entry, trace.dtype)) for trace in traces]
    running = [trace for trace, verdict in verdicts if verdict == "passes"]
    running += [trace for trace, verdict in verdicts if verdict == "differs" and not trace.dtype.is_complex]
    failing = [trace for trace, verdict in verdicts if verdict == "fails"]
    working = {job for trace in running for job in trace.jobs}
    missing = missing.difference(*(trace.overloads for trace in running))  # `linalg_svd` sends its own to the CPU
    # An entry that fails in float32 too fails for another reason than its dtype.
    hopeless = {trace.entry.full_name for trace in failing if trace.dtype is torch.float32}
    suspects = []
    for trace in failing:
        is_explained = trace.overloads & missing or any(each.holds_on(Mac(torch=version)) for each in trace.reported)
        if not (is_explained or trace.errors or trace.entry.full_name in hopeless):
            jobs = [job for job in trace.jobs if job not in working and job[1] == str(trace.dtype).split(".")[1]]
            # A form such as "div:floor" is a suspect of its own only if the op works in another.
            jobs = [(op, dtype) for op, dtype in jobs if ":" not in op or (op.partition(":")[0], dtype) in working]
            suspects.append((trace.entry.name, jobs))
    gaps: set[Gap] = set()
    for name, jobs in sorted(suspects, key=lambda suspect: len(suspect[1])):
        if jobs and gaps.isdisjoint(jobs):
            gaps.add(max(jobs, key=lambda job: difflib.SequenceMatcher(None, job[0], name).ratio()))
    return gaps


def write(traces: list[Trace], record: Record, missing: set[str], version: Version) -> None:
    def words(key: str, names: set[str]) -> str:
        return f'{key} = """\n{textwrap.fill(" ".join(sorted(names)), 120)}\n"""\n' if names else ""

    gaps = find_gaps(traces, record, missing, version)
    path = releases.DATA / "{}.{}.toml".format(*version)
    text = f"# Written by tools/simulator_data.py.\n{words('missing', missing)}\n[gaps]\n"
    text += "".join(words(dtype, {op for op, its_dtype in gaps if its_dtype == dtype}) for dtype in DTYPES)
    path.write_text(text, encoding="utf-8")
    print(f"{path}: {len(missing)} missing kernels, {len(gaps)} dtype gaps")


def missing_kernels(root: Traversable) -> set[str]:
    native_functions = (root / "torchgen/packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    references = (root / "torch/_refs/linalg/__init__.py").read_text("utf-8")
    in_python = re.findall(r'mps_lib.impl\("aten::([\w.]+)"', references)
    return releases.missing_ops(releases.dispatch_keys(native_functions, in_python))


def main(wheels: list[str]) -> None:
    roots: dict[Version, Traversable] = {major_minor(Path(w).name.split("-")[1]): zipfile.Path(w) for w in wheels}
    traces = trace_entries()
    for version, root in (roots or {INSTALLED_TORCH: upstream_record.INSTALLED}).items():
        write(traces, upstream_record.read(root), missing_kernels(root), version)


if __name__ == "__main__":
    main(sys.argv[1:])
