"""The workers' part of false_alarms.py. Each public function is a job, which yields records."""

from __future__ import annotations

import gc
import itertools
import logging
import math
import os
import random
import resource
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import harness
import steps
import torch
from jobs import Record
from torch.utils._pytree import tree_map_only

from dispatchguard.policy.ops.call import Call
from dispatchguard.report.events import FAULTS_FOUND

_FIRST_STEPS = 2  # an optimizer's second step runs other ops than its first
_SCALED_STEPS = 4
_TOKENS = 16


@contextmanager
def _checked(given: Namespace, cache: str) -> Iterator[Any]:
    """The guard under test. Jobs that name the same cache share it."""
    os.environ["DISPATCHGUARD_CACHE"] = os.path.join(given.scratch, cache)
    logging.getLogger("dispatchguard").setLevel(logging.ERROR)
    for op in given.plant:
        import standin_mps

        standin_mps.break_op(op, torch.float32, "wrong")
    with harness.guarded(given.interceptor, given.device, verify=given.verify) as guard:
        guard.report.record = partial(_record_with_shapes, guard.report.record)
        yield guard


def _record_with_shapes(record: Any, *args: Any, **kwargs: Any) -> Any:
    """An event names no shapes, so an alarm takes them from the call that the guard is handling."""
    event = record(*args, **kwargs)
    if event.rule in FAULTS_FOUND and "operands" not in event.details:
        values = (value for frame, _ in traceback.walk_stack(sys._getframe()) for value in frame.f_locals.values())
        if call := next((value for value in values if isinstance(value, Call)), None):
            event.details["operands"] = repr(tree_map_only(torch.Tensor, _form, (call.args, call.kwargs)))[:600]
    return event


def _form(tensor: torch.Tensor) -> str:
    is_plain = tensor.layout is not torch.strided or tensor.is_contiguous()
    return f"{str(tensor.dtype)[6:]}{list(tensor.shape)}{'' if is_plain else tensor.stride()}"


def _unchecked(given: Namespace) -> Any:
    """No guard, except on the stand-in, which lacks ops that the models need."""
    return harness.guarded(given.interceptor if given.device == "mps" else "none", given.device, verify=False)


def _account(guard: Any) -> Record:
    events, evidence = (
        [event.to_dict() for event in guard.report.events],
        guard.report.evidence,
    )
    return {
        "alarms": [event for event in events if event["rule"] in FAULTS_FOUND],
        "events": [event for event in events if event["rule"] not in FAULTS_FOUND],
        "checks": evidence.checks,
        "check_seconds": evidence.seconds,
    }


def _wait(given: Namespace) -> None:
    torch.get_device_module(given.device).synchronize()


def opinfo(given: Namespace, share: int, shares: int, start: int = 0) -> Iterator[Record]:
    """Every `shares`th entry. A record with "next" tells where to go on if the process ends."""
    from dispatchguard._torch.opinfo import ENTRIES

    names = sorted(given.ops or ENTRIES)[share::shares]
    for at, (name, dtype) in list(enumerate(itertools.product(names, given.dtypes)))[start:]:
        yield {"next": at + 1, "subject": f"{name} {dtype}"}
        if getattr(torch, dtype) in ENTRIES[name].supported_dtypes("cpu"):
            yield {"subject": f"{name} {dtype}", **_entry(given, name, getattr(torch, dtype))}


def _entry(given: Namespace, name: str, dtype: torch.dtype) -> Record:
    from dispatchguard.probe import samples, workers

    cases = samples.cases_of(name, dtype, workers.VARIANTS * given.variants, given.most)
    runnable = [(case, found[1]) for case in cases if (found := samples.on_cpu(case, backward=True))]
    errors = []
    with _checked(given, f"{name} {dtype}") as guard:
        for case, backward in runnable:
            try:
                case.run(given.device, backward)
            except Exception as error:
                errors.append(f"{case}: {error!r}"[:400])
            _wait(given)  # raises once a kernel's assertion has made the device useless
    return _account(guard) | {"samples": len(runnable), "errors": errors[:3]}


