"""Options that several commands share."""

from __future__ import annotations

import argparse
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dispatchguard import settings
from dispatchguard._util import first_line
from dispatchguard.errors import GuardError

if TYPE_CHECKING:
    from dispatchguard.policy.policy import Policy
    from dispatchguard.policy.target import Target


def add_rule_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", action="append", metavar="PACK", help="a rule file or a shipped pack; repeatable")
    parser.add_argument("--ignore", action="append", metavar="ID", help="the id of a rule to lift; repeatable")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="mps", help="mps (the default), or another accelerator, such as cuda")
    parser.add_argument(
        "--import", dest="imported", type=_import, metavar="MODULE", help="the package that adds that device to torch"
    )


def _import(name: str) -> str:
    try:
        import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot import {name!r}: {first_line(error)}") from None
    return name


def add_target_options(parser: argparse.ArgumentParser, title: str = "another Mac than this machine") -> None:
    group = parser.add_argument_group(title)
    group.add_argument("--torch", metavar="VERSION", help="its torch release, such as 2.12")
    group.add_argument("--macos", metavar="VERSION", help="its macOS, such as 14.4")
    group.add_argument("--chip", metavar="NAME", help="its chip, such as M1 or 'M3 Max'")


def target_facts(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of --torch, --macos and --chip that were given, spelt as the fields of a Target."""
    from dispatchguard.simulator.mac import chip_name, full_version

    facts = {name: value for name in ("torch", "macos", "chip") if (value := getattr(arguments, name)) is not None}
    if getattr(arguments, "device", "mps").strip().lower().partition(":")[0] != "mps" and facts.keys() - {"torch"}:
        raise GuardError("--macos and --chip describe a Mac, so they need the mps device")
    return {
        name: f"Apple {chip_name(value)}" if name == "chip" else full_version(value, name)
        for name, value in facts.items()
    }


def device_or_simulator(device: str, **facts: Any) -> Target:
    """This machine's target. The simulator stands in for a missing `mps` device, and the user is told."""
    from dispatchguard import simulator
    from dispatchguard.policy.target import backend_named, local_target

    if backend_named(device).name == "mps" and simulator.install_if_needed(**facts):
        print("dispatchguard: this machine has no mps device, so the simulator answers for it", file=sys.stderr)
    return local_target(backend_named(device))


def policy_from(arguments: argparse.Namespace, target: Target) -> Policy:
    from dispatchguard.policy.policy import policy_for

    options = settings.resolve(arguments.rules, arguments.ignore)
    return policy_for(target, options.rules, options.ignore)
