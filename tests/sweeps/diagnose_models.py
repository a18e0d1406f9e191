"""`dispatchguard diagnose` on healthy architectures: that it finds nothing, and what it costs beside the plain CPU.

Each job has one process and one thread. It stops after `--seconds`, and keeps what it has.
`--device mps --size tiny` tries the script itself on the stand-in.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import harness
import jobs
from jobs import Job

_TEN = "gpt2,bert-base,t5-base,mixtral-small,vit-base,resnet-50,swin-tiny,wav2vec2-base,lstm,unet-3d"
_COSTS = "bert-base:train,resnet-50:train,gpt2:infer,vit-base:infer,resnet-50:infer"
_NOTHING = "dispatchguard: Nothing was found."
_PRELOAD = "transformers.modeling_utils", "transformers.generation.utils", "torch._dynamo"


def _step(name, task, device, size):
    """With a quarter of the batch, as a user would diagnose."""
    import steps
    import torch
    from torch.utils._pytree import tree_map_only

    step = steps.Step(name, task, device, size)
    if size != "tiny" and not {"images", "pixel_mask"} & step._built.batch.keys():
        batch = tree_map_only(torch.Tensor, lambda rows: rows[: max(len(rows) // 4, 2)], step._built.batch)
        step._built = step._built._replace(batch=batch)
    return step


def _peak_bytes(device):
    import torch

    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return host + (torch.cuda.max_memory_allocated() if device == "cuda" else 0)


def _timed(step, device, count):
    import torch

    torch.set_num_threads(1)
    for at in range(1, count + 1):
        started = time.process_time()
        step()
        torch.get_device_module(device).synchronize()
        seconds = time.process_time() - started
        yield {"step": at, "seconds": seconds, "peak": _peak_bytes(device), "overflows": step.overflows}


def _start(device):
    """Returns the memory that the libraries and the device's context take, which is no part of either figure."""
    import torch

    images = torch.ones(1, 4, 8, 8, device=device, requires_grad=True)
    (torch.conv2d(images, images) * (images @ images)).sum().backward()
    return _peak_bytes(device)


def on_cpu(name, task, size, count):
    idle = _start("cpu")
    yield from (record | {"idle": idle} for record in _timed(_step(name, task, "cpu", size), "cpu", count))


def diagnosed(given, name, task, size, count):
    """The command starts on an empty program, so that there is an answer after each step."""
    from diagnosed import diagnose

    idle = _start(given.device)
    with harness.guarded("hooks", given.device, verify=False):  # comparing a billion random draws is no part of a step
        step = _step(name, task, given.device, size)
    answer = diagnose(tempfile.mkdtemp(dir=given.scratch), "--device", given.device, "-m", "__future__")
    yield from (record | {"idle": idle, "answer": answer()} for record in _timed(step, given.device, count))


def compared(given, name, size):
    import dispatchguard

    model, batch, *_ = _step(name, "train", "cpu", size)._built
    args, kwargs = (batch["inputs"], {}) if "inputs" in batch else ((), batch)
    with harness.guarded("hooks", given.device, verify=False):
        found = dispatchguard.compare(model, args, kwargs, gradients=True)
    largest = max(max(row.output, row.gradient or 0) for row in found)
    yield {"first": found.first, "largest": largest, "table": "" if found.first is None else str(found)}


def _jobs(given):
    """The longest start first."""
    pairs = [each.split(":") for each in given.costs] if "cost" in given.parts else []
    size, count = given.size or "full", given.steps
    found = [Job(f"cost {name} {task}", partial(diagnosed, given, name, task, size, count)) for name, task in pairs]
    for size_of_healthy in dict.fromkeys(["tiny", given.size or "shallow"]) if "healthy" in given.parts else ():
        for task, steps in (("train-scaler", 5), ("infer-float16", 1))[: 1 + (size_of_healthy == "tiny")]:
            run = partial(diagnosed, given, task=task, size=size_of_healthy, count=steps)
            found += [Job(f"healthy {name} {task} {size_of_healthy}", partial(run, name)) for name in given.models]
    if "compare" in given.parts:
        found += [Job(f"compare {name}", partial(compared, given, name, given.size or "tiny")) for name in given.models]
    cpu = [Job(f"cpu {name} {task}", partial(on_cpu, name, task, size, count)) for name, task in pairs]
    return found[: len(pairs)] + cpu + found[len(pairs) :]


