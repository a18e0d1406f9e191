"""Writes evidence as a rule file that holds for the machine where it was gathered."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from packaging.version import Version

from dispatchguard._torch.operators import IMPLICIT
from dispatchguard._util import printable, user_path, write_atomically
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.names import Catalogue
from dispatchguard.policy.rules.schema import FORMAT, Rule
from dispatchguard.policy.target import Target
from dispatchguard.verification.observations import Observation
from dispatchguard.verification.reproduction import reproduction
from dispatchguard.verification.rule_inference import rules_from

_ORDER = ("id", "ops", "dtypes", "when", "operand", "result", "torch", "macos", "chips", "action", "reason", "source")


def _inline(value: Any) -> str:
    """tomli-w gives each table a header and each list item a line, which makes a rule five times as long."""
    if isinstance(value, dict):
        return "{ " + ", ".join(_line(*item) for item in value.items()) + " }" if value else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"key": printable(value) if isinstance(value, str) else value}).removeprefix("key = ").strip()


def _line(key: str, value: Any) -> str:
    return tomli_w.dumps({key: 0}).removesuffix("0\n") + _inline(value)


def _scope(target: Target) -> dict[str, Any]:
    """Wide enough to outlast a patch release, which seldom mends a kernel."""
    release = Version(target.torch)
    scope = {
        "torch": f"=={release.major}.{release.minor}.*",
        "macos": target.macos and f"=={Version(target.macos).major}.*",
        "chips": target.chip and [target.chip],
    }
    return {key: value for key, value in scope.items() if value}


def pack_text(rules: list[Rule], description: str, target: Target) -> str:
    head: dict[str, Any] = {"format": FORMAT, "description": description}
    catalogue = Catalogue()
    named = [catalogue.find(name) for rule in rules for name in rule.ops]
    # The device was seen to run these whole, which the loader cannot know.
    if whole := sorted({ops[0].packet for ops in named if all(op.has_kernel(IMPLICIT) for op in ops)}):
        head["composites_with_kernels"] = whole
    blocks = ["".join(f"{_line(*item)}\n" for item in head.items())]
    for rule in rules:
        keys = msgspec.to_builtins(rule) | _scope(target)
        keys = {key: keys[key] for key in _ORDER if key in keys} | keys
        blocks.append("[[rule]]\n" + "".join(f"{_line(*item)}\n" for item in keys.items()))
        if rule.example is not None:
            lines = ["To reproduce it:", "", *reproduction(rule.example, target.name).splitlines()]
            blocks[-1] += "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)
    return "\n".join(blocks)


class RuleFile:
    """Writes a rule file, any number of times. A file that was there before is kept as `NAME.bak`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path, "cannot write the rules")
        self.backup: Path | None = None
        self._is_ours = False
        folder = self.path.resolve().parent
        is_writable = os.access(self.path, os.W_OK) if self.path.exists() else folder.is_dir()
        if self.path.is_dir() or not is_writable or not (os.access(folder, os.W_OK) or self.path.is_char_device()):
            raise GuardError(f"cannot write {self.path}: name a writable file in a folder that exists")

    def write(self, observations: Iterable[Observation], target: Target, finder: str, remark: str = "") -> list[Rule]:
        rules = rules_from(observations, finder)
        text = pack_text(rules, f"Found by dispatchguard {finder} on {target.describe()}.{remark}", target)
        try:
            if not self._is_ours and self.path.is_file() and self.path.read_bytes() not in (b"", text.encode()):
                self.backup = Path(shutil.copy2(self.path, f"{self.path}.bak"))
            write_atomically(self.path, text)
        except OSError as error:
            raise GuardError(f"cannot write {self.path}: {error.strerror}. The rules were: {text}") from None
        self._is_ours = True
        return rules
