"""Run PyTorch's op samples on the device, and write a rule pack of what aborts, hangs, refuses or is wrong."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from dispatchguard._util import printable
from dispatchguard.cli.options import add_device_option, device_or_simulator
from dispatchguard.errors import GuardError

if TYPE_CHECKING:
    from dispatchguard.policy.rules.schema import Rule
    from dispatchguard.probe.runner import ProbeRun

INTERRUPTED = 130
_SAVE_EVERY_SECONDS = 10
_MOST_WORKERS = 8


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("name at least one")
    return names


def _positive(kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError("must be above 0")
        return value

    return number


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, metavar="FILE", help="the pack to write; an existing file is kept as FILE.bak")
    add_device_option(parser)
    add("--simulate", action="store_true", help="use the simulator if there is no mps device")
    add("--ops", type=_names, action="extend", metavar="A,B", help="ops or OpInfo entries (default: all)")
    add("--dtypes", type=_names, action="extend", metavar="A,B", help="default: all that the device computes in")
    add("--samples", type=_positive(int), metavar="N", help="at most this many for each entry and dtype (default: all)")
    add("--workers", type=_positive(int), metavar="N", help=f"default: one for each core, at most {_MOST_WORKERS}")
    add(
        "--timeout",
        type=_positive(float),
        default=60,
        metavar="SECONDS",
        help="when an op counts as hung (default: 60)",
    )


def main(arguments: argparse.Namespace) -> int:
    from dispatchguard.policy.ops.call import dtype_name
    from dispatchguard.policy.ops.names import parse_dtype
    from dispatchguard.policy.policy import policy_for
    from dispatchguard.policy.target import backend_named, local_target
    from dispatchguard.probe.runner import ProbeRun
    from dispatchguard.probe.workers import Workers
    from dispatchguard.verification.rule_writer import RuleFile

    file = RuleFile(arguments.output)
    dtypes = [dtype_name(parse_dtype(name)) for name in arguments.dtypes or ()]
    device = backend_named(arguments.device).name
    target = device_or_simulator(device) if arguments.simulate else local_target(backend_named(device))
    if target.dispatch_key is None:
        raise GuardError(f"there is no {device} device to probe{'; try --simulate' * (device == 'mps')}")
    count = arguments.workers or min(os.cpu_count() or 1, _MOST_WORKERS)
    workers = Workers(device, arguments.simulate and device == "mps", count, arguments.timeout)
    probe_run = ProbeRun(policy_for(target), workers, dtypes, arguments.ops or (), arguments.samples)

    def save() -> list[Rule]:
        remark = f" Stopped after {probe_run.done} of {probe_run.total} entries." * (probe_run.done < probe_run.total)
        return file.write(probe_run.evidence, target, "probe", remark)

    was_interrupted = False
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _follow(probe_run, save)
    except KeyboardInterrupt:
        was_interrupted = True
    except GuardError:
        if probe_run.faults:
            save()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    if was_interrupted and not probe_run.faults:
        print(f"Interrupted with no findings; {file.path} was not written.")
        return INTERRUPTED
    rules = save()
    print(*_summary(probe_run, rules), sep="\n")
    kept = f" The file that was there is now {file.backup}." if file.backup else ""
    print(f"{'Interrupted. ' * was_interrupted}Wrote {len(rules)} rule{'s' * (len(rules) != 1)} to {file.path}.{kept}")
    return INTERRUPTED if was_interrupted else 0


def _follow(probe_run: ProbeRun, save: Callable[[], object]) -> None:
    """Shows progress, and saves new findings as they come in case the machine goes down with the device."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    saved, saved_at, tenths = 0, -float("inf"), 0
    with Progress(MofNCompleteColumn(), *Progress.get_default_columns(), console=console, transient=True) as progress:
        bar = progress.add_task("starting", total=None)
        for name in probe_run.run():
            progress.update(bar, description=f"{name:<40.40}", completed=probe_run.done, total=probe_run.total)
            if probe_run.faults > saved and time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                save()
                saved, saved_at = probe_run.faults, time.monotonic()
            if not console.is_terminal and tenths < (tenths := 10 * probe_run.done // probe_run.total):
                print(f"dispatchguard: probed {probe_run.done} of {probe_run.total}", file=sys.stderr, flush=True)


def _summary(probe_run: ProbeRun, rules: list[Rule]) -> Iterator[str]:
    from dispatchguard.probe import recheck_rules
    from dispatchguard.report.tables import table_text

    def some(names: list[str]) -> str:
        return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)

    ops = {seen.features.op for seen in probe_run.evidence}
    yield f"Probed {probe_run.done} of {probe_run.total} pairs of entry and dtype, which ran {len(ops)} ATen overloads."
    if rules:
        rows = ((rule.id, some(rule.ops), ", ".join(rule.dtypes), rule.reason) for rule in rules)
        yield table_text(("rule", "ops", "dtypes", "reason"), rows)
    if probe_run.missing:
        yield f"No kernel, so the guard uses the CPU with no rule: {some(sorted(probe_run.missing))}"
    if probe_run.unexplained:
        yield "Samples that failed outside any op that a rule could name:"
        yield from (printable(f"  {entry}, {detail}") for entry, detail in sorted(probe_run.unexplained.items()))
    for state, heading in (
        (recheck_rules.REPRODUCES, "Shipped rules that still reproduce"),
        (recheck_rules.GONE, "Shipped rules that no longer reproduce on their example"),
        (recheck_rules.TOO_LARGE, "Shipped rules not tried, since the example is too large"),
        (recheck_rules.NO_ANSWER, "Shipped rules not tried, since the CPU cannot run the example"),
    ):
        if ids := sorted(name for name, found in probe_run.shipped.items() if found == state):
            yield f"{heading}: {', '.join(ids)}"
