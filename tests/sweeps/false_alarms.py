"""What the checks say and cost on a healthy GPU, whose kernels really differ from the CPU's.

`alarms` runs OpInfo's samples and twenty architectures, eager and compiled. `cost` measures each model's first two
steps, a second process on the same cache, and decoding with ever new lengths. Both stop after `--seconds`, and keep
what they have. `--device mps --size tiny --backend aot_eager` tries the script itself on the stand-in.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from functools import partial
from pathlib import Path

import harness
import jobs
from jobs import Job

_PARTS = {"alarms": ("opinfo", "eager", "compiled"), "cost": ("steps", "decoding")}
_MODEL_MODULES = "transformers.modeling_utils", "transformers.generation.utils", "torchvision", "timm"
_MB = 1e6


def _alarm_jobs(given):
    """The parts take turns, so that each has results at the deadline. Compiling takes longest, so it starts soonest."""
    import measurements

    shares = min(given.workers * 3 // 2, len(given.ops) or sys.maxsize)
    tasks, placed = given.tasks or tuple(measurements.steps.TASKS), []
    for at in range(shares):
        placed.append((at / shares, Job(f"opinfo {at}", partial(measurements.opinfo, given, at, shares))))
    for at, name in enumerate(given.models):
        run, place = partial(measurements.model, given, name), at / len(given.models)
        placed.append((place, Job(f"eager {name}", partial(run, tasks, None))))
        placed.append((place / 3, Job(f"compiled {name}", partial(run, [tasks[at % len(tasks)]], given.backend))))
    return [job for _, job in sorted(placed, key=lambda pair: pair[0])]


def _cost_jobs(given):
    import measurements

    found = [Job(f"decoding {on=}", partial(measurements.decoding, given, on)) for on in (True, False)]
    pairs = [(name, task) for task in given.tasks or ["train"] for name in given.models]
    return found + [Job(f"steps {' '.join(pair)}", partial(measurements.first_run, given, *pair)) for pair in pairs]


def _follower(job, record, last):
    """A second run follows a first, and OpInfo goes on after the entry that has ended a process."""
    import measurements

    if job.run.func is measurements.first_run and record.get("end") == "done":
        return [Job(job.name.replace("steps", "again"), partial(measurements.second_run, *job.run.args))]
    if job.run.func is measurements.opinfo and record.get("end") == "failed" and last:
        return [job._replace(run=partial(job.run, start=last["next"]))]
    return []


def _collect(given, deadline):
    preload = () if given.parts == ("opinfo",) else _MODEL_MODULES
    context = jobs.context_for(given.device, preload)
    planned = _alarm_jobs(given) if given.mode == "alarms" else _cost_jobs(given)
    queue, last = deque(job for job in planned if job.name.split()[0] in given.parts), {}
    for job, record in jobs.results(queue, context, given.workers, deadline):
        if "next" in record:
            last[job.name] = record
            continue
        at_entry = last.pop(job.name, {}) if "end" in record else {}
        queue.extendleft(_follower(job, record, at_entry))
        yield {"part": job.name.split()[0], "job": job.name, "subject": at_entry.get("subject", ""), **record}


def _print_alarm_totals(done):
    for part in filter(done.get, _PARTS["alarms"]):
        keys = ("samples",) if part == "opinfo" else ("graphs", "overflows") if part == "compiled" else ("overflows",)
        totals = [f"{sum(record.get(key, 0) for record in done[part])} {key}" for key in (*keys, "checks")]
        print(f"{part}: {len(done[part])} runs, {', '.join(totals)}")


def _print_costs(done):
    again = {record["subject"]: record["checks"] for record in done["again"]}
    print("| model | checks | seconds added | peak memory ratio | host MB added | checks in a second process |")
    print("|---" * 6 + "|")
    for record in done["steps"]:
        base, subject = record["unguarded"], record["subject"]
        cells = f"{record['seconds'] - base['seconds']:.2f}", f"{record['peak'] / base['peak']:.3f}"
        host = (record["host_peak"] - base["host_peak"]) / _MB
        print(f"| {subject} | {record['checks']} | {' | '.join(cells)} | {host:.0f} | {again.get(subject, '?')} |")
    for record in sorted(done["decoding"], key=lambda record: record["subject"]):
        spent = record.get("check_seconds", 0.0)
        print(
            f"decoding {record['subject']}, {record['seconds']:.0f} s: {record['tokens']} tokens, "
            f"{record.get('checks', 0)} checks in {spent:.2f} s ({spent / record['seconds']:.1%}), "
            f"device {record['device'] / _MB:.0f} MB, host {record['host'] / _MB:.0f} MB"
        )


def _summarize(mode, records):
    """Returns whether anything is amiss. What matters most is printed last."""
    done, alarms = defaultdict(list), defaultdict(dict)
    for record in records:
        if "end" not in record and "error" not in record:
            done[record["part"]].append(record)
        for alarm in record.get("alarms", ()):
            alarms[alarm["op"]].setdefault(f"{record['part']} {record['subject']}", alarm)
    events = Counter((each["rule"], each["action"]) for record in records for each in record.get("events", ()))
    print("other events:", ", ".join(f"{rule} {action} {count}" for (rule, action), count in events.most_common()))
    for record in (failed := [record for record in records if "error" in record]):
        print(f"FAILED {record['job']}: {record['subject']}: {record['error'].strip().splitlines()[-1][:200]}")
    for op, found in alarms.items():
        for where, alarm in list(found.items())[:3]:
            operands = alarm.get("details", {}).get("operands", "")
            print(f"ALARM {op} ({alarm['action']}) in {where}: {alarm['reason'][:250]} {operands[:250]}")
    if unfinished := [record["job"] for record in records if record.get("end") in ("out of time", "not started")]:
        print("UNFINISHED:", ", ".join(unfinished))
    _print_alarm_totals(done) if mode == "alarms" else _print_costs(done)
    print(f"{sum(map(len, alarms.values()))} alarms, {len(failed)} failures, {len(unfinished)} jobs unfinished")
    return bool(alarms or failed or unfinished)


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=_PARTS)
    parser.add_argument("--parts", type=harness.listed, help=f"some of {_PARTS}")
    parser.add_argument("--out", type=Path, help="a folder for MODE.jsonl, which has every record")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--workers", type=int, help="one for each core; for `cost`, one for every four")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--interceptor", choices=harness.INTERCEPTORS, default="hooks")
    parser.add_argument("--verify", choices=["all"], help="the guard's option")
    parser.add_argument("--dtypes", type=harness.listed, default=("float32", "float16", "bfloat16"))
    parser.add_argument("--ops", type=harness.listed, default=(), help="OpInfo entries: a,b")
    parser.add_argument("--most", type=int, default=20, help="samples of each entry")
    parser.add_argument("--variants", action="store_true", help="add empty, in-place and non-contiguous samples")
    parser.add_argument("--models", type=harness.listed, default=())
    parser.add_argument("--tasks", type=harness.listed, default=(), help="compiled, each model has one, in turn")
    parser.add_argument("--size", choices=["full", "shallow", "tiny"], help="full if eager, shallow if compiled")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--decode-seconds", type=float, default=60)
    parser.add_argument("--plant", type=harness.listed, default=(), help="break these kernels of the stand-in")
    given = parser.parse_args()
    given.parts = given.parts or _PARTS[given.mode]
    given.workers = given.workers or max(1, len(os.sched_getaffinity(0)) // (4 if given.mode == "cost" else 1))
    if given.device == "mps":
        harness.use_standin()
    from steps import ARCHITECTURES, TASKS

    for named, known in (given.parts, _PARTS[given.mode]), (given.models, ARCHITECTURES), (given.tasks, TASKS):
        if unknown := {*named} - {*known}:
            parser.error(f"unknown: {', '.join(unknown)}; there are {', '.join(known)}")
    given.models = given.models or tuple(ARCHITECTURES)
    return given


def main():
    started, given, records = time.monotonic(), _options(), []
    os.environ.update(HF_HUB_OFFLINE="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as given.scratch:
        (folder := given.out or Path(given.scratch)).mkdir(parents=True, exist_ok=True)
        with open(folder / f"{given.mode}.jsonl", "a", encoding="utf-8") as file:
            for record in _collect(given, started + given.seconds):
                records.append(record | {"at": round(time.monotonic() - started, 1)})
                print(json.dumps(records[-1], default=str), file=file, flush=True)
    return _summarize(given.mode, records)


if __name__ == "__main__":
    sys.exit(main())
