"""What the checks have found on this machine, kept from run to run.

It is one file of JSON lines that processes only append to. A line that cannot be read is passed over, and a folder that
cannot be written is done without.
"""

from __future__ import annotations

import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch

from dispatchguard._util import printable
from dispatchguard.policy.target import Target
from dispatchguard.verification.crash_notes import CrashNotes, Death
from dispatchguard.verification.observations import CallFeatures

log = logging.getLogger("dispatchguard")

FORMAT = 1  # part of the folder's name; a change to the signatures needs a new one
FINDINGS = "findings.jsonl"
_MAX_BYTES = 64 << 20
_DOUBT_SECONDS = 7 * 24 * 3600


class Finding(msgspec.Struct, omit_defaults=True, frozen=True):
    """Of one signature. It holds shapes and arguments, and no tensor's values."""

    op: str  # the qualified name
    signature: str
    kind: Literal["healthy", "unchecked", "killed", "wrong", "aborts"] = "unchecked"
    action: Literal["cpu", "contiguous", "upcast", "chunk"] = "cpu"
    max_elements: int = 0  # for "chunk"
    location: str = ""
    until: float | None = None  # when it expires
    features: CallFeatures | None = None
    example: dict[str, Any] | None = None

    @property
    def is_fault(self) -> bool:
        return self.kind in ("wrong", "aborts")


_decode = msgspec.json.Decoder(Finding).decode


def root_folder() -> Path | None:
    """None where DISPATCHGUARD_CACHE switches the cache off."""
    if not (given := os.environ.get("DISPATCHGUARD_CACHE", "").strip()):
        import platformdirs

        return platformdirs.user_cache_path("dispatchguard")
    return None if given.lower() in ("off", "0", "no", "false") else Path(given).expanduser().absolute()


def folder_for(target: Target) -> Path | None:
    if target.dispatch_key == "PrivateUse1" and not os.environ.get("DISPATCHGUARD_CACHE"):
        return None  # the simulator's faults are planted, and gone by the next run
    machine = (
        FORMAT,
        target.name,
        target.dispatch_key,
        target.torch,
        torch.version.git_version,
        target.macos,
        target.chip,
    )
    return (root := root_folder()) and root / f"{target.name}-{digest(machine)}"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def read_findings(folder: Path) -> Iterator[Finding]:
    lines: list[bytes] = []
    with suppress(OSError):
        if (path := folder / FINDINGS).is_file():
            with path.open("rb") as file:
                lines = file.read(_MAX_BYTES).splitlines()
    yield from filter(None, map(_parsed, lines))


def _parsed(line: bytes) -> Finding | None:
    try:
        return _decode(line)
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return None


class MachineCache:
    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, it lasts as long as this object."""
        self.folder = folder
        self.findings: dict[tuple[str, str], Finding] = {}
        self.faulty_ops: set[str] = set()
        self.inconclusive: Counter[tuple[str, str]] = Counter()  # signatures that are to be checked again in this run
        self._killed: set[tuple[str, str]] = set()
        self._notes = CrashNotes(folder / "running") if folder else None
        if folder and self._notes:
            # The notes first: another process that has read one removes it only after it has stored the finding.
            with self._notes.deaths() as deaths:
                for finding in read_findings(folder):
                    self._remember(finding)
                for death in deaths:
                    self._learn_from(death)

    def _remember(self, finding: Finding) -> None:
        key = finding.op, finding.signature
        if finding.kind == "killed":
            self._killed.add(key)
        elif finding.is_fault and (finding.until is None or finding.until > time.time()):
            self.findings[key] = finding
            self.faulty_ops.add(finding.op)
        elif not finding.is_fault:
            self._killed.discard(key)
            self.findings.setdefault(key, finding)

    def add(self, finding: Finding) -> None:
        self._remember(finding)
        if self.folder is not None:
            with suppress(OSError, TypeError, OverflowError):
                line = b"\n" + msgspec.json.encode(finding) + b"\n"  # the first ends a line that a crash has torn
                self.folder.mkdir(parents=True, exist_ok=True)
                # One write to a file in append mode is never mixed with another process's.
                with open(os.open(self.folder / FINDINGS, _APPEND, 0o644), "wb", buffering=0) as file:
                    file.write(line)

    def _learn_from(self, death: Death) -> None:
        if (noted := _parsed(death.note)) is None:
            return
        finding, is_repeat = msgspec.structs.replace(noted, kind="aborts"), (noted.op, noted.signature) in self._killed
        if death.was_crash:
            self.add(finding)
            outcome = "That kind of call now runs on the CPU; `dispatchguard cache --clear` undoes that."
        elif death.was_crash is None or is_repeat:
            self.add(msgspec.structs.replace(finding, until=time.time() + _DOUBT_SECONDS))
            outcome = "That kind of call runs on the CPU for a week; `dispatchguard cache --clear` undoes that."
        else:
            self.add(msgspec.structs.replace(noted, kind="killed"))
            self._remember(finding)
            outcome = "It was killed, perhaps through no fault of the op, which runs on the CPU in this run only."
        op = noted.op.replace("::", ".")
        log.warning("dispatchguard: %s", printable(f"the last run ended inside {op}, at {noted.location}. {outcome}"))

    def noting(self, finding: Finding) -> AbstractContextManager[None]:
        """If the process ends inside this context, the next one will know."""
        if self._notes is not None:
            with suppress(TypeError, OverflowError):
                return self._notes.noting(msgspec.json.encode(finding))
        return nullcontext()


_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
_shared = cache(MachineCache)


def cache_for(target: Target) -> MachineCache:
    """The same for every guard in the process, unless nothing is kept."""
    return _shared(folder) if (folder := folder_for(target)) else MachineCache()
