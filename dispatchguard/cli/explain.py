"""Say what would happen to a call, and why."""

from __future__ import annotations

import argparse
import tomllib
from typing import Any

from dispatchguard.cli.options import add_device_option, add_rule_options, device_or_simulator, policy_from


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

    target = device_or_simulator(arguments.device)
    policy = policy_from(arguments, target._replace(device_types=frozenset({"meta"})))
    tensor = f"{arguments.dtype}[{arguments.shape.strip('[]() ').replace('x', ',')}]"
    print(target.describe())
    for line in explain(policy, arguments.op, tensor, dict(arguments.arg)):
        print(printable(line))
    return 0
