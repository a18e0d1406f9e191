"""Run a Python program under the guard, and print the report to stderr."""

from __future__ import annotations

import argparse
import atexit
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from functools import partial

import dispatchguard
from dispatchguard import settings
from dispatchguard._util import user_path
from dispatchguard.cli.options import (
    add_device_option,
    add_rule_options,
    add_target_options,
    device_or_simulator,
    target_facts,
)
from dispatchguard.errors import GuardError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verify", action=argparse.BooleanOptionalAction, help="check the device's answers, or do not")
    parser.add_argument(
        "--verify-all", dest="verify", action="store_const", const="all", help="compare every call with the CPU"
    )
    add_program_options(parser)


def add_program_options(parser: argparse.ArgumentParser) -> None:
    """Those that `diagnose` has too."""
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments ...]"
    parser.add_argument("--simulate", action="store_true", help="use the simulator if there is no mps device")
    parser.add_argument("--strict", action="store_true", default=None, help="raise where the CPU would be used")
    parser.add_argument(
        "--allow", action="append", metavar="NAME", help="an op or rule id to spare from --strict; repeatable"
    )
    parser.add_argument("--float64", metavar="|".join(settings.FLOAT64_CHOICES), help="what float64 is on the device")
    parser.add_argument(
        "--mixed", metavar="|".join(settings.MIXED_CHOICES), help="what becomes of a CPU operand beside the device's"
    )
    add_rule_options(parser)
    add_device_option(parser)
    add_target_options(parser, "the Mac that --simulate stands in for")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def main(arguments: argparse.Namespace) -> Callable[[], int]:
    program = program_from(arguments)
    guard = start_guard(arguments)
    if guard.engine() is None:
        print(f"dispatchguard: there is no {arguments.device} device to guard; try --simulate", file=sys.stderr)
    # At exit, when the program's other threads have ended too.
    atexit.register(_print_report, guard, os.getpid())
    return program


def program_from(arguments: argparse.Namespace) -> Callable[[], int]:
    """What runs the user's script or module, once that is known to exist."""
    is_module = arguments.module is not None
    # After `-m module`, argparse hands `--` and what follows it to the positional argument.
    command = (arguments.module or []) + arguments.script
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        raise GuardError("name a script, or a module after -m")
    path = user_path("." if is_module else command[0], "the program")
    if not os.path.exists(path):
        raise GuardError(f"there is no file {command[0]}")
    if not is_module and command[0].startswith("~"):
        command[0] = str(path)
    sys.path.insert(0, str(path if is_module else path.resolve().parent))
    if is_module and importlib.util.find_spec(command[0].partition(".")[0]) is None:
        raise GuardError(f"there is no module {command[0]}")
    return partial(_run, command, is_module)


def start_guard(arguments: argparse.Namespace) -> dispatchguard.Guard:
    from dispatchguard.policy.target import backend_named

    if arguments.simulate:
        _simulate(arguments)
    elif facts := target_facts(arguments):
        raise GuardError(f"--{next(iter(facts))} describes a simulated Mac: add --simulate")
    given = {name: value for name in settings.Settings._fields if (value := getattr(arguments, name, None)) is not None}
    options = settings.resolve(**given)
    guard = dispatchguard.enable(arguments.device, *options)
    if guard.engine() is not None and backend_named(arguments.device).name == "mps":
        settings.export(options)
    return guard


def _simulate(arguments: argparse.Namespace) -> None:
    from dispatchguard import simulator

    facts = target_facts(arguments)
    device_or_simulator(arguments.device, **facts)
    if facts and not simulator.is_installed():
        raise GuardError(f"--{next(iter(facts))} describes a simulated Mac, and this machine's own device is in use")
    simulator.export()


def _print_report(guard: dispatchguard.Guard, pid: int) -> None:
    if os.getpid() == pid:
        sys.stdout.flush()
        print(guard.report, file=sys.stderr)


def _run(command: list[str], is_module: bool) -> int:
    sys.argv = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(command[0], run_name="__main__")
    return 0