def figures(records):
    """By row and column, as benchmarks/results has them."""
    table = {}
    for job, ours in records.items():
        if job.startswith("cost") and (both := list(zip(ours, records.get(f"cpu{job[4:]}", ()), strict=False))):
            (mine, cpus), earlier = both[-1], ours[min(1, len(ours) - 1)]  # the second step has the optimizer's state
            table[", ".join(job.split()[1:])] = {
                "time": mine["seconds"] / cpus["seconds"],
                "peak memory": (mine["peak"] - mine["idle"]) / max(cpus["peak"] - cpus["idle"], 1),
                "peak, last step to second": ours[-1]["peak"] / earlier["peak"],
            }
    return table


def _summarize(records, ends):
    """Returns whether anything is amiss."""
    last = {job: each[-1] for job, each in records.items() if "answer" in each[-1]}
    alarms = {job: each["answer"] for job, each in last.items() if not each["answer"].startswith(_NOTHING)}
    print(
        *sorted({line for each in last.values() for line in each["answer"].splitlines() if "Not comp" in line}),
        sep="\n",
    )
    for job, each in last.items():
        verdict, second = each["answer"].splitlines()[:2]
        print(f"{job}: {each['step']} steps, {each['overflows']} skipped: {verdict} {second.partition(' were')[0]}")
    for job, (each, *_) in records.items():
        if "first" in each:
            print(f"{job}: first {each['first']!r}, largest difference {each['largest']:.1e}")
            alarms |= {job: each["table"]} if each["table"] else {}
    for job, answer in alarms.items():
        print(f"ALARM {job}: {answer[:900]}")
    for job, end in ends.items():
        if end["end"] != "done":
            print(f"{end['end'].upper()} {job}", *end.get("error", "").strip().splitlines()[-1:])
    for row, cells in figures(records).items():
        print(f"{row}: " + ", ".join(f"{column} {value:.2f}" for column, value in cells.items()))
    return bool(alarms) or any(end["end"] == "failed" for end in ends.values())


def main():
    started, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=harness.listed, default="healthy,cost,compare")
    parser.add_argument("--models", type=harness.listed, default=_TEN, help="the healthy ones")
    parser.add_argument("--costs", type=harness.listed, default=_COSTS, help="model:task,...")
    parser.add_argument("--steps", type=int, default=3, help="of each of those")
    parser.add_argument(
        "--size", choices=["full", "shallow", "tiny"], help="full for cost; tiny, then shallow if healthy"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=95)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument(
        "--out", type=Path, help="a folder for diagnose.jsonl (every record) and diagnose.json (figures)"
    )
    given, records, ends = parser.parse_args(), {}, {}
    os.environ.update(HF_HUB_OFFLINE="1")
    if given.device == "mps" and sys.platform != "darwin":
        harness.use_standin()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as given.scratch:
        (folder := given.out or Path(given.scratch)).mkdir(parents=True, exist_ok=True)
        context = jobs.context_for(given.device, _PRELOAD)
        with open(folder / "diagnose.jsonl", "a", encoding="utf-8") as file:
            for job, record in jobs.results(deque(_jobs(given)), context, given.workers, started + given.seconds):
                if "end" in record:
                    ends[job.name] = record
                else:
                    records.setdefault(job.name, []).append(record)
                print(json.dumps({"job": job.name, **record}), file=file, flush=True)
        (folder / "diagnose.json").write_text(json.dumps(figures(records), indent=1), encoding="utf-8")
    return _summarize(records, ends)


if __name__ == "__main__":
    sys.exit(main())
