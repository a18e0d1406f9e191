"""Run a Python program with every call compared with the CPU, and say where a wrong result or a NaN began."""

from __future__ import annotations

import argparse
import atexit
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from dispatchguard._util import user_path
from dispatchguard.cli import run
from dispatchguard.errors import GuardError

if TYPE_CHECKING:
    from dispatchguard.diagnosis.watch import Watch


def configure(parser: argparse.ArgumentParser) -> None:
    run.add_program_options(parser)
    parser.set_defaults(verify="all")


def main(arguments: argparse.Namespace) -> Callable[[], int]:
    program = run.program_from(arguments)
    folder = user_path(".", "diagnose")  # now, since the program may change directory

    from dispatchguard.diagnosis.answer import Progress, tell
    from dispatchguard.diagnosis.watch import Watch

    watch = Watch(folder, Progress())
    watch.start()
    if run.start_guard(arguments).engine() is None:
        raise GuardError(f"there is no {arguments.device} device to diagnose; try --simulate")
    tell(f"dispatchguard: comparing every call on {arguments.device} with the CPU, which is slow")
    # At exit, which is after a traceback, `sys.exit` or Ctrl-C, and when the program's other threads have ended.
    atexit.register(_print_answer, watch, os.getpid())
    return program


def _print_answer(watch: Watch, pid: int) -> None:
    from dispatchguard.diagnosis.answer import answer, tell

    if os.getpid() == pid:
        tell(f"\n{answer(watch)}")
