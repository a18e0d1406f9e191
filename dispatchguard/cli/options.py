"""Options that several commands share."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from dispatchguard import settings

if TYPE_CHECKING:
    from dispatchguard.policy.policy import Policy
    from dispatchguard.policy.target import Target


def add_rule_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", action="append", metavar="PACK", help="a rule file or a shipped pack; repeatable")
    parser.add_argument("--ignore", action="append", metavar="ID", help="the id of a rule to lift; repeatable")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="mps", help="mps (the default) or cuda")


def device_or_simulator(device: str) -> Target:
    """This machine's target. The simulator stands in for a missing `mps` device, and the user is told."""
    from dispatchguard import simulator
    from dispatchguard.policy.target import backend_named, local_target

    if backend_named(device).name == "mps" and simulator.install_if_needed():
        print("dispatchguard: this machine has no mps device, so the simulator answers for it", file=sys.stderr)
    return local_target(backend_named(device))


def policy_from(arguments: argparse.Namespace, target: Target) -> Policy:
    from dispatchguard.policy.policy import policy_for

    options = settings.resolve(arguments.rules, arguments.ignore)
    return policy_for(target, options.rules, options.ignore)
