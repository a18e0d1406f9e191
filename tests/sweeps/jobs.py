"""Runs jobs side by side, each in a new process, until a deadline. What a job has sent by then is kept."""

from __future__ import annotations

import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

Record = dict[str, Any]


class Job(NamedTuple):
    name: str
    run: Callable[[], Iterable[Record]]


def _serve(job: Job, threads: int, pipe: Connection) -> None:
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    try:
        for record in job.run():
            pipe.send(record)
        pipe.send({"end": "done"})
    except Exception:
        pipe.send({"end": "failed", "error": traceback.format_exc()[-3000:]})
    sys.stdout.flush()
    os._exit(0)


def _touch(device: str) -> None:
    import torch

    torch.ones(1, device=device).cpu()


def context_for(device: str, preload: Sequence[str]) -> Any:
    """A fork server, which imports the modules once, unless one of them starts the device: CUDA survives no fork."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", *preload])
    (trial := context.Process(target=_touch, args=(device,))).start()
    trial.join()
    return multiprocessing.get_context("spawn") if trial.exitcode else context


def results(jobs: deque[Job], context: Any, workers: int, deadline: float) -> Iterator[tuple[Job, Record]]:
    """Each job's last record has the key "end". Jobs may be added while this is being read."""
    threads = max(1, len(os.sched_getaffinity(0)) // workers)
    running: dict[Connection, tuple[Job, Any]] = {}
    try:
        while (jobs or running) and time.monotonic() < deadline:
            while jobs and len(running) < workers:
                ours, theirs = context.Pipe(duplex=False)
                job = jobs.popleft()
                running[ours] = job, context.Process(target=_serve, args=(job, threads, theirs))
                running[ours][1].start()
                theirs.close()
            for pipe in wait(running, max(0, deadline - time.monotonic())):
                job, process = running[pipe]
                try:
                    record = pipe.recv()
                except (EOFError, OSError):
                    process.join(1)
                    record = {"end": "failed", "error": f"the process ended with status {process.exitcode}"}
                if "end" in record:
                    del running[pipe]
                yield job, record
    finally:
        for _, process in running.values():
            process.kill()
    yield from ((job, {"end": "out of time"}) for job, _ in running.values())
    yield from ((job, {"end": "not started"}) for job in list(jobs))
