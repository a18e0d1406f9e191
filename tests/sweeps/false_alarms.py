"""What the default checks say and cost on a healthy GPU, whose kernels really differ from the CPU's.

`opinfo` lists each alarm on OpInfo's samples. `models` runs ten architectures, each task in two new processes that
share a cache. `--device mps --tiny` tries the script itself on the stand-in.
"""

import argparse
import gc
import itertools
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import harness

_FIRST_RUN_STEPS = 2  # an optimizer's second step runs other ops than its first


def opinfo(given):
    from opinfo_sweep import Setting, sweep

    from dispatchguard.probe.workers import VARIANTS, Workers

    setting = Setting(given.interceptor, backward=True, variants=VARIANTS * given.variants, calls=1, most=given.most)
    tallies = sweep(Workers(given.device, processes=given.workers), setting, given.dtypes, given.ops)
    for subject, tally in tallies.items():
        for alarm in tally.alarms:
            print(f"ALARM {subject.entry} {subject.dtype}: {alarm}")
    count = sum(tally.right.total() + len(tally.failures) for tally in tallies.values())
    alarms = sum(len(tally.alarms) for tally in tallies.values())
    print(f"{alarms} alarms in {count} samples of {len(tallies)} entries and dtypes")
    return bool(alarms)


class _Checks(logging.Handler):
    """Keeps the line that each check logs."""

    def __init__(self):
        super().__init__()
        self.lines = []
        logger = logging.getLogger("dispatchguard")
        logger.setLevel(logging.DEBUG)
        logger.handlers, logger.propagate = [self], False

    def emit(self, record):
        if (line := record.getMessage()).startswith("dispatchguard: checking"):
            self.lines.append(line)

    def taken(self):
        lines, self.lines = self.lines, []
        return lines


def _timed(step, device):
    """The seconds and the peak bytes of a first run. The stand-in keeps no peak."""
    import torch

    wait = torch.get_device_module(device).synchronize
    gc.collect()  # or the last run's optimizer might count towards this one's peak
    wait()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    for _ in range(_FIRST_RUN_STEPS):
        step()
    wait()
    return time.perf_counter() - started, torch.cuda.max_memory_allocated() if device == "cuda" else float("nan")


def _traffic(step, device):
    """A step's waits, and what it copies to or from the host: a count on CUDA, and bytes on the stand-in."""
    import torch

    if device != "cuda":
        import standin_mps

        waits, copied = standin_mps.waits(), standin_mps.copied_bytes()
        step()
        return standin_mps.waits() - waits, standin_mps.copied_bytes() - copied
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    if not (names := [event.name for event in profile.events()]):
        return float("nan"), float("nan")  # this machine does not let the profiler see the GPU
    return sum("Synchronize" in name for name in names), sum("HtoD" in name or "DtoH" in name for name in names)


def _measure(name, task, given, cache, is_second):
    os.environ["DISPATCHGUARD_CACHE"] = cache
    warnings.simplefilter("ignore")
    import architectures

    checks, device, facts = _Checks(), given.device, {}
    with harness.guarded(given.interceptor, device, verify=False):
        start = architectures.stepper(name, task, device, given.tiny)
        if not is_second:
            start()()  # the device loads its libraries, which takes seconds that vary
    if not is_second:
        with harness.guarded(given.interceptor, device, verify=False):
            facts["unchecked"] = (*_timed(step := start(), device), *_traffic(step, device))
        del step
    with harness.guarded(given.interceptor, device) as guard:
        first = _timed(step := start(), device)
        facts["checks"] = checks.taken()
        if not is_second:
            step(), checks.taken()  # a result of zeros proves little, so its signature is checked three times
            facts["checked"] = (*first, *_traffic(step, device))
            facts["warm checks"] = checks.taken()
    return facts | {"alarms": harness.alarms_in(guard.report)}


def _row(name, task, given):
    """The text for one task, and whether it has an alarm or has failed."""

    def in_new_process(*arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if given.spawn else "forkserver")) as process:
            return process.submit(_measure, name, task, given, *arguments).result()

    try:
        with tempfile.TemporaryDirectory() as cache:
            first, second = in_new_process(cache, False), in_new_process(cache, True)
    except Exception as error:
        return f"| {name} | {task} | FAILED: {error!r}\n{str(error.__cause__)[-1500:]}", True
    (seconds, peak, waits, copies), base = first["checked"], first["unchecked"]
    alarms, warm, again = first["alarms"] + second["alarms"], first["warm checks"], second["checks"]
    cells = name, task, len(alarms), len(first["checks"]), f"{seconds - base[0]:.2f}", f"{peak / base[1]:.3f}"
    cells += waits - base[2], copies - base[3], len(warm), len(again)
    notes = [f"ALARM {alarm}" for alarm in alarms]
    notes += [f"warm: {line}" for line in warm[:3]] + [f"again: {line}" for line in again[:3]]
    return "\n    ".join([f"| {' | '.join(map(str, cells))} |", *notes]), bool(alarms)


def models(given):
    from architectures import ARCHITECTURES, TASKS

    if unknown := {*given.models} - {*ARCHITECTURES} or {*given.tasks} - {*TASKS}:
        raise SystemExit(f"unknown: {', '.join(unknown)}; there are {', '.join([*ARCHITECTURES, *TASKS])}")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that an import does not start CUDA ahead of the fork
    multiprocessing.set_forkserver_preload(["torch", "transformers.modeling_utils", "transformers.generation.utils"])
    print("Seconds, memory, waits and copies are beyond those with verify=False.\n")
    print("| model | task | alarms | checks | seconds added | peak memory ratio | warm waits | warm copies ", end="")
    print("| warm checks | checks in a second process |\n" + "|---" * 10 + "|", flush=True)
    pairs, is_bad = itertools.product(given.models or ARCHITECTURES, given.tasks or TASKS), False
    with ThreadPoolExecutor(given.workers) as threads:
        for text, has_alarm in threads.map(lambda pair: _row(*pair, given), pairs):
            print(text, flush=True)
            is_bad |= has_alarm
    return is_bad


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["opinfo", "models"])
    parser.add_argument("--device", choices=["cuda", "mps"], default="cuda")
    parser.add_argument("--interceptor", choices=harness.INTERCEPTORS, default="hooks")
    parser.add_argument("--workers", type=int, default=1, help="more than one disturbs the models' seconds")
    parser.add_argument("--dtypes", type=harness.listed, default=("float32", "float16", "bfloat16"))
    parser.add_argument("--ops", type=harness.listed, default=(), help="OpInfo entries: a,b")
    parser.add_argument("--most", type=int, help="samples of each entry")
    parser.add_argument("--variants", action="store_true", help="add empty, in-place and non-contiguous samples")
    parser.add_argument("--models", type=harness.listed, default=())
    parser.add_argument("--tasks", type=harness.listed, default=())
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--spawn", action="store_true", help="import everything anew in each process")
    given = parser.parse_args()
    if given.device == "mps":
        harness.use_standin()
    return opinfo(given) if given.part == "opinfo" else models(given)


if __name__ == "__main__":
    sys.exit(main())
