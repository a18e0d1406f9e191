"""Prints the simulator's precision and recall against what PyTorch's own CI records of a Mac.

    python tools/simulator_score.py [--list]

A pair is an OpInfo entry and a dtype that the CPU has for it. Exits with 1 if either figure is below 95%.
"""

from __future__ import annotations

import argparse
from collections import Counter

import torch
import upstream_record

from dispatchguard import simulator

DTYPES = "float32 float16 bfloat16 int64 int32 uint8 bool complex64".split()
GAP = "a dtype gap taken from the record"


def cause_of(error: Exception) -> str:
    causes = {"own tests expect": GAP, "not currently implemented": "a missing kernel", "support float64": "float64"}
    return next((cause for words, cause in causes.items() if words in str(error)), "another refusal")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name each pair on which the two differ")
    arguments = parser.parse_args()
    simulator.install(worst_case=False, torch=torch.__version__)
    record = upstream_record.read(upstream_record.INSTALLED)
    found: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for entry, dtype in upstream_record.pairs([getattr(torch, name) for name in DTYPES]):
        verdict = record.verdict(entry, dtype)
        if verdict in ("differs", "untested"):
            counts["left out"] += 1
            continue
        error, fails = next(upstream_record.errors(entry, dtype), None), verdict == "fails"
        outcome = ("found" if fails else "false alarm") if error else ("missed" if fails else "passed")
        counts[outcome] += 1
        if outcome == "found":
            found[cause_of(error)] += 1
        elif arguments.list and outcome != "passed":
            print(f"{outcome}: {entry.full_name}, {dtype}", repr(error)[:140] if error else "")
    failures = counts["found"] + counts["missed"]
    precision, recall = counts["found"] / (counts["found"] + counts["false alarm"]), counts["found"] / failures
    print(f"torch {torch.__version__}, {counts.total()} pairs:", ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    print(f"precision {precision:.1%}, recall {recall:.1%}")
    for cause, count in found.most_common():
        print(f"  found by {cause}: {count} ({count / failures:.1%})")
    return int(min(precision, recall) < 0.95)


if __name__ == "__main__":
    raise SystemExit(main())
