"""Show the target, what would start the guard, and the result of its self-checks."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from importlib import metadata

from dispatchguard import settings
from dispatchguard.cli.cache import describe_cache
from dispatchguard.cli.options import add_device_option, add_rule_options, device_or_simulator, policy_from

_VARIABLES = (
    *(f"DISPATCHGUARD_{name}" for name in "RULES IGNORE ALLOW VERIFY FLOAT64 MIXED CACHE REPORT SIMULATE".split()),
    "PYTORCH_ENABLE_MPS_FALLBACK",
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_rule_options(parser)
    add_device_option(parser)


def _triggers() -> Iterator[tuple[str, str]]:
    yield "DISPATCHGUARD", settings.level()
    for name in _VARIABLES:
        yield name, os.environ.get(name) or "not set"
    for label, group in (("start-up with torch", "torch.backends"), ("pytest plugin", "pytest11")):
        is_registered = bool(metadata.entry_points(group=group, name="dispatchguard"))
        yield label, "registered" if is_registered else "MISSING: install dispatchguard with pip"
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        yield "TORCH_DEVICE_BACKEND_AUTOLOAD", "off, so start-up relies on dispatchguard.pth"


def main(arguments: argparse.Namespace) -> int:
    from dispatchguard.cli.self_checks import run_self_checks
    from dispatchguard.report.tables import table_text

    target = device_or_simulator(arguments.device)
    policy = policy_from(arguments, target)
    print(f"dispatchguard {metadata.version('dispatchguard')}\ntarget: {target.describe()}")
    if policy.caveat:
        print(policy.caveat)
    print(f"packs: {', '.join(loaded.origin for loaded in policy.packs) or 'none'}; {len(policy.rules)} rules apply\n")
    print(table_text(("trigger", "state"), _triggers()), end="\n\n")
    if target.dispatch_key is None:
        print(f"There is no {target.name} device here, so the guard does nothing.")
        return 1
    print(*describe_cache(target), sep="\n", end="\n\n")
    results = list(run_self_checks(target.name))
    print(table_text(("self-check", "result"), results))
    return int(any(result.startswith("FAILED") for _, result in results))
