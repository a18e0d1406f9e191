"""Random programs do under a guard what they do on the CPU. Also a script, which uses the stand-in."""

import argparse
import itertools
import os
import sys
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import forced_rules
import harness
import pytest

from dispatchguard.probe.pool import Crash, Done, Pool

PACKS = ("none", *forced_rules.PACKS)


def test_a_few_random_programs():
    options = "--packs", "shipped,cpu,contiguous", "--programs", 50, "--workers", 1
    assert "300 programs, 0 faults" in harness.run_script(__file__, *options)


@pytest.mark.slow
def test_many_random_programs():
    assert " 0 faults" in harness.run_script(__file__, "--minutes", 3, "--seed", 1)


class Batch(NamedTuple):
    number: int  # it decides the programs and the setting
    size: int
    interceptor: str
    pack: str
    rules: tuple[str, ...]

    @property
    def checks(self):
        return self.number // 7 % 2 == 0

    @property
    def small(self):
        return self.pack == "chunk" or self.number // 5 % 2 == 1

    def __call__(self, channel):
        import differential

        trial = differential.Trial(self.interceptor, self.rules, self.checks, self.small)
        seeds = range(self.number * self.size, (self.number + 1) * self.size)
        for finding in differential.findings(trial, seeds, channel.announce):
            channel.send(finding)

    def __str__(self):
        notes = ["verify=False"] * (not self.checks) + ["small thresholds"] * self.small
        return ", ".join([f"batch {self.number}", self.interceptor, f"pack {self.pack}", *notes])


class Finding(NamedTuple):
    batch: Batch
    seed: int | None
    lines: list[str]
    text: str
    likeness: tuple

    def __str__(self):
        return "\n".join([f"# {self.batch}, program {self.seed}", *self.lines, f"# {self.text}\n"])


def sweep(given):
    """The number of programs that ran, and the findings."""
    settings = list(itertools.product(given.packs, given.interceptors))
    rules = {pack: forced_rules.paths_of(pack) for pack in given.packs}
    numbers = itertools.count(given.seed * 10**6 if given.batch is None else given.batch)
    deadline, count, found = time.monotonic() + 60 * given.minutes, 0, []

    def next_batch():
        pack, interceptor = settings[(number := next(numbers)) % len(settings)]
        return Batch(number, given.programs, interceptor, pack, rules[pack])

    # After Ctrl-C, what has been found is still shown.
    with suppress(KeyboardInterrupt), Pool(harness.start_worker, given.workers, timeout=60, may_fork=False) as pool:
        pool.tasks.extend(next_batch() for _ in range(len(settings) if given.batch is None else 1))
        for batch, message in pool.results():
            if isinstance(message, Done):
                count += batch.size
            elif isinstance(message, Crash):
                text = f"{message.how}: {message.said}"
                found.append(Finding(batch, *(message.announced or (None, [])), text, (text,)))
            else:
                found.append(Finding(batch, *message))
            if time.monotonic() < deadline and len(pool.tasks) < given.workers:
                pool.tasks.append(next_batch())
    return count, found


def _try_bare(found, channel):
    import differential

    channel.send((differential.preamble(), [differential.bare_difference(each.lines) == each.text for each in found]))


def excuses(found):
    """The head of a reproduction, and for each finding whether a process that never had a guard shows it too."""
    os.environ["STANDIN_MPS"] = "allow"
    with Pool(harness.start_worker, 1, timeout=600, may_fork=False) as pool:
        pool.tasks.append(partial(_try_bare, found))
        _, answer = next(pool.results())
    return ("", [False] * len(found)) if isinstance(answer, Crash) else answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0, help="go on for so long; at least each setting runs once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, help="run again the batch that a finding names, with the same options")
    parser.add_argument("--programs", type=int, default=100, help="in a batch, which has one guard")
    parser.add_argument("--packs", type=harness.listed, default=PACKS, help=f"some of {','.join(PACKS)}")
    parser.add_argument("--interceptors", type=harness.listed, default=harness.INTERCEPTORS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--show-excused", action="store_true", help="also where the bare stand-in differs alike")
    given = parser.parse_args()
    if unknown := {*given.packs} - {*PACKS} or {*given.interceptors} - {*harness.INTERCEPTORS}:
        parser.error(f"unknown: {', '.join(unknown)}")
    harness.use_standin()
    count, found = sweep(given)
    preamble, excused = excuses(found) if found else ("", [])
    shown = {}
    for finding, is_excused in sorted(zip(found, excused, strict=True), key=lambda pair: len(pair[0].lines)):
        if given.show_excused or not is_excused:
            shown.setdefault((is_excused, finding.likeness), "# excused\n" * is_excused + str(finding))
    print(preamble, *shown.values(), sep="\n")
    print(f"{count} programs, {len(found) - sum(excused)} faults, {sum(excused)} excused")
    return not all(excused)


if __name__ == "__main__":
    sys.exit(main())
