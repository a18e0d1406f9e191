"""List the rules that are active on this machine, or on another."""

from __future__ import annotations

import argparse

from dispatchguard.cli.options import add_device_option, add_rule_options, add_target_options, policy_from, target_facts


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="list those that do not apply here too")
    add_rule_options(parser)
    add_device_option(parser)
    add_target_options(parser)


def main(arguments: argparse.Namespace) -> int:
    from dispatchguard.policy.policy import EMPTY, MISSING
    from dispatchguard.policy.rules.schema import Limit, Refusal, Trust
    from dispatchguard.policy.target import backend_named, local_target
    from dispatchguard.report.tables import table_text

    target = local_target(backend_named(arguments.device))._replace(**target_facts(arguments))
    policy = policy_from(arguments, target)
    listed = [("(built in)", EMPTY, "empty"), ("(built in)", MISSING, "cpu")]
    for loaded in policy.packs:
        for entry in loaded.pack.entries():
            implied = "reject" if isinstance(entry, Limit) else "retry" if isinstance(entry, Refusal) else "trust"
            listed.append((loaded.origin, entry, getattr(entry, "action", implied)))

    rows = []
    for origin, entry, action in listed:
        holds = entry in policy.trusts if isinstance(entry, Trust) else target.is_covered_by(entry)
        state = "ignored" if entry.id.lower() in policy.ignore else "" if holds else "not here"
        if arguments.all or not state:
            subjects = [name.removeprefix("aten.") for name in getattr(entry, "ops", getattr(entry, "dtypes", []))]
            shown = ", ".join(subjects[:3]) + (f" and {len(subjects) - 3} more" if len(subjects) > 3 else "")
            rows.append((f"{entry.id} ({state})" if state else entry.id, origin, action, shown, entry.reason))
    print(*filter(None, [target.describe(), policy.caveat]), sep="\n")
    print(table_text(("id", "pack", "action", "applies to", "reason"), rows))
    return 0
