"""What the checks have found on this machine. Nothing else decides what is remembered, or for how long."""

from __future__ import annotations

import logging
import os
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from msgspec.structs import replace

from dispatchguard._util import printable, user_path
from dispatchguard.policy.target import Target
from dispatchguard.verification.crash_records import CrashRecords, Death
from dispatchguard.verification.keys import Keys, digest
from dispatchguard.verification.line_file import append_line, read_lines
from dispatchguard.verification.observations import CallFeatures

log = logging.getLogger("dispatchguard")

FORMAT = 2  # part of the folder's name; a change to the keys, or to what a check proves, needs a new one
FAULTS, PASSES = "faults.jsonl", "passes.jsonl"  # apart, so that healthy calls never crowd a fault out
_DOUBT_SECONDS = 7 * 24 * 3600
_MAX_PASSES = 1 << 16
_UNSEEN_END = "(unseen)"  # the key of the finding that a process ended in a call that was not being checked

Action = Literal["cpu", "contiguous", "upcast", "decompose", "chunk"]


class Finding(msgspec.Struct, omit_defaults=True, frozen=True):
    """One line of the cache. It holds shapes and arguments, and no tensor's values.

    Its kind is one of:
    - healthy: a wrong kernel would have shown at this shape, and none did.
    - unchecked: the call ran, and no check can compare it.
    - inconclusive: it agreed with the CPU on values that prove nothing. That clears nothing.
    - tried: the family has been given large values, or has been rehearsed in these layouts.
    - wrong, aborts: a fault. lifted: a fault has gone.
    - killed: a process was killed inside the call, once. running: a process was making calls unchecked.
    """

    op: str  # the qualified name
    key: str  # of the class of shapes, or of the family
    kind: Literal["healthy", "unchecked", "inconclusive", "tried", "wrong", "aborts", "lifted", "killed", "running"]
    shape: str = ""
    reason: str = ""  # why it could not be compared
    action: Action = "cpu"
    max_elements: int = 0  # for "chunk"
    shows_on: Literal["", "own values", "large values"] = ""  # how to see whether the fault is still there
    is_subtle: bool = False  # it was found under `verify`, so only as close a look can lift it
    family: str = ""  # for an abort, with `extent`: calls that are no smaller are not tried either
    extent: tuple[int, int] = (0, 0)
    location: str = ""
    until: float | None = None  # when it expires
    features: CallFeatures | None = None
    example: dict[str, Any] | None = None

    @property
    def is_fault(self) -> bool:
        return self.kind in ("wrong", "aborts")


_decode = msgspec.json.Decoder(Finding).decode


def _parsed(line: bytes) -> Finding | None:
    try:
        return _decode(line)
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return None


def _encoded(finding: Finding) -> bytes:
    try:
        return msgspec.json.encode(finding)
    except (TypeError, OverflowError, ValueError):  # an argument or a file name that JSON cannot hold
        return msgspec.json.encode(replace(finding, features=None, example=None, location=ascii(finding.location)))


def _latest(lines: list[bytes]) -> list[bytes]:
    """Of the lines about faults, those that no later one overrules."""
    by_key = {finding.key: (finding, line) for line in lines if (finding := _parsed(line))}
    return [line for finding, line in by_key.values() if finding.kind != "lifted"]