def model(given: Namespace, name: str, tasks: Sequence[str], backend: str | None) -> Iterator[Record]:
    size = given.size or ("shallow" if backend else "full")
    for task in tasks:
        started = time.perf_counter()
        with _checked(given, f"{name} {task} {backend}") as guard:
            try:
                step = steps.Step(name, task, given.device, size, backend)
                for _ in range(_SCALED_STEPS if task == "train-scaler" else _FIRST_STEPS):
                    step()
                _wait(given)
                facts = {"overflows": step.overflows, "seconds": time.perf_counter() - started}
            except Exception:  # the alarms so far may tell why
                facts = {"error": traceback.format_exc()[-3000:]}
        yield {"subject": f"{name} {task}", "graphs": _graphs(), **facts, **_account(guard)}
        step = None
        _release(given)


def _graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def _release(given: Namespace) -> None:
    gc.collect()
    torch.get_device_module(given.device).empty_cache()  # the other workers need the memory


def _device_bytes(given: Namespace, counter: str) -> float:
    """Only CUDA keeps count."""
    return getattr(torch.cuda, counter)() if given.device == "cuda" else math.nan


def _first_steps(given: Namespace, name: str, task: str, context: Any) -> tuple[Any, Record]:
    """The time includes the guard's own start."""
    gc.collect()
    with _unchecked(given):
        step = steps.Step(name, task, given.device, given.size or "full")
        _wait(given)
    _device_bytes(given, "reset_peak_memory_stats")
    started = time.perf_counter()
    with context as guard:
        for _ in range(_FIRST_STEPS):
            step()
        _wait(given)
        seconds = time.perf_counter() - started
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return guard, {"seconds": seconds, "peak": _device_bytes(given, "max_memory_allocated"), "host_peak": host}


def first_run(given: Namespace, name: str, task: str) -> Iterator[Record]:
    _first_steps(given, name, task, _unchecked(given))  # the device loads its libraries, which takes seconds that vary
    _, base = _first_steps(given, name, task, _unchecked(given))
    guard, facts = _first_steps(given, name, task, _checked(given, f"{name} {task}"))
    yield {"subject": f"{name} {task}", "unguarded": base, **facts, **_account(guard)}


def second_run(given: Namespace, name: str, task: str) -> Iterator[Record]:
    guard, _ = _first_steps(given, name, task, _checked(given, f"{name} {task}"))
    yield {"subject": f"{name} {task}", **_account(guard)}


def _prompt_shapes(longest: int) -> Iterator[tuple[int, int]]:
    """No batch size meets a length twice, in a prompt or while decoding."""
    lengths = range(_TOKENS, longest, _TOKENS)
    for rows in itertools.count(1):
        yield from ((rows, length) for length in random.Random(rows).sample(lengths, len(lengths)))


def decoding(given: Namespace, is_guarded: bool) -> Iterator[Record]:
    """Six records, each with the totals so far. Memory is read between requests."""
    with _unchecked(given):
        llama = steps.build("llama-1.1b", given.device, given.size or "full").model.eval().half()
    shapes, tokens = _prompt_shapes(256 if given.size == "tiny" else 4096), 0
    started = time.perf_counter()
    with _checked(given, "decoding") if is_guarded else _unchecked(given) as guard:
        for part in range(1, 7):
            while time.perf_counter() - started < given.decode_seconds * part / 6:
                prompt = torch.randint(3, 100, next(shapes)).to(given.device)
                mask = torch.ones_like(prompt)
                llama.generate(prompt, attention_mask=mask, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS).cpu()
                tokens += _TOKENS
            host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            facts = {"seconds": time.perf_counter() - started, "tokens": tokens, "host": host}
            facts["device"] = _device_bytes(given, "memory_allocated")
            yield {
                "subject": "guarded" if is_guarded else "unguarded",
                **facts,
                **(_account(guard) if is_guarded else {}),
            }
