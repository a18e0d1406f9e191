"""Say what would happen to a call, and why."""

from __future__ import annotations

import argparse
import tomllib
from typing import TYPE_CHECKING, Any

from dispatchguard.cli.options import (
    add_device_option,
    add_rule_options,
    add_target_options,
    device_or_simulator,
    policy_from,
    target_facts,
)

if TYPE_CHECKING:
    from dispatchguard.policy.target import Target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", help="such as aten.sum or aten.sum.dim_IntList")
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        type=_named_value,
        metavar="NAME=VALUE",
        help="an argument, such as keepdim=true or 'self=int8[2,3]'; repeatable",
    )
    parser.add_argument("--dtype", default="float32", help="of the tensors not given (default: float32)")
    parser.add_argument("--shape", default="4,4", help="of the tensors not given (default: 4,4)")
    add_rule_options(parser)
    add_device_option(parser)
    add_target_options(parser)


def _named_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, tomllib.loads(f"value = {value.lower()}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value


def main(arguments: argparse.Namespace) -> int:
    from dispatchguard._util import printable
    from dispatchguard.cli.explanation import explain

    facts = target_facts(arguments)
    target = device_or_simulator(arguments.device)._replace(**facts)
    policy = policy_from(arguments, target._replace(device_types=frozenset({"meta"})))
    tensor = f"{arguments.dtype}[{arguments.shape.strip('[]() ').replace('x', ',')}]"
    print(target.describe())
    missing = _missing_kernels(target) if "torch" in facts else None
    for line in explain(policy, arguments.op, tensor, dict(arguments.arg), missing):
        print(printable(line))
    return 0


def _missing_kernels(target: Target) -> frozenset[str] | None:
    """The aten overloads that the target's torch has no kernel for, by the simulator's record of that release."""
    from dispatchguard.simulator import mac, releases

    version = mac.major_minor(target.torch)
    if target.name == "mps" and version in releases.recorded():
        return releases.load(version).missing
    if version != mac.INSTALLED_TORCH:
        print(f"Which kernels torch {target.torch} lacks is not known: those of the installed torch stand in for them.")
    return None