class Findings:
    """The faults of a machine and the calls that it has passed, as this process and earlier ones found them."""

    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, they last as long as this object."""
        self.folder = folder
        self.faults: dict[str, Finding] = {}
        self.faulty_ops: set[str] = set()
        self.passes: dict[str, Finding] = {}  # by the key of a shape, a class or a family
        self.follows_unseen_end = False  # whether the last run ended in a call that was not being checked
        self._killed: set[str] = set()
        self._records = CrashRecords(folder / "running") if folder else None
        if folder and self._records:
            # The records first: another process that has read one removes it only after it has stored the finding.
            with self._records.deaths() as deaths:
                for finding in filter(None, map(_parsed, read_lines(folder / PASSES) + read_lines(folder / FAULTS))):
                    self._remember(finding)
                for death in deaths:
                    self._learn_from(death)

    def fault(self, keys: Keys) -> Finding | None:
        if found := self.faults.get(keys.signature) or self.faults.get(keys.family):
            return found
        aborts = (each for each in list(self.faults.values()) if each.family == keys.family)
        smaller = next((each for each in aborts if all(map(int.__le__, each.extent, keys.extent))), None)
        return None if self.settled(keys.signature) else smaller

    def settled(self, key: str) -> Finding | None:
        """The finding that leaves nothing to check under this key."""
        found = self.passes.get(key)
        return found if found and found.kind != "inconclusive" else None

    def add(self, finding: Finding, is_lasting: bool = True) -> None:
        self._remember(finding)
        if self.folder is None or not is_lasting:
            return
        if finding.kind in ("healthy", "unchecked", "inconclusive", "tried"):
            append_line(self.folder / PASSES, _encoded(finding))
        else:
            append_line(self.folder / FAULTS, _encoded(finding), _latest)

    def _remember(self, finding: Finding) -> None:
        if finding.key == _UNSEEN_END:
            self.follows_unseen_end = finding.kind == "running"
        elif finding.kind == "killed":
            self._killed.add(finding.key)
        elif finding.kind == "lifted":
            self._killed.discard(finding.key)
            self.faults.pop(finding.key, None)
            self.faulty_ops = {fault.op for fault in list(self.faults.values())}
        elif finding.is_fault:
            if finding.until is None or finding.until > time.time():
                self.faults[finding.key] = finding
                self.faulty_ops.add(finding.op)
        else:
            if len(self.passes) > _MAX_PASSES:
                self.passes = dict(list(self.passes.items())[_MAX_PASSES // 2 :])
            for key in filter(None, (finding.key, finding.shape)):
                known = self.passes.get(key)
                if known is None or known.kind == "inconclusive" or (known.kind, finding.kind) == _BETTER:
                    self.passes[key] = finding

    def mark_survived(self, keys: Keys) -> None:
        """The call has run to its end, so an earlier kill inside it was no fault of its own."""
        if keys.signature in self._killed:
            self.add(Finding(keys.op, keys.signature, "lifted"))

    def _learn_from(self, death: Death) -> None:
        if (recorded := _parsed(death.record)) is None:
            return
        if recorded.key == _UNSEEN_END:
            # Where the cause is not known, only a run that had skipped checks has something to make up for.
            if death.was_crash or (death.was_crash is None and recorded.reason):
                self.add(recorded)
                log.warning(
                    "dispatchguard: the last run ended abruptly, so this one checks every new shape. If it happens "
                    "again, one run with DISPATCHGUARD_VERIFY=all finds the op, and later runs avoid it."
                )
            return
        doubtful = replace(recorded, family="")
        if death.was_crash:
            self.add(recorded)
            outcome = "That kind of call now runs on the CPU; `dispatchguard cache --clear` undoes that."
        elif death.was_crash is None or recorded.key in self._killed:
            self.add(replace(doubtful, until=time.time() + _DOUBT_SECONDS))
            outcome = "That kind of call runs on the CPU for a week; `dispatchguard cache --clear` undoes that."
        else:
            self.add(replace(recorded, kind="killed"))
            self._remember(doubtful)
            outcome = "It was killed, perhaps through no fault of the op, which runs on the CPU in this run only."
        op = recorded.op.replace("::", ".")
        if recorded.op.startswith("dispatchguard::"):
            op, outcome = "a compiled graph", outcome.replace("on the CPU", "eagerly")
        log.warning(
            "dispatchguard: %s", printable(f"the last run ended inside {op}, at {recorded.location}. {outcome}")
        )

    def recording(self, abort: Finding) -> AbstractContextManager[None]:
        """If the process ends inside this context, the next one stores the finding."""
        return self._records.recording(_encoded(abort)) if self._records else nullcontext()

    def record_running(self, skips_checks: bool) -> None:
        """If the process crashes outside any check from now on, the next one checks every new shape."""
        if self.folder is None or self._records is None:
            return
        self._records.record_always(_encoded(Finding("", _UNSEEN_END, "running", reason="skips" * skips_checks)))
        if self.follows_unseen_end:  # this is that next run, and the one after it need not be so slow
            append_line(self.folder / FAULTS, _encoded(Finding("", _UNSEEN_END, "lifted")), _latest)


_BETTER = ("unchecked", "healthy")


def root_folder() -> Path | None:
    """The folder of all caches, or None where DISPATCHGUARD_CACHE switches the cache off."""
    if not (given := os.environ.get("DISPATCHGUARD_CACHE", "").strip()):
        import platformdirs

        with suppress(RuntimeError):  # there is no home folder
            return platformdirs.user_cache_path("dispatchguard")
    return None if given.lower() in ("", "off", "0", "no", "false") else user_path(given, "DISPATCHGUARD_CACHE")


def folder_for(target: Target) -> Path | None:
    is_simulated = (target.name, target.dispatch_key) == ("mps", "PrivateUse1")
    if is_simulated and not os.environ.get("DISPATCHGUARD_CACHE"):
        return None  # the simulator's faults are planted, and gone by the next run
    machine = target.name, target.dispatch_key, target.torch, torch.version.git_version, target.macos, target.chip
    return (root := root_folder()) and root / f"{target.name}-{digest((FORMAT, machine, target.extension))}"


_shared = lru_cache(maxsize=8)(Findings)


def findings_for(target: Target) -> Findings:
    """The target's findings. All guards in the process share them, unless the cache is off."""
    return _shared(folder) if (folder := folder_for(target)) else Findings()
